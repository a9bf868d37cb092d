"""Turn the findings of a run into sentences, for the console, the HTML report and results.json."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rrlab.collect.outcome import CollectionOutcome
from rrlab.deploy.plan import DeploymentPlan, Placement
from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.findings import RunFindings
from rrlab.evaluate.findings_caveats import CaveatFindings, HeldOutFinding
from rrlab.evaluate.findings_failures import FailureRegionFinding
from rrlab.evaluate.findings_resources import MemoryFinding, ResourceFindings
from rrlab.evaluate.findings_speed import RoutingConclusion, RoutingFinding, SpeedFindings
from rrlab.report import deployment_summary
from rrlab.report.collection_outcome import describe_exhausted_modes, list_collection_alerts
from rrlab.report.console import print_lines, print_policy_table, print_section, print_table
from rrlab.report.deployment_summary import format_load
from rrlab.report.formatting import (
    TextTable,
    format_labeled_ratio,
    format_percent,
    format_ratio,
    join_names,
    join_sentences,
)
from rrlab.report.quality_summary import describe_alternatives, describe_quality, describe_rule_comparison
from rrlab.routers.conditions import describe_conditions
from rrlab.stats.intervals import MIN_GROUPS

TASK_FALLBACK_CAVEAT = (
    "rules.json sends a request with an unknown or missing task to the baseline or a lossless mode, so that mode must "
    "be served at any load. If your traffic has no task labels, list the other features with --feature."
)
POLICY_LEGEND = (
    "A policy chooses a mode for each request, and * marks the exported one. static:MODE always uses that mode; "
    "oracle is a hindsight bound.",
    "Speed-up and accuracy are relative to the baseline, and disagreement is the share of tokens that differ from "
    "its output. Any parentheses hold 95% intervals; policies.csv has those that do not fit.",
    "Quality is certified if a test shows it within the quality limit, violated if over it, and unproven if neither.",
)


@dataclass(frozen=True)
class RunSummary:
    """The text of a run's answer: what to deploy, the sentences that support it, and the notes."""

    alerts: list[str]  # shown before the headline, such as a stop on the time budget
    headline: str
    sections: dict[str, list[str]]  # title -> its sentences; none is empty
    notes: list[str]
    load_table: TextTable | None  # None if the traces hold one load

    @property
    def sentences(self) -> list[str]:
        return [sentence for section in self.sections.values() for sentence in section]

    @property
    def answer(self) -> list[str]:
        """Return `answer` of results.json."""
        return [*self.alerts, self.headline, *self.sentences]


def build_run_summary(
    plan: DeploymentPlan,
    findings: RunFindings,
    warnings: Sequence[str],
    notes: Sequence[str],
    outcome: CollectionOutcome,
) -> RunSummary:
    """Describe `plan` and `findings`, with the `warnings` and `notes` on the traces and their collection `outcome`."""
    sections = {
        "Problems in the traces": [f"Warning: {warning}" for warning in warnings],
        "Speed": [
            *_describe_speedup(plan, findings.speed),
            *deployment_summary.describe_figures(plan),
            *_describe_exceptions(findings.speed),
            *_describe_resources(plan, findings.resources),
        ],
        "Quality": list(describe_quality(findings.quality)),
        "Alternatives": [
            *_describe_routing_gain(plan, findings.speed),
            *describe_alternatives(findings.quality),
            *_describe_rule(plan, findings),
        ],
        "Caveats": [
            *map(_describe_failure_region, findings.failure_regions),
            *([TASK_FALLBACK_CAVEAT] if findings.speed.has_task_fallback else []),
            *deployment_summary.describe_other_loads(plan),
            *describe_exhausted_modes(outcome),
        ],
    }
    return RunSummary(
        alerts=list_collection_alerts(outcome),
        headline=f"{deployment_summary.describe_headline(plan)} Quality is {findings.quality.metrics.quality.quality}.",
        sections={title: sentences for title, sentences in sections.items() if sentences},
        notes=[*notes, *deployment_summary.describe_caveats(plan), *_describe_caveats(findings.caveats)],
        load_table=deployment_summary.build_load_table(plan) if len(plan.verdicts) > 1 else None,
    )


