"""The servers behind the gateway: loading and unloading them for `Admission`, health checks and recovery."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

import aiohttp

from rrlab.config.experiment import Experiment
from rrlab.config.servers import get_server_names, include_fallbacks
from rrlab.engines.launch import build_endpoint, check_launchable, make_mode_error
from rrlab.engines.memory_plan import ModePlan, measure_device_memory, plan_memory
from rrlab.engines.server import Server, attach_server, start_server
from rrlab.errors import EngineError, InputError, format_names
from rrlab.hardware.gpu import MB
from rrlab.serve.admission import Admission, WorkerState
from rrlab.serve.affinity import PrefixCacheState

logger = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.05
INITIAL_RETRY_DELAY_S = 0.25
MAX_RETRY_DELAY_S = 5.0
PROBE_TIMEOUT_S = 30
FAILURE_THRESHOLD = 3

# Takes a worker's name. A load returns its error, for `preload_modes` to raise.
type WorkerOperation = Callable[[str], Awaitable[EngineError | None]]


@dataclass
class GatewayWorker:
    """The runtime resources of one server. `Admission` holds its status."""

    name: str  # the first of its modes, whose settings launch it
    server: Server | None  # None while the engine is not running
    task: asyncio.Task[EngineError | None] | None = None  # the latest load, unload, health check or recovery
    consecutive_failures: int = 0


@dataclass
class GatewayMode:
    """One mode's use of a worker. `server` has the mode's request fields, and is None while the engine is stopped."""

    worker: GatewayWorker
    cache: PrefixCacheState
    server: Server | None = None


class WorkerPool:
    """The workers of `experiment` that a router has needed so far. Engines write their logs to `log_directory`.

    Attributes:
        experiment: The experiment, with each worker's launch settings adjusted by the memory plan.
        modes: The added modes by name. Those that share a server have one worker.
        admission: The state machine that decides when each worker is loaded and unloaded.
    """

    def __init__(self, experiment: Experiment, session: aiohttp.ClientSession, log_directory: Path) -> None:
        self.experiment = experiment
        self.modes: dict[str, GatewayMode] = {}
        self._workers: dict[str, GatewayWorker] = {}
        self._configured_experiment = experiment
        self._server_names = get_server_names(experiment)
        self._session = session
        self._registration_lock = asyncio.Lock()  # a reload and requests that pin a mode can add modes concurrently
        self._log_directory = log_directory
        self._device = measure_device_memory(experiment)
        self.admission = Admission(
            limit_bytes=self._device.limit_bytes,
            max_queue_length=experiment.serve.queue,
            timeout_s=experiment.serve.queue_timeout_s,
            min_residency_s=experiment.serve.least_stay_s,
            start_load=lambda worker_name: self._start_operation(worker_name, self._load_worker),
            start_unload=lambda worker_name: self._start_operation(worker_name, self._unload_worker),
        )

    async def add_modes(self, mode_names: Sequence[str]) -> None:
        """Create workers for `mode_names` and their fallbacks, without launching any engine.

        Raises:
            InputError: A mode is misconfigured or does not fit. The pool is then unchanged.
            EngineError: A running server with `switch = "sleep"` cannot be put to sleep.
        """
        async with self._registration_lock:
            await self._register_modes(mode_names)

    async def _register_modes(self, mode_names: Sequence[str]) -> None:
        new_names = [name for name in include_fallbacks(self.experiment, mode_names) if name not in self.modes]
        worker_names = {self._server_names[name]: name for name in self._workers}
        new_worker_names = []
        for name in new_names:
            if worker_names.setdefault(self._server_names[name], name) == name:
                new_worker_names.append(name)
        plans = await asyncio.to_thread(plan_memory, self._configured_experiment, new_worker_names, self._device)
        await asyncio.to_thread(self._check_modes, new_names)
        states = {name: _create_worker_state(name, plan) for name, plan in plans.items()}
        self._check_pinned_memory(list(states.values()))

        self.experiment = self.experiment.replace_modes({name: plan.mode for name, plan in plans.items()})
        for name in states:
            server = attach_server(self.experiment, name, self._session) if self.experiment.modes[name].url else None
            self._workers[name] = GatewayWorker(name, server)
        all_states = self.admission.workers | states
        for name in new_names:
            worker = self._workers[worker_names[self._server_names[name]]]
            server = worker.server.share_with_mode(name) if worker.server else None
            self.modes[name] = GatewayMode(worker, PrefixCacheState(name, caches_prefixes=False), server)
            self.admission.add_mode(name, all_states[worker.name], self.experiment.modes[name].fallback)
        for name in new_names:
            await _reset_cache_state(self.modes[name])
        for state in states.values():
            await self._initialize_attached_server(state)

    async def preload_modes(self, mode_names: Sequence[str]) -> None:
        """Load those of `mode_names` that fit, one at a time. Raise an EngineError if one fails to start."""
        for mode_name in mode_names:
            if not self.admission.try_load_mode(mode_name, perf_counter()):
                continue
            load_task = self.modes[mode_name].worker.task
            assert load_task is not None
            error = await load_task
            if error:
                raise error

    async def close(self) -> None:
        """Cancel all pending operations and stop every launched engine."""
        tasks = [worker.task for worker in self._workers.values() if worker.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(worker.server.stop() for worker in self._workers.values() if worker.server))

    def mark_unhealthy(self, mode_name: str, cause: str) -> None:
        """Take a mode's worker out of service and start its recovery, if it is ready."""
        if self.admission.modes[mode_name].worker.status != "ready":
            return
        server = self.modes[mode_name].server
        logger.warning("mode %r is down: %s", mode_name, server.endpoint.redact(cause) if server else cause)
        self._start_recovery(self.modes[mode_name].worker.name)

    def record_response(self, mode_name: str, is_success: bool) -> None:
        """Count a worker's response. Repeated server errors may be caused by the requests, so they trigger a probe."""
        worker = self.modes[mode_name].worker
        if is_success:
            worker.consecutive_failures = 0
            return
        worker.consecutive_failures += 1
        is_idle = worker.task is None or worker.task.done()
        if worker.consecutive_failures >= FAILURE_THRESHOLD and is_idle:
            self._start_operation(worker.name, self._check_health)

    async def watch_workers(self) -> None:
        """Detect exited engines and drive the timeouts of the admission queue, until cancelled."""
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            for worker_name, worker in self._workers.items():
                if worker.server and worker.server.has_exited:
                    self.mark_unhealthy(worker_name, f"its engine has exited; see {worker.server.log_path}")
            if self.admission.queue:
                self.admission.process_queue(perf_counter())

    async def read_memory_pressure(self) -> float | None:
        """Return the highest KV cache utilization among ready workers, or None if none reports it."""
        readings = []
        for worker_name, worker in list(self._workers.items()):  # a reload may add workers during the awaits
            if worker.server and self.admission.workers[worker_name].status == "ready":
                readings.append(await worker.server.read_memory_pressure())
        return max((reading for reading in readings if reading is not None), default=None)

    def _check_modes(self, mode_names: Sequence[str]) -> None:
        """Check the settings of `mode_names` before a request depends on them."""
        for mode_name in mode_names:
            check_launchable(self.experiment, mode_name)
            build_endpoint(self.experiment, mode_name)  # raises if the variable in `api_key_env` is unset

    def _check_pinned_memory(self, new_states: Sequence[WorkerState]) -> None:
        pinned_states = [state for state in new_states if not state.is_switchable]
        total_bytes = self.admission.reserved_bytes + sum(state.footprint.fixed_bytes for state in pinned_states)
        if pinned_states and total_bytes > self._device.limit_bytes:
            names = format_names(state.name for state in pinned_states)
            raise InputError(
                f"{self.experiment.path}: serve.memory_mb: the running servers {names} bring weights and workspace to "
                f"{total_bytes / MB:,.0f} MB, over the limit of {self._device.limit_bytes / MB:,.0f} MB"
            )

    async def _initialize_attached_server(self, state: WorkerState) -> None:
        """Bring a server given by `url` into line with its initial status. Launched modes have no server yet."""
        server = self._workers[state.name].server
        if server is None:
            return
        if state.is_switchable:
            await server.sleep()
        elif not await server.is_reachable():
            self.mark_unhealthy(state.name, f"nothing listens at {server.endpoint.url}")

    def _start_operation(self, worker_name: str, operation: WorkerOperation) -> None:
        """Run `operation` as the worker's task, after cancelling and awaiting any other task of that worker."""
        worker = self._workers[worker_name]
        previous_task = None if worker.task is asyncio.current_task() else worker.task

        async def run_operation() -> EngineError | None:
            if previous_task and previous_task.cancel():
                await asyncio.wait([previous_task])
            return await operation(worker_name)

        worker.task = asyncio.create_task(run_operation())

    def _start_recovery(self, worker_name: str) -> None:
        # `set_status` may evict the dead worker, and that unload must supersede the recovery.
        self._start_operation(worker_name, self._recover_worker)
        self.admission.set_status(worker_name, "dead", perf_counter())

    def _list_modes(self, worker: GatewayWorker) -> list[GatewayMode]:
        return [mode for mode in self.modes.values() if mode.worker is worker]

    def _set_server(self, worker: GatewayWorker, server: Server | None) -> None:
        worker.server = server
        for mode in self._list_modes(worker):
            mode.server = server.share_with_mode(mode.cache.mode) if server else None

    async def _probe_worker(self, worker_name: str) -> str | None:
        """Return the reason why the worker cannot generate, or None if it is healthy."""
        server = self._workers[worker_name].server
        if server is None:
            return "it is not running"
        probe = await server.probe(PROBE_TIMEOUT_S)
        # A server that refuses the probe's chat with HTTP 4xx is up, and may still serve plain completions.
        return None if probe.is_client_error else probe.error

    async def _launch_server(self, worker_name: str) -> Server:
        try:
            return await start_server(self.experiment, worker_name, self._session, self._log_directory)
        except InputError as error:
            # The settings were checked when the mode was added, so a missing file or unwritable log may be transient.
            raise EngineError(str(error)) from error

    async def _start_worker(self, worker_name: str) -> None:
        """Launch or wake the worker's server. Raise an EngineError unless it generates."""
        worker = self._workers[worker_name]
        server = worker.server
        if server is None:
            server = await self._launch_server(worker_name)
            self._set_server(worker, server)
        else:
            if self.experiment.modes[worker_name].switch == "sleep":
                await server.wake()
            failure = await self._probe_worker(worker_name)
            if failure:
                raise make_mode_error(self.experiment, worker_name, f"does not generate: {failure}", EngineError)
        worker.consecutive_failures = 0
        for mode in self._list_modes(worker):
            await _reset_cache_state(mode)

    async def _stop_worker(self, worker_name: str) -> None:
        """Stop the worker's engine if the gateway launched it."""
        worker = self._workers[worker_name]
        server = worker.server
        if server and server.is_launched:
            self._set_server(worker, None)
            await server.stop()

    async def _load_worker(self, worker_name: str) -> EngineError | None:
        try:
            await self._start_worker(worker_name)
        except EngineError as error:
            logger.warning("%s", error)
            self._start_recovery(worker_name)
            return error
        self.admission.set_status(worker_name, "ready", perf_counter())
        return None

    async def _unload_worker(self, worker_name: str) -> None:
        server = self._workers[worker_name].server
        if server and self.experiment.modes[worker_name].switch == "sleep":
            try:
                await server.sleep()
            except EngineError as error:  # a server that cannot be put to sleep has most likely exited
                logger.warning("%s", error)
                await self._stop_worker(worker_name)
        else:
            await self._stop_worker(worker_name)
        self.admission.set_status(worker_name, "cold", perf_counter())

    async def _check_health(self, worker_name: str) -> None:
        self._workers[worker_name].consecutive_failures = 0
        failure = await self._probe_worker(worker_name)
        if failure:
            self.mark_unhealthy(worker_name, failure)

    async def _recover_worker(self, worker_name: str) -> None:
        """Probe or relaunch a dead worker with exponential backoff, until it generates."""
        delay_s = INITIAL_RETRY_DELAY_S
        while True:
            await asyncio.sleep(delay_s)
            try:
                await self._start_worker(worker_name)
            except EngineError:
                await self._stop_worker(worker_name)  # so that the next attempt launches a new engine
                delay_s = min(2 * delay_s, MAX_RETRY_DELAY_S)
            else:
                logger.info("mode %r has recovered", worker_name)
                self.admission.set_status(worker_name, "ready", perf_counter())
                return


async def _reset_cache_state(mode: GatewayMode) -> None:
    """Replace a running mode's cache state, which ends every conversation's affinity. Speed estimates are kept."""
    if mode.server is None:
        return
    capabilities = await mode.server.detect_capabilities()
    mode.cache = replace(mode.cache, caches_prefixes=capabilities.caches_prefixes, consecutive_misses=0)


def _create_worker_state(worker_name: str, plan: ModePlan) -> WorkerState:
    """Return a worker's initial state. A server given by `url` that cannot sleep is always resident."""
    is_switchable = bool(plan.mode.engine or plan.mode.switch)
    return WorkerState(worker_name, plan.footprint, is_switchable, status="cold" if is_switchable else "ready")
