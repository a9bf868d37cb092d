"""Fit a profile to the arrivals, lengths and latencies in a serving log.

The fitted coefficients are those with which the simulator best reproduces the mean latency and TTFT of each part of the
log, and of each range of prompt lengths.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rrlab.capacity.kernel import BLOCK_TOKENS
from rrlab.capacity.least_squares import Fit, Objective, build_start, compute_stratum_errors, fit_coefficients
from rrlab.capacity.load_fit import fit_loads, simulate_load
from rrlab.capacity.measured_loads import count_overlaps
from rrlab.capacity.profile import STEP_COEFFICIENTS, Calibration, Profile
from rrlab.capacity.request_work import TimeRatios
from rrlab.capacity.serving_log import ClosedLoopLog, ServingLog
from rrlab.capacity.simulator import Simulation, simulate_pool
from rrlab.capacity.traffic import Traffic

# The fit simulates a prefix of the log. The rest only enters the reported errors.
MAX_FITTED_OUTPUT_TOKENS = 400_000
MIN_FITTED_REQUESTS = 50
MAX_ITERATIONS = 10
TIME_STRATUM_COUNT = 60
PROMPT_STRATUM_COUNT = 10
TTFT_WEIGHT = 0.3
HUBER_DELTA = 0.004  # an error of 3% in the latency of one of the strata by time
# A fit with a KV capacity or fewer rows is adopted only if its loss is below this share of the current one's.
MAX_LOSS_RATIO = 0.5
MAX_EXTENDED_LOSS_RATIO = 0.8  # the same for a fit with the optional coefficients
# The KV capacity is searched on a logarithmic grid, which narrows around the best point in each round.
KV_GRID_SIZE = 5
KV_ROUND_COUNT = 4
KV_ITERATIONS = 2


@dataclass(frozen=True)
class _FitProblem:
    traffic: Traffic
    latency_ms: np.ndarray
    ttft_ms: np.ndarray  # NaN where unknown
    latency_mask: np.ndarray  # the requests whose latency enters the loss

    @cached_property
    def strata(self) -> list[np.ndarray]:
        """Each request's stratum by arrival time, and by prompt length."""
        prompt_tokens = self.traffic.prompt_tokens
        prompt_bounds = np.quantile(prompt_tokens, np.arange(1, PROMPT_STRATUM_COUNT) / PROMPT_STRATUM_COUNT)
        time_indices = np.arange(len(self.traffic)) * TIME_STRATUM_COUNT // len(self.traffic)
        return [time_indices, np.searchsorted(prompt_bounds, prompt_tokens)]

    @cached_property
    def scales(self) -> dict[str, float]:
        """For each coefficient, a value at which it would explain much of the fastest requests' times."""
        traffic = self.traffic
        decode_ms = self.latency_ms - np.nan_to_num(self.ttft_ms)
        decoded_tokens = traffic.output_tokens - 1
        token_times_ms = np.where(decoded_tokens > 0, decode_ms / np.maximum(decoded_tokens, 1), self.latency_ms)
        token_ms = np.quantile(token_times_ms, 0.1)
        first_token_ms = np.where(np.isnan(self.ttft_ms), self.latency_ms / traffic.output_tokens, self.ttft_ms)
        prefill_tokens = np.maximum(traffic.prompt_tokens - traffic.cached_tokens, 1)
        prefill_token_ms = np.quantile(first_token_ms / prefill_tokens, 0.02)
        end_s = traffic.arrival_s + self.latency_ms / 1000
        seq_ms = token_ms / count_overlaps(end_s - decode_ms / 1000, end_s, end_s - decode_ms / 2000).mean()
        context_token_ms = seq_ms / traffic.total_tokens.mean()
        return {
            "step_ms": 2.5 * token_ms,
            "prefill_token_ms": 3 * prefill_token_ms,
            "decode_seq_ms": seq_ms,
            "context_token_ms": context_token_ms,
            "prefill_depth_ms": prefill_token_ms / np.average(traffic.prompt_tokens, weights=prefill_tokens),
            "context_skew_ms": context_token_ms,
            "request_ms": token_ms,
            "overhead_ms": 4 * token_ms,
            "lookahead_steps": 4,
        }

    @property
    def basic_scales(self) -> dict[str, float]:
        return {name: self.scales[name] for name in STEP_COEFFICIENTS}

    @property
    def objective(self) -> Objective:
        return Objective(self.compute_residuals, HUBER_DELTA)

    def compute_residuals(self, profile: Profile) -> np.ndarray:
        simulation = simulate_pool(self.traffic, [profile])
        residuals = []
        for mask, simulated_ms, measured_ms, weight in (
            (self.latency_mask, simulation.latency_ms, self.latency_ms, 1),
            (~np.isnan(self.ttft_ms), simulation.ttft_ms, self.ttft_ms, TTFT_WEIGHT),
        ):
            for indices in self.strata:
                errors = compute_stratum_errors(indices[mask], simulated_ms[mask], measured_ms[mask])
                residuals.append(weight * errors)
        return np.concatenate(residuals)

    def minimize_loss(self, start: Profile, scales: Mapping[str, float], max_iterations: int = MAX_ITERATIONS) -> Fit:
        return fit_coefficients(self.objective, start, scales, max_iterations)

    def is_improvement(self, alternative: Profile, current: Profile, max_loss_ratio: float = MAX_LOSS_RATIO) -> bool:
        return self.objective.compute_loss(alternative) < max_loss_ratio * self.objective.compute_loss(current)


