"""The counts that a command reports after it has written a trace table."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from rrlab.collect.journal_file import has_journal
from rrlab.traces.metadata import get_metadata_path, is_metadata_file, read_metadata
from rrlab.traces.metadata_checks import describe_launch_failures


@dataclass(frozen=True)
class TableSummary:
    """The size of a trace table.

    Attributes:
        missing_shards: The shards that a merge did not receive, as "I/N".
        launch_failures: A sentence for each mode that could not be launched.
    """

    path: Path
    request_count: int
    row_count: int
    failure_count: int
    has_journal: bool
    missing_shards: tuple[str, ...] = ()
    launch_failures: tuple[str, ...] = ()


def summarize_table(path: Path, table: pd.DataFrame, missing_shards: Sequence[str] = ()) -> TableSummary:
    """Count the requests, rows and failed rows of `table`, which is stored at `path`."""
    failure_count = 0
    if "status" in table:
        failure_count = int(table["status"].fillna("ok").ne("ok").sum())
    launch_failures = describe_launch_failures(read_metadata(path)) if is_metadata_file(get_metadata_path(path)) else []
    return TableSummary(
        path=path,
        request_count=table["request_id"].nunique(),
        row_count=len(table),
        failure_count=failure_count,
        has_journal=has_journal(path),
        missing_shards=tuple(missing_shards),
        launch_failures=tuple(launch_failures),
    )
