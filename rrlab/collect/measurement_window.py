"""One measurement window: an interval in which a single mode has the machine to itself."""

import asyncio
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any
from uuid import uuid4

from rrlab.collect.schedule import Step, pop_window_steps
from rrlab.collect.server_pool import PooledServer, read_used_mb
from rrlab.engines.client import GenerationResult
from rrlab.engines.server import MEMORY_PRESSURE_INTERVAL_S
from rrlab.hardware.energy import Checkpoint, compute_energy_shares
from rrlab.loadgen.patterns import Load, run_closed_loop, run_open_loop
from rrlab.traces.metadata import EnergyMismatchRecord
from rrlab.workloads.requests import Request, add_cache_buster

MAX_FILLER_TEMPLATES = 64
FILLER_MARKER_LENGTH = 8


@dataclass
class RequestSample:
    """One request sent in a window. Times are on the `perf_counter` clock.

    Attributes:
        step: The step that it measures, or None for a filler.
        planned_s: Its scheduled time under an open-loop load.
        result: None while the request is in flight, and for a cancelled filler.
    """

    step: Step | None
    start_s: float
    concurrency: int
    memory_pressure: float | None
    planned_s: float | None
    end_s: float | None = None
    result: GenerationResult | None = None
    energy_j: float | None = None

    @property
    def has_failed(self) -> bool:
        return self.result is not None and bool(self.result.error)


class MeasurementWindow:
    """Sends one window of steps to a server, with `salt_fields` added to every request body. Use it once.

    Attributes:
        energy_mismatches: After `measure_steps`, a record for each GPU whose energy failed the cross-check.
    """

    def __init__(self, pooled_server: PooledServer, requests: list[Request], salt_fields: dict[str, str]) -> None:
        self._pooled_server = pooled_server
        self._server = pooled_server.server
        self._meters = pooled_server.meters
        self._requests = requests
        self._salt_fields = salt_fields
        self._samples: list[RequestSample] = []
        self._in_flight_count = 0
        self._memory_pressure: float | None = None
        self.energy_mismatches: list[EnergyMismatchRecord] = []

    async def measure_steps(self, queue: deque[Step]) -> list[RequestSample]:
        """Pop one window of steps from the front of `queue`, and return their completed samples in sending order."""
        gpu_memory_mb = self._pooled_server.gpu_memory_mb
        self._memory_pressure = await self._pooled_server.read_memory_pressure()
        initial_used_mb = {gpu: read_used_mb(gpu) for gpu in gpu_memory_mb}
        first_checkpoints = await self._take_checkpoints()

        await self._send_window(queue)

        end_s = perf_counter()
        self._attribute_energy(first_checkpoints, await self._take_checkpoints(), end_s)
        for gpu, initial_mb in initial_used_mb.items():
            gpu_memory_mb[gpu] += max(read_used_mb(gpu) - initial_mb, 0)
        if any(sample.step is None for sample in self._samples):
            # The probe's response arrives after the server has discarded the cancelled fillers.
            await self._server.probe()
        return [sample for sample in self._samples if sample.step is not None]

    async def _take_checkpoints(self) -> list[Checkpoint]:
        return await asyncio.gather(*(asyncio.to_thread(meter.take_checkpoint) for meter in self._meters))

    async def _send_window(self, queue: deque[Step]) -> None:
        load = queue[0].load
        # Short requests share a window, so that it lasts long enough for the energy meters.
        min_end_s = perf_counter() + max((meter.min_window_s for meter in self._meters), default=0)

        def should_extend() -> bool:
            return load.is_closed_loop and perf_counter() < min_end_s

        steps = pop_window_steps(queue, should_extend)
        if load.concurrency == 1:
            await self._send_sequentially(steps)
        else:
            await self._send_concurrently(steps, load)

    async def _send_sequentially(self, steps: Iterator[Step]) -> None:
        for step in steps:
            succeeded = await self._send_step(step)
            if not succeeded:
                return

    async def _send_concurrently(self, steps: Iterator[Step], load: Load) -> None:
        polling_task = asyncio.create_task(self._poll_memory_pressure())
        try:
            if load.concurrency is None:
                arrivals = [(step, load.times_s[step.request_index]) for step in steps]
                await run_open_loop(arrivals, self._send_step)
            else:
                await run_closed_loop(steps, load.concurrency, self._send_step, self._send_filler)
        finally:
            polling_task.cancel()

    async def _poll_memory_pressure(self) -> None:
        while self._pooled_server.capabilities.reports_memory_pressure:
            await asyncio.sleep(MEMORY_PRESSURE_INTERVAL_S)
            self._memory_pressure = await self._pooled_server.read_memory_pressure()

    async def _send_step(self, step: Step, planned_s: float | None = None) -> bool:
        return await self._send_body(self._requests[step.request_index].build_body(), step, planned_s)

    async def _send_filler(self, filler_number: int) -> bool:
        """Send a cache-busted copy of one of this window's requests that has not failed."""
        template_indices = []
        for sample in self._samples[:MAX_FILLER_TEMPLATES]:
            if sample.step is not None and not sample.has_failed:
                template_indices.append(sample.step.request_index)
        if not template_indices:
            return False
        request = self._requests[template_indices[filler_number % len(template_indices)]]
        body = add_cache_buster(request.build_body(), uuid4().hex[:FILLER_MARKER_LENGTH])
        return await self._send_body(body, step=None, planned_s=None)

    async def _send_body(self, body: dict[str, Any], step: Step | None, planned_s: float | None) -> bool:
        """Send `body`, record its sample, and return whether it succeeded."""
        self._in_flight_count += 1
        concurrency = self._in_flight_count
        if step is not None and step.load.concurrency is not None:
            concurrency = step.load.concurrency
        sample = RequestSample(step, perf_counter(), concurrency, self._memory_pressure, planned_s)
        self._samples.append(sample)
        sample.result = await self._server.generate_completion(body | self._salt_fields)
        sample.end_s = perf_counter()
        self._in_flight_count -= 1
        return not sample.has_failed

    def _attribute_energy(
        self, first_checkpoints: list[Checkpoint], last_checkpoints: list[Checkpoint], end_s: float
    ) -> None:
        """Divide the window's energy among its samples, fillers included, if every meter has a reading."""
        readings_j = []
        for meter, first, last in zip(self._meters, first_checkpoints, last_checkpoints, strict=True):
            reading = meter.compute_energy(first, last, end_s - self._samples[0].start_s)
            readings_j.append(reading.energy_j)
            if reading.mismatch_ratio is not None:
                self.energy_mismatches.append(EnergyMismatchRecord(card=meter.gpu.name, ratio=reading.mismatch_ratio))
        if readings_j and all(readings_j):
            total_energy_j = sum(filter(None, readings_j))
            spans = [(sample.start_s, sample.end_s or end_s) for sample in self._samples]
            for sample, share in zip(self._samples, compute_energy_shares(spans), strict=True):
                sample.energy_j = float(f"{share * total_energy_j:.6g}")
