import numpy as np
import pytest

from rrlab.stats.batch_means import compute_time_quantiles
from rrlab.stats.intervals import MIN_GROUPS, compute_ratio_interval


def test_interval_covers_true_ratio_under_heavy_tails_and_groups():
    rng = np.random.default_rng(0)
    groups = np.arange(600) // 4
    covered_count = 0
    for _ in range(500):
        request_sizes = rng.lognormal(0, 1, 150)[groups]
        numerators = 2 * request_sizes * rng.lognormal(0, 0.3, 150)[groups]
        denominators = request_sizes * rng.lognormal(0, 0.3, 150)[groups]
        low, high = compute_ratio_interval(numerators, denominators, groups, 0.05)
        covered_count += low <= 2 <= high
    assert 0.93 <= covered_count / 500 <= 0.99


def test_too_few_groups_give_no_interval():
    groups = np.arange(190) // 10
    assert groups.max() + 1 == MIN_GROUPS - 1
    assert compute_ratio_interval(np.arange(1.0, 191), np.ones(190), groups, 0.05) is None


def compute_timed_interval(numerators, denominators, tasks, alpha=0.05):
    time_quantiles = compute_time_quantiles(np.arange(len(tasks)), tasks)
    return compute_ratio_interval(numerators, denominators, None, alpha, time_quantiles=time_quantiles)


@pytest.mark.parametrize("window_noise", [0, 0.1])
@pytest.mark.parametrize("are_tasks_sorted", [False, True])
def test_interval_covers_true_ratio_when_windows_share_noise(window_noise, are_tasks_sorted):
    rng = np.random.default_rng(0)
    windows = np.arange(960) // 32
    tasks = np.arange(960) // 480 if are_tasks_sorted else rng.integers(4, size=960)
    covered_count = 0
    for _ in range(200):
        latency_ms = rng.lognormal(0, 0.2, (2, 960)) * rng.lognormal(0, window_noise, (2, 30))[:, windows]
        low, high = compute_timed_interval(*latency_ms, tasks)
        covered_count += low <= 1 <= high
    assert 0.9 <= covered_count / 200 <= 0.99


def test_gain_on_one_task_of_sorted_workload_is_significant():
    tasks = np.arange(500) // 100
    latency_ms = np.random.default_rng(0).lognormal(0, 0.1, (2, 500))
    low, _ = compute_timed_interval(latency_ms[0] * np.where(tasks == 2, 1.5, 1), latency_ms[1], tasks, 0.005)
    assert low > 1.05


@pytest.mark.parametrize("is_routed", [False, True])
def test_gain_on_last_part_of_unlabelled_workload_is_significant(is_routed):
    is_last_part = np.arange(500) >= (450 if is_routed else 300)
    baseline_ms, other_ms = np.random.default_rng(0).lognormal(0, 0.1, (2, 500))
    decision_ms = 1e-4
    policy_ms = np.where(is_last_part, other_ms / 2, baseline_ms + decision_ms if is_routed else other_ms)
    low, _ = compute_timed_interval(baseline_ms, policy_ms, np.zeros(500), 0.005)
    assert low > 1
