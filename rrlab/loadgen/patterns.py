"""Load patterns: closed loop (fixed concurrency) and open loop (scheduled arrivals)."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from itertools import count
from time import perf_counter
from typing import Any

import numpy as np

from rrlab.config.experiment import CollectionConfig, ReplayConfig
from rrlab.errors import InputError
from rrlab.storage.readers import strip_compression_suffix
from rrlab.traces.arrivals import read_arrivals

SINGLE_STREAM_LOAD = "1"
# A closed-loop window holds at least REQUESTS_PER_SLOT x concurrency requests.
REQUESTS_PER_SLOT = 8
# An open-loop window must reach both minimums, so that queues have time to build.
MIN_OPEN_LOOP_WINDOW_S = 60.0
MIN_OPEN_LOOP_WINDOW_REQUESTS = 50


@dataclass(frozen=True)
class Load:
    """A named load pattern.

    Attributes:
        name: The value of the trace table's `load` column.
        concurrency: The number of requests in flight in a closed loop, or None for an open loop.
        times_s: The scheduled arrival time of each request of the workload. Empty in a closed loop.
    """

    name: str
    concurrency: int | None = None
    times_s: np.ndarray = field(default_factory=lambda: np.zeros(0), compare=False)

    @property
    def is_closed_loop(self) -> bool:
        return self.concurrency is not None

    def is_window_full(self, first_index: int, last_index: int, request_count: int) -> bool:
        """Return whether `request_count` requests, spanning these workload indices, fill a measurement window."""
        if self.concurrency == 1:
            return True
        if self.concurrency is not None:
            return request_count >= REQUESTS_PER_SLOT * self.concurrency
        duration_s = float(self.times_s[last_index] - self.times_s[first_index])
        return duration_s >= MIN_OPEN_LOOP_WINDOW_S and request_count >= MIN_OPEN_LOOP_WINDOW_REQUESTS


def build_loads(config: CollectionConfig, request_count: int) -> list[Load]:
    """Return the distinct loads that `config` specifies, for a workload of `request_count` requests.

    Raises:
        InputError: A replay file is malformed, has too few arrivals, or gives the same load name as another.
    """
    concurrency_levels = config.concurrency or []
    if not (concurrency_levels or config.rates or config.replay):
        concurrency_levels = [1]
    loads = [Load(str(concurrency), concurrency) for concurrency in concurrency_levels]

    unit_rate_times_s = np.random.default_rng(0).exponential(size=request_count).cumsum()
    for rate in config.rates:
        loads.append(Load(f"poisson-{rate:g}", times_s=unit_rate_times_s / rate))

    for replay in config.replay:
        replay_load = _read_replay_load(replay, request_count)
        if any(load.name == replay_load.name for load in loads):
            raise InputError(
                f"{replay.file}: another replay is also named {replay_load.name!r}; rename one of the files"
            )
        loads.append(replay_load)

    loads_by_name = {load.name: load for load in loads}
    return list(loads_by_name.values())


def _read_replay_load(replay: ReplayConfig, request_count: int) -> Load:
    arrivals = read_arrivals(replay.file, columns=replay.columns, option_name="replay.columns")
    times_s = arrivals.table["arrival_s"].to_numpy() / replay.speed
    if len(times_s) < request_count:
        raise InputError(
            f"{replay.file}: has {len(times_s):,} arrivals for {request_count:,} requests; set `workload.limit`"
        )
    return Load(f"{strip_compression_suffix(replay.file).stem}-x{replay.speed:g}", times_s=times_s[:request_count])


async def run_closed_loop[Item](
    items: Iterator[Item],
    concurrency: int,
    send: Callable[[Item], Awaitable[object]],
    send_filler: Callable[[int], Awaitable[bool]],
) -> None:
    """Send every item, keeping `concurrency` requests in flight until the last item completes.

    Args:
        items: The items to measure.
        concurrency: The number of requests in flight.
        send: Sends one item.
        send_filler: Sends the unmeasured request with the given sequence number, and returns whether it succeeded.
            Fillers occupy the idle slots once `items` is exhausted; otherwise the last items would run at a lower
            concurrency. A slot stops sending fillers after a failure.
    """
    measuring_slot_count = concurrency
    filler_numbers = count()
    items_completed = asyncio.Event()

    async def run_slot() -> None:
        nonlocal measuring_slot_count
        for item in items:
            await send(item)
        measuring_slot_count -= 1
        if measuring_slot_count == 0:
            items_completed.set()
        while not items_completed.is_set():
            succeeded = await send_filler(next(filler_numbers))
            if not succeeded:
                return

    async with asyncio.TaskGroup() as task_group:
        slot_tasks = [task_group.create_task(run_slot()) for _ in range(concurrency)]
        await items_completed.wait()
        for task in slot_tasks:
            task.cancel()


async def run_open_loop[Item](
    arrivals: list[tuple[Item, float]], send: Callable[[Item, float], Coroutine[Any, Any, object]]
) -> None:
    """Send each item at its scheduled time, regardless of how many requests are in flight.

    Args:
        arrivals: Each item and its arrival time in seconds, in ascending order. The first is sent at once.
        send: Sends one item. Its second argument is the scheduled time on the `perf_counter` clock.
    """
    _, first_arrival_s = arrivals[0]
    clock_offset_s = perf_counter() - first_arrival_s
    async with asyncio.TaskGroup() as task_group:
        for item, arrival_s in arrivals:
            scheduled_s = clock_offset_s + arrival_s
            await asyncio.sleep(scheduled_s - perf_counter())
            task_group.create_task(send(item, scheduled_s))
