"""Admission control: a state machine that decides which requests run or queue, and which modes are resident.

It performs no I/O and reads no clock: every method that depends on the time takes `now_s`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from rrlab.engines.memory import MIN_RESIDENCY_LOAD_RATIO, MemoryFootprint

type WorkerStatus = Literal["cold", "loading", "ready", "unloading", "dead"]
type RejectionReason = Literal["queue_full", "timeout", "dead", "too_large", "stopping"]

DEAD_WORKER_TIMEOUT_S = 2.0


@dataclass(eq=False)
class WorkerState:
    """The status and memory reservations of one server, which is named after the first of its modes.

    A worker that is not switchable is never evicted.
    """

    name: str
    footprint: MemoryFootprint
    is_switchable: bool
    status: WorkerStatus = "cold"
    in_flight_count: int = 0
    kv_bytes: int = 0
    status_changed_s: float = 0.0
    last_used_s: float = 0.0
    load_duration_s: float = 0.0  # of the most recent load

    @property
    def reserved_bytes(self) -> int:
        """Return the device memory reserved for this worker. A KV pool is part of its fixed bytes."""
        fixed_bytes = 0 if self.status == "cold" else self.footprint.fixed_bytes
        if self.footprint.kv_pool_bytes is None:
            return fixed_bytes + self.kv_bytes
        return fixed_bytes

    def get_required_bytes(self, token_count: int) -> int:
        """Return the device memory that this worker needs to serve one request of `token_count` tokens."""
        if self.footprint.kv_pool_bytes is None:
            return self.footprint.fixed_bytes + self.footprint.get_kv_bytes(token_count)
        return self.footprint.fixed_bytes


@dataclass(eq=False, slots=True)
class ModeState:
    """A mode's worker, which it may share with other modes, and its part of that worker's reservations."""

    name: str
    worker: WorkerState
    fallback: str | None = None
    in_flight_count: int = 0
    kv_bytes: int = 0

    def add_reservation(self, request_count: int, token_count: int) -> None:
        """Reserve capacity for `request_count` requests of `token_count` tokens. A negative count releases it."""
        kv_bytes = request_count * self.worker.footprint.get_kv_bytes(token_count)
        self.in_flight_count += request_count
        self.kv_bytes += kv_bytes
        self.worker.in_flight_count += request_count
        self.worker.kv_bytes += kv_bytes


@dataclass(eq=False, slots=True)
class AdmissionRequest:
    """A request for a mode.

    Unless it is released first, admission sets either `rejection_reason` or `worker`, the mode that serves it.
    """

    mode: str
    token_count: int
    arrival_s: float
    allows_fallback: bool = True
    worker: str | None = None
    rejection_reason: RejectionReason | None = None
    is_deferred: bool = False
    reload_s: float = 0.0  # the part of its wait during which its mode was being switched in
    on_resolved: Callable[[], object] | None = None  # called when a deferred request is admitted or rejected


# For each queued request, in queue order: the worker that it waits for, or None if it can never fit.
type TargetWorkers = list[WorkerState | None]


class Admission:
    """The request queue and the memory accounting of all workers.

    Args:
        limit_bytes: The maximum device memory that may be reserved.
        max_queue_length: The maximum number of queued requests.
        timeout_s: The maximum queueing time, excluding the loading of the request's mode.
        min_residency_s: The time after loading before a mode may be evicted. None scales it with the load duration.
        start_load: Starts loading the named worker. It must return before it calls `set_status` with the result.
        start_unload: Starts unloading the named worker, under the same condition.
    """

    def __init__(
        self,
        limit_bytes: float,
        max_queue_length: int,
        timeout_s: float,
        min_residency_s: float | None,
        start_load: Callable[[str], object],
        start_unload: Callable[[str], object],
    ) -> None:
        self.limit_bytes = limit_bytes
        self.workers: dict[str, WorkerState] = {}
        self.modes: dict[str, ModeState] = {}
        self.queue: list[AdmissionRequest] = []
        self._max_queue_length = max_queue_length
        self._timeout_s = timeout_s
        self._min_residency_s = min_residency_s
        self._start_load = start_load
        self._start_unload = start_unload
        self._switch_target: WorkerState | None = None  # the worker that a switch in progress will load
        self._last_processed_s = 0.0

    @property
    def reserved_bytes(self) -> int:
        """Return the device memory reserved for all workers."""
        return sum([worker.reserved_bytes for worker in self.workers.values()])

    def add_mode(self, mode_name: str, worker: WorkerState, fallback: str | None = None) -> None:
        """Register a mode that `worker` serves. Modes that share a server pass the same `worker`."""
        self.workers[worker.name] = worker
        self.modes[mode_name] = ModeState(mode_name, worker, fallback)

    def submit_request(self, request: AdmissionRequest, now_s: float) -> None:
        """Admit, reject or queue `request`. A queued request has `is_deferred` set."""
        mode = self.modes[request.mode]
        worker = mode.worker
        if not self.queue and self.has_capacity(worker, request.token_count):
            self._admit_request(request, mode, now_s)
            return
        self.queue.append(request)
        self.process_queue(now_s)
        if request.worker is not None or request.rejection_reason is not None:
            return
        max_queue_length = self._max_queue_length
        if worker.is_switchable and worker.status != "ready":
            # Even with queueing disabled, one request must wait for a cold mode, or the mode would never be loaded.
            max_queue_length = max(max_queue_length, 1)
        if len(self.queue) > max_queue_length:
            self.queue.pop()
            request.rejection_reason = "queue_full"
            self.process_queue(now_s)
        else:
            request.is_deferred = True

    def release_request(self, request: AdmissionRequest, now_s: float) -> None:
        """Free the reservation or queue entry of `request`. Call it once, when it ends or its client disconnects."""
        if request.worker is not None:
            self.modes[request.worker].add_reservation(-1, request.token_count)
        elif request.rejection_reason is None:
            self.queue.remove(request)
        if self.queue:
            self.process_queue(now_s)

    def set_status(self, worker_name: str, status: WorkerStatus, now_s: float) -> None:
        """Record that a worker has finished loading or unloading, has failed, or has recovered."""
        worker = self.workers[worker_name]
        if worker.status == "loading":
            worker.load_duration_s = now_s - worker.status_changed_s
        worker.status = status
        worker.status_changed_s = now_s
        self.process_queue(now_s)

    def try_load_mode(self, mode_name: str, now_s: float) -> bool:
        """Start loading a mode if it is cold and fits without an eviction. Return whether loading started."""
        worker = self.modes[mode_name].worker
        if worker.status != "cold" or self.reserved_bytes + worker.footprint.fixed_bytes > self.limit_bytes:
            return False
        worker.status = "loading"
        worker.status_changed_s = now_s
        self._start_load(worker.name)
        return True

    def reject_queued_requests(self) -> None:
        """Reject every queued request with the reason "stopping"."""
        for request in self.queue:
            self._reject_request(request, "stopping")
        self.queue = []

    def has_capacity(self, worker: WorkerState, token_count: int) -> bool:
        """Return whether `worker` can start a request of `token_count` tokens immediately."""
        footprint = worker.footprint
        if worker.status != "ready" or worker.in_flight_count == footprint.max_in_flight:
            return False
        if footprint.kv_pool_bytes is not None:
            return worker.kv_bytes + footprint.get_kv_bytes(token_count) <= footprint.kv_pool_bytes
        if not footprint.kv_bytes_per_token:
            return True
        return self.reserved_bytes + footprint.get_kv_bytes(token_count) <= self.limit_bytes

    def process_queue(self, now_s: float) -> None:
        """Admit or reject queued requests and start any pending mode switch.

        Call it periodically, so that requests waiting longer than `timeout_s` are rejected.
        """
        targets = [self._select_target_worker(request) for request in self.queue]
        self._accumulate_reload_time(targets, now_s)
        # A worker that is draining for eviction admits nothing. Neither does one that an earlier request waits for.
        closed_workers = set(self._select_evictions(targets, now_s))
        remaining_requests = []
        remaining_targets: TargetWorkers = []
        for request, target in zip(self.queue, targets, strict=True):
            if self._try_admit_request(request, closed_workers, now_s):
                continue
            rejection_reason = self._get_rejection_reason(request, target, now_s)
            if rejection_reason:
                self._reject_request(request, rejection_reason)
                continue
            remaining_requests.append(request)
            remaining_targets.append(target)
            closed_workers.add(target or self.modes[request.mode].worker)
        self.queue = remaining_requests
        self._advance_switch(remaining_targets, now_s)

    def _accumulate_reload_time(self, targets: TargetWorkers, now_s: float) -> None:
        if self._switch_target is not None:
            for request, target in zip(self.queue, targets, strict=True):
                if target is self._switch_target:
                    request.reload_s += now_s - max(self._last_processed_s, request.arrival_s)
        self._last_processed_s = now_s

    def _list_eligible_modes(self, request: AdmissionRequest) -> list[ModeState]:
        mode = self.modes[request.mode]
        return [mode, self.modes[mode.fallback]] if mode.fallback and request.allows_fallback else [mode]

    def _try_admit_request(self, request: AdmissionRequest, closed_workers: set[WorkerState], now_s: float) -> bool:
        for mode in self._list_eligible_modes(request):
            if mode.worker not in closed_workers and self.has_capacity(mode.worker, request.token_count):
                self._admit_request(request, mode, now_s)
                return True
        return False

    @staticmethod
    def _admit_request(request: AdmissionRequest, mode: ModeState, now_s: float) -> None:
        mode.add_reservation(1, request.token_count)
        mode.worker.last_used_s = now_s
        request.worker = mode.name
        if request.on_resolved:
            request.on_resolved()

    @staticmethod
    def _reject_request(request: AdmissionRequest, reason: RejectionReason) -> None:
        request.rejection_reason = reason
        if request.on_resolved:
            request.on_resolved()

    def _select_target_worker(self, request: AdmissionRequest) -> WorkerState | None:
        """Return the first eligible worker on which `request` could ever fit, preferring one that is not dead."""
        dead_worker = None
        for mode in self._list_eligible_modes(request):
            worker = mode.worker
            required_bytes = worker.get_required_bytes(request.token_count)
            for other in self.workers.values():
                if not other.is_switchable and other is not worker:
                    required_bytes += other.footprint.fixed_bytes
            if required_bytes > self.limit_bytes:
                continue
            if worker.status != "dead":
                return worker
            dead_worker = dead_worker or worker
        return dead_worker

    def _get_rejection_reason(
        self, request: AdmissionRequest, target: WorkerState | None, now_s: float
    ) -> RejectionReason | None:
        if target is None:
            return "too_large"
        queued_s = now_s - request.arrival_s - request.reload_s
        if target.status == "dead":
            return "dead" if queued_s >= min(DEAD_WORKER_TIMEOUT_S, self._timeout_s) else None
        if queued_s >= self._timeout_s and target is not self._switch_target:
            return "timeout"
        return None

    def _is_switching(self) -> bool:
        return any(worker.status in ("loading", "unloading") for worker in self.workers.values())

    def _find_blocked_request(self, targets: TargetWorkers) -> tuple[int, WorkerState] | None:
        """Return the queue index and target of the oldest request that needs a load or an eviction."""
        resident_bytes = sum(
            [worker.footprint.fixed_bytes for worker in self.workers.values() if worker.status != "cold"]
        )
        for index, target in enumerate(targets):
            if target is None:
                continue
            if target.status == "cold":
                return index, target
            other_bytes = resident_bytes - target.footprint.fixed_bytes
            if other_bytes + target.get_required_bytes(self.queue[index].token_count) > self.limit_bytes:
                return index, target
        return None

    def _is_evictable(self, worker: WorkerState, now_s: float) -> bool:
        if not worker.is_switchable:
            return False
        if worker.status == "dead":
            return True
        min_residency_s = self._min_residency_s
        if min_residency_s is None:
            min_residency_s = MIN_RESIDENCY_LOAD_RATIO * worker.load_duration_s
        return worker.status == "ready" and now_s - worker.status_changed_s >= min_residency_s

    def _select_evictions(self, targets: TargetWorkers, now_s: float) -> list[WorkerState]:
        """Return the workers to evict for the oldest blocked request, least recently used first.

        The list is empty until the evictable workers together free enough memory.
        """
        blocked = self._find_blocked_request(targets)
        if blocked is None:
            return []
        index, target = blocked
        others = [
            worker
            for worker in self.workers.values()
            if worker is not target and worker.status not in ("cold", "unloading")
        ]
        deficit_bytes = sum([worker.footprint.fixed_bytes for worker in others]) - self.limit_bytes
        deficit_bytes += target.get_required_bytes(self.queue[index].token_count)
        earlier_targets = targets[:index]
        evictions = []
        for worker in sorted(others, key=lambda worker: worker.last_used_s):
            if deficit_bytes > 0 and self._is_evictable(worker, now_s) and worker not in earlier_targets:
                evictions.append(worker)
                deficit_bytes -= worker.footprint.fixed_bytes
        return evictions if deficit_bytes <= 0 else []

    def _advance_switch(self, targets: TargetWorkers, now_s: float) -> None:
        """Start the next unload or load. Switches are serialized, because a starting engine measures free memory."""
        blocked = self._find_blocked_request(targets)
        target = blocked[1] if blocked else None
        if target and not self._is_switching():
            evictions = self._select_evictions(targets, now_s)
            for worker in evictions:
                if not worker.in_flight_count:
                    worker.status = "unloading"
                    self._start_unload(worker.name)
            if not evictions:
                self.try_load_mode(target.name, now_s)
        if not self._is_switching():
            self._switch_target = None
            return
        loading_workers = (worker for worker in self.workers.values() if worker.status == "loading")
        self._switch_target = next(loading_workers, target)
