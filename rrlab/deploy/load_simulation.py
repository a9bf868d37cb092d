"""Simulate deployments on the requests of the traces, with profiles that are calibrated from the same traces."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from rrlab.capacity.deployment_simulator import DeploymentSimulation, EngineSpec, simulate_deployment
from rrlab.capacity.measured_loads import TIMING_COLUMNS
from rrlab.capacity.trace_calibration import TraceCalibration, calibrate_from_traces
from rrlab.deploy.demand import Demand
from rrlab.deploy.figures import LoadFigures
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.features.names import CONCURRENCY
from rrlab.learn.inference import route_matrix
from rrlab.routers.base import Router
from rrlab.stats.latency import compute_p95
from rrlab.traces.matrix import Matrix, compute_nanmean

MIN_SIMULATED_REQUESTS = 2000
MAX_SIMULATED_REQUESTS = 20_000
REQUESTS_PER_SLOT = 20
MIN_DISTINCT_REQUESTS = 10
# The requests that some mode failed or lacks are not simulated. Beyond this share, the rest is another workload.
MAX_UNKNOWN_SHARE = 0.1
# The mean number of requests in flight may exceed the calibrated one by this factor.
MAX_EXTRAPOLATION = 1.25
RATE_COUNT = 10
MIN_UTILIZATION = 0.05  # of a device that serves one request at a time
MAX_UTILIZATION = 0.9  # of the throughput under the heaviest calibrated load
RATE_BISECTION_COUNT = 7
MAX_LEVEL_COUNT = 257


@dataclass(frozen=True)
class Layout:
    """A deployment to simulate. Modes are indices into the matrix's modes.

    Attributes:
        choices: Requests x levels: the mode of each request of the matrix when it makes `level + 1` in flight. The
            last level applies to all higher counts.
        replica_counts: For each engine id, its number of GPUs. None places one of each engine on one GPU.
        kv_tokens: The reduced KV capacity of each mode that has one.
    """

    choices: np.ndarray
    replica_counts: Mapping[int, int] | None = None
    kv_tokens: Mapping[str, int | None] = field(default_factory=dict)

    @property
    def gpu_count(self) -> int:
        return sum(self.replica_counts.values()) if self.replica_counts else 1


@dataclass(frozen=True)
class Forecast:
    """The result of one simulation.

    Attributes:
        figures: Its figures, which are blank if a request did not fit its KV cache.
        throughput: The requests that were served a second.
        is_in_range: Whether every request fitted, and no more were in flight than the calibration covers.
        busy_s: The GPU time of each engine, by its id.
    """

    figures: LoadFigures
    throughput: float
    is_in_range: bool
    busy_s: dict[int, float]

    @property
    def reliable_figures(self) -> LoadFigures:
        """Return `figures`, or blank ones beyond the calibrated range."""
        return self.figures if self.is_in_range else LoadFigures()


@dataclass(frozen=True)
class HighestRate:
    """The highest Poisson rate that meets the limits. It is a lower bound if the calibrated range ends there."""

    rate: float | None
    is_lower_bound: bool


class TraceCalibrator:
    """Calibrates modes from the trace `table` when they are first simulated."""

    def __init__(self, scorer: PolicyScorer, table: pd.DataFrame) -> None:
        self._scorer = scorer
        has_timings = set(TIMING_COLUMNS) <= set(table)
        self._table = table if has_timings else table.filter(["mode", *TIMING_COLUMNS])  # enough to say what is missing
        self._calibrations: dict[int, TraceCalibration] = {}

    def find_failure(self, mode_indices: Iterable[int]) -> str | None:
        """Return why one of the modes cannot be simulated, as a clause that names it, or None if all can."""
        for mode_index in mode_indices:
            mode = self._scorer.matrix.modes[mode_index]
            if mode_index not in self._calibrations:
                self._calibrations[mode_index] = calibrate_from_traces(self._table, [mode])
            failures = self._calibrations[mode_index].failures
            if failures:
                return f"{mode} cannot be calibrated, because {failures[mode]}"
        return None

    def create_simulator(self, mode_indices: Iterable[int]) -> LoadSimulator | None:
        """Return a simulator of the modes, or None if one is not calibrated or they share too few requests."""
        modes = sorted(set(mode_indices))
        if self.find_failure(modes):
            return None
        calibration = TraceCalibration.merge([self._calibrations[mode] for mode in modes])
        simulator = LoadSimulator(self._scorer, calibration, modes)
        return simulator if simulator.has_enough_requests else None


class LoadSimulator:
    """Simulates layouts of `mode_indices`. Every layout meets the same requests at the same times."""

    def __init__(self, scorer: PolicyScorer, calibration: TraceCalibration, mode_indices: Sequence[int]) -> None:
        matrix = scorer.matrix
        self._scorer = scorer
        self._mode_indices = np.array(mode_indices)
        mode_names = [matrix.modes[mode_index] for mode_index in mode_indices]
        timed_rows = np.concatenate([np.flatnonzero(load.request_mask) for load in scorer.loads])
        request_ids = matrix.keys["request_id"].iloc[timed_rows]
        self._rows = timed_rows[~request_ids.duplicated().to_numpy()]
        self._work = calibration.select_work(matrix.keys["request_id"].to_numpy()[self._rows], mode_names)
        self._known_indices = np.flatnonzero(self._work.known_mask.all(axis=1))
        self.max_concurrency = min(calibration.models[mode].max_concurrency for mode in mode_names)

    @property
    def has_enough_requests(self) -> bool:
        min_count = (1 - MAX_UNKNOWN_SHARE) * self._work.known_mask.any(axis=1).sum()
        return len(self._known_indices) >= max(min_count, MIN_DISTINCT_REQUESTS)

    def simulate(self, layout: Layout, demand: Demand) -> Forecast:
        """Simulate `layout` under `demand`."""
        max_concurrency = self.max_concurrency * layout.gpu_count
        rng = np.random.default_rng(self._scorer.config.seed)
        count = round(REQUESTS_PER_SLOT * (demand.concurrency or max_concurrency))
        count = min(max(count, MIN_SIMULATED_REQUESTS), MAX_SIMULATED_REQUESTS)
        arrival_s = None
        if demand.arrival_s is not None:
            arrival_s = _select_busiest_arrivals(demand.arrival_s)
            count = len(arrival_s)
        elif demand.rate:
            gaps = rng.exponential(size=count)
            arrival_s = (gaps / gaps.mean()).cumsum() / demand.rate
        request_indices = rng.permutation(np.resize(rng.permutation(self._known_indices), count))
        choices = np.searchsorted(self._mode_indices, layout.choices[self._rows])
        simulation = simulate_deployment(
            self._work,
            self._list_engines(layout),
            choices,
            request_indices,
            arrival_s=arrival_s,
            concurrency=demand.concurrency,
        )
        concurrency = float(simulation.in_flight_counts.mean())
        has_rejections = simulation.rejected_mask.any()
        # An arriving request counts itself, in addition to the mean number in flight.
        is_in_range = concurrency <= MAX_EXTRAPOLATION * max_concurrency + 1 and not has_rejections
        figures = LoadFigures() if has_rejections else self._summarize(simulation, concurrency / layout.gpu_count)
        engine_ids = self._scorer.matrix.engine_ids[self._mode_indices]
        busy_s = {int(engine_id): float(simulation.busy_s[engine_ids == engine_id].sum()) for engine_id in engine_ids}
        return Forecast(figures, count / simulation.duration_s, is_in_range, busy_s)

    def create_single_layout(self, mode_index: int, gpu_count: int) -> Layout:
        """Return the layout with a replica of one mode on each GPU."""
        matrix = self._scorer.matrix
        return Layout(np.full((len(matrix), 1), mode_index), {int(matrix.engine_ids[mode_index]): gpu_count})

    def list_rates(self, layout: Layout) -> list[float]:
        """List Poisson rates from an almost idle `layout` to the heaviest calibrated load, evenly on a log scale."""
        min_rate = MIN_UTILIZATION * layout.gpu_count * self.simulate(layout, Demand(concurrency=1)).throughput
        max_rate = MAX_UTILIZATION * self._compute_max_throughput(layout)
        return [float(f"{rate:.3g}") for rate in np.geomspace(min_rate, max_rate, RATE_COUNT)]

    def find_highest_rate(self, layout: Layout) -> HighestRate:
        """Bisect for the highest Poisson rate at which `layout` meets the objective's limits."""
        objective = self._scorer.config.objective
        passing_rate = self.list_rates(layout)[0]
        failing_rate = self._compute_max_throughput(layout) * MAX_EXTRAPOLATION
        if not self.simulate(layout, Demand(rate=passing_rate)).figures.meets_limits(objective):
            return HighestRate(None, False)
        is_lower_bound = True
        for _ in range(RATE_BISECTION_COUNT):
            rate = (passing_rate * failing_rate) ** 0.5
            forecast = self.simulate(layout, Demand(rate=rate))
            if forecast.is_in_range and forecast.figures.meets_limits(objective):
                passing_rate = rate
            else:
                failing_rate = rate
                is_lower_bound = not forecast.is_in_range
        return HighestRate(float(f"{passing_rate:.3g}"), is_lower_bound)

    def _compute_max_throughput(self, layout: Layout) -> float:
        concurrency = max(round(self.max_concurrency * layout.gpu_count), 1)
        return self.simulate(layout, Demand(concurrency=concurrency)).throughput

    def _list_engines(self, layout: Layout) -> list[EngineSpec]:
        matrix = self._scorer.matrix
        engine_ids = matrix.engine_ids[self._mode_indices]
        used_mask = np.isin(self._mode_indices, layout.choices[self._rows])
        engines: list[EngineSpec] = []
        for engine_id in np.unique(engine_ids[used_mask]).tolist():
            modes = tuple(np.flatnonzero(used_mask & (engine_ids == engine_id)).tolist())
            kv_tokens = layout.kv_tokens.get(matrix.modes[self._mode_indices[modes[0]]])
            if layout.replica_counts is None:
                engines.append(EngineSpec(modes, 0, kv_tokens))
                continue
            for _ in range(layout.replica_counts[engine_id]):
                engines.append(EngineSpec(modes, len(engines), kv_tokens))
        return engines

    def _summarize(self, simulation: DeploymentSimulation, concurrency: float) -> LoadFigures:
        used_mask = simulation.busy_s > 0
        energy_j = (simulation.busy_s * self._estimate_power_w(concurrency))[used_mask].sum()
        return LoadFigures(
            latency_ms=compute_nanmean(simulation.latency_ms),
            p95_ms=compute_p95(simulation.latency_ms),
            ttft_p95_ms=compute_p95(simulation.ttft_ms),
            tpot_p95_ms=compute_p95(simulation.tpot_ms),
            energy_j=None if np.isnan(energy_j) else float(energy_j) / len(simulation.latency_ms),
            simulated=True,
        )

    def _estimate_power_w(self, concurrency: float) -> np.ndarray:
        """Return each mode's power while busy, interpolated among the closed-loop loads, or NaN if it is unmeasured."""
        matrix = self._scorer.matrix
        power_w = np.full(len(self._mode_indices), np.nan)
        for position, mode_index in enumerate(self._mode_indices):
            points = []
            for load in self._scorer.loads:
                metered_mask = load.request_mask & ~np.isnan(matrix.energy_j[:, mode_index])
                if load.is_closed_loop and load.concurrency and metered_mask.any():
                    busy_s = matrix.latency_ms[metered_mask, mode_index].sum() / 1000 / load.concurrency
                    points.append((load.concurrency, matrix.energy_j[metered_mask, mode_index].sum() / busy_s))
            if points:
                power_w[position] = np.interp(concurrency, *np.transpose(points))
        return power_w


def route_at_each_level(router: Router, matrix: Matrix, max_concurrency: float) -> np.ndarray:
    """Return the `Layout.choices` of `router`, for counts up to twice `max_concurrency`."""
    level_count = min(2 * round(max_concurrency) + 1, MAX_LEVEL_COUNT) if CONCURRENCY in router.features else 1
    columns = [
        route_matrix(router, replace(matrix, features=matrix.features.assign(**{CONCURRENCY: level + 1.0})))
        for level in range(level_count)
    ]
    return np.column_stack(columns).astype(np.int16)


def _select_busiest_arrivals(arrival_s: np.ndarray) -> np.ndarray:
    """Return the MAX_SIMULATED_REQUESTS consecutive arrivals that span the shortest time."""
    if len(arrival_s) <= MAX_SIMULATED_REQUESTS:
        return arrival_s
    spans_s = arrival_s[MAX_SIMULATED_REQUESTS - 1 :] - arrival_s[: len(arrival_s) - MAX_SIMULATED_REQUESTS + 1]
    start_index = spans_s.argmin()
    return arrival_s[start_index : start_index + MAX_SIMULATED_REQUESTS] - arrival_s[start_index]
