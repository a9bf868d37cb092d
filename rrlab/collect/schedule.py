"""The order of measurements.

A step is one request in one mode, repeat and load. A pass is all steps of one repeat and load. The workload is divided
into rounds, and within a round each set of modes that fits in memory gets one time slice for all of its passes. Within
a pass the modes of a set alternate in windows.
"""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rrlab.config.experiment import Experiment
from rrlab.loadgen.patterns import Load
from rrlab.workloads.requests import Request

# The size of the first round under a time budget, which measures the cost of a request.
PILOT_REQUEST_COUNT = 8
TIME_BUDGET_UTILIZATION = 0.9
# The requests in flight while untimed answers are collected.
ANSWER_CONCURRENCY = 16
_SHARE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Step:
    """One measurement. `request_index` is the request's index in the workload."""

    request_index: int
    mode: str
    repeat: int
    load: Load


type Passes = list[list[Step]]


def iterate_steps(passes: Passes) -> Iterator[Step]:
    """Yield the steps of every pass."""
    for steps in passes:
        yield from steps


def filter_steps(passes: Passes, predicate: Callable[[Step], bool]) -> Passes:
    """Return `passes` with only the steps that satisfy `predicate`. A pass may become empty."""
    return [list(filter(predicate, steps)) for steps in passes]


def build_passes(experiment: Experiment, requests: list[Request], loads: list[Load]) -> Passes:
    """Return every step of `experiment`. Each request visits the modes in its own random order."""
    rng = random.Random(0)
    modes = list(experiment.modes)
    passes = []
    for repeat in range(experiment.collect.repeats):
        for load in loads:
            steps = []
            for request_index in range(len(requests)):
                for mode in rng.sample(modes, len(modes)):
                    steps.append(Step(request_index, mode, repeat, load))
            passes.append(steps)

    if experiment.collect.repeats == 1:
        unscored_indices = [index for index, request in enumerate(requests) if request.answer is None]
        repeated_indices = unscored_indices[: experiment.collect.baseline_repeats]
        passes.append([Step(index, str(experiment.baseline), 1, loads[0]) for index in repeated_indices])
    return passes


def pack_colocated_modes(
    memory_shares: dict[str, float], process_names: Mapping[str, str], together: bool | None
) -> list[list[str]]:
    """Pack modes, first fit, into sets that fit in memory together. The modes of one process are in one set.

    Args:
        memory_shares: The share of the device's memory that each mode's process needs.
        process_names: The process of each mode.
        together: The `collect.together` setting. True forces one set, and False one set for each process.
    """
    if together is True:
        return [list(memory_shares)]
    modes_by_process: dict[str, list[str]] = {}
    for mode in memory_shares:
        modes_by_process.setdefault(process_names[mode], []).append(mode)
    if together is False:
        return list(modes_by_process.values())

    mode_sets: list[list[str]] = []
    for modes in modes_by_process.values():
        for mode_set in mode_sets:
            process_shares = {process_names[mode]: memory_shares[mode] for mode in (*mode_set, *modes)}
            if sum(process_shares.values()) <= 1 + _SHARE_TOLERANCE:
                mode_set.extend(modes)
                break
        else:
            mode_sets.append(modes)
    return mode_sets


def estimate_request_count(remaining_s: float, launch_time_s: float, request_time_s: float) -> int:
    """Estimate how many requests a round can complete in `remaining_s`, from the previous round's costs."""
    return int(TIME_BUDGET_UTILIZATION * (remaining_s - launch_time_s) / request_time_s)


def compute_min_round_size(loads: Iterable[Load], pending_indices: list[int]) -> int:
    """Return how many of the requests at `pending_indices` fill one window of every open-loop load."""
    window_sizes = [compute_window_size(load, pending_indices) for load in loads if not load.is_closed_loop]
    return max(window_sizes, default=1)


def compute_window_size(load: Load, pending_indices: Sequence[int]) -> int:
    """Return how many of the requests at `pending_indices` fill one window of `load`."""
    for request_count, last_index in enumerate(pending_indices, start=1):
        if load.is_window_full(pending_indices[0], last_index, request_count):
            return request_count
    return len(pending_indices)


def iterate_mode_queues(steps: list[Step]) -> Iterator[deque[Step]]:
    """Split one pass into a queue for each mode, and repeatedly yield the queue that is furthest behind.

    The caller must pop at least one step from the front of each queue that it receives.
    """
    queues: dict[str, deque[Step]] = {}
    for step in steps:
        queues.setdefault(step.mode, deque()).append(step)
    step_indices = {step: index for index, step in enumerate(steps)}
    while any(queues.values()):
        nonempty_queues = [queue for queue in queues.values() if queue]
        yield min(nonempty_queues, key=lambda queue: step_indices[queue[0]])


def pop_window_steps(queue: deque[Step], should_extend: Callable[[], bool]) -> Iterator[Step]:
    """Pop and yield steps until they fill a window of their load and `should_extend` returns False.

    A remainder of less than half the window is included in it.
    """
    first_step = queue[0]
    step_count = 0
    while queue:
        step = queue.popleft()
        step_count += 1
        yield step
        is_full = first_step.load.is_window_full(first_step.request_index, step.request_index, step_count)
        if is_full and not should_extend() and len(queue) >= step_count / 2:
            return
