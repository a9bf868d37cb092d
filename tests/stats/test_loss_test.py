from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import beta

from rrlab.stats.loss_test import LossSample
from rrlab.stats.score_test import is_clearly_above
from tests.quality.support import sample_token_counts
from tests.stats.resampling import VITAMINC_MODELS, read_vitaminc_groups, sample_looks

ALPHA = 0.05


def make_binary_sample(request_count, regression_count, improvement_count=0):
    """Make a sample of independent right-or-wrong answers."""
    unchanged_count = request_count - regression_count - improvement_count
    losses = np.repeat([1.0, -1.0, 0.0], [regression_count, improvement_count, unchanged_count])
    return LossSample.from_losses(losses, np.arange(request_count))


@pytest.mark.parametrize("limit", [0.005, 0.015, 0.05])
def test_exact_false_certification_rate_with_look_after_every_request_is_at_most_alpha(limit):
    unpassed_probabilities = np.array([1.0])  # by regression count
    min_unpassed_count = 0
    for request_count in range(1, 3001):
        unpassed_probabilities = np.convolve(unpassed_probabilities, [1 - limit, limit])
        while make_binary_sample(request_count, min_unpassed_count).is_significantly_below(limit, ALPHA):
            min_unpassed_count += 1
        unpassed_probabilities[:min_unpassed_count] = 0
    assert ALPHA / 5 < 1 - unpassed_probabilities.sum() <= ALPHA


def sample_score_groups(rng, group_count):
    """Sample groups of one request, with regressions and improvements, whose true mean loss is 0.015."""
    return rng.choice([1.0, -1.0, 0.0], group_count, p=[0.055, 0.04, 0.905]), np.ones(group_count)


def sample_free_running_groups(rng, group_count):
    counts = sample_token_counts(group_count, 0.015, seed=rng)
    return counts["disagreeing_tokens"], counts["compared_tokens"]


def sample_teacher_forced_groups(rng, group_count):
    sizes = rng.integers(10, 200, group_count)
    return rng.binomial(sizes, rng.exponential(0.015, group_count)), sizes


@pytest.mark.parametrize("test", [LossSample.is_significantly_below, LossSample.is_significantly_above])
@pytest.mark.parametrize(
    "sample_groups", [sample_score_groups, sample_free_running_groups, sample_teacher_forced_groups]
)
def test_repeated_looks_at_true_limit_reject_at_most_alpha(sample_groups, test):
    rng = np.random.default_rng(0)
    rejection_count = 0
    for _ in range(200):
        totals, sizes = sample_groups(rng, 1600)
        samples = (
            LossSample.from_losses(totals[:count], np.arange(count), sizes=sizes[:count])
            for count in (50, 100, 200, 400, 800, 1600)
        )
        allows_gain = sample_groups is sample_score_groups
        rejection_count += any(test(replace(sample, allows_gain=allows_gain), 0.015, ALPHA) for sample in samples)
    assert rejection_count / 200 <= ALPHA


@pytest.mark.parametrize("model", VITAMINC_MODELS)
def test_repeated_looks_at_real_groups_certify_at_most_alpha(reference_directory, model):
    population = read_vitaminc_groups(reference_directory / "quality" / "vitaminc-f16-q4.csv", model)
    looks = sample_looks(population, np.geomspace(200, 50_000, 12), data_set_count=300)
    limit = 0.999 * population.mean
    assert np.mean([any(look.is_significantly_below(limit, ALPHA) for look in data_set) for data_set in looks]) <= ALPHA


def test_result_does_not_depend_on_row_order():
    totals, _ = sample_score_groups(np.random.default_rng(0), 500)
    bounds = [
        LossSample.from_losses(losses, np.arange(500)).compute_upper_bound(ALPHA)
        for losses in (totals, np.sort(totals))
    ]
    assert bounds[0] == bounds[1]


@pytest.mark.parametrize("regression_count", [0, 1, 5, 40])
def test_upper_bound_is_moderately_above_clopper_pearson(regression_count):
    exact_bound = beta.ppf(1 - ALPHA, regression_count + 1, 1000 - regression_count)
    assert exact_bound <= make_binary_sample(1000, regression_count).compute_upper_bound(ALPHA) <= 2 * exact_bound


def test_largest_observed_total_bounds_teacher_forced_loss():
    sample = LossSample.from_losses(np.array([0.0, 7.0]), np.arange(2), sizes=np.array([100, 100]))
    assert sample.max_group_loss == 7


def test_100_unchanged_answers_are_insufficient_for_default_limit():
    assert not make_binary_sample(100, 0).is_significantly_below(0.015, ALPHA)


def test_estimated_additional_requests_are_sufficient():
    additional_count = make_binary_sample(100, 0).estimate_additional_requests(0.015, ALPHA)
    assert make_binary_sample(100 + additional_count, 0).is_significantly_below(0.015, ALPHA)


def test_mean_above_limit_has_no_request_estimate():
    assert make_binary_sample(100, 3).estimate_additional_requests(0.015, ALPHA) is None


def test_duplicates_within_group_add_no_evidence():
    grouped_sample = LossSample.from_losses(np.zeros(1000), np.arange(1000) // 10)
    expected_bound = make_binary_sample(100, 0).compute_upper_bound(ALPHA)
    assert grouped_sample.compute_upper_bound(ALPHA) == pytest.approx(expected_bound, rel=1e-3)


@pytest.mark.parametrize("group_sizes", [np.ones(400, int), np.repeat([1, 20], [300, 10])])
def test_rare_total_losses_among_small_changes_are_not_certified(group_sizes):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    can_fail = group_sizes == group_sizes.max()
    failure_probability = 0.015 * group_sizes.sum() / group_sizes[can_fail].sum()
    certified_count = 0
    for _ in range(600):
        has_failed = can_fail & (rng.random(len(group_sizes)) < failure_probability)
        losses = np.where(has_failed[groups], 1, rng.uniform(-0.05, 0.05, len(groups)))
        certified_count += LossSample.from_losses(losses, groups).is_significantly_below(0.015, ALPHA)
    assert certified_count / 600 <= 0.055


def test_mean_at_limit_is_neither_above_nor_below():
    sample = make_binary_sample(1000, 5)
    assert not sample.is_significantly_below(0.005, ALPHA)
    assert not sample.is_significantly_above(0.005, ALPHA)


def test_large_mean_is_significantly_above_limit():
    assert make_binary_sample(1000, 30).is_significantly_above(0.005, ALPHA)


def test_fixed_sample_screen_is_more_sensitive_than_refutation():
    sample = make_binary_sample(1000, 12)
    assert is_clearly_above(sample, 0.005, ALPHA)
    assert not sample.is_significantly_above(0.005, ALPHA)


def test_fixed_sample_screen_does_not_reject_on_one_loss_in_three_requests():
    sample = LossSample.from_losses(np.array([0.0, 0.0, 0.18]), np.arange(3))
    assert not is_clearly_above(sample, 0.05, 1e-5)
