"""Word the result of tuning, and print it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rrlab.evaluate.ratios import MIN_REPORTED_GAIN, ComparisonOutcome
from rrlab.quality.budget import QualityBudget
from rrlab.quality.result import QualityStatus
from rrlab.report.console import get_console_width, print_lines, print_section, print_table
from rrlab.report.formatting import (
    TextTable,
    drop_blank_columns,
    format_labeled_ratio,
    format_number,
    format_percent,
    format_points,
    format_ratio,
    format_share,
    join_names,
    join_sentences,
)
from rrlab.report.result_summary import ResultSummary
from rrlab.report.verdicts import describe_shortfall
from rrlab.routers.conditions import describe_conditions
from rrlab.stats.intervals import MIN_GROUPS
from rrlab.tuning.changes import METRIC_DEFINITIONS, MetricChange
from rrlab.tuning.constraints import list_fixed_conditions, list_parameters
from rrlab.tuning.crossover import NEGLIGIBLE_COST_SHARE, ThresholdReason
from rrlab.tuning.objective_units import ObjectiveMetric
from rrlab.tuning.results import (
    DeployedGain,
    FrontTable,
    LearnerTuningResult,
    RuleTuningResult,
    ThresholdResult,
    TuningComparison,
    TuningResult,
)

SPARKLINE_BLOCKS = "▁▂▃▄▅▆▇█"
MAX_SPARKLINE_LENGTH = 20
MIN_WIDTH_FOR_SPARKLINES = 110
REGRESSION_MARK = "worse"


def format_similarity(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


class MetricFormat(NamedTuple):
    name: str  # as it reads inside a sentence
    unit: str
    format_value: Callable[[float | None], str]


METRIC_FORMATS = {
    "latency_ms": MetricFormat("mean latency", "ms", format_number),
    "p95_ms": MetricFormat("p95 latency", "ms", format_number),
    "ttft_p95_ms": MetricFormat("p95 first-token time", "ms", format_number),
    "tpot_p95_ms": MetricFormat("p95 time per token", "ms", format_number),
    "energy_j": MetricFormat("mean energy", "J", format_number),
    "score_delta_pp": MetricFormat("accuracy against baseline", "points", format_points),
    "disagreement": MetricFormat("token disagreement", "", format_share),
    "similarity": MetricFormat("similarity", "", format_similarity),
    "failure_rate": MetricFormat("failure rate", "", format_share),
    "coverage": MetricFormat("share of requests timed", "", format_share),
}
OUTCOME_TEXTS = {
    ComparisonOutcome.WIN: "a clear gain",
    ComparisonOutcome.TIE: "within the noise",
    ComparisonOutcome.LOSS: "a clear loss",
}


def print_tuning_result(result: TuningResult) -> None:
    """Print each tuned router before and after, what changed in it, the Pareto front and the notes."""
    for index, tuned in enumerate(result.tuned_routers):
        if index:
            print()
        print_lines(*describe_comparison(tuned, result.test_request_count), style="bold")
        print_table(build_comparison_table(tuned.comparison))
        print_table(build_parameter_table(tuned))
        if isinstance(tuned, RuleTuningResult) and tuned.thresholds:
            has_sparklines = get_console_width() >= MIN_WIDTH_FOR_SPARKLINES
            print_table(_build_sensitivity_table(tuned.thresholds, has_sparklines))
    if result.front:
        print_table(build_front_table(result.front))
    print_section("Notes", result.notes)


def build_tuning_summary(result: TuningResult) -> ResultSummary:
    """Return what the result displays in Python."""
    tables = []
    sentences = []
    for tuned in result.tuned_routers:
        comparison_table = build_comparison_table(tuned.comparison)
        tables.append(comparison_table._replace(headers=[tuned.name, *comparison_table.headers[1:]]))
        tables.append(build_parameter_table(tuned))
        sentences += describe_comparison(tuned, result.test_request_count)
    tables.append(build_front_table(result.front))
    return ResultSummary(" ".join(sentences), tables, notes=result.notes)


def format_metric_label(metric: str, load: str | None = None) -> str:
    """Return a label such as "mean latency, ms"."""
    label = _format_metric_name(metric, load)
    unit = METRIC_FORMATS[metric].unit
    return f"{label}, {unit}" if unit else label


def format_objective_label(objective: ObjectiveMetric) -> str:
    return "weighted cost, baseline = 1" if objective is ObjectiveMetric.WEIGHTED else format_metric_label(objective)


def format_threshold_value(value: float | None) -> str:
    return "" if value is None else f"{value:.12g}"


def describe_comparison(tuned: RuleTuningResult | LearnerTuningResult, test_request_count: int) -> list[str]:
    """Return sentences on the objective, on whatever got worse, and on quality."""
    comparison = tuned.comparison
    gain = comparison.gain
    objective_metrics = [comparison.objective.value]
    ratio_name = "Before / after"
    if comparison.objective is ObjectiveMetric.WEIGHTED:
        objective_metrics = [ObjectiveMetric.LATENCY.value, ObjectiveMetric.ENERGY.value]
        ratio_name = "In weighted cost, before / after"
    objective_phrases = [
        f"{METRIC_FORMATS[change.metric].name} goes {_describe_values(change)}"
        for change in comparison.changes
        if change.metric in objective_metrics and change.load is None
    ]
    regressions = _list_regressions(comparison)
    outcome = OUTCOME_TEXTS[gain.outcome]
    if gain.value is not None and gain.interval is None:
        outcome = f"not tested, since an interval needs {MIN_GROUPS} independent groups of held-out requests"
    elif regressions and gain.outcome is ComparisonOutcome.WIN:
        outcome = "a trade-off"
    elif gain.outcome is ComparisonOutcome.WIN and (gain.value or 0) < MIN_REPORTED_GAIN:
        outcome = f"a gain of under {MIN_REPORTED_GAIN - 1:.0%}"
    sentences = [
        f"{tuned.name}: on {test_request_count:,} held-out requests, "
        f"{join_names(objective_phrases) or 'the objective is unmeasured'}.",
        f"{ratio_name} is {format_labeled_ratio(gain.value, gain.interval)}: {outcome}.",
    ]
    if any(metrics.coverage is not None and metrics.coverage < 1 for metrics in (comparison.before, comparison.after)):
        sentences.append("That ratio covers only the requests that were timed both in the old mode and in the new.")
    if regressions:
        sentences.append(f"Worse after tuning: {'; '.join(regressions)}.")
    return [*sentences, _describe_quality(comparison)]


def describe_threshold(threshold: ThresholdResult) -> str:
    """Return how a threshold moved, and why it has its tuned value."""
    curves = threshold.cost_curves
    before = format_threshold_value(threshold.sensitivity.before)
    after = format_threshold_value(threshold.sensitivity.after)
    movement = f"It stays at {after}" if before == after else f"It moves from {before} to {after}"
    mode = curves.rule_mode
    fallback = curves.fallback_modes[0] if len(curves.fallback_modes) == 1 else "the later rules"
    crossover = format_threshold_value(curves.crossover)
    direction = "up to" if threshold.sensitivity.side == "max" else "from"
    crossover_text = f"{mode} is cheaper than {fallback} {direction} about {crossover}"
    reasons = {
        ThresholdReason.FROZEN: "it is frozen",
        ThresholdReason.NO_EFFECT: "no request's mode depends on it",
        ThresholdReason.CROSSOVER: crossover_text,
        ThresholdReason.ALWAYS_CHEAPER: f"no split is cheaper than {mode} for all of these requests",
        ThresholdReason.NEVER_CHEAPER: f"no split is cheaper than {fallback} for all of these requests",
        ThresholdReason.BOUND: "the cheapest value is outside your bound",
        ThresholdReason.SHARED_GPU: "it was chosen by simulating the engines on one GPU, which these curves ignore",
        ThresholdReason.CONSTRAINED: "another value is cheaper, but quality, failures and limits count too",
    }
    text = f"{movement}: {reasons[curves.reason]}."
    if crossover and curves.reason is not ThresholdReason.CROSSOVER:
        text += f" On cost alone, {crossover_text}."
    elif crossover and crossover != after:
        text += f" The costs at {after} and at {crossover} are within {NEGLIGIBLE_COST_SHARE:.0%}."
    return text


def build_comparison_table(comparison: TuningComparison) -> TextTable:
    """Return every measured metric before and after, with a mark on each regression."""
    rows = []
    for change in comparison.changes:
        format_value = METRIC_FORMATS[change.metric].format_value
        values = [format_value(change.before), format_value(change.after), _format_change(change)]
        rows.append([format_metric_label(change.metric, change.load), *values, _mark_regression(change.is_regression)])
    metrics = (comparison.before, comparison.after)
    if comparison.after.meets_limits is not None:
        limit_texts = ["met" if entry.meets_limits else "missed" for entry in metrics]
        rows.append(["latency limits", *limit_texts, "", _mark_regression(comparison.breaks_latency_limit)])
    verdicts = [entry.quality.quality.value for entry in metrics]
    rows.append(["quality verdict", *verdicts, "", _mark_regression(comparison.loses_certificate)])
    return drop_blank_columns(TextTable(["Metric", "Before", "After", "Change", ""], rows))


def build_parameter_table(tuned: RuleTuningResult | LearnerTuningResult) -> TextTable:
    """Return each hyperparameter's tuned value, or each threshold and mode before and after."""
    if isinstance(tuned, LearnerTuningResult):
        values = [[name, f"{value:.4g}"] for name, value in tuned.hyperparameters.items()]
        return TextTable(["Hyperparameter", "Value"], values)
    fixed_conditions = list_fixed_conditions(tuned.initial_table)
    rows = []
    for name, parameter in list_parameters(tuned.initial_table).items():
        before, after = (
            table.rules_with_default[parameter].mode
            if isinstance(parameter, int)
            else format_threshold_value(parameter.get_value(table))
            for table in (tuned.initial_table, tuned.tuned_table)
        )
        conditions = fixed_conditions[parameter] if isinstance(parameter, int) else {}
        condition_text = describe_conditions(conditions) if conditions else ""
        rows.append([name, before, "unchanged" if after == before else after, condition_text])
    return drop_blank_columns(TextTable(["Parameter", "Before", "After", "Only if"], rows))


