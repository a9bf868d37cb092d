"""A simulated GPU. The meter's tests use no readings from a real one."""

import threading

import numpy as np

from rrlab.hardware import energy

IDLE_W = 60
BUSY_W = 300


class SimulatedGpu:
    """A GPU that draws IDLE_W except during `run_load`, with a counter that moves in steps and an averaged power.

    Args:
        is_partitioned: Whether MIG is enabled.
        power_reading_scale: A factor that makes the power reading wrong.
        lost_s_per_read: The time whose energy each read of the counter removes from it.
        has_counter: Whether the counter is supported.
        averaging_share: The time over which the power is averaged, as a share of `POWER_AVERAGING_S`.
        failed_poll_interval: One in this many reads of the power fails.
    """

    uuid = "GPU-simulated"
    name = "simulated GPU"

    def __init__(
        self,
        is_partitioned=False,
        power_reading_scale=1,
        lost_s_per_read=0,
        has_counter=True,
        averaging_share=1,
        failed_poll_interval=10**9,
    ):
        self._is_partitioned = is_partitioned
        self._power_reading_scale = power_reading_scale
        self._lost_s_per_read = lost_s_per_read
        self._has_counter = has_counter
        self._averaging_share = averaging_share
        self._failed_poll_interval = failed_poll_interval
        self._poll_count = 0
        self._lost_j = 0
        self._power_changes = [(energy.perf_counter() - 100, IDLE_W)]
        self._active_load_count = 0
        self._lock = threading.Lock()

    def run_load(self, duration_s, power_w=BUSY_W, counter_read_count=0):
        self._change_load_count(1, power_w)
        for _ in range(counter_read_count):
            self.read_energy_counter_j()
        energy.sleep(duration_s)
        self._change_load_count(-1, power_w)

    def _change_load_count(self, change, power_w):
        with self._lock:
            self._active_load_count += change
            self._power_changes.append((energy.perf_counter(), power_w if self._active_load_count else IDLE_W))

    def _compute_energy_j(self, until_s):
        times_s, powers_w = np.array(self._power_changes[:]).T
        return float(np.diff(np.minimum([*times_s, np.inf], until_s)) @ powers_w)

    def read_energy_counter_j(self):
        if not self._has_counter:
            return None
        _, power_w = self._power_changes[-1]
        self._lost_j += power_w * self._lost_s_per_read
        update_time_s = energy.perf_counter() // energy.COUNTER_PERIOD_S * energy.COUNTER_PERIOD_S
        return self._compute_energy_j(update_time_s) - self._lost_j

    def read_power_w(self):
        self._poll_count += 1
        if self._poll_count % self._failed_poll_interval == 0:
            return None
        now_s = energy.perf_counter()
        averaging_s = self._averaging_share * energy.POWER_AVERAGING_S
        averaged_j = self._compute_energy_j(now_s) - self._compute_energy_j(now_s - averaging_s)
        return averaged_j / averaging_s * self._power_reading_scale

    def is_partitioned(self):
        return self._is_partitioned

    def get_used_mb(self):
        return 0

    def get_free_bytes(self):
        return 2**35


def shorten_meter_intervals(monkeypatch):
    """Shorten the meter's intervals, so that a measurement takes a fraction of a second."""
    monkeypatch.setattr(energy, "IDLE_MEASUREMENT_S", 0.15)
    monkeypatch.setattr(energy, "POLL_INTERVAL_S", 0.004)
    monkeypatch.setattr(energy, "COUNTER_PERIOD_S", 0.005)
    monkeypatch.setattr(energy, "POWER_AVERAGING_S", 0.05)
    monkeypatch.setattr(energy, "WINDOW_S", 0.2)
