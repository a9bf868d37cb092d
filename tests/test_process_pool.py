"""Test jobs in forked workers. Each scenario is a script without a `__main__` guard, on two simulated cores."""

import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.serve.support import wait_until

PREAMBLE = """
import os, signal, threading, time
from rrlab.errors import InputError
from rrlab.process_pool import run_jobs_in_parallel, start_job
parent_id = os.getpid()
def is_worker():
    return os.getpid() != parent_id
"""
BLOCKING_SCRIPT = """
def block():
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(60)
try:
    list(run_jobs_in_parallel([block] * 4))
except KeyboardInterrupt:
    pass
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks workers")


def start_script(script, core_count=2):
    command = [sys.executable, "-W", "error", "-X", f"cpu_count={core_count}", "-c", PREAMBLE + textwrap.dedent(script)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0)


def run_script(script, core_count=2):
    with start_script(script, core_count) as process:
        stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 0, stderr
    return stdout.strip()


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_lambdas_run_in_workers_and_return_in_order():
    script = (
        "print(*run_jobs_in_parallel([lambda i=i: time.sleep(0.05 * (i == 0)) or i * is_worker() for i in range(4)]))"
    )
    assert run_script(script) == "0 1 2 3"


def test_background_job_leaves_the_pool_usable():
    script = """
        with start_job(is_worker) as wait_for_result:
            print(*run_jobs_in_parallel([is_worker] * 2), wait_for_result())
    """
    assert run_script(script) == "True True True"


def test_failed_background_job_is_repeated_in_the_parent():
    script = """
        with start_job(lambda: 1 / (not is_worker())) as wait_for_result:
            print(wait_for_result())
    """
    assert run_script(script) == "1.0"


def test_unused_background_job_is_stopped():
    script = """
        import multiprocessing
        with start_job(signal.pause):
            pass
        print(multiprocessing.active_children())
    """
    assert run_script(script) == "[]"


def test_one_core_starts_no_worker():
    assert run_script("print(*run_jobs_in_parallel([is_worker] * 2))", core_count=1) == "False False"


def test_low_memory_starts_no_worker():
    script = """
        import psutil, types
        psutil.virtual_memory = lambda: types.SimpleNamespace(available=1)
        print(*run_jobs_in_parallel([is_worker] * 2))
    """
    assert run_script(script) == "False False"


def test_another_thread_prevents_forking():
    script = """
        event = threading.Event()
        threading.Thread(target=event.wait).start()
        print(*run_jobs_in_parallel([is_worker] * 2))
        event.set()
    """
    assert run_script(script) == "False False"


def test_job_starts_no_workers_of_its_own():
    script = "print(*run_jobs_in_parallel([lambda: set(run_jobs_in_parallel([os.getpid] * 2)) == {os.getpid()}] * 2))"
    assert run_script(script) == "True True"


def test_jobs_of_killed_worker_run_in_parent():
    script = """
        def die_in_worker():
            if is_worker():
                os.kill(os.getpid(), signal.SIGKILL)
            return 2
        print(*run_jobs_in_parallel([lambda: 1, die_in_worker, lambda: 3]))
    """
    assert run_script(script) == "1 2 3"


def test_jobs_run_in_parent_if_fork_fails():
    script = """
        def refuse_fork():
            raise OSError("Cannot allocate memory")
        os.fork = refuse_fork
        print(*run_jobs_in_parallel([is_worker] * 2))
    """
    assert run_script(script) == "False False"


def test_error_of_job_is_raised_without_waiting_for_others():
    script = """
        def fail():
            raise InputError("bad value")
        try:
            list(run_jobs_in_parallel([fail, lambda: time.sleep(600)]))
        except InputError as error:
            print(error)
    """
    assert run_script(script) == "bad value"


def test_interrupt_during_fork_is_not_lost():
    script = """
        os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
        try:
            print(*run_jobs_in_parallel([is_worker] * 2))
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_script(script) == "interrupted"


@pytest.mark.parametrize(
    ("send_signal", "signal_number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)], ids=["ctrl-c", "kill"]
)
def test_workers_end_silently_with_parent(send_signal, signal_number):
    with start_script(BLOCKING_SCRIPT) as process:
        workers = [psutil.Process(int(process.stdout.readline())) for _ in range(2)]
        send_signal(process.pid, signal_number)
        _, stderr = process.communicate(timeout=30)
    wait_until(lambda: not any(map(is_running, workers)))
    assert stderr == ""
