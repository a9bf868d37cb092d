"""The console summary of a written trace table."""

from rrlab.collect.table_summary import TableSummary


def format_table_summary(summary: TableSummary) -> list[str]:
    """Return a line with the table's counts, then those on dropped modes and missing shards."""
    counts = f"{summary.path}: {summary.request_count:,} requests in {summary.row_count:,} rows"
    if summary.failure_count:
        counts += f", {summary.failure_count:,} of them failures"
        if summary.has_journal:
            counts += "; the journal has each one's error"
    lines = [counts, *summary.launch_failures]
    if summary.missing_shards:
        lines.append(f"These shards were not given: {', '.join(summary.missing_shards)}.")
    return lines
