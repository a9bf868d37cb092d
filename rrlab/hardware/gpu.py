"""Read NVIDIA GPUs through NVML."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import pynvml

MB = 2**20
# Process ids do not match NVML's inside a container, so an engine's GPUs are those whose used memory grew by this much.
MIN_ENGINE_MEMORY_MB = 200


@dataclass(frozen=True)
class Gpu:
    """A GPU, identified by UUID because NVML's indices ignore CUDA_VISIBLE_DEVICES.

    Each method returns None for a reading that the GPU does not support.
    """

    uuid: str
    name: str
    handle: Any = field(compare=False)

    def get_used_mb(self) -> float | None:
        return _read_if_supported(lambda: pynvml.nvmlDeviceGetMemoryInfo(self.handle).used / MB)

    def get_free_bytes(self) -> float | None:
        return _read_if_supported(lambda: pynvml.nvmlDeviceGetMemoryInfo(self.handle).free)

    def get_total_bytes(self) -> float | None:
        return _read_if_supported(lambda: pynvml.nvmlDeviceGetMemoryInfo(self.handle).total)

    def get_compute_capability(self) -> tuple[int, int] | None:
        return _read_if_supported(lambda: tuple(pynvml.nvmlDeviceGetCudaComputeCapability(self.handle)))

    def read_energy_counter_j(self) -> float | None:
        return _read_if_supported(lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(self.handle) / 1000)

    def read_power_w(self) -> float | None:
        """Read the averaged power. A read of the instantaneous one can disturb the energy counter."""
        return _read_if_supported(lambda: pynvml.nvmlDeviceGetPowerUsage(self.handle) / 1000)

    def is_partitioned(self) -> bool:
        """Return whether MIG is enabled, in which case the GPU's power includes that of other tenants."""
        return bool(_read_if_supported(lambda: pynvml.nvmlDeviceGetMigMode(self.handle)[0]))


def _read_if_supported[T](read: Callable[[], T]) -> T | None:
    try:
        return read()
    except pynvml.NVMLError:
        return None


@cache
def list_gpus() -> list[Gpu]:
    """Return all GPUs in NVML's order, or an empty list if NVML is unavailable."""
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        return [Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), handle) for handle in handles]
    except pynvml.NVMLError:
        return []


def list_visible_gpus(env: Mapping[str, str]) -> list[Gpu]:
    """Return the GPUs that a process with environment `env` may use. The others may be serving another collection."""
    gpus = list_gpus()
    visible_devices = env.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None or "MIG-" in visible_devices:
        return gpus
    selectors = [selector.strip() for selector in visible_devices.split(",")]
    # CUDA numbers GPUs as NVML does only if it is told to, or if no GPU is faster than another.
    has_nvml_order = env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu.name for gpu in gpus}) == 1

    def matches_selector(selector: str, index: int, gpu: Gpu) -> bool:
        if selector.isdigit():
            return selector == str(index) or not has_nvml_order
        return bool(selector) and gpu.uuid.startswith(selector)

    visible_gpus = []
    for index, gpu in enumerate(gpus):
        if any(matches_selector(selector, index, gpu) for selector in selectors):
            visible_gpus.append(gpu)
    return visible_gpus
