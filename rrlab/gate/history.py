"""Read and append to decisions.jsonl, whose lines are never rewritten."""

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from rrlab.errors import InputError
from rrlab.gate.configuration import mask_configuration
from rrlab.gate.records import FORMAT_VERSION, GateRecord
from rrlab.storage.protection import check_output
from rrlab.storage.readers import read_json_lines, wrap_os_errors

RECORD_ADAPTER = TypeAdapter(GateRecord)


def read_records(path: Path) -> list[GateRecord]:
    """Return the records at `path`, oldest first, with their configurations masked. A missing file has none.

    Raises:
        InputError: A line is not a decision record of format FORMAT_VERSION.
    """
    if not path.exists():
        return []
    records = []
    for line_number, data in read_json_lines(path):
        message = f"{path}, line {line_number}: is not a decision record of format {FORMAT_VERSION}"
        if data.get("format") != FORMAT_VERSION:
            raise InputError(message)
        try:
            record = RECORD_ADAPTER.validate_python(data)
        except ValidationError as error:
            problem = error.errors()[0]
            location = ".".join(map(str, problem["loc"]))
            raise InputError(f"{message} ({location}: {problem['msg']})") from error
        # A stored configuration may be unmasked, and would then differ from an unchanged current one.
        records.append(replace(record, configuration=mask_configuration(record.configuration)))
    return records


def check_history_output(path: Path, inputs: Iterable[Path]) -> None:
    """Raise a StorageError if `path` is one of `inputs`, holds anything but decision records, or is not writable."""
    check_output(path, inputs=inputs, is_own=_is_history_file)
    if path.exists():
        with wrap_os_errors(path):
            path.open("ab").close()


def append_record(path: Path, record: GateRecord) -> None:
    """Append `record` to the file at `path` as one line, and flush it to disk."""
    line = json.dumps(record.to_dict(), allow_nan=False).encode() + b"\n"
    with wrap_os_errors(path), path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # an editor may have removed the last newline
                line = b"\n" + line
        file.write(line)
        file.flush()
        os.fsync(file.fileno())


def _is_history_file(path: Path) -> bool:
    try:
        read_records(path)
    except InputError:
        return False
    return True
