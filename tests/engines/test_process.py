"""Supervised processes when their owner is killed."""

import subprocess
import sys

from rrlab.engines.process import get_log_path, spawn_supervised, wait_until_engines_exit
from tests.engines.support import list_engine_processes
from tests.serve.support import wait_until

# A server with a worker process, which takes half a second to stop.
SLOW_SERVER = ["bash", "-c", "trap 'sleep 0.5; touch stopped; exit' TERM; sleep 60 & touch started; wait"]


def test_engine_stops_after_its_supervisor_is_killed(tmp_path):
    with spawn_supervised(SLOW_SERVER, get_log_path("a", tmp_path), cwd=tmp_path) as supervisor:
        wait_until((tmp_path / "started").exists)
        supervisor.kill()  # as Ray does with the children of a worker
    wait_until(lambda: not list_engine_processes(tmp_path), timeout_s=30)
    assert (tmp_path / "stopped").exists()


def test_next_run_waits_for_the_engine_of_a_killed_run(tmp_path):
    script = (
        "import pathlib, sys; from rrlab.engines.process import spawn_supervised\n"
        f"with spawn_supervised({SLOW_SERVER}, pathlib.Path('a.log')): sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdin=subprocess.PIPE) as owner:
        wait_until((tmp_path / "started").exists)
        owner.kill()
    wait_until_engines_exit(tmp_path)
    assert (tmp_path / "stopped").exists()
