"""Format the summary of the gateway's log."""

from collections.abc import Sequence

from rrlab.report.console import print_lines, print_table
from rrlab.report.formatting import TextTable, format_number
from rrlab.serve.log_summary import PathSummary

# Field of RequestSummary -> column header
COUNT_HEADERS = {
    "requests": "Requests",
    "ok": "Ok",
    "failed": "Failed",
    "rejected": "Rejected",
    "cancelled": "Cancelled",
    "deferred": "Deferred",
    "fallback": "Fallback",
}
TIME_HEADERS = {
    "latency_ms": "Mean ms",
    "p95_ms": "p95 ms",
    "ttft_p95_ms": "First token p95",
    "queue_ms": "Queue",
    "reload_ms": "Reload",
    "prefill_ms": "Prefill",
    "decode_ms": "Decode",
}


def build_summary_table(summaries: Sequence[PathSummary]) -> TextTable:
    """Return a table with a row of counts and times for each of `summaries`."""
    rows = []
    for path_summary in summaries:
        counts = [f"{getattr(path_summary.summary, name):,}" for name in COUNT_HEADERS]
        times = [format_number(getattr(path_summary.summary, name)) for name in TIME_HEADERS]
        rows.append([path_summary.path, path_summary.mode, *counts, *times])
    return TextTable(["Path", "Mode", *COUNT_HEADERS.values(), *TIME_HEADERS.values()], rows)


def print_log_summary(summaries: Sequence[PathSummary]) -> None:
    """Print the table of `summaries`, with a notice if any is simulated."""
    if any(path_summary.simulated for path_summary in summaries):
        print_lines("These figures are simulated.")
    print_table(build_summary_table(summaries))
