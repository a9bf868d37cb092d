"""Sample a candidate's memory use while it serves requests."""

import asyncio
import os
from contextlib import suppress

import psutil

from rrlab.config.modes import Mode
from rrlab.engines.process import find_command_process, measure_resident_bytes
from rrlab.engines.registry import get_engine
from rrlab.hardware import gpu

SAMPLE_INTERVAL_S = 0.1


class MemoryMonitor:
    """The peak memory of `mode`: that of its GPUs if `is_gpu_candidate`, else the resident set of its engines.

    Construct it before the engine is launched, since it records each GPU's initial use.
    """

    def __init__(self, mode: Mode, is_gpu_candidate: bool) -> None:
        self._mode = mode
        self._samples_resident_set = bool(mode.engine) and not is_gpu_candidate
        devices = _list_mode_gpus(mode) if is_gpu_candidate else []
        self._initial_mb = {device: device.get_used_mb() or 0 for device in devices}
        self._peak_mb: dict[gpu.Gpu, float] = {}
        self._peak_resident_mb = 0.0

    async def watch_memory(self, supervisor_pid: int) -> None:
        """Sample until cancelled. `supervisor_pid` supervises the gateway, which launches the engines."""
        while True:
            for device in self._initial_mb:
                self._peak_mb[device] = max(self._peak_mb.get(device, 0), device.get_used_mb() or 0)
            if self._samples_resident_set:
                with suppress(psutil.Error):  # a process may exit while it is being read
                    self._peak_resident_mb = max(self._peak_resident_mb, _measure_engines_mb(supervisor_pid))
            await asyncio.sleep(SAMPLE_INTERVAL_S)

    def list_used_gpus(self) -> list[gpu.Gpu]:
        """Return the GPUs on which the mode holds memory. For a launched engine, those whose use has grown."""
        if not self._mode.engine:
            return [device for device, peak_mb in self._peak_mb.items() if peak_mb]
        return [
            device
            for device, peak_mb in self._peak_mb.items()
            if peak_mb - self._initial_mb[device] >= gpu.MIN_ENGINE_MEMORY_MB
        ]

    def get_peak_and_total_mb(self) -> tuple[float | None, float | None]:
        """Return the peak use and the capacity of the monitored memory, or None for both if nothing was measured."""
        devices = self.list_used_gpus()
        if devices:
            peak_mb = sum(self._peak_mb[device] for device in devices)
            total_bytes = sum(device.get_total_bytes() or 0 for device in devices)
            return peak_mb, total_bytes / gpu.MB
        if self._peak_resident_mb:
            return round(self._peak_resident_mb), psutil.virtual_memory().total // gpu.MB
        return None, None

    def detect_cpu_spill(self, engine_log_text: str) -> bool | None:
        """Return whether a launched GPU candidate runs any part of its model on the CPU, or None if unknown."""
        if not self._mode.engine or not any(self._peak_mb.values()):
            return None
        if not self.list_used_gpus():
            return True
        return get_engine(self._mode.engine).offloads_to_cpu(self._mode.args, engine_log_text)


def _list_mode_gpus(mode: Mode) -> list[gpu.Gpu]:
    if mode.engine:
        return gpu.list_visible_gpus(os.environ | mode.env)
    return [device for device in gpu.list_gpus() if device.uuid in mode.gpus]


def _measure_engines_mb(supervisor_pid: int) -> float:
    engine_supervisors = find_command_process(supervisor_pid).children()
    return sum(measure_resident_bytes(supervisor.pid) for supervisor in engine_supervisors) / gpu.MB