def fit_profile(log: ServingLog, template: Profile) -> Profile:
    """Return `template` with the coefficients that best reproduce `log`, and with a `calibration`.

    The optional coefficients are kept only if the log supports them. So is a capacity, if `template.kv_tokens` is None.
    """
    traffic = log.traffic
    is_unstreamed = (log.ttft_ms == log.latency_ms) & (traffic.output_tokens > 1)
    ttft_ms = np.where(is_unstreamed | (log.ttft_ms == 0), np.nan, log.ttft_ms)
    prefix_length = int(np.searchsorted(traffic.output_tokens.cumsum(), MAX_FITTED_OUTPUT_TOKENS))
    prefix = slice(max(prefix_length, MIN_FITTED_REQUESTS))
    fitted_traffic = traffic.select_requests(prefix)
    problem = _FitProblem(fitted_traffic, log.latency_ms[prefix], ttft_ms[prefix], np.ones(len(fitted_traffic), bool))
    start = build_start(template, problem.basic_scales)
    profile = problem.minimize_loss(start, problem.basic_scales).profile

    min_kv_tokens = int(traffic.total_tokens.max()) + BLOCK_TOKENS
    max_kv_tokens = _estimate_peak_kv_tokens(traffic, log.latency_ms, ttft_ms)
    if template.kv_tokens is None and max_kv_tokens > min_kv_tokens:
        bounded_profile = _fit_kv_tokens(problem, start, min_kv_tokens, max_kv_tokens)
        if problem.is_improvement(bounded_profile, profile):
            profile = bounded_profile

    complete_mask = _find_complete_requests(problem)
    if 0.5 < complete_mask.mean() < 0.98:
        truncated_problem = replace(problem, latency_mask=complete_mask)
        truncated_profile = truncated_problem.minimize_loss(profile, problem.basic_scales).profile
        if truncated_problem.is_improvement(truncated_profile, profile):
            problem = truncated_problem
            profile = truncated_profile

    # The two starts end in different local minima, between which the noise of the schedule hides the slope.
    extended_fits = [
        problem.minimize_loss(start, problem.scales) for start in (profile, build_start(profile, problem.scales))
    ]
    extended_profile = min(extended_fits, key=lambda fit: fit.loss).profile
    if problem.is_improvement(extended_profile, profile, MAX_EXTENDED_LOSS_RATIO):
        profile = extended_profile
    calibration = _measure_calibration([simulate_pool(traffic, [profile])], [log.latency_ms], log.is_simulated)
    return profile.model_copy(update={"calibration": calibration})


