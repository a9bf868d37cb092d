"""Store Optuna studies in a journal file that stays usable after `kill -9`."""

import fcntl
import json
import os
from pathlib import Path
from typing import Any, BinaryIO, cast

from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from rrlab.errors import InputError


class _JournalLock:
    """Optuna's lock interface on the journal itself. Optuna's own lock is a file, which a killed process leaves."""

    _file: BinaryIO

    def __init__(self, path: Path) -> None:
        self._path = path

    def acquire(self) -> bool:
        self._file = self._path.open("r+b")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        _truncate_partial_line(self._file)
        return True

    def release(self) -> None:
        self._file.close()


def _truncate_partial_line(file: BinaryIO) -> None:
    """Remove the last line if an interrupted write left it incomplete, because Optuna would append to it."""
    size_bytes = file.seek(0, os.SEEK_END)
    file.seek(max(size_bytes - 1, 0))
    if file.read() not in (b"", b"\n"):
        file.seek(0)
        file.truncate(file.read().rfind(b"\n") + 1)


def open_study_storage(path: Path) -> JournalStorage:
    """Open the journal `path`, creating it if necessary.

    Raises:
        InputError: A line other than the last is not valid JSON.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        # Optuna does not export the base class of its locks.
        return JournalStorage(JournalFileBackend(str(path), cast(Any, _JournalLock(path))))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: has a damaged line ({error.msg}); delete the file to start again") from error
