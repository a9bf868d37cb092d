import numpy as np

from rrlab.stats.bisection import bisect_interval


def test_each_step_halves_interval():
    assert bisect_interval(lambda value: value < 0.3, 0.0, 1.0, step_count=3) == (0.25, 0.375)


def test_array_elements_are_bisected_independently():
    targets = np.array([0.3, 0.9])
    low, high = bisect_interval(lambda values: values < targets, np.zeros(2), np.ones(2), step_count=3)
    assert low.tolist() == [0.25, 0.875]
    assert high.tolist() == [0.375, 1.0]
