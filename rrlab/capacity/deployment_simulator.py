"""Simulate a deployment: a router, the engines that host its modes, and the GPUs that those share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rrlab.capacity import kernel, records
from rrlab.capacity.request_work import RequestWork, build_kernel_work
from rrlab.capacity.simulator import Simulation, build_modes, build_queues, build_replicas

# A closed loop sends this many unreported requests for each slot before the reported ones, and again after them.
PADDING_REQUESTS_PER_SLOT = 4


class EngineSpec(NamedTuple):
    """One engine. Its modes share its batch, and the engines that have one `gpu_index` time-slice that GPU."""

    mode_indices: tuple[int, ...]
    gpu_index: int
    kv_tokens: int | None = None  # None keeps the smallest of its profiles'


@dataclass(frozen=True)
class DeploymentSimulation:
    """The result of `simulate_deployment`. Arrays have an entry for each sent request, and NaN times if rejected.

    Attributes:
        tpot_ms: The mean time for each output token after the first. NaN for an output of one token.
        in_flight_counts: The requests in flight over all engines at each arrival, the new one included.
        rejected_mask: Whether the request exceeds the KV cache of every engine that hosts its mode.
        duration_s: From the first arrival to the last response, or in a closed loop to the next request's arrival.
        busy_s: The GPU seconds that the requests of each mode used.
    """

    latency_ms: np.ndarray
    ttft_ms: np.ndarray
    tpot_ms: np.ndarray
    mode_indices: np.ndarray
    in_flight_counts: np.ndarray
    rejected_mask: np.ndarray
    duration_s: float
    busy_s: np.ndarray


def simulate_deployment(
    work: RequestWork,
    engines: Sequence[EngineSpec],
    choices: np.ndarray,
    request_indices: np.ndarray,
    *,
    arrival_s: np.ndarray | None = None,
    concurrency: int | None = None,
) -> DeploymentSimulation:
    """Simulate a sequence of requests under an open-loop or a closed-loop load.

    Args:
        work: The work of each request in each mode.
        engines: The engines. A request goes to the least loaded of those that host its mode.
        choices: The mode index for each request of `work` and each level of load. Column c applies when the arriving
            request makes c + 1 in flight over all engines, and the last column above that.
        request_indices: The requests of `work` to send, in order. They may repeat.
        arrival_s: The ascending arrival time of each sent request, for an open loop.
        concurrency: The number of requests in flight, for a closed loop. The results are of its steady state.

    Raises:
        ValueError: If there is not exactly one load, or a chosen mode has no engine or no known work.
    """
    if (arrival_s is None) == (concurrency is None):
        raise ValueError("exactly one of arrival_s and concurrency is required")
    request_count = len(request_indices)
    if request_count == 0 or (concurrency is not None and concurrency < 1):
        raise ValueError(f"expected at least 1 request and a concurrency of 1, got {request_count} and {concurrency}")
    padding_count = PADDING_REQUESTS_PER_SLOT * (concurrency or 0)
    sent_indices = np.take(request_indices, np.arange(-padding_count, request_count + padding_count), mode="wrap")
    sent_work = RequestWork(work.profiles, work.costs[sent_indices])
    simulation = run_engines(sent_work, engines, choices[sent_indices], arrival_s=arrival_s, concurrency=concurrency)

    reported = slice(padding_count, padding_count + request_count)
    requests = simulation.requests[reported]
    rejected_mask = requests["replica_index"] == kernel.NO_REPLICA
    latency_ms = np.where(rejected_mask, np.nan, simulation.latency_ms[reported])
    ttft_ms = np.where(rejected_mask, np.nan, simulation.ttft_ms[reported])
    if concurrency is None:
        end_s = (requests["arrival_s"] + np.nan_to_num(latency_ms) / 1000).max()
    else:
        end_s = simulation.requests["arrival_s"][reported.stop]
    decoded_tokens = np.where(requests["output_tokens"] > 1, requests["output_tokens"] - 1, np.nan)
    return DeploymentSimulation(
        latency_ms=latency_ms,
        ttft_ms=ttft_ms,
        tpot_ms=(latency_ms - ttft_ms) / decoded_tokens,
        mode_indices=requests["mode_index"].copy(),
        in_flight_counts=requests["in_flight_count"].copy(),
        rejected_mask=rejected_mask,
        duration_s=float(end_s - requests["arrival_s"][0]),
        busy_s=np.bincount(requests["mode_index"], requests["busy_s"], len(work.profiles)),
    )


def run_engines(
    work: RequestWork,
    engines: Sequence[EngineSpec],
    choices: np.ndarray,
    *,
    arrival_s: np.ndarray | None = None,
    concurrency: int | None = None,
    window_start_mask: np.ndarray | bool = False,
) -> Simulation:
    """Send each request of `work` once, in order, to idle engines.

    A closed loop drains before it sends a request in `window_start_mask`. `simulate_deployment` describes the other
    arguments.
    """
    host_mask = np.zeros((len(engines), len(work.profiles)), bool)
    for engine_index, engine in enumerate(engines):
        host_mask[engine_index, list(engine.mode_indices)] = True
    choices = np.ascontiguousarray(choices, np.int64)
    available_mask = work.known_mask & host_mask.any(axis=0)
    if choices.min() < 0 or not np.take_along_axis(available_mask, choices, axis=1).all():
        raise ValueError("choices has a mode that no engine hosts, or in which the request's work is unknown")

    requests = np.zeros(len(choices), records.REQUEST)
    requests["starts_window"] = window_start_mask
    if arrival_s is not None:
        requests["arrival_s"] = arrival_s - arrival_s[0]
        if not np.isfinite(requests["arrival_s"]).all():
            raise ValueError("arrival_s must be finite")
    modes = build_modes(work.profiles)
    limits = _build_engine_limits(modes, engines)
    replicas = build_replicas(limits, np.arange(len(engines)))
    replicas["gpu_index"] = [engine.gpu_index for engine in engines]
    counters = np.zeros(1, records.COUNTERS)[0]
    gap_histogram = np.zeros(kernel.GAP_BIN_COUNT, np.int64)
    kernel.run_deployment(
        requests,
        _build_work_matrix(work, host_mask),
        choices,
        modes,
        replicas,
        limits,
        host_mask,
        np.empty((len(engines), limits["max_seqs"].max()), np.int64),
        build_queues(len(engines)),
        np.empty(len(requests)),
        counters,
        gap_histogram,
        int(concurrency or 0),
    )
    return Simulation(requests, counters, gap_histogram, meets_slo=True)


def _build_engine_limits(modes: np.ndarray, engines: Sequence[EngineSpec]) -> np.ndarray:
    """Return a records.MODE for each engine, with the tightest limits of its modes."""
    limits = modes[[engine.mode_indices[0] for engine in engines]]
    for engine_limits, engine in zip(limits, engines, strict=True):
        for field_name in ("max_seqs", "max_batch_tokens", "block_count"):
            engine_limits[field_name] = min(modes[field_name][index] for index in engine.mode_indices)
        if engine.kv_tokens is not None:
            engine_limits["block_count"] = engine.kv_tokens // kernel.BLOCK_TOKENS
    return limits


def _build_work_matrix(work: RequestWork, host_mask: np.ndarray) -> np.ndarray:
    """Return a records.WORK for each request and mode.

    Modes that share an engine share its steps. The faster one therefore takes fewer steps of the slower one's length.
    """
    matrix = np.zeros(work.costs.shape, records.WORK)
    for mode_index in np.flatnonzero(host_mask.any(axis=0)).tolist():
        sharing_mask = host_mask[host_mask[:, mode_index]].any(axis=0)
        step_ms = np.fmax.reduce(work.costs["step_ms"][:, sharing_mask], axis=1)
        matrix[:, mode_index] = build_kernel_work(work.costs[:, mode_index], work.profiles[mode_index], step_ms)
    return matrix
