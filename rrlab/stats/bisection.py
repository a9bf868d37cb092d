"""Bisect an interval for a fixed number of steps."""

from collections.abc import Callable
from typing import Any, overload

import numpy as np


@overload
def bisect_interval(
    is_too_low: Callable[[float], bool], low: float, high: float, step_count: int
) -> tuple[float, float]: ...


@overload
def bisect_interval(
    is_too_low: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray, step_count: int
) -> tuple[np.ndarray, np.ndarray]: ...


def bisect_interval(is_too_low: Callable[[Any], Any], low: Any, high: Any, step_count: int) -> tuple[Any, Any]:
    """Narrow the interval from `low` to `high` around the point at which `is_too_low` becomes false.

    Args:
        is_too_low: Returns whether the point is above its argument. It is called only on midpoints. For array
            bounds it returns a mask, and each element is bisected independently.
        low: The lower bound, a float or an array.
        high: The upper bound, of the same type.
        step_count: The number of times to halve the interval.

    Returns:
        The final lower and upper bounds.
    """
    for _ in range(step_count):
        middle = (low + high) / 2
        too_low = is_too_low(middle)
        if isinstance(middle, np.ndarray):
            low = np.where(too_low, middle, low)
            high = np.where(too_low, high, middle)
        elif too_low:
            low = middle
        else:
            high = middle
    return low, high