def build_front_table(front: Sequence[FrontTable]) -> TextTable:
    """Return the figures of each rule table on the Pareto front."""
    headers = {
        "latency_ms": "Mean ms",
        "p95_ms": "p95 ms",
        "energy_j": "Mean J",
        "score_delta_pp": "Accuracy, points",
        "disagreement": "Disagreement",
        "similarity": "Similarity",
    }
    rows = []
    for table in front:
        values = [METRIC_FORMATS[metric].format_value(getattr(table.metrics, metric)) for metric in headers]
        rows.append([table.file_name, *values, table.metrics.quality.quality.value])
    return drop_blank_columns(TextTable(["Rule table", *headers.values(), "Quality"], rows))


def describe_deployed_gains(result: RuleTuningResult, gains: Sequence[DeployedGain] | None) -> list[str]:
    """Return notes on the tuned table with its engines on one GPU. `gains` is None if that cannot be predicted."""
    if gains is None:
        return [
            "Each mode was timed alone, and these traces cannot predict the rule table on a busy GPU, where its "
            'engines slow each other. To route only on an idle one, add a first rule for {"concurrency": {"min": 2}}.'
        ]
    phrases = [
        f"{format_ratio(gain.gain_vs_static) or 'an unknown gain'} over {gain.best_static} at load {gain.load}"
        + (" (simulated)" if gain.simulated else "")
        for gain in gains
    ]
    notes = [f"With its engines on one GPU, the tuned rule table gives {join_names(phrases)}."] if phrases else []
    if result.withheld_table is not None:
        rules = zip(result.withheld_table.rules, result.tuned_table.rules, strict=True)
        conditions = [describe_conditions(rule.when) for rule, tuned_rule in rules if rule != tuned_rule]
        notes.append(
            f"On one GPU it would be faster with {join_names(conditions)}, simulated. The certificate does not cover "
            "that; give --allow-unproven, and test the result on new requests with rrlab evaluate."
        )
    return notes


