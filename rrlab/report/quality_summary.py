"""Turn a run's findings on quality, and on the hand-written rule, into sentences."""

from collections.abc import Iterator

from rrlab.evaluate.findings_quality import AlternativePolicy, QualityFindings, TaskViolation
from rrlab.evaluate.findings_rule import RuleComparisonKind, RuleFinding
from rrlab.evaluate.metrics import PolicyMetrics
from rrlab.evaluate.ratios import ComparisonOutcome
from rrlab.quality.budget import QualityBudget
from rrlab.report.formatting import (
    format_labeled_ratio,
    format_percent,
    format_points,
    format_ratio,
    format_share,
    join_names,
    join_sentences,
)
from rrlab.report.verdicts import SAFE_MODES_STATEMENT, describe_certificate, describe_output_check, describe_shortfall

OUTCOME_VERBS = {ComparisonOutcome.WIN: "beat", ComparisonOutcome.TIE: "tied with", ComparisonOutcome.LOSS: "lost to"}


def describe_quality(findings: QualityFindings) -> Iterator[str]:
    """Yield the sentences on the exported policy's quality."""
    if findings.score_delta_pp is not None:
        yield f"Accuracy changes by {format_points(findings.score_delta_pp)} points against the baseline."
    yield _describe_quality_result(findings)
    if findings.flagged_tasks:
        yield (
            "Tasks whose measured loss is over the quality limit, though not significantly: "
            f"{join_names(findings.flagged_tasks)}."
        )


def describe_alternatives(findings: QualityFindings) -> Iterator[str]:
    """Yield the sentences on faster policies that are not exported because of their quality."""
    if findings.task_violation:
        yield _describe_task_violation(findings.task_violation)
    for alternative in (*findings.uncertified_alternatives, *findings.rejected_modes):
        yield _describe_alternative(alternative, findings.budget)
    if findings.fastest_partial_mode:
        mode = findings.fastest_partial_mode.mode
        metrics = findings.fastest_partial_mode.metrics
        yield (
            f"Of the modes measured on only some requests, {mode} is the fastest: "
            f"{format_ratio(metrics.speedup.value)} on its {format_percent(metrics.coverage)}."
        )
    if findings.lacks_quality_evidence:
        yield (
            "To use such modes, add informative scores or token disagreement to the traces, name the lossless ones "
            "with --lossless, or accept the risk with --allow-unproven."
        )


def describe_rule_comparison(finding: RuleFinding) -> str:
    """Say whether learning beat the hand-written rule, and at what quality."""
    rule_metrics = finding.rule_metrics
    rule_speedup = format_ratio(rule_metrics.speedup.value) or "unmeasured"
    rule_quality = f"its quality is {rule_metrics.quality.quality}"
    rule_summary = f"The hand-written rule's own speed-up is {rule_speedup}, and {rule_quality}."
    table_gain = format_labeled_ratio(finding.table_gain.value, finding.table_gain.interval)
    match finding.kind:
        case RuleComparisonKind.NO_LEARNED_TABLE:
            return f"The hand-written rule's speed-up is {rule_speedup}, and {rule_quality}."
        case RuleComparisonKind.RULE_OVER_BUDGET:
            return (
                "Learning did not beat the hand-written rule on speed: the learned rule table's speed-up over it is "
                f"{table_gain}. But the hand-written rule is over the quality limit "
                f"({_describe_losses(rule_metrics)}), and {rule_quality}."
            )
        case RuleComparisonKind.BOTH_UNCERTIFIED:
            gain = finding.uncertified_table_gain
            return (
                f"Without requiring certified quality, learning {OUTCOME_VERBS[gain.outcome]} the hand-written rule: "
                f"the uncertified rule table's speed-up over it is {format_labeled_ratio(gain.value, gain.interval)}. "
                f"The certified one's is {table_gain}. {rule_summary}"
            )
        case RuleComparisonKind.DIRECT:
            return (
                f"Learning {OUTCOME_VERBS[finding.table_gain.outcome]} the hand-written rule: the learned rule "
                f"table's speed-up over it is {table_gain}. {rule_summary}"
            )


def _describe_quality_result(findings: QualityFindings) -> str:
    result = findings.metrics.quality
    if not findings.uses_lossy_mode:
        return SAFE_MODES_STATEMENT
    if result.is_certified:
        return describe_certificate(result, findings.budget)
    if findings.allows_unproven:
        statement = f"Quality is {result.quality}, accepted by --allow-unproven."
    else:
        statement = (
            f"Quality is {result.quality}: only an uncertified mode answers the requests that the others fail, so "
            "serving or exporting this rule table needs --allow-unproven."
        )
    return join_sentences(statement, describe_shortfall(findings.metrics, findings.budget))


def _describe_task_violation(violation: TaskViolation) -> str:
    return (
        f"Always using {violation.mode} would give {format_ratio(violation.metrics.speedup.value)}, and is certified "
        f"on the mean over all tasks. It is not recommended, because it is clearly over the quality limit on "
        f"{join_names(violation.tasks)}."
    )


def _describe_alternative(alternative: AlternativePolicy, budget: QualityBudget) -> str:
    metrics = alternative.metrics
    subject = "An uncertified rule table" if alternative.mode is None else f"Always using {alternative.mode}"
    effect = format_ratio(metrics.speedup.value)
    if metrics.score_delta_pp is not None:
        effect += f" with an accuracy change of {format_points(metrics.score_delta_pp)} points"
    sentence = f"{subject} would give {effect}, but its quality is {metrics.quality.quality}."
    return join_sentences(sentence, describe_shortfall(metrics, budget))


def _describe_losses(metrics: PolicyMetrics) -> str:
    losses = []
    if metrics.score_delta_pp is not None:
        losses.append(f"accuracy {format_points(metrics.score_delta_pp)} points")
    if metrics.disagreement is not None:
        losses.append(f"token disagreement {format_share(metrics.disagreement)}")
    if metrics.similarity is not None:
        losses.append(f"similarity {metrics.similarity:.2f}")
    if metrics.quality.failed_check:
        losses.append(f"{describe_output_check(metrics.quality.failed_check)} than the baseline")
    return ", ".join(losses)