def fit_closed_loop_profile(log: ClosedLoopLog, template: Profile) -> Profile:
    """Return `template` with the coefficients that best reproduce the loads of `log`, and with a `calibration`."""
    loads = log.measurements.loads
    profile = fit_loads(log.measurements, template, fits_max_seqs=False)
    simulations = [simulate_load(load, profile, TimeRatios()) for load in loads]
    calibration = _measure_calibration(simulations, [load.latency_ms for load in loads], log.is_simulated)
    return profile.model_copy(update={"calibration": calibration})


def _measure_calibration(
    simulations: Sequence[Simulation], latencies_ms: Sequence[np.ndarray], is_simulated: bool
) -> Calibration:
    """Record the range of `simulations`, and their errors against the measured latencies."""
    simulated_ms = np.concatenate([simulation.latency_ms for simulation in simulations])
    measured_ms = np.concatenate(latencies_ms)
    maxima = {name: max(simulation.maxima[name] for simulation in simulations) for name in simulations[0].maxima}
    min_context_tokens = min(run.mean_context_tokens - 2 * run.context_tokens_std for run in simulations)
    return Calibration(
        requests=len(measured_ms),
        **maxima,
        least_context_tokens=max(int(min_context_tokens), 0),
        mean_error=round(simulated_ms.mean() / measured_ms.mean() - 1, 5),
        p95_error=round(np.percentile(simulated_ms, 95) / np.percentile(measured_ms, 95) - 1, 5),
        request_error=round(np.median(np.abs(simulated_ms / measured_ms - 1)), 5),
        simulated=is_simulated,
    )


def _fit_kv_tokens(problem: _FitProblem, start: Profile, min_tokens: int, max_tokens: int) -> Profile:
    """Return the best fit with a KV capacity from `min_tokens` to `max_tokens`."""
    for _ in range(KV_ROUND_COUNT):
        grid = np.geomspace(min_tokens, max_tokens, KV_GRID_SIZE).round().astype(int).tolist()
        starts = [start.model_copy(update={"kv_tokens": kv_tokens}) for kv_tokens in grid]
        fits = [problem.minimize_loss(profile, problem.basic_scales, KV_ITERATIONS) for profile in starts]
        best_index = int(np.argmin([fit.loss for fit in fits]))
        start = fits[best_index].profile
        min_tokens = grid[max(best_index - 1, 0)]
        max_tokens = grid[min(best_index + 1, KV_GRID_SIZE - 1)]
    return problem.minimize_loss(start, problem.basic_scales).profile


def _estimate_peak_kv_tokens(traffic: Traffic, latency_ms: np.ndarray, ttft_ms: np.ndarray) -> int:
    """Return the peak number of tokens in flight, if each request held all of its tokens from its first output on."""
    start_s = traffic.arrival_s + np.nan_to_num(ttft_ms) / 1000
    end_s = traffic.arrival_s + latency_ms / 1000
    event_order = np.concatenate([start_s, end_s]).argsort(kind="stable")
    token_changes = np.concatenate([traffic.total_tokens, -traffic.total_tokens])
    return int(token_changes[event_order].cumsum().max())


def _find_complete_requests(problem: _FitProblem) -> np.ndarray:
    """Return the mask of the requests that end before the log's last first token.

    If the log was cut from a longer run, the others shared their steps with requests that the log lacks.
    """
    arrival_s = problem.traffic.arrival_s
    last_first_token_s = (arrival_s + np.nan_to_num(problem.ttft_ms) / 1000).max()
    return arrival_s + problem.latency_ms / 1000 <= last_first_token_s
