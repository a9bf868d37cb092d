"""The file underneath a journal: append-only JSON Lines with a single writer."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from rrlab.errors import StorageError
from rrlab.storage.protection import check_output
from rrlab.storage.readers import PathLike, parse_json, wrap_os_errors

# The first entry of every journal is a start entry, and begins with these two keys.
_SIGNATURE_PATTERN = re.compile(rb'\{\s*"kind":\s*"start",\s*"format":\s*(\d+)\s*,')
_MAX_SIGNATURE_BYTES = 256


def get_journal_path(traces: Path) -> Path:
    """Return the path of the journal of the trace table `traces`."""
    return traces.with_name(f"{traces.name}.journal")


def has_journal(traces: Path) -> bool:
    """Return whether the trace table `traces` has a journal, as opposed to none or an unrelated file of that name."""
    path = get_journal_path(traces)
    return path.is_file() and _is_journal_file(path)


def read_format_version(path: Path) -> int | None:
    """Return the format version in a journal's first entry, or None if `path` does not start like a journal."""
    with wrap_os_errors(path), path.open("rb") as file:
        match = _SIGNATURE_PATTERN.match(file.read(_MAX_SIGNATURE_BYTES))
    return int(match[1]) if match else None


def _is_journal_file(path: Path) -> bool:
    # A collection that fails before its first entry leaves an empty journal.
    return _is_empty_file(path) or read_format_version(path) is not None


def _is_empty_file(path: Path) -> bool:
    return path.stat().st_size == 0


def _get_lock_path(journal_path: Path) -> Path:
    return journal_path.with_suffix(".lock")


def check_journal_output(path: Path, inputs: Iterable[PathLike] = ()) -> None:
    """Raise a StorageError if the journal `path` or its lock file is one of `inputs`, or is an unrelated file."""
    input_paths = list(inputs)
    check_output(path, inputs=input_paths, is_own=_is_journal_file)
    check_output(_get_lock_path(path), inputs=input_paths, is_own=_is_empty_file)


def read_journal_lines(path: Path) -> Iterator[tuple[int, object]]:
    """Yield the line number and the parsed JSON of each complete line, without modifying the file.

    Raises:
        InputError: The file is unreadable, or a line is not JSON.
    """
    with wrap_os_errors(path), path.open("rb") as file:
        for line_number, line in enumerate(file, start=1):
            # A line without its newline is an interrupted write, which was never acknowledged.
            if line.endswith(b"\n"):
                yield line_number, parse_json(line.decode(), path, line_number)


class JournalWriter:
    """Durable appends to a locked journal file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._may_have_partial_line = True

    def append_lines(self, documents: Iterable[object]) -> None:
        """Append one JSON line for each of `documents` and sync them to disk. On failure, none is appended."""
        # Deferred until the first append, so that a journal that fails validation is left unmodified.
        if self._may_have_partial_line:
            self._truncate_partial_line()
        text = "".join(json.dumps(document) + "\n" for document in documents)
        unwritten = memoryview(text.encode())
        initial_size = self._file.seek(0, os.SEEK_END)
        try:
            # An almost full disk accepts part of a write, and fails on the next one.
            while unwritten:
                written_size = self._file.write(unwritten)
                unwritten = unwritten[written_size:]
            os.fsync(self._file.fileno())
        except BaseException:
            # Otherwise the next entry would continue a partial line.
            self._file.truncate(initial_size)
            raise

    def _truncate_partial_line(self) -> None:
        self._file.seek(0)
        self._file.truncate(self._file.read().rfind(b"\n") + 1)
        self._may_have_partial_line = False


@contextmanager
def open_journal_writer(path: Path) -> Iterator[JournalWriter]:
    """Lock the journal `path`, creating it if necessary, and yield its writer.

    Raises:
        StorageError: `path` is an unrelated file, another process holds the lock, or a write fails.
    """
    check_journal_output(path)
    with wrap_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(_get_lock_path(path)).acquire(blocking=False)
        except Timeout as error:
            raise StorageError(f"{path}: another collection is writing to it; wait for that one to end") from error
        with lock, path.open("a+b", buffering=0) as file:
            yield JournalWriter(file)
