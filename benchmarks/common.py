"""Helpers shared by the benchmarks. This module imports no library: a child's peak memory starts at its parent's."""

import compileall
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

MEMORY_INTERVAL_S = 1
PACKAGE_DIRECTORY = Path(__file__).parents[1] / "rrlab"


class CommandUsage(NamedTuple):
    """The wall-clock time and peak resident memory of a process with its workers, formatted as table cells."""

    elapsed_s: str
    peak_gb: str


def get_reference_file(name):
    """Return the path of a public data file under RRLAB_REFERENCE_DATA, or None if the variable is unset."""
    directory = os.environ.get("RRLAB_REFERENCE_DATA")
    return Path(directory) / name if directory else None


def print_row(*cells):
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*column_names):
    """Start a Markdown table."""
    print()
    print_row(*column_names)
    print("|" + "---|" * len(column_names))


def time_call(function, *args):
    """Return the seconds that `function(*args)` takes."""
    start_s = perf_counter()
    function(*args)
    return perf_counter() - start_s


def read_memory_kb(path, field_name):
    """Return the field `field_name` of the /proc file `path`, or 0 if the process has ended."""
    lines = path.read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith(f"{field_name}:")), 0)


def list_descendant_ids(process_id):
    """List the children of a process, their children, and so on."""
    child_ids = Path(f"/proc/{process_id}/task/{process_id}/children").read_text().split()
    return [member_id for child_id in child_ids for member_id in (child_id, *list_descendant_ids(child_id))]


def read_family_memory_kb(process_id):
    """Return the memory of a process and its descendants. A shared anonymous page counts once.

    The mapped files are those of the process and of the descendant with the most, which may have other libraries.
    """
    directories = [Path(f"/proc/{member_id}") for member_id in (process_id, *list_descendant_ids(process_id))]
    anonymous_kb = sum(read_memory_kb(directory / "smaps_rollup", "Pss_Anon") for directory in directories)
    parent_file_kb, *other_file_kb = [read_memory_kb(directory / "status", "RssFile") for directory in directories]
    return anonymous_kb + parent_file_kb + max(other_file_kb, default=0)


def sample_family_memory(process_id, samples_kb, stop_event):
    """Append `read_family_memory_kb` to `samples_kb` while the process has children."""
    while not stop_event.wait(MEMORY_INTERVAL_S):
        with suppress(OSError):  # A process has ended.
            if list_descendant_ids(process_id):
                samples_kb.append(read_family_memory_kb(process_id))


def measure_command(*args, cwd=None):
    """Run `rrlab *args` as a process and return its `CommandUsage`. Exit if the command fails."""
    compileall.compile_dir(PACKAGE_DIRECTORY, quiet=1)  # as pip does, unless the installation is editable
    start_s = perf_counter()
    command = [sys.executable, "-m", "rrlab", *args]
    samples_kb = []
    stop_event = threading.Event()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, cwd=cwd) as process:
        threading.Thread(target=sample_family_memory, args=(process.pid, samples_kb, stop_event), daemon=True).start()
        stderr = process.stderr.read()
        _, wait_status, usage = os.wait4(process.pid, 0)
    stop_event.set()
    if wait_status:
        sys.exit(f"rrlab {args[0]} failed: {stderr.decode()}")
    return CommandUsage(f"{perf_counter() - start_s:.1f}", f"{max([usage.ru_maxrss, *samples_kb]) / 2**20:.2f}")
