"""Format the metrics of several policies as one table."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from rrlab.report.formatting import (
    TextTable,
    drop_blank_columns,
    format_number,
    format_percent,
    format_points,
    format_ratio,
    format_share,
)
from rrlab.report.table_layout import fits_width

if TYPE_CHECKING:  # The console imports this module, and must not load the numerical libraries.
    from rrlab.evaluate.metrics import PolicyMetrics

SPEEDUP_HEADER = "Speed-up"
GAIN_HEADER = "Against best single mode"
SIMILARITY_HEADER = "Similarity"
DECIDING_LIMIT_HEADER = "Decided by"
COVERAGE_HEADER = "Coverage"
# The verdict and its reason come first, so that they stay together if the table continues in a second part.
QUALITY_HEADERS = ("Quality", DECIDING_LIMIT_HEADER, "Accuracy, points", "Disagreement", SIMILARITY_HEADER)
LIMIT_NAMES = {"max_drop": "accuracy", "max_disagreement": "disagreement", "min_similarity": "similarity"}


def build_policy_table(
    metrics: Mapping[str, PolicyMetrics],
    *,
    interval_headers: Collection[str] = (SPEEDUP_HEADER, GAIN_HEADER),
    hidden_headers: Collection[str] = (),
) -> TextTable:
    """Build one row for each policy in `metrics`, without `hidden_headers`, unmeasured columns and full coverage.

    The ratios under `interval_headers` are shown with their intervals.
    """
    cells_by_policy = [
        _format_cells(name, policy_metrics, interval_headers) for name, policy_metrics in metrics.items()
    ]
    if not cells_by_policy:
        return TextTable([], [])
    if all(policy_metrics.coverage == 1 for policy_metrics in metrics.values()):
        hidden_headers = [*hidden_headers, COVERAGE_HEADER]
    headers = [header for header in cells_by_policy[0] if header not in hidden_headers]
    rows = [[cells[header] for header in headers] for cells in cells_by_policy]
    return drop_blank_columns(TextTable(headers, rows))


def build_compact_policy_table(metrics: Mapping[str, PolicyMetrics]) -> TextTable:
    """Build the table that a Python result displays, which has no intervals and fits the width of a notebook."""
    return build_policy_table(metrics, interval_headers=(), hidden_headers=[SIMILARITY_HEADER])


def build_console_policy_tables(
    metrics: Mapping[str, PolicyMetrics], width: int, highlighted_row: str | None
) -> list[TextTable]:
    """Build one table if it fits `width`, else one for speed, with the intervals that fit, and one for quality."""
    full_table = build_policy_table(metrics)
    if fits_width(full_table, width, highlighted_row):
        return [full_table]
    name_header = full_table.headers[0]
    speed_headers = [header for header in full_table.headers if header not in QUALITY_HEADERS]
    speed_table = _select_columns(full_table, speed_headers)
    for interval_headers in ([SPEEDUP_HEADER], []):
        if not fits_width(speed_table, width, highlighted_row):
            speed_table = _select_columns(build_policy_table(metrics, interval_headers=interval_headers), speed_headers)
    quality_headers = [header for header in QUALITY_HEADERS if header in full_table.headers]
    if "Disagreement" in quality_headers and not any(map(_is_similarity_tested, metrics.values())):
        quality_headers = [header for header in quality_headers if header != SIMILARITY_HEADER]
    return [speed_table, _select_columns(full_table, [name_header, *quality_headers])]


def format_flagged_tasks(metrics: PolicyMetrics) -> list[str]:
    """Format each task that is over the quality limit, with its change in score if it has one."""
    deltas_pp = metrics.score_delta_by_task_pp or {}
    return [
        f"{task} ({format_points(deltas_pp[task])})" if task in deltas_pp else task for task in metrics.flagged_tasks
    ]


def _select_columns(table: TextTable, headers: list[str]) -> TextTable:
    indices = [table.headers.index(header) for header in headers]
    return TextTable(headers, [[row[index] for index in indices] for row in table.rows])


def _is_similarity_tested(metrics: PolicyMetrics) -> bool:
    return metrics.quality.similarity_bound is not None or metrics.quality.deciding_limit == "min_similarity"


def _format_deciding_limit(metrics: PolicyMetrics) -> str:
    result = metrics.quality
    if result.failed_check:
        return f"{result.failed_check.replace('_', ' ')} check"
    if result.is_untested:
        return "no fresh test"
    return LIMIT_NAMES.get(result.deciding_limit or "", "")


def _format_cells(name: str, metrics: PolicyMetrics, interval_headers: Collection[str]) -> dict[str, str]:
    speedup = metrics.speedup
    gain = metrics.gain_vs_static
    return {
        "Policy": name,
        "Mean ms": format_number(metrics.latency_ms),
        "p95 ms": format_number(metrics.p95_ms),
        SPEEDUP_HEADER: format_ratio(speedup.value, speedup.interval if SPEEDUP_HEADER in interval_headers else None),
        GAIN_HEADER: format_ratio(gain.value, gain.interval if GAIN_HEADER in interval_headers else None),
        "Energy": format_ratio(metrics.energy_ratio),
        "Accuracy, points": format_points(metrics.score_delta_pp),
        "Disagreement": format_share(metrics.disagreement),
        SIMILARITY_HEADER: "" if metrics.similarity is None else f"{metrics.similarity:.2f}",
        "Quality": metrics.quality.quality.value,
        DECIDING_LIMIT_HEADER: _format_deciding_limit(metrics),
        "Decision µs": format_number(metrics.decision_cost.overhead_us or None),
        COVERAGE_HEADER: format_percent(metrics.coverage),
    }