def print_run_summary(summary: RunSummary, evaluation: EvaluationResult) -> None:
    """Print the answer, the tables of loads and of policies, and the notes."""
    print_lines(*summary.alerts, style="bold yellow")
    print_lines(summary.headline, style="bold")
    for title, sentences in summary.sections.items():
        print_section(title, sentences)
    if summary.load_table:
        print_lines("", "Each measured load", style="bold")
        print_table(summary.load_table)
    print_lines("", "Every policy", style="bold")
    print_lines(*POLICY_LEGEND, bullet="- ")
    print_policy_table(evaluation.metrics, evaluation.exported_name)
    print_section("Notes", summary.notes)


def _format_scope(plan: DeploymentPlan) -> str:
    """Name the load of a measured figure, where the traces hold several."""
    return f" at {format_load(plan.gain_load)}" if len(plan.verdicts) > 1 else ""


def _describe_speedup(plan: DeploymentPlan, speed: SpeedFindings) -> Iterator[str]:
    if not plan.has_measured_gain:
        return
    if speed.speedup is None:
        yield "That mode is the baseline, so there is no speed-up."
    else:
        speedup = format_labeled_ratio(speed.speedup.value, speed.speedup.interval)
        yield f"Its speed-up over the baseline, {speed.baseline}, is {speedup}{_format_scope(plan)}."


def _describe_rule(plan: DeploymentPlan, findings: RunFindings) -> Iterator[str]:
    if findings.rule is None:
        return
    load_count = len(plan.verdicts)
    scope = f"These are means over the {load_count} loads, with each mode timed alone." if load_count > 1 else ""
    yield join_sentences(describe_rule_comparison(findings.rule), scope)


def _describe_routing_gain(plan: DeploymentPlan, speed: SpeedFindings) -> Iterator[str]:
    if not plan.has_measured_gain:
        return
    has_several_loads = len(plan.verdicts) > 1
    if plan.rejection:
        yield deployment_summary.describe_rejection(plan, plan.rejection)
    elif speed.routing is None:
        scope = " under one load" if has_several_loads else ""
        yield (
            f"With fewer than {MIN_GROUPS} independent groups of requests{scope}, no rule table is learned and there "
            "are no intervals."
        )
    elif plan.placement is Placement.SINGLE and plan.evaluation.scorer.failure_regions:
        return  # The best single mode of that comparison may be one that fails.
    elif has_several_loads and plan.placement is Placement.SINGLE:
        yield _describe_routing(speed.routing, f" at {format_load(speed.routing.load)}")
    else:
        yield _describe_routing(speed.routing)


def _describe_failure_region(finding: FailureRegionFinding) -> str:
    requests = "the requests"
    if finding.conditions:
        requests += f" where {describe_conditions(finding.conditions)}"
    statement = (
        f"{join_names(finding.failing_modes)} failed on many of {requests} ({finding.request_count:,} in the traces)."
    )
    if finding.is_avoided:
        return (
            f"{statement} The export sends them to {join_names(finding.exported_modes)}, whether or not that is faster."
        )
    return f"{statement} No mode that answers them is within the quality limit and the memory limit."


def _describe_routing(routing: RoutingFinding, scope: str = "") -> str:
    reference = f"the best single mode{scope}"
    if routing.has_quality_gate:
        reference += " within the quality limit on every task"
    if routing.has_latency_limits:
        reference += ", given the limits"
    named_reference = f"{reference}, {routing.best_static}"
    gain = format_labeled_ratio(routing.gain.value, routing.gain.interval)
    match routing.conclusion:
        case RoutingConclusion.BASELINE_IS_BEST_STATIC:
            return f"The baseline is also {reference}."
        case RoutingConclusion.SIGNIFICANT_GAIN:
            return f"Its speed-up over {named_reference}, is {gain}."
        case RoutingConclusion.NO_SIGNIFICANT_SPEED_GAIN:
            return f"Its speed-up over {named_reference}, is {gain}, so routing itself gives no clear gain."
        case RoutingConclusion.NO_SAFE_ALTERNATIVE:
            return "No other mode is lossless or certified, so there is nothing to route between."
        case RoutingConclusion.NO_FEATURES:
            return "Without a feature, routing is untested."
        case RoutingConclusion.ONE_MODE_WINS_EVERYWHERE:
            return f"Routing gains nothing: {named_reference}, wins everywhere."
        case RoutingConclusion.ONE_MODE_WINS_WHERE_MEASURED:
            return f"Routing gains nothing: {named_reference}, wins wherever it was measured."
        case RoutingConclusion.GAIN_FROM_COVERAGE_GAP:
            modes = join_names(routing.gap_modes)
            return (
                f"A learned rule table's speed-up over {named_reference}, is {gain}, but only because some requests "
                f"were not timed in {modes}. Measure them: {modes} alone may be as fast."
            )
        case RoutingConclusion.GAIN_NOT_SHOWN:
            return (
                f"Routing gains nothing that these traces can show: a learned rule table's speed-up over "
                f"{named_reference}, is {gain}."
            )


