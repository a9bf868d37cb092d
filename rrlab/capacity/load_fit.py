"""Fit a profile to the loads under which one mode was measured.

A request that was measured alone keeps its own times, whatever the coefficients. They then only decide how much of that
time a batch shares, and are fitted so that simulating each heavier load reproduces its mean latencies.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rrlab.capacity.deployment_simulator import EngineSpec, run_engines
from rrlab.capacity.least_squares import Fit, Objective, build_start, compute_stratum_errors, fit_coefficients
from rrlab.capacity.measured_loads import MAX_IDLE_CONCURRENCY, MeasuredLoad, ModeMeasurements, count_overlaps
from rrlab.capacity.profile import Profile
from rrlab.capacity.request_work import RequestWork, TimeRatios, estimate_idle_costs
from rrlab.capacity.simulator import Simulation

MAX_ITERATIONS = 4
# A large load is fitted on evenly spaced blocks of consecutive requests.
MAX_FITTED_OUTPUT_TOKENS = 50_000
MAX_FITTED_REQUESTS = 1000
BLOCK_COUNT = 6
MIN_BLOCK_REQUESTS_PER_SLOT = 2
MAX_IDLE_ROWS = 500
# Weights of the residuals, relative to that of a load's mean latency.
IDLE_WEIGHT = 0.3
STRATUM_WEIGHT = 0.3
TTFT_WEIGHT = 0.3
STRATUM_QUANTILES = (1 / 3, 2 / 3)
# Under speculation, the slowest requests emit one token in each step, and so show how long a step is.
STEP_QUANTILE = 0.9
# A limit on sequences is tried if requests decode for less than this share of the simulated part of their latency.
MAX_QUEUED_DECODE_SHARE = 0.9
# `batch_slowdown` is fitted only if the mean latency of the heaviest load is too low by this share without it.
MAX_SHORTFALL = 0.01


@dataclass(frozen=True)
class _FittedLoad:
    """A load with its strata, which are thirds by prompt length and by requests in flight."""

    load: MeasuredLoad

    @cached_property
    def stratum_indices(self) -> np.ndarray:
        indices = np.zeros(len(self.load), int)
        for values in (self.load.traffic.prompt_tokens, self.load.mean_in_flight):
            indices = 3 * indices + np.searchsorted(np.quantile(values, STRATUM_QUANTILES), values)
        return np.unique_inverse(indices).inverse_indices

    def compute_residuals(self, simulation: Simulation) -> np.ndarray:
        """Return the errors of the load's mean latency, and of each stratum's mean latency and TTFT."""
        load = self.load
        latency_ms = simulation.latency_ms
        latency_errors = compute_stratum_errors(self.stratum_indices, latency_ms, load.latency_ms)
        ttft_errors = compute_stratum_errors(self.stratum_indices, simulation.ttft_ms, load.ttft_ms)
        mean_error = np.log(latency_ms.sum() / load.latency_ms.sum())
        ttft_weight = TTFT_WEIGHT * np.sqrt(load.ttft_ms.sum() / load.latency_ms.sum())
        return np.concatenate([[mean_error], STRATUM_WEIGHT * latency_errors, ttft_weight * ttft_errors])


def fit_loads(measurements: ModeMeasurements, template: Profile, *, fits_max_seqs: bool) -> Profile:
    """Return `template` with the coefficients, and if `fits_max_seqs` the limit, that best reproduce the loads."""
    busy_loads = [load for load in measurements.loads if load.mean_in_flight.max() >= MAX_IDLE_CONCURRENCY]
    fitted_loads = [_FittedLoad(_sample_blocks(load)) for load in busy_loads]
    idle = measurements.idle
    idle_sample = idle.select_rows(np.arange(0, len(idle), len(idle) // MAX_IDLE_ROWS + 1))
    fitted_indices = np.concatenate([fitted.load.request_indices for fitted in fitted_loads])
    paired_rows = np.isin(idle.request_indices, np.concatenate([fitted_indices, idle_sample.request_indices]))
    paired = ModeMeasurements(measurements.request_ids, busy_loads, idle.select_rows(paired_rows))

    def compute_residuals(profile: Profile) -> np.ndarray:
        ratios = compute_idle_ratios(paired, profile)
        residuals = [fitted.compute_residuals(simulate_load(fitted.load, profile, ratios)) for fitted in fitted_loads]
        return np.concatenate([*residuals, _compute_idle_residuals(idle_sample, profile)])

    objective = Objective(compute_residuals)
    scales = _estimate_scales(measurements)

    def fit_template(limited_template: Profile) -> Fit:
        start = build_start(limited_template, scales)
        return fit_coefficients(objective, start, scales, MAX_ITERATIONS)

    heaviest_load = fitted_loads[-1].load

    def simulate_heaviest_load(profile: Profile) -> Simulation:
        return simulate_load(heaviest_load, profile, compute_idle_ratios(paired, profile))

    fit = fit_template(template)
    if fits_max_seqs and (max_seqs := _estimate_max_seqs(heaviest_load, simulate_heaviest_load(fit.profile))):
        fit = min(fit, fit_template(template.model_copy(update={"max_seqs": max_seqs})), key=lambda fit: fit.loss)
    # On a CPU, a batch can take longer than its requests do one after another, which no other coefficient explains.
    mean_context = heaviest_load.traffic.total_tokens.mean()
    shortfall = 1 - simulate_heaviest_load(fit.profile).latency_ms.mean() / heaviest_load.latency_ms.mean()
    if shortfall > MAX_SHORTFALL and fit.profile.step_ms < fit.profile.compute_idle_step_ms(mean_context) / 2:
        return _fit_batch_slowdown(objective, fit.profile, scales)
    return fit.profile


def compute_idle_ratios(measurements: ModeMeasurements, profile: Profile) -> TimeRatios:
    """Return the ratios of each of `measurements.request_ids`. They are 1 for one that was not measured alone."""
    idle = measurements.idle
    predicted = estimate_idle_costs(idle.traffic, profile)
    ttft_ratios = np.ones(len(measurements.request_ids))
    ttft_ratios[idle.request_indices] = idle.ttft_ms / predicted["ttft_ms"]
    decoding_mask = idle.traffic.output_tokens > 1
    measured_ratios = idle.decode_ms[decoding_mask] / predicted["decode_ms"][decoding_mask]
    decode_ratios = np.ones(len(measurements.request_ids))
    decode_ratios[idle.request_indices[decoding_mask]] = measured_ratios
    step_ratio = np.sort(measured_ratios)[int(STEP_QUANTILE * len(measured_ratios))] if decoding_mask.any() else 1
    return TimeRatios(ttft_ratios, decode_ratios, step_ratio)


def simulate_load(load: MeasuredLoad, profile: Profile, ratios: TimeRatios) -> Simulation:
    """Simulate `load` on one engine, and return the result without the filler requests."""
    order = load.sending_order
    costs = estimate_idle_costs(load.traffic, profile, ratios.select_requests(load.request_indices))
    simulation = run_engines(
        RequestWork([profile], costs[order.rows, np.newaxis]),
        [EngineSpec((0,), 0)],
        np.zeros((len(order.rows), 1), np.int64),
        arrival_s=None if load.concurrency else load.traffic.arrival_s,
        concurrency=load.concurrency,
        window_start_mask=order.window_start_mask,
    )
    return replace(simulation, requests=simulation.requests[order.measured_mask])


def _fit_batch_slowdown(objective: Objective, profile: Profile, scales: dict[str, float]) -> Profile:
    """Fit `batch_slowdown` in place of `overhead_ms`, since each could cancel any amount of the other."""
    start = profile.model_copy(update={"overhead_ms": 0.0, "request_ms": profile.request_ms + profile.overhead_ms})
    other_scales = {name: scale for name, scale in scales.items() if name != "overhead_ms"}
    return fit_coefficients(objective, start, other_scales | {"batch_slowdown": 1}, MAX_ITERATIONS).profile


def _compute_idle_residuals(idle: MeasuredLoad, profile: Profile) -> np.ndarray:
    """Return the errors of the TTFT and the decode time of each request alone, in units of their means."""
    if not len(idle):
        return np.zeros(0)
    predicted = estimate_idle_costs(idle.traffic, profile)
    ttft_errors = (predicted["ttft_ms"] - idle.ttft_ms) / np.sqrt(idle.ttft_ms.mean() * idle.latency_ms.mean())
    decode_errors = (predicted["decode_ms"] - idle.decode_ms) / idle.latency_ms.mean()
    return IDLE_WEIGHT * np.concatenate([ttft_errors, decode_errors]) / np.sqrt(len(idle))


def _estimate_scales(measurements: ModeMeasurements) -> dict[str, float]:
    """Return, for each coefficient that the rows can determine, a value at which it would explain much of them."""
    lightest_load = measurements.loads[0]
    traffic = lightest_load.traffic
    ttft_ms = lightest_load.ttft_ms.mean()
    decoded_tokens = (traffic.output_tokens - 1).sum()
    token_ms = lightest_load.decode_ms.sum() / decoded_tokens if decoded_tokens else ttft_ms
    max_in_flight = measurements.loads[-1].mean_in_flight.mean()
    prompt_tokens = traffic.prompt_tokens.mean()
    min_ttft_ms = np.quantile(lightest_load.ttft_ms, 0.05)
    scales = {
        "step_ms": 2 * token_ms,
        "decode_seq_ms": token_ms / max_in_flight,
        "request_ms": min_ttft_ms / 2,
        "overhead_ms": min_ttft_ms / 2,
        "lookahead_steps": 1,
    }
    if prompt_tokens > 1:
        scales["prefill_token_ms"] = ttft_ms / prompt_tokens
        scales["prefill_depth_ms"] = ttft_ms / np.mean(traffic.prompt_tokens**2.0)
        scales["context_token_ms"] = token_ms / max_in_flight / traffic.total_tokens.mean()
    return scales


def _sample_blocks(load: MeasuredLoad) -> MeasuredLoad:
    """Return `load`, or evenly spaced blocks of it if it is large."""
    row_count = min(MAX_FITTED_OUTPUT_TOKENS / load.traffic.output_tokens.mean(), MAX_FITTED_REQUESTS)
    if load.concurrency is None:
        # Each block would start on an idle engine, without the queue that its first requests met.
        return load.select_rows(np.arange(min(len(load), int(max(row_count, 20 * load.mean_in_flight.mean())))))
    block_length = max(int(row_count / BLOCK_COUNT), MIN_BLOCK_REQUESTS_PER_SLOT * load.concurrency)
    if BLOCK_COUNT * block_length >= len(load):
        return load
    block_starts = np.linspace(0, len(load) - block_length, BLOCK_COUNT).astype(int)
    return load.select_rows(np.add.outer(block_starts, np.arange(block_length)).ravel())


def _estimate_max_seqs(load: MeasuredLoad, simulation: Simulation) -> int | None:
    """Return the limit on sequences that would explain a queue which `simulation` lacks, or None if there is none."""
    simulated_share = 1 - simulation.ttft_ms.sum() / simulation.latency_ms.sum()
    measured_share = load.decode_ms.sum() / load.latency_ms.sum()
    if measured_share >= MAX_QUEUED_DECODE_SHARE * simulated_share:
        return None
    if load.concurrency is not None:
        return max(round(load.concurrency * measured_share / simulated_share), 1)
    first_token_s = load.traffic.arrival_s + load.ttft_ms / 1000
    last_token_s = load.traffic.arrival_s + load.latency_ms / 1000
    return max(int(count_overlaps(first_token_s, last_token_s, (first_token_s + last_token_s) / 2).max()), 1)
