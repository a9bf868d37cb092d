"""Measure a GPU's energy over a time window, and divide it among the requests in that window.

On some drivers, each read of the energy counter or of the instantaneous power loses about 10 ms of the count. So the
counter is read only on either side of a window, while the GPU is idle, and only the averaged power is polled.
"""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter, sleep
from typing import Literal, NamedTuple

import numpy as np

from rrlab.hardware.gpu import Gpu

type EnergySource = Literal["counter", "power"]

POLL_INTERVAL_S = 0.05
COUNTER_PERIOD_S = 0.1  # NVML updates the counter about this often.
POWER_AVERAGING_S = 1.0  # The power reading is a trailing mean over at most this long.
SETTLING_MARGIN = 1.5  # A checkpoint waits this many periods of its source.
IDLE_MEASUREMENT_S = 2.0
WINDOW_S = 5.0
MIN_WINDOW_SHARE = 0.2  # of WINDOW_S; a shorter window has no energy
# The cross-check spans several windows, so that the lag of the averaged power matters little.
RETAINED_CHECKPOINT_COUNT = 12
CROSS_CHECK_TOLERANCE = 0.06  # A monitor that polls the counter at 10 Hz can remove 10% of it.


class Checkpoint(NamedTuple):
    """The cumulative energy by each source at a time on the `perf_counter` clock. None marks a missing source."""

    time_s: float
    counter_j: float | None
    power_j: float | None
    failed_poll_count: int


@dataclass(frozen=True)
class WindowEnergy:
    """The energy of a window, or None if it is unknown. `mismatch_ratio` is set if the cross-check is the reason."""

    energy_j: float | None
    mismatch_ratio: float | None = None  # the counter's energy over the integrated power's


class EnergyMeter:
    """Measures windows on `gpu` between checkpoints. Call `poll_power` every POLL_INTERVAL_S."""

    def __init__(self, gpu: Gpu, source: EnergySource) -> None:
        self.gpu = gpu
        self.source = source
        self.idle_w: float | None = None
        self._checkpoints: deque[Checkpoint] = deque(maxlen=RETAINED_CHECKPOINT_COUNT)
        self._lock = threading.Lock()
        self._power_j: float | None = None
        self._poll_time_s = 0.0
        self._latest_w = 0.0
        self._peak_w = 0.0
        self._failed_poll_count = 0

    @property
    def period_s(self) -> float:
        """Return the longest time by which a reading of `source` lags."""
        return COUNTER_PERIOD_S if self.source == "counter" else POWER_AVERAGING_S

    @property
    def min_window_s(self) -> float:
        """Return the window length that gives an accurate measurement."""
        return WINDOW_S

    def poll_power(self) -> None:
        """Add the time since the last call, at the current averaged power, to the integral."""
        with self._lock:
            power_w = self.gpu.read_power_w()
            time_s = perf_counter()
            elapsed_s = time_s - self._poll_time_s
            if power_w is None:
                if elapsed_s < POWER_AVERAGING_S / 2:
                    return  # The next reading covers this time.
                self._failed_poll_count += 1
            else:
                self._latest_w = power_w
                self._peak_w = max(self._peak_w, power_w)
                self._power_j = 0 if self._power_j is None else self._power_j + power_w * elapsed_s
            self._poll_time_s = time_s

    def take_checkpoint(self) -> Checkpoint:
        """Wait until `source` includes all earlier work, and read it. Call it while the GPU is idle."""
        sleep(SETTLING_MARGIN * self.period_s)
        self.poll_power()
        counter_j = self.gpu.read_energy_counter_j() if self.source == "counter" else None
        # A trailing mean lags by half its length, so its integral lacks about that much of the latest reading.
        power_j = None if self._power_j is None else self._power_j + self._latest_w * POWER_AVERAGING_S / 2
        checkpoint = Checkpoint(perf_counter(), counter_j, power_j, self._failed_poll_count)
        self._checkpoints.append(checkpoint)
        return checkpoint

    def measure_idle_power(self) -> None:
        """Set `idle_w`. Call it while the GPU is idle; it first waits for the GPU's power to fall."""
        sleep(IDLE_MEASUREMENT_S)
        first = self.take_checkpoint()
        sleep(IDLE_MEASUREMENT_S)
        last = self.take_checkpoint()
        energy_j = self._compute_source_j(first, last)
        self.idle_w = None if energy_j is None else energy_j / (last.time_s - first.time_s)

    def compute_energy(self, first: Checkpoint, last: Checkpoint, busy_s: float) -> WindowEnergy:
        """Return the energy of the `busy_s` between two checkpoints, of which `last` is the latest.

        It is unknown if the window is too short, `idle_w` is unknown, a read failed, the counter was reset, or the
        counter disagrees with the averaged power.
        """
        energy_j = self._compute_source_j(first, last)
        if energy_j is None or self.idle_w is None or busy_s < MIN_WINDOW_SHARE * WINDOW_S:
            return WindowEnergy(None)
        if first.power_j is not None and compute_power_j(first, last) is None:
            return WindowEnergy(None)  # The counter cannot be cross-checked.
        for start in (first, self._checkpoints[0]):
            mismatch_ratio = self._find_mismatch(start, last)
            if mismatch_ratio is not None:
                return WindowEnergy(None, mismatch_ratio)
        energy_j -= self.idle_w * (last.time_s - first.time_s - busy_s)
        return WindowEnergy(energy_j if energy_j > 0 else None)

    def _compute_source_j(self, first: Checkpoint, last: Checkpoint) -> float | None:
        return compute_counter_j(first, last) if self.source == "counter" else compute_power_j(first, last)

    def _find_mismatch(self, first: Checkpoint, last: Checkpoint) -> float | None:
        """Return the ratio of the two sources if they differ by more than the tolerance and the lag of the power."""
        counter_j = compute_counter_j(first, last)
        power_j = compute_power_j(first, last)
        if counter_j is None or not power_j:
            return None
        # This bounds the error of the correction in `take_checkpoint`, for any shorter averaging time.
        lag_j = (self._peak_w - (self.idle_w or 0)) * POWER_AVERAGING_S / 4
        return counter_j / power_j if abs(counter_j - power_j) > CROSS_CHECK_TOLERANCE * power_j + lag_j else None


