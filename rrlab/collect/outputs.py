"""Overwrite protection for a trace table and the files beside it."""

from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from rrlab.errors import StorageError
from rrlab.storage.atomic import atomic_write
from rrlab.storage.hashing import hash_file
from rrlab.storage.protection import check_output
from rrlab.traces.io import write_traces
from rrlab.traces.metadata import CollectionMetadata, get_metadata_path, is_metadata_file, write_metadata
from rrlab.workloads.scorers import SCORER_VERSION


def check_metadata_output(traces: Path, inputs: Sequence[Path], force: bool | None) -> None:
    """Raise a StorageError if the metadata file of `traces` is an input, or is an unrelated file and not forced."""
    check_output(get_metadata_path(traces), inputs=inputs, is_own=is_metadata_file, force=force)


def check_resumable_table(traces: Path, inputs: Sequence[Path]) -> None:
    """Raise a StorageError if `traces` is an input or unwritable. Its ownership is checked once its journal is read."""
    check_output(traces, inputs=inputs, is_own=lambda _: True)


def check_table_unedited(traces: Path, is_unedited_table: Callable[[Path], bool], force: bool | None) -> None:
    """Raise a StorageError if `traces` exists and fails `is_unedited_table`, unless `force` is set."""
    if not traces.exists():
        return
    try:
        check_output(traces, is_own=is_unedited_table, force=force)
    except StorageError as error:
        raise StorageError(f"{error}. If it was edited, move it aside to resume from the journal") from error


def write_scored_metadata(metadata: CollectionMetadata, traces: Path) -> None:
    """Write `metadata` for the table `traces`, which the current scorers have scored."""
    write_metadata(metadata.model_copy(update={"scorer_version": SCORER_VERSION}), traces)


def write_recorded_table(table: pd.DataFrame, traces: Path, record_digest: Callable[[str], None]) -> None:
    """Write `table` to `traces`, calling `record_digest` before the file is replaced.

    In that order, an interruption never leaves a table that its journal does not recognise.
    """
    with atomic_write(traces) as temporary_path:
        write_traces(table, temporary_path)
        record_digest(hash_file(temporary_path))
