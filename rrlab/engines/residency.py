"""Predict whether modes are resident together on a device, from their traces and the gateway's memory plan."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from rrlab.config.experiment import Experiment
from rrlab.config.servers import group_modes_by_server, include_fallbacks
from rrlab.engines.memory import MemoryFootprint
from rrlab.engines.memory_plan import (
    DeviceMemory,
    MemoryEstimate,
    compute_available_bytes,
    divide_memory,
    estimate_memory,
)
from rrlab.engines.registry import ENGINES
from rrlab.errors import InputError
from rrlab.hardware.gpu import MB
from rrlab.traces.matrix import Matrix
from rrlab.traces.metadata import CollectionMetadata

logger = logging.getLogger(__name__)

# A measurement includes the CUDA context, so it exceeds an unchanged device share by up to this much.
CUDA_CONTEXT_MB = 1024


@dataclass(frozen=True)
class Residency:
    """Whether a set of modes stays resident on one device.

    Attributes:
        fits: None if the limit or a mode's memory is unknown.
        required_mb: The least memory that the modes occupy together, or None if it is unknown.
        available_mb: The part of the limit that their engines may use, or None if there is no limit.
        kv_tokens: Each mode's KV capacity when all are resident, or None if it is unchanged or unknown.
    """

    fits: bool | None
    required_mb: float | None
    available_mb: float | None
    kv_tokens: dict[str, int | None]


@dataclass(frozen=True)
class _ServerMemory:
    """The memory of one server.

    Attributes:
        modes: Its modes.
        planned: The estimate from which the gateway chooses its launch settings.
        measured: What the traces recorded, or else `planned`.
    """

    modes: list[str]
    planned: MemoryEstimate
    measured: MemoryEstimate


def find_device_memory_mb(metadata: CollectionMetadata, experiment: Experiment | None) -> float | None:
    """Return `serve.memory_mb` if it is set, else the memory of the smallest device that `metadata` records."""
    if experiment and experiment.serve.memory_mb:
        return experiment.serve.memory_mb
    sizes_mb = []
    for start in metadata.starts:
        if start.device_memory_mb:
            sizes_mb.append(start.device_memory_mb)
        elif not start.hardware.gpus and any(mode.command for mode in start.modes.values()):
            sizes_mb.append(start.hardware.memory_gb * 1024)
    return min(sizes_mb, default=None)


def plan_residency(
    matrix: Matrix,
    modes: Sequence[str],
    limit_mb: float | None,
    experiment: Experiment | None,
    total_mb: float | None = None,
) -> Residency:
    """Divide `limit_mb` among the servers of `modes` as the gateway does, and check the result against the traces.

    Args:
        matrix: The traces, with the memory that each mode was measured to use.
        modes: The modes to keep resident.
        limit_mb: The memory that they may use together, or None if it is unknown. `serve.memory_mb` caps it.
        experiment: The launch settings. Without them, the gateway's estimates are assumed to equal the measurements.
        total_mb: The result of `find_device_memory_mb`, if it is known.
    """
    if experiment and not set(modes) <= set(experiment.modes):
        experiment = None
    device = _describe_device(limit_mb, total_mb, experiment)
    kv_tokens: dict[str, int | None] = dict.fromkeys(modes)
    if device is None:
        known_mb = matrix.compute_memory_mb(matrix.modes.index(mode) for mode in modes)
        return Residency(None, known_mb if math.isfinite(known_mb) else None, None, kv_tokens)
    servers = _list_servers(matrix, modes, experiment, device)
    if servers is None:
        return Residency(None, None, device.limit_bytes / MB, kv_tokens)

    planned = {name: server.planned for name, server in servers.items()}
    footprints = divide_memory(planned, device)
    occupied_bytes = 0
    holds_contexts = True
    for name, server in servers.items():
        allocated_bytes = footprints[name].fixed_bytes
        if not server.planned.min_fixed_bytes:
            occupied_bytes += max(allocated_bytes, server.measured.footprint.fixed_bytes)
            continue
        if total_mb and experiment and experiment.serve.memory_mb is None:
            allocated_bytes += _compute_bytes_outside_share(server, total_mb * MB)
        occupied_bytes += allocated_bytes
        holds_contexts = holds_contexts and allocated_bytes >= server.measured.least_bytes
        for mode in kv_tokens.keys() & server.modes:
            kv_tokens[mode] = _compute_reduced_kv_tokens(server, allocated_bytes, footprints[name])
    required_bytes = sum(max(server.planned.least_bytes, server.measured.least_bytes) for server in servers.values())
    return Residency(
        fits=holds_contexts and occupied_bytes <= device.limit_bytes,
        required_mb=required_bytes / MB,
        available_mb=compute_available_bytes(planned.values(), device) / MB,
        kv_tokens=kv_tokens,
    )


def _describe_device(
    limit_mb: float | None, total_mb: float | None, experiment: Experiment | None
) -> DeviceMemory | None:
    configured_mb = experiment.serve.memory_mb if experiment else None
    limits_mb = [size_mb for size_mb in (limit_mb, configured_mb) if size_mb]
    if not limits_mb:
        return None
    return DeviceMemory(min(limits_mb) * MB, max(*limits_mb, total_mb or 0) * MB)


def _list_servers(
    matrix: Matrix, modes: Sequence[str], experiment: Experiment | None, device: DeviceMemory
) -> dict[str, _ServerMemory] | None:
    """Return the servers that the gateway loads for `modes`, by name, or None if the memory of one is unknown."""
    servers = {}
    for server_name, server_modes in _group_modes(matrix, modes, experiment).items():
        planned = _estimate_if_possible(experiment, server_modes[0], device)
        measured = _read_measured_memory(matrix, server_modes)
        if planned and planned.min_fixed_bytes and measured and not measured.min_fixed_bytes:
            measured = None  # The traces do not separate the KV pool, which the gateway resizes.
        known = planned or measured
        if known is None:
            return None
        servers[server_name] = _ServerMemory(server_modes, known, measured or known)
    return servers


def _group_modes(matrix: Matrix, modes: Sequence[str], experiment: Experiment | None) -> dict[str, list[str]]:
    if experiment:
        return group_modes_by_server(experiment, include_fallbacks(experiment, modes))
    groups: dict[str, list[str]] = {}
    for mode in modes:
        server_name = matrix.modes[matrix.engine_ids[matrix.modes.index(mode)]]
        groups.setdefault(server_name, []).append(mode)
    return groups


def _estimate_if_possible(experiment: Experiment | None, mode_name: str, device: DeviceMemory) -> MemoryEstimate | None:
    if experiment is None:
        return None
    try:
        estimate = estimate_memory(experiment, mode_name, device)
    except InputError as error:
        logger.debug("%s", error)
        return None
    return estimate if estimate.footprint.fixed_bytes else None  # A server at a `url` may have no estimate.


def _read_measured_memory(matrix: Matrix, server_modes: list[str]) -> MemoryEstimate | None:
    """Return the recorded memory of the server of `server_modes`, or None if the traces have none."""
    measured_modes = [mode for mode in server_modes if mode in matrix.memory_mb]
    if not measured_modes:
        return None
    mode = max(measured_modes, key=matrix.memory_mb.__getitem__)
    fixed_bytes = int(matrix.memory_mb[mode] * MB)
    pool = matrix.kv_pools.get(mode)
    if pool is None or not pool.size_mb:
        return MemoryEstimate(MemoryFootprint(fixed_bytes))
    pool_bytes = int(pool.size_mb * MB)
    kv_bytes_per_token = round(pool_bytes / pool.tokens) if pool.tokens else 0
    return MemoryEstimate(
        MemoryFootprint(fixed_bytes, kv_bytes_per_token, pool_bytes),
        min_fixed_bytes=max(int(matrix.min_sizes_mb[matrix.modes.index(mode)] * MB), 1),
        max_device_share=min(engine.max_device_share for engine in ENGINES.values()),
    )


def _compute_bytes_outside_share(server: _ServerMemory, total_bytes: float) -> int:
    """Return what a server was measured to use beyond its share of `total_bytes`: its CUDA context or API process."""
    if server.planned.device_share >= server.planned.max_device_share:
        return 0  # The mode may set no share, and the engine may then have taken the whole device.
    return max(server.measured.footprint.fixed_bytes - int(server.planned.device_share * total_bytes), 0)


def _compute_reduced_kv_tokens(server: _ServerMemory, allocated_bytes: int, launched: MemoryFootprint) -> int | None:
    """Return the KV capacity of a resizable server within `allocated_bytes`, or None if its pool is not reduced."""
    footprint = server.measured.footprint
    missing_bytes = footprint.fixed_bytes - allocated_bytes
    is_resized = launched.fixed_bytes < server.planned.footprint.fixed_bytes
    tolerance_bytes = 0 if is_resized else CUDA_CONTEXT_MB * MB
    if missing_bytes <= tolerance_bytes or not footprint.kv_bytes_per_token:
        return None
    return max((footprint.kv_pool_bytes or 0) - missing_bytes, 0) // footprint.kv_bytes_per_token
