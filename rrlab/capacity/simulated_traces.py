"""Simulate routed arrivals on several modes, and return the result as a trace table."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from rrlab.capacity.deployment_simulator import EngineSpec, run_engines
from rrlab.capacity.extrapolation import Extrapolation, find_extrapolations
from rrlab.capacity.kernel import NO_REPLICA
from rrlab.capacity.profile import Profile
from rrlab.capacity.request_work import RequestWork, estimate_idle_costs
from rrlab.capacity.simulator import Simulation, compute_elapsed_ms, simulate_pool
from rrlab.capacity.traffic import Traffic
from rrlab.features.names import FEATURES
from rrlab.traces.schema import SIMULATED_DEVICE


@dataclass(frozen=True)
class ReplicaGroup:
    """Replicas that switch among the same modes."""

    mode_indices: range
    replica_count: int


@dataclass(frozen=True)
class SimulatedTraces:
    table: pd.DataFrame
    extrapolations: list[Extrapolation]
    rejected_count: int  # of requests that exceed their mode's KV cache


def simulate_traces(
    arrivals: pd.DataFrame, profiles: Sequence[Profile], choices: np.ndarray, groups: Sequence[ReplicaGroup]
) -> SimulatedTraces:
    """Simulate each group of replicas on the requests that are routed to its modes.

    Args:
        arrivals: A table with `arrival_s`, `prompt_tokens` and `output_tokens`, in order of arrival.
        profiles: One profile for each mode.
        choices: Each request's index in `profiles`.
        groups: A partition of the indices of `profiles`. Replicas are numbered through all groups in order.
    """
    traffic = Traffic.from_table(arrivals)
    fit_mask_by_mode = np.column_stack([traffic.compute_fit_mask(profile) for profile in profiles])
    fit_mask = fit_mask_by_mode[np.arange(len(choices)), choices]
    outcomes = []
    extrapolations = []
    first_replica_index = 0
    for group in groups:
        rows = np.flatnonzero(np.isin(choices, group.mode_indices) & fit_mask)
        group_profiles = [profiles[index] for index in group.mode_indices]
        simulation = simulate_pool(
            traffic.select_requests(rows),
            group_profiles,
            group.replica_count,
            mode_indices=choices[rows] - group.mode_indices.start,
        )
        group_extrapolations = _find_group_extrapolations(simulation, group_profiles)
        group_outcomes = pd.DataFrame(_build_outcome_columns(simulation, first_replica_index), rows)
        outcomes.append(group_outcomes.assign(outside_range=bool(group_extrapolations)))
        extrapolations += group_extrapolations
        first_replica_index += group.replica_count

    return _build_traces(arrivals, profiles, choices, pd.concat(outcomes), extrapolations)


def simulate_colocated_traces(
    arrivals: pd.DataFrame, profiles: Sequence[Profile], choices: np.ndarray, gpu_count: int
) -> SimulatedTraces:
    """Simulate `gpu_count` GPUs, each time-sliced by one engine for each of `profiles`.

    `choices` has each request's index in `profiles` for each number of requests in flight, from 1 up. Replicas are
    numbered as in `simulate_traces`, and `concurrency` is the simulated number in flight.
    """
    traffic = Traffic.from_table(arrivals)
    work = RequestWork(profiles, np.column_stack([estimate_idle_costs(traffic, profile) for profile in profiles]))
    engines = [EngineSpec((index,), gpu_index) for index in range(len(profiles)) for gpu_index in range(gpu_count)]
    simulation = run_engines(work, engines, choices, arrival_s=traffic.arrival_s)
    requests = simulation.requests
    extrapolations = _find_group_extrapolations(simulation, profiles)
    outcomes = pd.DataFrame(_build_outcome_columns(simulation, 0)).assign(outside_range=bool(extrapolations))
    return _build_traces(
        arrivals.assign(concurrency=requests["in_flight_count"]),
        profiles,
        requests["mode_index"],
        outcomes[requests["replica_index"] != NO_REPLICA],
        extrapolations,
    )


def _find_group_extrapolations(simulation: Simulation, profiles: Sequence[Profile]) -> list[Extrapolation]:
    return [extrapolation for profile in profiles for extrapolation in find_extrapolations(simulation, profile)]


def _build_traces(
    arrivals: pd.DataFrame,
    profiles: Sequence[Profile],
    choices: np.ndarray,
    outcomes: pd.DataFrame,
    extrapolations: list[Extrapolation],
) -> SimulatedTraces:
    """Join `arrivals` with `outcomes`, which is indexed by the positions of the requests that were not rejected."""
    table = _select_request_columns(arrivals).join(outcomes.round(3))
    fit_mask = table.index.isin(outcomes.index)
    table.insert(1, "mode", np.array([profile.mode for profile in profiles], object)[choices])
    table["status"] = np.where(fit_mask, "ok", "rejected")
    table["path"] = np.select([table.reload_ms > 0, fit_mask], ["cold", "warm"], "overflow")
    table["device"] = SIMULATED_DEVICE
    return SimulatedTraces(table, extrapolations, int((~fit_mask).sum()))


def _select_request_columns(arrivals: pd.DataFrame) -> pd.DataFrame:
    """Return the columns that describe the requests, starting with a unique `request_id`."""
    table = arrivals.filter(["request_id", "group", *FEATURES, "output_tokens", "arrival_s"]).reset_index(drop=True)
    if "request_id" not in table or table.request_id.isna().any() or table.request_id.duplicated().any():
        table["request_id"] = table.index.astype("str")
    return table[["request_id", *table.columns.drop("request_id")]]


def _build_outcome_columns(simulation: Simulation, first_replica_index: int) -> dict[str, np.ndarray]:
    requests = simulation.requests
    return {
        "latency_ms": simulation.latency_ms,
        "ttft_ms": simulation.ttft_ms,
        "queue_ms": np.maximum(compute_elapsed_ms(requests, "start_s") - 1000 * requests["reload_s"], 0),
        "reload_ms": 1000 * requests["reload_s"],
        "prefill_ms": 1000 * (requests["first_token_s"] - requests["start_s"]),
        "decode_ms": 1000 * (requests["last_token_s"] - requests["first_token_s"]),
        "replica": first_replica_index + requests["replica_index"],
        "preemptions": requests["preemption_count"],
    }
