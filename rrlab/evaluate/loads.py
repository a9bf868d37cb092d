"""List the loads under which the traces were timed, from the lightest to the heaviest."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from rrlab.features.names import CONCURRENCY
from rrlab.traces.matrix import Matrix

POISSON_NAME_PATTERN = re.compile(r"poisson-(\d+\.?\d*(?:e[+-]?\d+)?)")
# Below this mean number of requests in flight, most requests had the device to themselves.
MAX_LIGHT_CONCURRENCY = 2


@dataclass(frozen=True)
class MeasuredLoad:
    """One load of the traces.

    Attributes:
        name: Its value in the `load` column.
        concurrency: The mean number of requests in flight, or None if it is unknown.
        is_closed_loop: Whether that number was constant.
        rate: The Poisson arrival rate in requests a second, if the name states one.
        is_light: Whether its timings may stand for those of an otherwise idle device. Of loads with an unknown
            concurrency, only the lightest is assumed to be.
        request_mask: The requests of the matrix that were timed under it.
    """

    name: str
    concurrency: float | None
    is_closed_loop: bool
    rate: float | None
    is_light: bool
    request_mask: np.ndarray = field(compare=False, repr=False)

    @property
    def is_idle(self) -> bool:
        """Return whether requests were sent one at a time."""
        return self.is_closed_loop and self.concurrency == 1

    @property
    def request_count(self) -> int:
        return int(self.request_mask.sum())


def list_measured_loads(matrix: Matrix) -> list[MeasuredLoad]:
    """Order the loads by their concurrency, or by the baseline's mean latency if that of any is unknown."""
    baseline_ms = matrix.latency_ms[:, matrix.baseline]
    load_indices, names = matrix.keys["load"].factorize(sort=True)
    load_indices = np.where(np.isnan(baseline_ms), -1, load_indices)
    timed_indices = np.unique(load_indices[load_indices >= 0])
    loads = [_describe_load(matrix, names[index], load_indices == index) for index in timed_indices]
    if all(load.concurrency for load in loads):
        return sorted(loads, key=lambda load: load.concurrency or 0)
    lightest, *others = sorted(loads, key=lambda load: baseline_ms[load.request_mask].mean())
    return [replace(lightest, is_light=lightest.is_light or lightest.concurrency is None), *others]


def _describe_load(matrix: Matrix, name: str, request_mask: np.ndarray) -> MeasuredLoad:
    rate_match = POISSON_NAME_PATTERN.fullmatch(name)
    rate = float(rate_match[1]) if rate_match else None
    counts = matrix.features.reindex(columns=[CONCURRENCY])[CONCURRENCY][request_mask].dropna()
    concurrency = None
    is_closed_loop = False
    if len(counts):
        concurrency = float(counts.mean())
        is_closed_loop = counts.nunique() == 1 and not rate
    elif rate:  # Little's law gives the other requests in flight.
        concurrency = 1 + rate * float(matrix.latency_ms[request_mask, matrix.baseline].mean()) / 1000
    elif name.isdecimal() and int(name):
        concurrency = float(name)
        is_closed_loop = True
    is_light = concurrency is not None and concurrency < MAX_LIGHT_CONCURRENCY
    return MeasuredLoad(name, concurrency, is_closed_loop, rate, is_light, request_mask)