def describe_tuned_table(result: RuleTuningResult, budget: QualityBudget) -> list[str]:
    """Return notes on a missing certificate, on a table that uses one mode, and on thresholds without effect."""
    notes = []
    metrics = result.comparison.after
    if metrics.quality.quality in (QualityStatus.UNPROVEN, QualityStatus.VIOLATED):
        refusal = "The tuned rule table is not certified, so export and serve need --allow-unproven."
        notes.append(join_sentences(refusal, describe_shortfall(metrics, budget)))
    used_modes = [mode for mode, share in metrics.mode_share.items() if share]
    if len(used_modes) == 1:
        notes.append(f"Every held-out request goes to {used_modes[0]}, so that mode alone does as well on them.")
    ineffective_names = [
        threshold.name for threshold in result.thresholds if threshold.cost_curves.reason is ThresholdReason.NO_EFFECT
    ]
    if ineffective_names:
        notes.append(f"No request's mode depends on {join_names(ineffective_names)}, so any value does as well.")
    return notes


def format_untested_rules(result: RuleTuningResult) -> str:
    """Return a note on the rules that no request matches."""
    numbers = ", ".join(str(number) for number in result.untested_rule_numbers)
    note = f"Left as written and untested, since no request matches: rule {numbers}."
    if result.has_untested_lossy_rule:
        note += " That uses a lossy mode, so the rule table's quality is unmeasured."
    return note


