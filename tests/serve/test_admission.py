"""The admission state machine, without any I/O."""

from collections import Counter
from typing import NamedTuple

from hypothesis import settings, strategies
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rrlab.engines.memory import MemoryFootprint
from rrlab.serve.admission import Admission, AdmissionRequest, WorkerState

MODE_NAMES = ["a", "b", "c"]
SHARING_MODE = "d"  # served by the worker of mode b
LIMIT_BYTES = 100
MAX_QUEUE_LENGTH = 4


def make_footprint(weight_bytes, kv_pool_bytes, max_in_flight):
    return MemoryFootprint(weight_bytes + (kv_pool_bytes or 0), 1, kv_pool_bytes, max_in_flight)


FOOTPRINTS = strategies.builds(
    make_footprint,
    weight_bytes=strategies.integers(5, 60),
    kv_pool_bytes=strategies.none() | strategies.integers(5, 40),
    max_in_flight=strategies.none() | strategies.integers(1, 3),
)
MODES = strategies.sampled_from([*MODE_NAMES, SHARING_MODE])
FALLBACKS = strategies.none() | MODES


def is_resolved(request):
    return request.worker is not None or request.rejection_reason is not None


class AdmissionModel(RuleBasedStateMachine):
    """A caller that does its own memory accounting, and completes loads and unloads in any order."""

    @initialize(
        modes=strategies.lists(strategies.tuples(FOOTPRINTS, FALLBACKS), min_size=3, max_size=3),
        sharing_fallback=FALLBACKS,
        pin_first_mode=strategies.booleans(),
        min_residency_s=strategies.sampled_from([None, 0, 3]),
    )
    def create_admission(self, modes, sharing_fallback, pin_first_mode, min_residency_s):
        self.now_s = 0.0
        self.pending_statuses = {}
        self.open_requests = []
        self.callback_counts = Counter()
        self.resident_modes = {"a"} if pin_first_mode else set()
        self.admission = Admission(
            LIMIT_BYTES, MAX_QUEUE_LENGTH, 10, min_residency_s, self.start_load, self.start_unload
        )
        for name, (footprint, fallback) in zip(MODE_NAMES, modes, strict=True):
            is_pinned = name in self.resident_modes
            status = "ready" if is_pinned else "cold"
            self.admission.add_mode(name, WorkerState(name, footprint, not is_pinned, status), fallback)
        self.admission.add_mode(SHARING_MODE, self.admission.workers["b"], sharing_fallback)

    def start_load(self, mode_name):
        assert not self.pending_statuses
        assert mode_name not in self.resident_modes
        self.resident_modes.add(mode_name)
        self.pending_statuses[mode_name] = "ready"

    def list_running_requests(self, worker_name):
        mode_names = [worker_name, SHARING_MODE] if worker_name == "b" else [worker_name]
        return [request for request in self.open_requests if request.worker in mode_names]

    def start_unload(self, mode_name):
        assert not self.list_running_requests(mode_name)
        self.pending_statuses[mode_name] = "cold"

    @rule(mode_name=MODES, token_count=strategies.integers(1, 70))
    def submit_request(self, mode_name, token_count):
        request = AdmissionRequest(mode_name, token_count, self.now_s)
        request.on_resolved = lambda: self.callback_counts.update([request])
        self.open_requests.append(request)
        self.admission.submit_request(request, self.now_s)

    @precondition(lambda self: self.open_requests)
    @rule(index=strategies.integers(0, 99))
    def release_request(self, index):
        request = self.open_requests.pop(index % len(self.open_requests))
        self.admission.release_request(request, self.now_s)

    @precondition(lambda self: self.pending_statuses)
    @rule(load_fails=strategies.booleans())
    def complete_switch(self, load_fails):
        mode_name, status = self.pending_statuses.popitem()
        if status == "cold":
            self.resident_modes.remove(mode_name)
        elif load_fails:
            status = "dead"
        self.admission.set_status(mode_name, status, self.now_s)

    @rule(mode_name=strategies.sampled_from(MODE_NAMES))
    def toggle_health(self, mode_name):
        status = {"ready": "dead", "dead": "ready"}.get(self.admission.workers[mode_name].status)
        if status:
            self.admission.set_status(mode_name, status, self.now_s)

    @rule(duration_s=strategies.sampled_from([0.1, 1, 4]))
    def advance_time(self, duration_s):
        self.now_s += duration_s
        self.admission.process_queue(self.now_s)

    @invariant()
    def check_limits(self):
        used_bytes = 0
        for name, worker in self.admission.workers.items():
            footprint = worker.footprint
            token_counts = [request.token_count for request in self.list_running_requests(name)]
            kv_bytes = sum(map(footprint.get_kv_bytes, token_counts))
            assert name in self.resident_modes or not token_counts
            assert footprint.max_in_flight is None or len(token_counts) <= footprint.max_in_flight
            assert kv_bytes <= (footprint.kv_pool_bytes or LIMIT_BYTES)
            if name in self.resident_modes:
                used_bytes += footprint.fixed_bytes
            if footprint.kv_pool_bytes is None:
                used_bytes += kv_bytes
        assert used_bytes == self.admission.reserved_bytes <= LIMIT_BYTES
        assert len(self.admission.queue) <= MAX_QUEUE_LENGTH

    @invariant()
    def check_request_states(self):
        for request in self.open_requests:
            states = [request.worker is not None, request.rejection_reason is not None, request in self.admission.queue]
            assert states.count(True) == 1
            assert request.worker in (None, request.mode, self.admission.modes[request.mode].fallback)
            assert self.callback_counts[request] <= 1
            assert request.reload_s <= self.now_s - request.arrival_s + 1e-9

    def teardown(self):
        """Check liveness: if no client disconnects, every request is eventually admitted or rejected."""
        if not hasattr(self, "admission"):
            return
        for _ in range(200):
            for request in list(filter(is_resolved, self.open_requests)):
                self.release_request(self.open_requests.index(request))
            if self.pending_statuses:
                self.complete_switch(load_fails=False)
            self.advance_time(1)
        assert not self.open_requests
        assert not self.admission.queue
        assert all(worker.kv_bytes == worker.in_flight_count == 0 for worker in self.admission.workers.values())


