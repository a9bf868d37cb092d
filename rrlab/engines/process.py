"""Run server processes that cannot outlive rrlab, and read their logs."""

import fcntl
import logging
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psutil

from rrlab.config.secrets import redact_text
from rrlab.engines.base import Engine
from rrlab.engines.supervisor import GRACE_PERIODS_S
from rrlab.storage.readers import wrap_os_errors

logger = logging.getLogger(__name__)

EXIT_TIMEOUT_S = sum(GRACE_PERIODS_S) + 5
EXIT_POLL_INTERVAL_S = 0.1
LOOPBACK_HOST = "127.0.0.1"
LOG_FILE_MODE = 0o600  # Engines log their arguments, which may include credentials.
MAX_CAUSE_CHARS = 500
OUT_OF_MEMORY_PATTERN = re.compile("out of memory|OutOfMemory|failed to allocate|cudaMalloc failed", re.IGNORECASE)


@contextmanager
def spawn_supervised(arguments: Sequence[str], log_path: Path, **popen_options: Any) -> Iterator[subprocess.Popen]:
    """Run a command whose process group is killed when the block or this process exits.

    Args:
        arguments: The program and its arguments.
        log_path: The file that the command's output is appended to. Only its owner can read it.
        **popen_options: Passed to subprocess.Popen.

    Yields:
        The supervisor, which exits when the command does. `find_command_process` gives the command's own process.
    """
    log_path.parent.mkdir(parents=True, exist_ok=True)
    log_path.touch(mode=LOG_FILE_MODE)
    supervisor_path = Path(__file__).with_name("supervisor.py")
    with log_path.open("a+b") as log_file:
        if os.fstat(log_file.fileno()).st_uid == os.getuid():  # An existing log may have wider permissions.
            os.fchmod(log_file.fileno(), LOG_FILE_MODE)
        # The command's processes inherit this lock with their output, so it is held until all of them have exited.
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(log_file, fcntl.LOCK_SH)
        # Leaving the block closes the supervisor's standard input, and waits for the supervisor to exit.
        with subprocess.Popen(
            [sys.executable, "-I", supervisor_path, *arguments],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
            **popen_options,
        ) as process:
            yield process


def find_command_process(supervisor_pid: int) -> psutil.Process:
    """Return the process that `spawn_supervised` runs. Raise psutil.NoSuchProcess if it is not running."""
    for forked_supervisor in psutil.Process(supervisor_pid).children():
        for command_process in forked_supervisor.children():
            return command_process
    raise psutil.NoSuchProcess(supervisor_pid)


def measure_resident_bytes(supervisor_pid: int) -> int:
    """Return the resident memory of a supervised command and its descendants. Raise psutil.Error if one exits."""
    command_process = find_command_process(supervisor_pid)
    return sum(process.memory_info().rss for process in [command_process, *command_process.children(recursive=True)])


def wait_until_engines_exit(log_directory: Path) -> None:
    """Wait for the engines that still write to `log_directory`: those of a killed run take seconds to free the GPU."""
    deadline_s = time.monotonic() + EXIT_TIMEOUT_S
    for log_path in log_directory.glob("*.log"):
        while _is_locked(log_path):
            if time.monotonic() > deadline_s:
                logger.warning("%s: the engine of an earlier run is still running, and may disturb timings", log_path)
                break
            time.sleep(EXIT_POLL_INTERVAL_S)


def _is_locked(path: Path) -> bool:
    try:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def read_exit_cause(log_path: Path, engine: Engine | None = None, secret_values: Sequence[str] = ()) -> str:
    """Return the line of a log that explains why its process exited, with `secret_values` redacted.

    `engine` selects the line. Without it, the last line is used.
    """
    with wrap_os_errors(log_path):
        log_text = log_path.read_text(errors="replace")
    log_lines = redact_text(log_text, secret_values).strip().split("\n")
    cause = engine.find_exit_cause(log_lines) if engine else log_lines[-1]
    return cause.strip()[:MAX_CAUSE_CHARS]


def is_out_of_memory(text: str) -> bool:
    """Return whether `text`, an engine's log or error response, reports a failed allocation."""
    return bool(OUT_OF_MEMORY_PATTERN.search(text))


def find_free_port() -> int:
    """Return a loopback port that was unused at the time of the call."""
    with wrap_os_errors("a free port"), socket.create_server((LOOPBACK_HOST, 0)) as listener:
        return listener.getsockname()[1]


def build_listen_args(port: int) -> list[str]:
    """Return the arguments that make a server listen on loopback at `port`."""
    return ["--host", LOOPBACK_HOST, "--port", str(port)]


def get_log_path(mode_name: str, log_directory: Path) -> Path:
    """Return the path of a mode's engine log. `mode_name` may contain any character."""
    return log_directory / f"{quote(mode_name, safe='')}.log"