def _describe_exceptions(speed: SpeedFindings) -> Iterator[str]:
    """Describe the requests that do not get the stated speed-up."""
    if speed.failures:
        yield (
            f"{format_percent(speed.failures.failure_rate)} of its requests fail, and "
            f"{format_percent(speed.failures.baseline_failure_rate)} of the baseline's."
        )
    if speed.partial_coverage is not None:
        coverage = format_percent(speed.partial_coverage)
        yield f"The figures cover the {coverage} of requests that were measured in their mode."


def _describe_resources(plan: DeploymentPlan, resources: ResourceFindings) -> Iterator[str]:
    scope = _format_scope(plan)
    if plan.has_measured_gain and resources.energy_ratio is not None:
        yield f"It uses {resources.energy_ratio:.0%} of the baseline's energy{scope}."
    if plan.has_measured_gain and resources.objective_gain:
        finding = resources.objective_gain
        gain = format_labeled_ratio(finding.gain.value, finding.gain.interval)
        yield f"On the objective, which counts energy, its gain over {finding.best_static} is {gain}{scope}."
    if resources.memory:
        yield from _describe_memory(resources.memory)


def _describe_memory(memory: MemoryFinding) -> Iterator[str]:
    unlimited = memory.unlimited
    yield (
        f"Its modes take {memory.used_mb:,.0f} of the {memory.budget_mb:,.0f} MB. With no limit, a rule table takes "
        f"{unlimited.used_mb:,.0f} MB for {format_ratio(unlimited.speedup.value)}."
    )
    if memory.faster_point:
        point = memory.faster_point
        yield (
            f"The rule table of another memory limit also fits, and is faster: {join_names(point.modes)} take "
            f"{point.used_mb:,.0f} MB for {format_ratio(point.speedup.value)}. It is not exported: each memory limit "
            "has its own quality test, and choosing the best of several tests would lower the stated confidence."
        )
    switching = memory.switching
    if switching.break_even_load_s is not None:
        speedup = f", and give {format_ratio(switching.speedup)}" if switching.speedup else ""
        yield (
            "Simulated one request at a time, swapping the unlimited rule table's modes within the memory limit would "
            f"load a mode for {format_percent(switching.switch_share)} of requests{speedup}. That is faster only if "
            f"loading takes under {switching.break_even_load_s:.2g} s."
        )


def _describe_caveats(caveats: CaveatFindings) -> Iterator[str]:
    if caveats.held_out:
        yield from _describe_held_out(caveats.held_out)
    if caveats.single_group_tasks:
        yield (
            f"Some tasks have one group only: {join_names(caveats.single_group_tasks, 3)}. The routers that are scored "
            "on them were not trained on them, and send them to a safe mode. Measure more prompts, or leave the task "
            "out with --feature."
        )
    if caveats.lacks_feature_timing:
        yield "The traces do not record the time to measure a prompt's length, so the decision's cost leaves it out."
    if caveats.baseline_self_similarity is not None:
        yield f"Two runs of the baseline give outputs with a similarity of {caveats.baseline_self_similarity:.2f}."


def _describe_held_out(held_out: HeldOutFinding) -> Iterator[str]:
    speedup = format_ratio(held_out.speedup.value, held_out.speedup.interval)
    yield (
        "The figures are cross-validated: each request is routed by a rule table that was trained without it. "
        f"rules.json itself has a speed-up of {speedup} on the {held_out.request_count:,} requests held out from it."
    )
    if held_out.modes_unused_in_folds:
        yield (
            "The cross-validated rule tables had a fifth less evidence and never used "
            f"{join_names(held_out.modes_unused_in_folds)}, so the figures omit that effect. The quality verdict is "
            "that of rules.json."
        )
