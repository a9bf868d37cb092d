"""The rounds of a collection, and the order of requests that makes each of them a sample of the workload."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rrlab.collect.schedule import Step, compute_window_size
from rrlab.collect.strata import STRATUM_FACTORS
from rrlab.loadgen.patterns import Load
from rrlab.storage.hashing import hash_value
from rrlab.workloads.requests import Request

MAX_TIME_SLICED_ROUNDS = 4
REQUESTS_PER_EXTRA_ROUND = 50
# With successive halving, each further round doubles the timed requests.
FIRST_ROUND_SIZE = 32


@dataclass(frozen=True)
class Rounds:
    """A division of the steps into rounds, by position: a step's request index divided by the stride of its load.

    Attributes:
        ends: The exclusive end position of each round. The last is the number of requests.
        strides: The requests of one position, by load name. A heavy load needs more of them to fill a window.
    """

    ends: list[int]
    strides: Mapping[str, int]

    def get_position(self, step: Step) -> int:
        """Return the position of `step`."""
        return step.request_index // self.strides[step.load.name]

    def count_requests(self, load_name: str, end: int) -> int:
        """Return the number of requests before the position `end` under `load_name`."""
        return min(end * self.strides[load_name], self.ends[-1])

    def get_end(self, position: int) -> int:
        """Return the end of the round that holds `position`, or of the last round if there is none."""
        return next((end for end in self.ends if end > position), self.ends[-1])


def plan_rounds(request_count: int, loads: Sequence[Load], *, is_time_sliced: bool, halving: bool) -> Rounds:
    """Divide `request_count` requests under each of `loads` into rounds."""
    if not halving:
        round_count = 1
        if is_time_sliced:
            round_count = min(MAX_TIME_SLICED_ROUNDS, 1 + request_count // REQUESTS_PER_EXTRA_ROUND)
        ends = [request_count * round_number // round_count for round_number in range(1, round_count + 1)]
        return Rounds(ends, {load.name: 1 for load in loads})

    ends = []
    end = FIRST_ROUND_SIZE
    while end < request_count:
        ends.append(end)
        end *= 2
    window_sizes = {load.name: compute_window_size(load, range(request_count)) for load in loads}
    strides = {name: math.ceil(window_size / FIRST_ROUND_SIZE) for name, window_size in window_sizes.items()}
    return Rounds([*ends, request_count], strides)


def shuffle_requests(requests: Sequence[Request]) -> list[Request]:
    """Return `requests` in the order of `compute_sample_order`."""
    groups = [request.group or request.request_id for request in requests]
    order = compute_sample_order(groups, [request.task for request in requests])
    return [requests[index] for index in order]


def compute_sample_order(groups: Sequence[str], tasks: Sequence[str | None]) -> list[int]:
    """Return the request indices in an order of which any first part is a random sample.

    It is stratified by task and group size. A group stays together and in order, because its requests share a
    prefix. The order follows from hashes of the names, so a resumed collection has the same one.

    Args:
        groups: The group of each request.
        tasks: The task of each request. A group counts towards that of its first request.
    """
    indices_by_group: dict[str, list[int]] = {}
    for index, group in enumerate(groups):
        indices_by_group.setdefault(group, []).append(index)
    groups_by_stratum: dict[tuple[str | int | None, ...], list[str]] = {}
    for group in sorted(indices_by_group, key=lambda name: hash_value(["timing", name])):
        indices = indices_by_group[group]
        exceeded_sizes = [size for size in STRATUM_FACTORS if len(indices) >= size]
        groups_by_stratum.setdefault((tasks[indices[0]], *exceeded_sizes), []).append(group)

    quantiles = {}
    for stratum, stratum_groups in groups_by_stratum.items():
        # Without an offset, every small stratum would be at the start.
        digest = hash_value(["timing", *stratum])
        offset = int(digest, 16) / 16 ** len(digest)
        for rank, group in enumerate(stratum_groups):
            quantiles[group] = (rank + offset) / len(stratum_groups)
    return [index for group in sorted(quantiles, key=quantiles.__getitem__) for index in indices_by_group[group]]
