"""Test the cache of a policy's tests."""

import numpy as np

from rrlab.quality.caching import cache_by_content


class Counter:
    call_count = 0

    @cache_by_content
    def sum_values(self, values, offset=0):
        self.call_count += 1
        return values.sum() + offset


def test_equal_array_is_not_computed_again():
    counter = Counter()
    assert counter.sum_values(np.arange(4)) == counter.sum_values(np.arange(4)) == 6
    assert counter.call_count == 1


def test_changed_array_or_argument_is_computed_again():
    counter = Counter()
    values = np.arange(4)
    counter.sum_values(values)
    values[0] = 10
    assert counter.sum_values(values) == 16
    assert counter.sum_values(values, offset=1) == 17
