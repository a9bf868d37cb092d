"""The gateway's log: a JSON Lines trace table with one row per routed request. docs/serving.md lists its columns."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal, TypedDict

from rrlab.errors import InputError
from rrlab.serve.admission import RejectionReason
from rrlab.storage.protection import check_output
from rrlab.storage.readers import wrap_os_errors

logger = logging.getLogger(__name__)

MAX_ROW_BYTES = 2**20

type RequestPath = Literal["warm", "cold", "overflow"]
type AdmissionOutcome = Literal["direct", "deferred", "fallback", "rejected"]


class PromptLengthColumns(TypedDict, total=False):
    """The measured lengths of a prompt. Only those that the router or admission needs are present."""

    prompt_chars: int
    prefix_chars: int
    prompt_tokens: int
    prefix_tokens: int


class RoutingFeatures(PromptLengthColumns):
    """The features that the router receives."""

    task: str | None
    max_tokens: int | None
    concurrency: int
    memory_pressure: float | None


class OutcomeColumns(TypedDict):
    """The outcome and timings of a request."""

    mode: str
    worker: str | None
    status: str
    path: RequestPath
    admission: AdmissionOutcome
    refusal: RejectionReason | None
    arrival_s: float
    latency_ms: float
    ttft_ms: float | None
    queue_ms: float
    reload_ms: float
    service_ms: float
    prefill_ms: float | None
    decode_ms: float | None
    output_tokens: int | None
    cached_tokens: int | None
    finish_reason: str | None


class IdentityColumns(TypedDict):
    """The request's ID, the router's choice, and the ID of the first request of its conversation."""

    request_id: str
    choice: str
    group: str


class RequestedModelColumn(TypedDict, total=False):
    """The mode or LoRA adapter that the request named, if it named one."""

    requested_model: str


class LogRow(IdentityColumns, RequestedModelColumn, OutcomeColumns, RoutingFeatures):
    """One row of the log. It holds no prompt, output or setting."""


class RequestLog:
    """An open log file. A full disk loses rows, but fails no request and corrupts no earlier row."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._has_warned = False

    def append_row(self, row: LogRow) -> bool:
        """Append `row` whole or not at all, and return whether it was written."""
        line = json.dumps(row).encode() + b"\n"
        try:
            written_bytes = self._file.write(line)
            if written_bytes < len(line):
                self._file.truncate(self._file.tell() - written_bytes)
                raise OSError("the disk is full")
        except OSError as error:
            if not self._has_warned:
                logger.warning("%s: rows are being lost: %s", self._file.name, error)
            self._has_warned = True
            return False
        self._has_warned = False
        return True


@contextmanager
def open_request_log(path: Path, inputs: Iterable[Path]) -> Iterator[RequestLog]:
    """Open the log at `path` for appending, creating it if necessary.

    Raises:
        InputError: `path` does not end in .jsonl.
        StorageError: `path` is one of `inputs`, holds anything but a gateway's log, or cannot be written.
    """
    if path.suffix.lower() != ".jsonl":
        raise InputError(f"{path}: the log's name must end in .jsonl")
    check_output(path, inputs=inputs, is_own=_is_request_log)
    with wrap_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab", buffering=0)
    with file:
        yield RequestLog(file)


def get_engine_log_directory(log_path: Path) -> Path:
    """Return the directory for the engines' own output, beside the gateway's log at `log_path`."""
    return Path(f"{log_path}.logs")


def _is_request_log(path: Path) -> bool:
    """Return whether the file is empty, as after log rotation, or starts with a row that has a log's columns."""
    with path.open("rb") as file:
        first_line = file.readline(MAX_ROW_BYTES)
    if not first_line:
        return True
    try:
        row = json.loads(first_line)
    except ValueError, RecursionError:
        return False
    return isinstance(row, dict) and row.keys() >= LogRow.__required_keys__
