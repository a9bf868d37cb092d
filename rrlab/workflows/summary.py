"""The `summary` command: summarize the gateway's log."""

from rrlab.serve.log_summary import PathSummary, summarize_log
from rrlab.storage.readers import PathLike
from rrlab.traces.column_mapping import MappingOption
from rrlab.traces.io import read_traces


def summarize_log_file(log_path: PathLike, columns: MappingOption = None) -> list[PathSummary]:
    """Return a summary for each path and mode in the log. Raise an InputError if it is not a trace table."""
    return summarize_log(read_traces(log_path, columns or {}))
