"""Inspect what this machine can run and measure."""

import shutil
from dataclasses import dataclass
from importlib.util import find_spec

from rrlab.engines.base import Engine
from rrlab.engines.launch import read_executable_version
from rrlab.engines.registry import ENGINES
from rrlab.hardware.energy import EnergySource, detect_energy_source
from rrlab.hardware.gpu import list_gpus
from rrlab.hardware.machine import MachineInfo, describe_machine


@dataclass(frozen=True)
class GpuStatus:
    name: str
    uuid: str
    free_gb: float
    energy_source: EnergySource | None


@dataclass(frozen=True)
class EngineStatus:
    """An engine's installation. `path` is None if `executable` is not on PATH."""

    name: str
    executable: str
    path: str | None
    version: str | None


@dataclass(frozen=True)
class SystemReport:
    machine: MachineInfo
    gpus: list[GpuStatus]
    engines: list[EngineStatus]
    has_datasets_library: bool


def build_system_report() -> SystemReport:
    """Inspect the hardware, the installed engines and the optional libraries."""
    gpu_statuses = []
    for gpu in list_gpus():
        free_gb = (gpu.get_free_bytes() or 0) / 2**30
        gpu_statuses.append(GpuStatus(gpu.name, gpu.uuid, free_gb, detect_energy_source(gpu)))
    return SystemReport(
        machine=describe_machine(),
        gpus=gpu_statuses,
        engines=[_inspect_engine(engine) for engine in ENGINES.values()],
        has_datasets_library=find_spec("datasets") is not None,
    )


def _inspect_engine(engine: Engine) -> EngineStatus:
    path = shutil.which(engine.executable)
    version = read_executable_version(path) if path else None
    return EngineStatus(engine.name, engine.executable, path, version)
