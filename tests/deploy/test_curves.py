import pytest

from rrlab.deploy.curves import find_crossovers


def test_crossover_is_interpolated():
    (crossover,) = find_crossovers([0, 1], {"base": [1, 1], "fast": [1.3, 0.9]})
    assert (crossover.overtaking, crossover.overtaken) == ("base", "fast")
    assert (crossover.position, crossover.speedup) == pytest.approx((0.75, 1))


@pytest.mark.parametrize("speedups", [[1.3, 0.999, 1.001], [1.3, None, 1.2]])
def test_tie_or_gap_is_no_crossover(speedups):
    assert find_crossovers([0, 1, 2], {"base": [1, 1, 1], "fast": speedups}) == []
