"""The servers that a collection has running, and the energy meters on their GPUs."""

import asyncio
import os
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from time import perf_counter

import aiohttp

from rrlab.collect.journal import WritableJournal
from rrlab.collect.provenance import check_files_unchanged
from rrlab.collect.sharing import get_process_names
from rrlab.config.experiment import Experiment
from rrlab.config.servers import merge_server_settings
from rrlab.engines.fingerprints import compute_launch_fingerprints
from rrlab.engines.launch import make_mode_error
from rrlab.engines.server import Server, ServerCapabilities, start_server
from rrlab.errors import EngineError, format_names
from rrlab.hardware import gpu as gpu_hardware
from rrlab.hardware.energy import EnergyMeter, detect_energy_source, run_meter
from rrlab.hardware.gpu import MIN_ENGINE_MEMORY_MB, Gpu
from rrlab.loadgen.warmup import WARM_UP_BODIES
from rrlab.traces.kv_pool import KvPool
from rrlab.traces.metadata import IdlePowerRecord, LaunchRecord

DRIFT_PROBE_COUNT = 3
MEMORY_RELEASE_TIMEOUT_S = 30
MEMORY_RELEASE_POLL_S = 0.2


def read_used_mb(gpu: Gpu) -> float:
    """Return the memory in use on `gpu`, or 0 if the driver does not report it."""
    return gpu.get_used_mb() or 0


@dataclass
class PooledServer:
    """A mode's warmed-up server, and its measurement state.

    Attributes:
        kv_pool: The KV cache that the server allocated at launch.
        gpu_memory_mb: The memory that the server has allocated on each GPU.
        meters: One energy meter for each of its GPUs, or none if any of them cannot be metered.
        current_pass: The (repeat, load name) that the server is measuring.
        sent_indices: The workload indices of the requests that it has received in that pass.
    """

    server: Server
    capabilities: ServerCapabilities
    kv_pool: KvPool = field(default_factory=KvPool)
    gpu_memory_mb: dict[Gpu, float] = field(default_factory=dict)
    meters: list[EnergyMeter] = field(default_factory=list)
    current_pass: tuple[int, str] | None = None
    sent_indices: set[int] = field(default_factory=set)

    async def read_memory_pressure(self) -> float | None:
        """Return the share of the KV cache in use, or None if the server does not report it."""
        if not self.capabilities.reports_memory_pressure:
            return None
        return await self.server.read_memory_pressure()

    async def measure_probe_latency_ms(self) -> float:
        """Return the median latency of a fixed small request, which shows whether the machine's speed drifts."""
        latencies_ms = []
        for _ in range(DRIFT_PROBE_COUNT):
            result = await self.server.generate_completion(WARM_UP_BODIES[0])
            latencies_ms.append(result.latency_ms)
        return median(latencies_ms)

    def measure_memory_mb(self) -> float | None:
        """Return the server's GPU memory, or its resident memory if it runs on a CPU."""
        if self.gpu_memory_mb:
            return round(sum(self.gpu_memory_mb.values()))
        return self.server.measure_resident_mb()

    async def stop(self) -> None:
        """Stop the server, and wait until at least half of its GPU memory is free.

        The driver releases the memory shortly after the process ends, and the next engine needs it.
        """
        target_mb = {gpu: read_used_mb(gpu) - allocated_mb / 2 for gpu, allocated_mb in self.gpu_memory_mb.items()}
        await self.server.stop()
        deadline_s = perf_counter() + MEMORY_RELEASE_TIMEOUT_S
        while perf_counter() < deadline_s and any(read_used_mb(gpu) > target_mb[gpu] for gpu in target_mb):
            await asyncio.sleep(MEMORY_RELEASE_POLL_S)


