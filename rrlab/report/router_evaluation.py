"""Format the results of `rrlab evaluate` and `rrlab compare`."""

from rrlab.evaluate.comparison import ModeTransition, RouterComparison, RouterEvaluation
from rrlab.report.console import print_lines, print_policy_table, print_section, print_table
from rrlab.report.formatting import (
    TextTable,
    format_labeled_ratio,
    format_number,
    format_percent,
    format_points,
    format_ratio,
    join_names,
)
from rrlab.report.policy_table import build_compact_policy_table, format_flagged_tasks
from rrlab.report.result_summary import ResultSummary
from rrlab.report.verdicts import describe_verdict

TRANSITION_HEADERS = ["From", "To", "Requests", "Change in ms", "Change in J", "Accuracy, points"]


def print_router_evaluation(name: str, evaluation: RouterEvaluation) -> None:
    """Print the metrics of the router `name`, its mode shares and the notes on its traces."""
    print_lines(_describe_speedup(evaluation), style="bold")
    print_policy_table({name: evaluation.metrics})
    print_lines("", *_describe_evaluation(evaluation))
    print_section("Notes", evaluation.notes)


def print_router_comparison(comparison: RouterComparison) -> None:
    """Print which requests change mode, both routers' metrics, and each distinct note."""
    print_lines(_describe_change(comparison))
    if comparison.transitions:
        print_table(_build_transition_table(comparison))
    print_policy_table({"old": comparison.old.metrics, "new": comparison.new.metrics})
    print_lines("", *_describe_verdicts(comparison))
    print_section("Notes", _list_notes(comparison))


def summarize_router_evaluation(evaluation: RouterEvaluation) -> ResultSummary:
    """Return what the result of `rrlab.evaluate_router` displays."""
    table = build_compact_policy_table({evaluation.name: evaluation.metrics})
    return ResultSummary(_describe_speedup(evaluation), [table], _describe_evaluation(evaluation), evaluation.notes)


def summarize_router_comparison(comparison: RouterComparison) -> ResultSummary:
    """Return what the result of `rrlab.compare` displays."""
    policy_table = build_compact_policy_table({"old": comparison.old.metrics, "new": comparison.new.metrics})
    tables = [_build_transition_table(comparison), policy_table]
    return ResultSummary(_describe_change(comparison), tables, _describe_verdicts(comparison), _list_notes(comparison))


def _describe_speedup(evaluation: RouterEvaluation) -> str:
    metrics = evaluation.metrics
    speedup = format_labeled_ratio(metrics.speedup.value, metrics.speedup.interval)
    headline = f"Speed-up over {evaluation.baseline_name}: {speedup}."
    if metrics.best_static != evaluation.baseline_name:
        gain = format_labeled_ratio(metrics.gain_vs_static.value, metrics.gain_vs_static.interval)
        headline += f" Over {metrics.best_static}: {gain}."
    return headline


def _describe_evaluation(evaluation: RouterEvaluation) -> list[str]:
    metrics = evaluation.metrics
    mode_shares = ", ".join(f"{mode} {format_percent(share)}" for mode, share in metrics.mode_share.items())
    lines = [
        f"Share of requests in each mode: {mode_shares}.",
        f"Mean of per-request speed-ups: {format_ratio(metrics.mean_speedup)}.",
        f"Best single mode: {metrics.best_static}.",
    ]
    if metrics.flagged_tasks:
        lines.append(f"Tasks over the quality limit: {join_names(format_flagged_tasks(metrics))}.")
    return [*lines, describe_verdict(metrics, evaluation.budget)]


def _describe_change(comparison: RouterComparison) -> str:
    moved_share = format_percent(comparison.moved_share)
    speedup = format_ratio(comparison.speedup.value, comparison.speedup.interval) or "unmeasured"
    return f"{moved_share} of requests move. The new router's speed-up over the old is {speedup}."


def _describe_verdicts(comparison: RouterComparison) -> list[str]:
    evaluations = {"Old": comparison.old, "New": comparison.new}
    return [f"{name}: {describe_verdict(entry.metrics, entry.budget)}" for name, entry in evaluations.items()]


def _list_notes(comparison: RouterComparison) -> list[str]:
    return list(dict.fromkeys(comparison.old.notes + comparison.new.notes))


def _build_transition_table(comparison: RouterComparison) -> TextTable:
    return TextTable(TRANSITION_HEADERS, [_format_transition(transition) for transition in comparison.transitions])


def _format_transition(transition: ModeTransition) -> list[str]:
    deltas = transition.deltas
    return [
        transition.old_mode,
        transition.new_mode,
        format_percent(transition.share),
        format_number(deltas.latency_delta_ms),
        format_number(deltas.energy_delta_j),
        format_points(deltas.score_delta_pp),
    ]
