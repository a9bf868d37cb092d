"""Format the result of `rrlab verify` for the console and as HTML."""

from rrlab.deploy.rate_search import LatencyLimits, RateSearchResult
from rrlab.deploy.results import Side, VerificationResult
from rrlab.evaluate.ratios import ComparisonOutcome
from rrlab.report.console import print_lines, print_table
from rrlab.report.formatting import (
    TextTable,
    drop_blank_columns,
    format_number,
    format_percent,
    format_ratio,
    join_names,
)
from rrlab.report.html import render_tables_page
from rrlab.report.log_summary import build_summary_table
from rrlab.stats.intervals import MIN_GROUPS
from rrlab.stats.latency import GenerationSummary

OUTCOME_PHRASES = {
    ComparisonOutcome.WIN: "beats",
    ComparisonOutcome.TIE: "is not shown to differ from",
    ComparisonOutcome.LOSS: "loses to",
}
MIN_REPORTED_ERROR = 0.01
SUMMARY_HEADERS = ["Mean ms", "p95 ms", "First token p95", "Each token p95", "Failures"]


def print_verification(result: VerificationResult) -> None:
    """Print the conclusion and the latencies of both sides."""
    print_lines(_format_headline(result), *_format_details(result))
    print_table(_build_sides_table(result))


def render_verification_page(result: VerificationResult) -> str:
    """Return the HTML report, which also has the rate trials and the gateway's log."""
    tables = {"Both sides": _build_sides_table(result)}
    trials_table = _build_trials_table(result)
    if trials_table.rows:
        tables[f"Rates tried, against {_format_limits(result.limits)}"] = trials_table
    tables["The gateway's log, warm-ups and rate trials included"] = build_summary_table(result.gateway_log)
    return render_tables_page(_format_headline(result), _format_details(result), tables, note=result.note)


def format_prediction_error(relative_error: float) -> str:
    """Return a phrase such as "12% too high". `relative_error` is positive if the prediction was too high."""
    if abs(relative_error) < MIN_REPORTED_ERROR:
        return f"within {MIN_REPORTED_ERROR:.0%} of the measured gain"
    direction = "high" if relative_error > 0 else "low"
    return f"{abs(relative_error):.0%} too {direction}"


def _format_headline(result: VerificationResult) -> str:
    gain = result.measured_gain
    return (
        f"Under load {result.load_name}, the router {OUTCOME_PHRASES[gain.outcome]} "
        f"{result.prediction.best_static_mode} alone: "
        f"{format_ratio(gain.value, gain.interval)} on {result.request_count:,} unseen requests."
    )


def _format_details(result: VerificationResult) -> list[str]:
    prediction = result.prediction
    sentences = []
    if result.measured_gain.value is not None and result.measured_gain.interval is None:
        sentences.append(f"An interval needs {MIN_GROUPS} independent groups of requests, so replay more.")
    if result.prediction_error is not None:
        source = "A simulation from the traces" if prediction.is_simulated else "The traces"
        sentences.append(
            f"{source} predicted {format_ratio(prediction.gain.value, prediction.gain.interval)}, which is "
            f"{format_prediction_error(result.prediction_error)}."
        )
    if prediction.load_name != result.load_name:
        sentences.append(
            f"They lack this load and cannot simulate it, so the prediction is for load {prediction.load_name}."
        )
    elif prediction.ignores_sharing:
        sentences.append("They cannot simulate engines that share a GPU, so the prediction has each mode timed alone.")
    if result.non_resident_modes:
        sentences.append(
            f"{join_names(result.non_resident_modes)} did not start beside the others, so they were not co-resident."
        )
    if result.has_other_running_servers:
        sentences.append(
            f"The other modes' servers kept running, so {prediction.best_static_mode} did not have the whole device "
            "if they share one."
        )
    if not result.limits.has_limit:
        sentences.append("With --max-ttft-ms or --max-tpot-ms, it also finds each side's highest arrival rate.")
    return sentences


def _build_sides_table(result: VerificationResult) -> TextTable:
    rows = []
    for side, side_result in result.sides.items():
        highest_rate = _format_highest_rate(side_result.rate_search)
        rows.append([_format_side(result, side), *_format_summary(side_result.summary), highest_rate])
    return drop_blank_columns(TextTable(["Side", *SUMMARY_HEADERS, "Highest rate a second"], rows))


def _build_trials_table(result: VerificationResult) -> TextTable:
    rows = []
    for side, side_result in result.sides.items():
        if side_result.rate_search is None:
            continue
        for trial in sorted(side_result.rate_search.trials, key=lambda trial: trial.rate):
            outcome = "yes" if trial.meets_limits else "no"
            rows.append([_format_side(result, side), f"{trial.rate:.3g}", *_format_summary(trial.summary), outcome])
    return TextTable(["Side", "Rate", *SUMMARY_HEADERS, "Met"], rows)


def _format_side(result: VerificationResult, side: Side) -> str:
    if side is Side.ROUTED:
        return "The router, through the gateway"
    return f"{result.prediction.best_static_mode} alone"


def _format_summary(summary: GenerationSummary) -> list[str]:
    times_ms = (summary.latency_ms, summary.p95_ms, summary.ttft_p95_ms, summary.tpot_p95_ms)
    return [*map(format_number, times_ms), format_percent(summary.failure_rate)]


def _format_highest_rate(rate_search: RateSearchResult | None) -> str:
    if rate_search is None:
        return ""
    passing_rate, failing_rate = rate_search.bracket
    if passing_rate is None:
        return f"under {failing_rate:.3g}"
    if failing_rate is None:
        return f"at least {passing_rate:.3g}"
    return f"{passing_rate:.3g}"


def _format_limits(limits: LatencyLimits) -> str:
    phrases = []
    if limits.ttft_p95_ms:
        phrases.append(f"first token p95 {limits.ttft_p95_ms:,g} ms")
    if limits.tpot_p95_ms:
        phrases.append(f"each token p95 {limits.tpot_p95_ms:,g} ms")
    return " and ".join(phrases)