class ServerPool:
    """The running servers of a collection. Launches and idle power readings are recorded in the journal.

    Attributes:
        process_names: The process of each mode of the experiment.
        servers: The running servers, by mode. The first mode of each process owns it.
        launch_count: The number of processes launched so far.
        total_launch_time_s: The time spent so far on stopping and starting servers.
    """

    def __init__(
        self, experiment: Experiment, session: aiohttp.ClientSession, log_directory: Path, journal: WritableJournal
    ) -> None:
        self._experiment = experiment
        self._session = session
        self._log_directory = log_directory
        self._journal = journal
        self._meters: dict[Gpu, EnergyMeter] = {}
        self._meter_stack = ExitStack()
        self.process_names = get_process_names(experiment)
        self.servers: dict[str, PooledServer] = {}
        self.launch_count = 0
        self.total_launch_time_s = 0.0

    async def set_active_modes(self, modes: list[str], optional_modes: Collection[str] = ()) -> dict[str, EngineError]:
        """Stop the processes that serve none of `modes`, then start those that are not running, one at a time.

        Returns:
            The error of each of `optional_modes` that did not start.

        Raises:
            EngineError: The server of another mode does not start.
        """
        start_s = perf_counter()
        required_processes = {self.process_names[mode] for mode in modes}
        for mode in list(self.servers):
            if mode in self.servers and self.process_names[mode] not in required_processes:
                await self._stop_process(mode)
        new_meters: list[EnergyMeter] = []
        failures = {}
        for mode in modes:
            if mode in self.servers:
                continue
            running_modes = self._list_process_modes(mode)
            try:
                if running_modes:
                    await self._share_process(self.servers[running_modes[0]], mode)
                else:
                    await self._start_mode(mode)
                    new_meters += self.servers[mode].meters
            except EngineError as error:
                if mode not in optional_modes:
                    raise
                failures[mode] = error
        for gpu, meter in self._meters.items():
            if meter in new_meters:
                await self._record_idle_power(gpu, meter)
        self.total_launch_time_s += perf_counter() - start_s
        return failures

    async def restart_mode(self, mode: str) -> None:
        """Replace the process of `mode` with a new one, whose prefix cache is empty."""
        active_modes = list(self.servers)
        restarted_modes = self._list_process_modes(mode)
        await self.set_active_modes([other_mode for other_mode in active_modes if other_mode not in restarted_modes])
        await self.set_active_modes(active_modes)

    async def close(self) -> None:
        """Stop every server and meter."""
        with self._meter_stack:
            await self.set_active_modes([])

    def _list_process_modes(self, mode: str) -> list[str]:
        """Return the running modes that have the process of `mode`, starting with its owner."""
        return [name for name in self.servers if self.process_names[name] == self.process_names[mode]]

    async def _stop_process(self, mode: str) -> None:
        owner, *_ = [self.servers.pop(name) for name in self._list_process_modes(mode)]
        await owner.stop()

    async def _share_process(self, owner: PooledServer, mode_name: str) -> None:
        self._check_gpus_exist(mode_name)
        server = owner.server.share_with_mode(mode_name)
        await server.wait_until_ready()
        pooled_server = await _warm_up_server(server)
        self.servers[mode_name] = replace(
            pooled_server, kv_pool=owner.kv_pool, gpu_memory_mb=owner.gpu_memory_mb, meters=owner.meters
        )

    async def _start_mode(self, mode_name: str) -> None:
        start_s = perf_counter()
        mode = merge_server_settings(self._experiment, mode_name)
        self._check_gpus_exist(mode_name)
        visible_gpus = gpu_hardware.list_visible_gpus(os.environ | mode.env)
        initial_used_mb = {gpu: read_used_mb(gpu) for gpu in visible_gpus}

        server = await start_server(self._experiment, mode_name, self._session, self._log_directory)
        load_s = perf_counter() - start_s
        pooled_server = await _warm_up_server(server)
        self.servers[mode_name] = pooled_server

        if server.is_launched:
            self.launch_count += 1
            pooled_server.gpu_memory_mb = _measure_allocated_mb(initial_used_mb)
            memory_mb = pooled_server.measure_memory_mb()
            # An engine downloads the latest revision of a hub model, so its weights are known only now.
            digests = await asyncio.to_thread(compute_launch_fingerprints, self._experiment, mode_name)
            check_files_unchanged(self._journal, mode_name, digests)
            record = LaunchRecord(mode=mode_name, load_s=round(load_s, 1), memory_mb=memory_mb, files=digests)
            self._journal.append_entries(record)
        pooled_server.kv_pool = await server.detect_kv_pool()
        used_gpus = [
            gpu for gpu in gpu_hardware.list_gpus() if gpu.uuid in mode.gpus or gpu in pooled_server.gpu_memory_mb
        ]
        pooled_server.meters = self._start_meters(used_gpus)

    def _check_gpus_exist(self, mode_name: str) -> None:
        present_uuids = [gpu.uuid for gpu in gpu_hardware.list_gpus()]
        unknown_uuids = [uuid for uuid in self._experiment.modes[mode_name].gpus if uuid not in present_uuids]
        if unknown_uuids:
            cause = f"`gpus`: no GPU {format_names(unknown_uuids)}; this machine has {format_names(present_uuids)}"
            raise make_mode_error(self._experiment, mode_name, cause)

    def _start_meters(self, gpus: list[Gpu]) -> list[EnergyMeter]:
        """Return a running meter for each of `gpus`. Servers that share a GPU share its meter."""
        sources = {}
        for gpu in gpus:
            source = detect_energy_source(gpu)
            # Meter only if every GPU has an energy source; otherwise `energy_j` would be undercounted.
            if source is None:
                return []
            sources[gpu] = source
        for gpu, source in sources.items():
            if gpu not in self._meters:
                self._meters[gpu] = self._meter_stack.enter_context(run_meter(gpu, source))
        return [self._meters[gpu] for gpu in gpus]

    async def _record_idle_power(self, gpu: Gpu, meter: EnergyMeter) -> None:
        await asyncio.to_thread(meter.measure_idle_power)
        record = IdlePowerRecord(card=gpu.name, source=meter.source, idle_w=meter.idle_w, period_s=meter.period_s)
        self._journal.append_entries(record)


async def _warm_up_server(server: Server) -> PooledServer:
    """Warm up `server` and detect its capabilities. Stop it if that fails or is cancelled."""
    try:
        for body in WARM_UP_BODIES:
            await server.generate_completion(body)
        capabilities = await server.detect_capabilities()
    except BaseException:
        await server.stop()
        raise
    # A constant salt among the mode's fields would override the one that isolates each pass and mode.
    request_fields = server.endpoint.request_fields
    unsalted_fields = {name: value for name, value in request_fields.items() if name != capabilities.cache_salt_field}
    server.endpoint = replace(server.endpoint, request_fields=unsalted_fields)
    return PooledServer(server, capabilities)


def _measure_allocated_mb(initial_used_mb: dict[Gpu, float]) -> dict[Gpu, float]:
    """Return the growth in used memory on each GPU that a newly launched engine occupies.

    Inside a container, process ids do not match NVML's, so only this growth identifies the engine's GPUs.
    """
    allocated_mb = {}
    for gpu, initial_mb in initial_used_mb.items():
        growth_mb = read_used_mb(gpu) - initial_mb
        if growth_mb >= MIN_ENGINE_MEMORY_MB:
            allocated_mb[gpu] = growth_mb
    return allocated_mb
