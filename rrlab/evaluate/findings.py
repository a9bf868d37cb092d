"""Collect every conclusion of a run as typed data. report/run_summary.py turns it into sentences."""

from dataclasses import dataclass

from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.findings_caveats import CaveatFindings, compute_caveat_findings
from rrlab.evaluate.findings_failures import FailureRegionFinding, compute_failure_findings
from rrlab.evaluate.findings_quality import QualityFindings, compute_quality_findings
from rrlab.evaluate.findings_resources import ResourceFindings, compute_resource_findings
from rrlab.evaluate.findings_rule import RuleFinding, compute_rule_finding
from rrlab.evaluate.findings_speed import SpeedFindings, compute_speed_findings
from rrlab.evaluate.memory_tradeoff import MemoryTradeoff


@dataclass(frozen=True)
class RunFindings:
    """The conclusions of a run, by subject."""

    speed: SpeedFindings
    failure_regions: list[FailureRegionFinding]
    resources: ResourceFindings
    quality: QualityFindings
    rule: RuleFinding | None  # None without a hand-written rule table
    caveats: CaveatFindings


def compute_findings(
    evaluation: EvaluationResult,
    tradeoff: MemoryTradeoff | None = None,
    *,
    routing_evaluation: EvaluationResult | None = None,
    rule_evaluation: EvaluationResult | None = None,
) -> RunFindings:
    """Derive the conclusions of `evaluation`.

    Args:
        evaluation: The export under one load.
        tradeoff: None without a memory limit.
        routing_evaluation: The one that holds the learned table, if that is another.
        rule_evaluation: The one that holds the hand-written rule, if that is another.
    """
    return RunFindings(
        speed=compute_speed_findings(evaluation, routing_evaluation or evaluation),
        failure_regions=compute_failure_findings(evaluation),
        resources=compute_resource_findings(evaluation, tradeoff),
        quality=compute_quality_findings(evaluation),
        rule=compute_rule_finding(rule_evaluation or evaluation),
        caveats=compute_caveat_findings(evaluation),
    )
