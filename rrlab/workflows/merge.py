"""`rrlab merge`."""

from collections.abc import Sequence
from pathlib import Path

from rrlab.collect.journal_file import get_journal_path
from rrlab.collect.merging import merge_traces
from rrlab.collect.outputs import check_metadata_output
from rrlab.collect.table_summary import TableSummary, summarize_table
from rrlab.storage.protection import check_output
from rrlab.traces.column_mapping import MappingOption, parse_table_options
from rrlab.traces.io import get_table_format, read_traces, write_traces
from rrlab.traces.metadata import get_metadata_path, write_metadata


def merge_tables(
    tables: Sequence[Path],
    out: Path,
    *,
    columns: MappingOption = None,
    rename_modes: MappingOption = None,
    rename_tasks: MappingOption = None,
    force: bool = False,
) -> TableSummary:
    """Write the trace tables `tables`, and their metadata, as the one table `out`.

    `columns`, `rename_modes` and `rename_tasks` are as for `read_traces`. Every table needs the headers in `columns`,
    and some table needs each renamed mode or task.

    Raises:
        StorageError: `out` or its metadata file is an input, or would replace a file without `force`.
        InputError: A file is malformed, two rows have the same key, or one mode name has two configurations.
    """
    inputs = []
    for table in tables:
        inputs += [table, get_metadata_path(table), get_journal_path(table)]
    check_output(out, inputs=inputs, force=force)
    check_metadata_output(out, inputs, force)
    get_table_format(out)

    merged = merge_traces(
        tables, parse_table_options(columns=columns, rename_modes=rename_modes, rename_tasks=rename_tasks)
    )
    write_traces(merged.table, out)
    # An existing metadata file describes another table, so it is replaced even if the inputs have no metadata.
    if merged.metadata.starts or get_metadata_path(out).exists():
        write_metadata(merged.metadata, out, sort_keys=True)
    return summarize_table(out, read_traces(out), [str(shard) for shard in merged.missing_shards])
