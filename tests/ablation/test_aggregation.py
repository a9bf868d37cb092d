import numpy as np
import pytest

from rrlab.ablation.results import aggregate_summaries
from rrlab.evaluate.ratios import Ratio
from rrlab.evaluate.summary import PolicySummary
from rrlab.quality.result import QualityStatus
from rrlab.stats.intervals import combine_training_intervals


def make_summary(speedup, quality=QualityStatus.CERTIFIED):
    ratio = Ratio(speedup, (speedup / 1.05, speedup * 1.05))
    return PolicySummary(speedup=ratio, baseline="base", best_static="base", quality=quality)


def test_one_uncertified_training_makes_aggregate_uncertified():
    assert not aggregate_summaries([make_summary(2), make_summary(2, QualityStatus.UNPROVEN)]).is_certified


def test_identical_trainings_do_not_narrow_interval():
    assert aggregate_summaries([make_summary(2)] * 5).speedup.interval == pytest.approx((2 / 1.05, 2 * 1.05))


@pytest.mark.parametrize("seed_count", [3, 5])
@pytest.mark.parametrize(("request_sd", "training_sd"), [(0.02, 0.06), (0.04, 0.04), (0.06, 0.01)])
def test_combined_interval_covers_true_ratio(seed_count, request_sd, training_sd):
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(400):
        ratios = 2 * np.exp(rng.normal(0, request_sd) + rng.normal(0, training_sd, seed_count))
        intervals = np.outer(ratios, np.exp([-1.96 * request_sd, 1.96 * request_sd]))
        low, high = combine_training_intervals(ratios, intervals, 0.05)
        covered_count += low <= 2 <= high
    assert covered_count / 400 > 0.92
