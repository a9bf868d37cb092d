"""Run a command, and kill its whole process group when either it or rrlab exits.

rrlab holds the other end of this script's standard input. The operating system closes it however rrlab exits,
including by `kill -9`. The script forks, because Ray kills the direct children of a worker: the child stops the command
even then.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE_PERIODS_S = (2, 13)  # llama.cpp exits only on a second SIGTERM if it is stopped during a request.


def _terminate_on_parent_exit(process: subprocess.Popen) -> None:
    os.read(sys.stdin.fileno(), 1)
    for grace_period_s in GRACE_PERIODS_S:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_period_s)
    process.kill()


def main() -> None:
    leader_pid = os.getpid()
    if os.fork():
        os.wait()
    else:
        process = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
        threading.Thread(target=_terminate_on_parent_exit, args=[process], daemon=True).start()
        process.wait()
        if os.getppid() == leader_pid:
            os._exit(0)  # The leader kills the group after it has reaped this process, which leaves no zombie.
    os.killpg(os.getpgrp(), signal.SIGKILL)


if __name__ == "__main__":
    main()
