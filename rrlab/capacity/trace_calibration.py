"""Calibrate the simulator from the collector's traces: a profile for each mode, and each request's work in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from rrlab.capacity.kernel import BLOCK_TOKENS
from rrlab.capacity.load_fit import compute_idle_ratios, fit_loads, simulate_load
from rrlab.capacity.measured_loads import MeasuredLoad, ModeMeasurements, extract_measurements
from rrlab.capacity.profile import MAX_SEQS, Profile
from rrlab.capacity.request_work import IDLE_COST, UNKNOWN_COST, RequestWork, TimeRatios, estimate_idle_costs
from rrlab.capacity.simulator import Simulation
from rrlab.traces.compression import decompress_table

MAX_ERROR = 0.15
# Traces do not record the token budget. This is the default of llama.cpp, and of `vllm serve` on most GPUs.
ASSUMED_BATCH_TOKENS = 2048
ASSUMED_MAX_SEQS = 256


@dataclass(frozen=True)
class ModeModel:
    """One calibrated mode.

    Attributes:
        max_concurrency: The mean number of requests in flight under its heaviest load.
        max_error: The largest absolute relative error of the simulated mean latency over its loads.
        request_ids: The requests whose work is known.
        costs: An IDLE_COST for each of `request_ids`.
    """

    profile: Profile
    max_concurrency: float
    max_error: float
    request_ids: pd.Index
    costs: np.ndarray


@dataclass(frozen=True)
class TraceCalibration:
    """The modes that could be calibrated, and for each other mode a clause that says why not."""

    models: dict[str, ModeModel]
    failures: dict[str, str]

    @classmethod
    def merge(cls, calibrations: Sequence[TraceCalibration]) -> TraceCalibration:
        """Combine calibrations of different modes."""
        merged = cls({}, {})
        for calibration in calibrations:
            merged.models.update(calibration.models)
            merged.failures.update(calibration.failures)
        return merged

    def select_work(self, request_ids: np.ndarray, modes: Sequence[str]) -> RequestWork:
        """Return the work of each of `request_ids` in each of `modes`, which must be among `models`."""
        costs = np.empty((len(request_ids), len(modes)), IDLE_COST)
        for mode_index, mode in enumerate(modes):
            model = self.models[mode]
            rows = model.request_ids.get_indexer(pd.Index(request_ids))
            costs[:, mode_index] = np.where(rows >= 0, model.costs[rows], UNKNOWN_COST)
        return RequestWork([self.models[mode].profile for mode in modes], costs)


def calibrate_from_traces(table: pd.DataFrame, modes: Sequence[str]) -> TraceCalibration:
    """Calibrate each of `modes` on its rows of `table`, which is a result of `read_traces` or `compress_table`."""
    models = {}
    failures = {}
    for mode in modes:
        outcome = _calibrate_mode(decompress_table(table[table["mode"] == mode]), mode)
        if isinstance(outcome, ModeModel):
            models[mode] = outcome
        else:
            failures[mode] = outcome
    return TraceCalibration(models, failures)


def _calibrate_mode(mode_table: pd.DataFrame, mode: str) -> ModeModel | str:
    """Return the mode's model, or a clause that says why there is none."""
    measurements = extract_measurements(mode_table)
    if isinstance(measurements, str):
        return measurements

    measurements = _apply_idle_prefix_hits(measurements)
    profile = fit_loads(measurements, _build_template(mode_table, mode, measurements), fits_max_seqs=True)
    ratios = compute_idle_ratios(measurements, profile)
    busy_loads = [load for load in measurements.loads if load.concurrency != 1]
    simulations = [simulate_load(load, profile, ratios) for load in busy_loads]
    errors = {}
    for load, simulation in zip(busy_loads, simulations, strict=True):
        errors[load.name] = float(abs(simulation.latency_ms.mean() / load.latency_ms.mean() - 1))
    worst_load = max(errors, key=errors.__getitem__)
    if errors[worst_load] > MAX_ERROR:
        return f"its simulated mean latency is off by {errors[worst_load]:.0%} under load {worst_load}"

    # Each request keeps the work from the lightest load that has it, so that one is written last.
    costs = np.full(len(measurements.request_ids), UNKNOWN_COST)
    for load, simulation in reversed(list(zip(busy_loads, simulations, strict=True))):
        load_ratios = TimeRatios(decode=_compute_decode_ratios(load, simulation), step=ratios.step)
        costs[load.request_indices] = estimate_idle_costs(load.traffic, profile, load_ratios)
    idle = measurements.idle
    idle_costs = estimate_idle_costs(idle.traffic, profile, ratios.select_requests(idle.request_indices))
    costs[idle.request_indices] = idle_costs
    max_concurrency = float(measurements.loads[-1].mean_in_flight.mean())
    return ModeModel(profile, max_concurrency, errors[worst_load], measurements.request_ids, costs)


def _apply_idle_prefix_hits(measurements: ModeMeasurements) -> ModeMeasurements:
    """Give each request its prefix hit when alone under every load, as a deployment's simulation does.

    Hits that are lost under load then count as a cost of batching.
    """
    idle_hits = np.full(len(measurements.request_ids), -1)
    idle_hits[measurements.idle.request_indices] = measurements.idle.traffic.cached_tokens
    loads = []
    for load in measurements.loads:
        hits = idle_hits[load.request_indices]
        traffic = replace(load.traffic, cached_tokens=np.where(hits >= 0, hits, load.traffic.cached_tokens))
        loads.append(replace(load, traffic=traffic))
    return replace(measurements, loads=loads)


def _build_template(mode_table: pd.DataFrame, mode: str, measurements: ModeMeasurements) -> Profile:
    """Return a profile with the mode's limits, and placeholders for its coefficients."""
    max_in_flight = max(load.mean_in_flight.max() for load in measurements.loads)
    kv_tokens = None
    if "kv_pool_tokens" in mode_table and mode_table.kv_pool_tokens.notna().any():
        kv_tokens = int(max(mode_table.kv_pool_tokens.max(), measurements.max_total_tokens + BLOCK_TOKENS))
    return Profile(
        mode=mode,
        step_ms=1,
        prefill_token_ms=0,
        decode_seq_ms=0,
        context_token_ms=0,
        max_seqs=int(np.clip(np.ceil(max_in_flight), ASSUMED_MAX_SEQS, MAX_SEQS)),
        max_batch_tokens=ASSUMED_BATCH_TOKENS,
        kv_tokens=kv_tokens,
    )


def _compute_decode_ratios(load: MeasuredLoad, simulation: Simulation) -> np.ndarray:
    """Return each row's mean measured decode time over its simulated one, scaled to the ratio of their totals."""
    simulated_ms = simulation.latency_ms - simulation.ttft_ms
    decoding_mask = load.traffic.output_tokens > 1
    ratios = np.ones(len(load))
    if decoding_mask.any():
        measured_totals_ms = np.bincount(load.request_indices, load.decode_ms)[load.request_indices]
        simulated_totals_ms = np.bincount(load.request_indices, simulated_ms)[load.request_indices]
        np.divide(measured_totals_ms, simulated_totals_ms, out=ratios, where=decoding_mask)
        # The mean of noisy ratios exceeds the ratio of the means.
        mean_ratio = np.average(ratios, weights=load.traffic.output_tokens - 1)
        ratios *= load.decode_ms.sum() / simulated_ms.sum() / mean_ratio
    return ratios
