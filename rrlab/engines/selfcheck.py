"""Check the energy meter on a real GPU, by comparing its counter with integrated power under a torch load.

It needs only torch, numpy and nvidia-ml-py: python -m rrlab.engines.selfcheck [READINGS.json]
"""

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from time import perf_counter, sleep

from rrlab.errors import InputError
from rrlab.hardware import energy
from rrlab.hardware.gpu import Gpu, list_gpus
from rrlab.storage.atomic import write_json

WINDOW_LENGTHS_S = (2.0, 5.0)
POLLED_WINDOW_S = 3.0
TOLERANCE = energy.CROSS_CHECK_TOLERANCE


@dataclass(frozen=True)
class WindowReading:
    """The energy from both sources around `busy_s` of load, during which the counter was read `counter_reads` times."""

    busy_s: float
    counter_reads: int
    counter_j: float | None
    power_j: float | None

    @property
    def ratio(self) -> float:
        """The counter's energy over the integrated power's, or 0 if either is unknown."""
        return self.counter_j / self.power_j if self.counter_j and self.power_j else 0


@dataclass(frozen=True)
class SelfCheckResult:
    """The outcome of a self-check. `polled_window` shows what a monitor that polls the counter would do to it."""

    gpu_name: str
    idle_w: float | None
    windows: list[WindowReading]
    polled_window: WindowReading

    @property
    def passed(self) -> bool:
        return all(abs(window.ratio - 1) <= TOLERANCE for window in self.windows)

    def to_dict(self) -> dict[str, object]:
        """Return the contents of the readings file."""
        return {
            "card": self.gpu_name,
            "passed": self.passed,
            "ratios": [window.ratio for window in self.windows],
            "idle_w": self.idle_w,
            "windows": [asdict(window) for window in self.windows],
            "polled_window": asdict(self.polled_window),
        }

    def format_lines(self) -> list[str]:
        """Format the outcome for a console. It is not in report/, whose dependencies the check must run without."""
        lines = [f"{self.gpu_name}: idle {self.idle_w or 0:.0f} W"]
        for window in self.windows:
            lines.append(
                f"Over {window.busy_s:.1f} s of load, the counter is {window.ratio:.3f} of the integrated power."
            )
        polled = self.polled_window
        lines.append(f"Read {polled.counter_reads / polled.busy_s:.0f} times a second, it is {polled.ratio:.3f}.")
        lines.append("Passed." if self.passed else f"FAILED: they differ by more than {TOLERANCE:.0%}.")
        return lines


def compare_energy_sources(gpu: Gpu, run_load: Callable[[], None]) -> SelfCheckResult:
    """Measure the same windows with the energy counter and the power reading of `gpu`.

    Args:
        gpu: The GPU to check.
        run_load: Keeps `gpu` busy for some milliseconds.

    Raises:
        InputError: `gpu` lacks one of the two sources.
    """
    if energy.detect_energy_source(gpu) != "counter" or gpu.read_power_w() is None:
        raise InputError(f"{gpu.name}: the check needs both the energy counter and the power reading")
    with energy.run_meter(gpu, "counter") as meter:
        run_load()
        meter.measure_idle_power()
        windows = [_measure_window(meter, run_load, length_s, polls_counter=False) for length_s in WINDOW_LENGTHS_S]
        polled_window = _measure_window(meter, run_load, POLLED_WINDOW_S, polls_counter=True)
    return SelfCheckResult(gpu.name, meter.idle_w, windows, polled_window)


def _measure_window(
    meter: energy.EnergyMeter, run_load: Callable[[], None], length_s: float, polls_counter: bool
) -> WindowReading:
    first = meter.take_checkpoint()
    read_count = 0
    while perf_counter() < first.time_s + length_s:
        run_load()
        if polls_counter:
            meter.gpu.read_energy_counter_j()
            read_count += 1
    busy_s = perf_counter() - first.time_s
    sleep(energy.POWER_AVERAGING_S)
    last = meter.take_checkpoint()
    return WindowReading(busy_s, read_count, energy.compute_counter_j(first, last), energy.compute_power_j(first, last))


def run_self_check() -> SelfCheckResult:
    """Check the meter of torch's first GPU under a matrix multiplication load.

    Raises:
        InputError: No GPU is visible to both torch and NVML, or it lacks one of the two energy sources.
    """
    import torch

    if not torch.cuda.is_available() or not list_gpus():
        raise InputError("the energy self-check needs an NVIDIA GPU that is visible to both torch and NVML")
    uuid = str(torch.cuda.get_device_properties(0).uuid)
    gpu = next((gpu for gpu in list_gpus() if gpu.uuid.endswith(uuid)), None)
    if gpu is None:
        raise InputError(f"NVML has no GPU {uuid}; a MIG partition has no energy meter of its own")
    matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.float16)

    def run_load() -> None:
        for _ in range(10):
            matrix @ matrix
        torch.cuda.synchronize()

    return compare_energy_sources(gpu, run_load)


if __name__ == "__main__":
    check_result = run_self_check()
    print(*check_result.format_lines(), sep="\n")
    if len(sys.argv) > 1:
        write_json(Path(sys.argv[1]), check_result.to_dict())
    sys.exit(0 if check_result.passed else 1)