def _format_metric_name(metric: str, load: str | None) -> str:
    name = METRIC_FORMATS[metric].name
    return name if load is None else f"{name} at load {load}"


def _mark_regression(is_regression: bool) -> str:
    return REGRESSION_MARK if is_regression else ""


def _format_change(change: MetricChange) -> str:
    if change.change is None:
        return ""
    if METRIC_DEFINITIONS[change.metric].is_relative:
        return f"{change.change:+z.1%}"
    text = METRIC_FORMATS[change.metric].format_value(change.change)
    return text if text.startswith(("+", "-")) else f"+{text}"


def _describe_values(change: MetricChange) -> str:
    _, unit, format_value = METRIC_FORMATS[change.metric]
    values = f"from {format_value(change.before) or 'none'} to {format_value(change.after) or 'none'}"
    return f"{values} {unit}" if unit else values


def _list_regressions(comparison: TuningComparison) -> list[str]:
    regressions = []
    for change in comparison.changes:
        if change.is_regression:
            name = _format_metric_name(change.metric, change.load)
            regressions.append(f"{name} {_describe_values(change)} ({_format_change(change)})")
    if comparison.breaks_latency_limit:
        regressions.append("a latency limit is missed")
    if comparison.loses_certificate:
        regressions.append("quality is no longer certified")
    return regressions


def _describe_quality(comparison: TuningComparison) -> str:
    before = comparison.before
    after = comparison.after
    initial_quality = str(before.quality.quality)
    if comparison.was_over_budget:
        initial_quality += " and over the quality limit,"
    text = f"Quality was {initial_quality} and is now {after.quality.quality}."
    if (
        comparison.gain.outcome is ComparisonOutcome.LOSS
        and after.quality.is_certified
        and not before.quality.is_certified
    ):
        text += " The search prefers what it can certify; give --allow-unproven to accept a faster, unproven one."
    if after.quality.quality is QualityStatus.UNMEASURED:
        share_changes = [
            f"{mode} from {format_percent(before.mode_share.get(mode, 0))} to {format_percent(share)}"
            for mode, share in after.mode_share.items()
        ]
        text += (
            f" It may cost any accuracy, with requests going to {join_names(share_changes)}. Add scores or token "
            "disagreement to the traces, or name the lossless modes with --lossless; "
            "export and serve refuse it as it is."
        )
    return text


def _format_sparkline(costs: Sequence[float]) -> str:
    min_cost = min(costs)
    cost_range = (max(costs) - min_cost) or 1
    stride = 1 + len(costs) // MAX_SPARKLINE_LENGTH
    levels = [round((len(SPARKLINE_BLOCKS) - 1) * (cost - min_cost) / cost_range) for cost in costs[::stride]]
    return "".join(SPARKLINE_BLOCKS[level] for level in levels)


def _build_sensitivity_table(thresholds: Sequence[ThresholdResult], has_sparklines: bool) -> TextTable:
    rows = []
    for threshold in thresholds:
        row = [threshold.name, format_threshold_value(threshold.cost_curves.crossover) or "none", "", "", ""]
        summary = threshold.sensitivity.summarize_objective()
        if summary is not None:
            row[2] = " to ".join(map(format_threshold_value, summary.near_best_range))
            row[3] = f"+{summary.max_increase:.1%}"
            if has_sparklines:
                row[4] = _format_sparkline(list(threshold.sensitivity.objective_by_value.values()))
        rows.append(row)
    return TextTable(["Threshold", "Crossover", "Within 1% of best", "Worst cost", "Cost as it rises"], rows)
