"""Test calls through the fork server. Each scenario is a script on two simulated cores."""

import sys

import pytest

from tests.test_process_pool import run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks a server")


def run_with_server(statement, warm_up_path="os:getpid", setup="", core_count=2):
    script = f"""
        from rrlab.fork_server import run_fork_server, start_call
        def is_served():
            return start_call("os:getpid")() != os.getpid()
        {setup}
        with run_fork_server({warm_up_path!r}):
            {statement}
    """
    return run_script(script, core_count)


def test_results_belong_to_their_calls():
    statement = "calls = [start_call('math:factorial', n) for n in (3, 4)]; print(calls[1](), calls[0](), is_served())"
    assert run_with_server(statement) == "24 6 True"


def test_forked_workers_share_the_server():
    assert run_with_server("print(*run_jobs_in_parallel([is_served] * 3))") == "True True True"


def test_call_runs_locally_on_one_core():
    assert run_with_server("print(is_served())", core_count=1) == "False"


def test_call_runs_locally_if_the_server_has_died():
    assert run_with_server("print(is_served(), is_served())", warm_up_path="sys:exit") == "False False"


def test_exception_is_raised_in_the_caller():
    statement = "with suppress(ValueError): start_call('math:factorial', -1)(); print('no error')"
    assert run_with_server(statement, setup="from contextlib import suppress") == ""


def test_server_ends_with_its_block():
    script = """
        import psutil
        from rrlab.fork_server import run_fork_server
        with run_fork_server("signal:pause"):
            print(len(psutil.Process().children()))
        print(len(psutil.Process().children()))
    """
    assert run_script(script).split() == ["1", "0"]
