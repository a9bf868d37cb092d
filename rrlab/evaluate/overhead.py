"""Measure the time of one routing decision on this machine."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter

import pandas as pd

from rrlab.features.names import FEATURES, TEXT_LENGTHS
from rrlab.routers.base import Router
from rrlab.traces.matrix import Matrix

MAX_TIMED_REQUESTS = 1000
MIN_TIMING_ROUNDS = 3
MIN_TIMING_S = 0.02


@dataclass(frozen=True)
class DecisionCost:
    """The time of one decision. `features_us` is None if the router reads a length that the traces did not time."""

    route_us: float = 0.0
    features_us: float | None = 0.0

    @property
    def overhead_us(self) -> float:
        return self.route_us + (self.features_us or 0)


def build_route_arguments(features: pd.DataFrame) -> list[dict[str, object]]:
    """Convert each row to the keywords that a server would pass: counts as integers, missing features omitted."""
    calls = []
    for row in features.to_dict("records"):
        arguments: dict[str, object] = {}
        for name, value in row.items():
            if isinstance(value, float) and value.is_integer():
                arguments[name] = int(value)
            elif pd.notna(value):
                arguments[name] = value
        calls.append(arguments)
    return calls or [{}]


def time_route_calls(route: Callable[..., object], features: pd.DataFrame) -> float:
    """Return the mean microseconds per call of `route` on a sample of `features`, in the median timing round."""
    stride = 1 + len(features) // MAX_TIMED_REQUESTS
    calls = build_route_arguments(features[::stride])
    route(**calls[0])  # The first call may compile the router.
    round_times_s: list[float] = []
    while len(round_times_s) < MIN_TIMING_ROUNDS or sum(round_times_s) < MIN_TIMING_S:
        start_s = perf_counter()
        for arguments in calls:
            route(**arguments)
        round_times_s.append(perf_counter() - start_s)
    median_s = sorted(round_times_s)[len(round_times_s) // 2]
    return median_s / len(calls) * 1e6


def measure_decision_cost(router: Router, matrix: Matrix) -> DecisionCost:
    """Time `router` on the requests of `matrix`, and add the recorded time of the length features if it reads any."""
    names = [name for name in matrix.features if name in FEATURES or name in router.features]
    return DecisionCost(
        route_us=time_route_calls(router.route, matrix.features[names]),
        features_us=get_features_us(router.features, matrix),
    )


def get_features_us(feature_names: Iterable[str], matrix: Matrix) -> float | None:
    """Return the recorded time of the length features if `feature_names` has any that `matrix` holds, and else 0."""
    reads_text_lengths = any(name in TEXT_LENGTHS and name in matrix.features for name in feature_names)
    return matrix.features_us if reads_text_lengths else 0.0
