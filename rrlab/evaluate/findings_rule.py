"""Derive the conclusion about the learned table against the hand-written rule table."""

from dataclasses import dataclass
from enum import Enum, auto

from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.metrics import PolicyMetrics
from rrlab.evaluate.policy import RULE_POLICY
from rrlab.evaluate.ratios import ComparisonOutcome, Ratio
from rrlab.learn.trainers.registry import TABLE_ROUTER, UNCERTIFIED_TABLE_ROUTER


class RuleComparisonKind(Enum):
    """The comparison that is fair to both sides."""

    NO_LEARNED_TABLE = auto()
    RULE_OVER_BUDGET = auto()  # and the table is not significantly faster
    BOTH_UNCERTIFIED = auto()  # the rule is not certified, so it is compared with the uncertified table
    DIRECT = auto()


@dataclass(frozen=True)
class RuleFinding:
    """The hand-written rule's metrics, and the speed-up of each learned table over it."""

    kind: RuleComparisonKind
    rule_metrics: PolicyMetrics
    table_gain: Ratio
    uncertified_table_gain: Ratio


def compute_rule_finding(evaluation: EvaluationResult) -> RuleFinding | None:
    """Compare the learned tables with the hand-written rule. Return None if the run has no such rule."""
    rule_metrics = evaluation.metrics.get(RULE_POLICY)
    if rule_metrics is None:
        return None
    table_gain = _get_gain_over_rule(evaluation, TABLE_ROUTER)
    evaluator = evaluation.scorer.evaluator
    is_over_budget = bool(evaluator.find_metrics_over_budget(evaluation.policies[RULE_POLICY].choices))
    if table_gain.value is None:
        kind = RuleComparisonKind.NO_LEARNED_TABLE
    elif is_over_budget and table_gain.outcome is not ComparisonOutcome.WIN:
        kind = RuleComparisonKind.RULE_OVER_BUDGET
    elif not rule_metrics.quality.is_certified and UNCERTIFIED_TABLE_ROUTER in evaluation.metrics:
        kind = RuleComparisonKind.BOTH_UNCERTIFIED
    else:
        kind = RuleComparisonKind.DIRECT
    return RuleFinding(kind, rule_metrics, table_gain, _get_gain_over_rule(evaluation, UNCERTIFIED_TABLE_ROUTER))


def _get_gain_over_rule(evaluation: EvaluationResult, policy_name: str) -> Ratio:
    metrics = evaluation.metrics.get(policy_name)
    if metrics is None or metrics.gain_vs_rule is None:
        return Ratio(None)
    return metrics.gain_vs_rule