def compute_counter_j(first: Checkpoint, last: Checkpoint) -> float | None:
    """Return the counter's increase, or None if a read failed or the counter was reset."""
    if first.counter_j is None or last.counter_j is None or last.counter_j < first.counter_j:
        return None
    return last.counter_j - first.counter_j


def compute_power_j(first: Checkpoint, last: Checkpoint) -> float | None:
    """Return the integral of the averaged power, or None if failed polls left a gap in it."""
    if first.power_j is None or last.power_j is None or last.failed_poll_count > first.failed_poll_count:
        return None
    return last.power_j - first.power_j


def detect_energy_source(gpu: Gpu) -> EnergySource | None:
    """Return the most accurate energy reading of `gpu`, or None if it has none that is specific to this user."""
    if gpu.is_partitioned():
        return None
    if gpu.read_energy_counter_j() is not None:
        return "counter"
    if gpu.read_power_w() is not None:
        return "power"
    return None


@contextmanager
def run_meter(gpu: Gpu, source: EnergySource) -> Iterator[EnergyMeter]:
    """Yield a meter of `gpu`, whose averaged power a background thread polls."""
    meter = EnergyMeter(gpu, source)
    stop_event = threading.Event()

    def poll_gpu() -> None:
        while not stop_event.wait(POLL_INTERVAL_S):
            meter.poll_power()

    thread = threading.Thread(target=poll_gpu, daemon=True)
    thread.start()
    try:
        yield meter
    finally:
        stop_event.set()
        thread.join()


def compute_energy_shares(spans: Sequence[tuple[float, float]]) -> np.ndarray:
    """Divide each instant equally among the requests in flight.

    Args:
        spans: The start and end time of each request.

    Returns:
        Each request's share of the window's energy. The shares sum to 1.
    """
    times, time_indices = np.unique(spans, return_inverse=True)
    start_indices, end_indices = time_indices.reshape(-1, 2).T
    start_counts = np.bincount(start_indices, minlength=len(times))
    end_counts = np.bincount(end_indices, minlength=len(times))
    in_flight_counts = np.cumsum(start_counts - end_counts)[:-1]
    interval_shares = np.diff(times) / np.maximum(in_flight_counts, 1)
    cumulative_shares = np.concatenate([[0], np.cumsum(interval_shares)])
    request_shares = cumulative_shares[end_indices] - cumulative_shares[start_indices]
    return request_shares / request_shares.sum()
