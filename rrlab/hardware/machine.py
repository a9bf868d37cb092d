"""Describe the machine that measurements are taken on."""

import os
import platform
import re
from pathlib import Path
from typing import TypedDict

import psutil
import pynvml

from rrlab.hardware import gpu


class MachineInfo(TypedDict):
    """The `hardware` record of journals, trace metadata and gate decisions."""

    cpu: str
    cores: int | None
    memory_gb: int
    gpus: list[str]
    driver: str | None
    system: str


def describe_machine() -> MachineInfo:
    """Return the CPU, memory, visible GPUs, driver version and operating system of this machine."""
    return {
        "cpu": _read_cpu_name(),
        "cores": psutil.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "gpus": [visible_gpu.name for visible_gpu in gpu.list_visible_gpus(os.environ)],
        "driver": pynvml.nvmlSystemGetDriverVersion() if gpu.list_gpus() else None,
        "system": f"{platform.system()} {platform.machine()}",
    }


def _read_cpu_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        match = re.search(r"model name\s*: (.*)", cpuinfo_path.read_text())
        if match:
            return match[1]
    return platform.processor()