TestInvariantsHoldForAnyEventSequence = AdmissionModel.TestCase
TestInvariantsHoldForAnyEventSequence.settings = settings(max_examples=150, stateful_step_count=40)


class PendingSwitch(NamedTuple):
    end_s: int
    mode_name: str
    status: str


def test_modes_that_exceed_memory_alternate_without_thrashing():
    switches = []
    loaded_modes = []
    requests = []
    open_requests = []

    def start_load(mode_name):
        loaded_modes.append(mode_name)
        switches.append(PendingSwitch(now_s + 5, mode_name, "ready"))

    def start_unload(mode_name):
        switches.append(PendingSwitch(now_s + 1, mode_name, "cold"))

    admission = Admission(100, 1000, 60, None, start_load, start_unload)
    for name in "ab":
        admission.add_mode(name, WorkerState(name, MemoryFootprint(80), is_switchable=True))
    for now_s in range(700):
        for switch in [switch for switch in switches if switch.end_s <= now_s]:
            switches.remove(switch)
            admission.set_status(switch.mode_name, switch.status, now_s)
        for request in [request for request in open_requests if request.worker]:
            open_requests.remove(request)
            admission.release_request(request, now_s)
        if now_s < 600:
            request = AdmissionRequest("ab"[now_s % 2], 1, now_s)
            requests.append(request)
            open_requests.append(request)
            admission.submit_request(request, now_s)
        admission.process_queue(now_s)

    assert all(request.worker == request.mode for request in requests)
    assert 20 <= len(loaded_modes) <= 25  # each cycle is 1 s of unloading, 5 s of loading and 20 s of residency
    assert [requests[index].reload_s for index in (0, 1, 10)] == [5, 6, 0]


def test_small_request_does_not_overtake_queued_large_request():
    admission = Admission(100, 10, 60, None, start_load=print, start_unload=print)
    admission.add_mode("a", WorkerState("a", MemoryFootprint(0, 1), is_switchable=False, status="ready"))
    first, large, small = (AdmissionRequest("a", token_count, 0) for token_count in (50, 90, 10))
    for request in (first, large, small):
        admission.submit_request(request, 0)
    assert admission.queue == [large, small]

    admission.release_request(first, 1)

    assert large.worker == small.worker == "a"
    assert large.is_deferred
