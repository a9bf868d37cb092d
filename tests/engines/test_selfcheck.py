import subprocess
import sys

from rrlab.engines import selfcheck
from tests.hardware.support import SimulatedGpu, shorten_meter_intervals


def check_gpu(gpu, monkeypatch):
    shorten_meter_intervals(monkeypatch)
    monkeypatch.setattr(selfcheck, "WINDOW_LENGTHS_S", (0.5,))
    monkeypatch.setattr(selfcheck, "POLLED_WINDOW_S", 0.3)
    return selfcheck.compare_energy_sources(gpu, lambda: gpu.run_load(0.1))


def test_self_check_passes_when_the_sources_agree(monkeypatch):
    result = check_gpu(SimulatedGpu(), monkeypatch)
    assert result.passed
    assert result.format_lines()[-1] == "Passed."


def test_self_check_fails_when_the_sources_disagree(monkeypatch):
    assert not check_gpu(SimulatedGpu(power_reading_scale=2), monkeypatch).passed


def test_self_check_imports_only_numpy_and_nvml():
    code = (
        "import sys; initial_modules = set(sys.modules); import rrlab.engines.selfcheck; "
        "print(*{name.partition('.')[0] for name in sys.modules.keys() - initial_modules} - sys.stdlib_module_names)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {name for name in output.split() if not name.startswith("_")} == {"rrlab", "numpy", "pynvml"}
