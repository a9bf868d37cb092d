"""Find the rules of a table that a trace table cannot test."""

from rrlab.quality.evaluator import QualityEvaluator
from rrlab.routers.base import Router
from rrlab.routers.conditions import Range
from rrlab.routers.feature_batch import FeatureBatch
from rrlab.routers.rule_table import Rule, RuleTable
from rrlab.traces.matrix import Matrix


def find_untested_rules(table: RuleTable, matrix: Matrix) -> dict[int, Rule]:
    """Return, by index, the rules that match no request at any thresholds, or as written if their mode is unknown."""
    batch = FeatureBatch(matrix.features)
    untested_rules = {}
    for index, rule in enumerate(table.rules):
        conditions = rule.when
        if rule.mode in matrix.modes:
            conditions = {name: Range() if isinstance(test, Range) else test for name, test in conditions.items()}
        if not batch.match_conditions(conditions).any():
            untested_rules[index] = rule
    return untested_rules


def list_untested_lossy_rules(router: Router, evaluator: QualityEvaluator) -> list[int]:
    """Return the numbers, from 1, of the untested rules whose mode is neither the baseline nor lossless."""
    if not isinstance(router, RuleTable):
        return []
    matrix = evaluator.matrix
    safe_modes = {mode for mode, is_safe in zip(matrix.modes, evaluator.safe_mask, strict=True) if is_safe}
    return [index + 1 for index, rule in find_untested_rules(router, matrix).items() if rule.mode not in safe_modes]
