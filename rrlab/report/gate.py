"""Format a decision of the gate for the console and as the worksheet."""

from collections.abc import Callable, Sequence
from dataclasses import fields

from rrlab.gate.records import (
    CandidateResult,
    CheckName,
    CheckStatus,
    DecisionReason,
    GateCandidates,
    GateSnapshot,
    GateStatus,
)
from rrlab.report.console import print_lines, print_table
from rrlab.report.formatting import TextTable, format_number, format_percent, join_names
from rrlab.report.html import render_tables_page
from rrlab.report.log_summary import build_summary_table
from rrlab.serve.log_summary import PathSummary


def _format_boolean(value: object) -> str:
    return "yes" if value else "no"


# Check -> its title, and the formatter of its value and limit
CHECK_FORMATS: dict[CheckName, tuple[str, Callable[[float], str]]] = {
    "p95_ms": ("Warm p95 latency, ms", format_number),
    "error_rate": ("Warm error rate", "{:.1%}".format),
    "vram_overflow": ("VRAM overflow", _format_boolean),
    "cpu_spill": ("Spill to the CPU", _format_boolean),
    "cold_switch_s": ("Cold switch, s", format_number),
    "preload_shortfall": ("A preloaded mode does not fit", _format_boolean),
}
CHECK_HEADERS = ["Limit on", "Measured", "Allowed", "Verdict"]
# Field of CandidateCosts -> row title
COST_TITLES = {
    "requests_per_hour": "Requests an hour",
    "workers": "Workers",
    "hardware": "Hardware",
    "power": "Power",
    "host_and_storage": "Host and storage",
    "software": "Software",
    "labour": "Labour",
    "failed_requests": "Failed requests",
    "total": "Total for the hour",
    "per_success": "For each successful request",
}
VERDICT_PHRASES: dict[CheckStatus, str] = {
    "pass": "passes",
    "fail": "fails a limit",
    "unevaluated": "is not shown to pass",
}
REASON_SENTENCES: dict[DecisionReason, str] = {
    "primary_not_passing": "The primary candidate does not pass, so the fallback is used.",
    "only_primary_passes": "Only the primary candidate passes, so cost does not enter.",
    "costs_blank": "Both pass. A cost is blank, so they are not compared on it, and the primary candidate stands.",
    "cost_tie": "Both pass at the same cost, so the lower p95 latency decides.",
    "cheaper": "Both pass, and this one costs less for each successful request.",
}


def print_decision(status: GateStatus) -> None:
    """Print the decision and each candidate's checks."""
    print_lines(*_describe_decision(status))
    for role, candidate in status.record.candidates.by_role.items():
        print_lines("", _format_candidate(role, candidate), style="bold")
        print_table(TextTable(CHECK_HEADERS, _build_check_rows(candidate)))


def render_worksheet(statuses: Sequence[GateStatus], note: str | None) -> str:
    """Return the HTML page of the last of `statuses`, with a table of all of them and the experiment's `note`."""
    latest = statuses[-1]
    candidates = latest.record.candidates
    tables = {
        "Limits": _build_check_table(candidates),
        "Costs, as stated, beside the warm run": _build_cost_table(candidates),
        "Cold and warm runs": _build_pass_table(candidates),
        "Decisions": _build_history_table(statuses),
    }
    headline, *sentences = _describe_decision(latest)
    return render_tables_page(headline, sentences, tables, note=note)


def _describe_decision(status: GateStatus) -> list[str]:
    decision = status.record.decision
    candidates = status.record.candidates.by_role
    sentences = []
    if status.stale_parts:
        changed_parts = join_names(status.stale_parts, max_count=len(fields(GateSnapshot)))
        sentences.append(f"This decision is stale: run the gate again. Changed since: {changed_parts}.")
    sentences.append(f"Use {decision.choice}, which {VERDICT_PHRASES[candidates[decision.role].verdict]}.")
    sentences.append(REASON_SENTENCES[decision.reason])
    if decision.fallback:
        phrase = "passes" if decision.fallback_passing else "does not pass"
        sentences.append(f"Its fallback is {decision.fallback}, which {phrase}.")
    for candidate in candidates.values():
        sentences += _describe_failures(candidate)
    return sentences


def _describe_failures(candidate: CandidateResult) -> list[str]:
    sentences = []
    if candidate.readings.error:
        sentences.append(f"{candidate.mode} served nothing: {candidate.readings.error}")
    cold_switch_check = candidate.checks.get("cold_switch_s")
    if cold_switch_check and cold_switch_check.verdict == "fail":
        sentences.append(
            f"{candidate.mode} exceeds its cold-switch limit. To keep it, set `preload` and run the gate again."
        )
    return sentences


def _format_candidate(role: str, candidate: CandidateResult) -> str:
    return f"{candidate.mode} ({role}, {candidate.device.upper()})"


def _build_check_rows(candidate: CandidateResult) -> list[list[str]]:
    rows = []
    for name, check in candidate.checks.items():
        title, format_value = CHECK_FORMATS[name]
        value = "" if check.value is None else format_value(check.value)
        limit = "" if check.limit is None else format_value(check.limit)
        rows.append([title, value, limit, check.verdict])
    return rows


def _build_check_table(candidates: GateCandidates) -> TextTable:
    rows = []
    for role, candidate in candidates.by_role.items():
        rows += [[_format_candidate(role, candidate), *row] for row in _build_check_rows(candidate)]
    return TextTable(["Candidate", *CHECK_HEADERS], rows)


def _format_amount(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _format_cost_column(candidate: CandidateResult) -> dict[str, str]:
    """Return the candidate's cells of the cost table, by row title."""
    cells = {title: _format_amount(getattr(candidate.costs, name)) for name, title in COST_TITLES.items()}
    measurements = candidate.readings
    warm = measurements.warm
    cells["Peak memory, MB"] = format_number(measurements.peak_mb)
    cells["Headroom, MB"] = format_number(measurements.headroom_mb)
    cells["Mean queue wait, ms"] = format_number(warm.queue_ms if warm else None)
    cells["p95 latency, ms"] = format_number(warm.p95_ms if warm else None)
    cells["Error rate"] = format_percent(candidate.checks["error_rate"].value)
    return cells


def _build_cost_table(candidates: GateCandidates) -> TextTable:
    primary_cells = _format_cost_column(candidates.primary)
    fallback_cells = _format_cost_column(candidates.fallback)
    rows = [[title, primary_cells[title], fallback_cells[title]] for title in primary_cells]
    return TextTable(["Item", candidates.primary.mode, candidates.fallback.mode], rows)


def _build_pass_table(candidates: GateCandidates) -> TextTable:
    summaries = []
    for candidate in candidates.by_role.values():
        if candidate.readings.cold:
            summaries.append(PathSummary("cold", candidate.mode, candidate.readings.cold))
        if candidate.readings.warm:
            summaries.append(PathSummary("warm", candidate.mode, candidate.readings.warm))
    return build_summary_table(summaries)


def _build_history_table(statuses: Sequence[GateStatus]) -> TextTable:
    rows = []
    for status in reversed(statuses):
        record = status.record
        decision = record.decision
        passing = _format_boolean(decision.passing)
        staleness = f"stale: {', '.join(status.stale_parts)}" if status.stale_parts else "unchanged"
        rows.append([record.time, decision.choice, passing, decision.fallback or "", staleness, record.logs])
    return TextTable(["When", "Choice", "Passing", "Fallback", "Configuration", "Raw logs"], rows)
