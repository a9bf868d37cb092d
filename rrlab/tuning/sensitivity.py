"""Measure how a tuned table's outcomes change as one threshold moves."""

from dataclasses import dataclass

from rrlab.evaluate.scoring import PolicyScorer
from rrlab.learn.coordinate_descent import Threshold, list_candidate_values
from rrlab.learn.inference import route_matrix
from rrlab.routers.feature_batch import FeatureBatch
from rrlab.routers.rule_table import RuleTable
from rrlab.traces.matrix import Matrix, compute_nanmean, gather_chosen
from rrlab.tuning.objective_units import compute_objective_values

NEAR_BEST_RATIO = 1.01


@dataclass(frozen=True)
class SensitivityPoint:
    """The mean outcomes at one value of a threshold. The field names are keys in tune.json and sensitivity.csv."""

    value: float
    latency_ms: float | None
    energy_j: float | None
    score_delta_pp: float | None
    objective: float | None  # in the unit of its `ObjectiveMetric`


@dataclass(frozen=True)
class SensitivitySummary:
    min_objective: float
    max_objective: float
    max_increase: float  # 0.1 if the worst value costs 10% more than the best
    near_best_range: tuple[float, float]  # the lowest and highest value within NEAR_BEST_RATIO of the best


@dataclass(frozen=True)
class SensitivityCurve:
    """The field names are keys in tune.json."""

    rule: int  # numbered from 1
    feature: str
    side: str
    before: float
    after: float
    points: list[SensitivityPoint]  # sorted by value

    @property
    def objective_by_value(self) -> dict[float, float]:
        return {point.value: point.objective for point in self.points if point.objective}

    def summarize_objective(self) -> SensitivitySummary | None:
        """Return how much the objective depends on the threshold, or None if no point measures it."""
        costs = self.objective_by_value
        if not costs:
            return None
        min_cost = min(costs.values())
        max_cost = max(costs.values())
        near_best = [value for value, cost in costs.items() if cost <= NEAR_BEST_RATIO * min_cost]
        return SensitivitySummary(min_cost, max_cost, max_cost / min_cost - 1, (near_best[0], near_best[-1]))


def compute_sensitivity(
    threshold: Threshold,
    initial_table: RuleTable,
    tuned_table: RuleTable,
    search_matrix: Matrix,
    test_scorer: PolicyScorer,
) -> SensitivityCurve:
    """Move `threshold` through its candidate values on `search_matrix`, and measure each table on the test requests.

    The rest of `tuned_table` stays fixed. A value that routes a request to a mode that the traces lack is skipped.
    """
    test_matrix = test_scorer.matrix
    objective_values = compute_objective_values(test_scorer.config.objective, test_matrix)
    before = threshold.get_value(initial_table)
    after = threshold.get_value(tuned_table)
    baseline_scores = test_matrix.score[:, test_matrix.baseline]
    points = {}
    for candidate in (before, after, *list_candidate_values(threshold, FeatureBatch(search_matrix.features))):
        table = threshold.replace_value(tuned_table, candidate)
        value = threshold.get_value(table)  # The rule's other bound may have clamped `candidate`.
        choices = route_matrix(table, test_matrix)
        if value in points or (choices < 0).any():
            continue
        points[value] = SensitivityPoint(
            value=value,
            latency_ms=test_matrix.compute_mean(gather_chosen(test_matrix.latency_ms, choices)),
            energy_j=test_matrix.compute_mean(gather_chosen(test_matrix.energy_j, choices)),
            score_delta_pp=compute_nanmean(100 * (gather_chosen(test_matrix.score, choices) - baseline_scores)),
            objective=test_matrix.compute_mean(gather_chosen(objective_values, choices)),
        )
    sorted_points = [points[value] for value in sorted(points)]
    return SensitivityCurve(threshold.rule_index + 1, threshold.feature, threshold.side, before, after, sorted_points)
