"""Split the requests into those that a search sees and those that its result is scored on."""

from dataclasses import dataclass

import numpy as np

from rrlab.evaluate.policy import Policy
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.learn.config import TrainingConfig
from rrlab.stats.splits import assign_split_positions
from rrlab.traces.matrix import Matrix
from rrlab.tuning.changes import list_metric_changes
from rrlab.tuning.objective_units import ObjectiveMetric, get_objective_metric
from rrlab.tuning.results import TuningComparison

TEST_SHARE = 0.3


@dataclass(frozen=True)
class HoldoutSplit:
    full_matrix: Matrix
    search_mask: np.ndarray  # per request of `full_matrix`
    search_matrix: Matrix
    test_scorer: PolicyScorer

    def compare_policies(self, before: Policy, after: Policy) -> TuningComparison:
        """Compare two policies that `test_scorer` created."""
        scorer = self.test_scorer
        before_metrics = scorer.score_policy(before)
        after_metrics = scorer.score_policy(after)
        objective = get_objective_metric(scorer.config.objective)
        load_metric = ObjectiveMetric.LATENCY if objective is ObjectiveMetric.WEIGHTED else objective
        return TuningComparison(
            before=before_metrics,
            after=after_metrics,
            objective=objective,
            changes=list_metric_changes(before_metrics, after_metrics, load_metric.value),
            gain=scorer.compute_objective_gain(before.choices, after.choices),
            was_over_budget=bool(scorer.evaluator.find_metrics_over_budget(before.choices)),
        )


def split_holdout(matrix: Matrix, config: TrainingConfig) -> HoldoutSplit:
    """Hold out TEST_SHARE of the groups, stratified by task."""
    # The folds and the calibration split use `seed` and `seed + 1`, and this split must be independent of both.
    test_mask = assign_split_positions(matrix.groups, matrix.tasks, config.seed + 2) < TEST_SHARE
    return HoldoutSplit(
        full_matrix=matrix,
        search_mask=~test_mask,
        search_matrix=matrix.select_requests(~test_mask),
        test_scorer=PolicyScorer(matrix.select_requests(test_mask), config),
    )
