"""Choose by simulation up to which load a table routes, or how its engines divide several GPUs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rrlab.deploy.demand import Demand, Target, reproduce_load
from rrlab.deploy.load_simulation import Forecast, Layout, LoadSimulator
from rrlab.deploy.plan import Rejection, RejectionCause
from rrlab.evaluate.scoring import PolicyScorer

# A smaller simulated gain is within the simulator's error.
MIN_SIMULATED_GAIN = 1.03
# Without a load from the user, these are the least gains under the heaviest load and under any lighter one.
MIN_GAIN_AT_HEAVIEST = 0.99
MIN_GAIN_AT_LIGHTER = 0.97
# A layout replaces a simpler one only if it is better by this factor.
MIN_IMPROVEMENT = 1.005


@dataclass(frozen=True)
class LayoutScore:
    """A layout against the reference.

    Attributes:
        layout: The layout.
        gain: Its gain in the objective under the target, or if the user gave no load, the geometric mean over loads.
        best_speedup: Its highest speed-up under any of those loads.
        meets_limits: Whether it meets the latency limits under the target.
        rejection: Set if, under some load, it is too slow or misses limits that the reference meets.
    """

    layout: Layout
    gain: float
    best_speedup: float
    meets_limits: bool
    rejection: Rejection | None

    def improves_on(self, other: LayoutScore) -> bool:
        rank = (self.rejection is None, self.meets_limits)
        other_rank = (other.rejection is None, other.meets_limits)
        return rank > other_rank or (rank == other_rank and self.gain > MIN_IMPROVEMENT * other.gain)


class LayoutSearch:
    """Compares layouts with `reference` under `target`, and under all lighter loads if the user gave none."""

    def __init__(self, scorer: PolicyScorer, simulator: LoadSimulator, target: Target, reference: Layout) -> None:
        self._scorer = scorer
        self._objective = scorer.config.objective
        self._simulator = simulator
        self._target = target
        self._reference = reference

    @property
    def has_loads(self) -> bool:
        """Return whether there is a load to compare under, within the calibrated range."""
        return bool(self._references)

    def score_layout(self, layout: Layout) -> LayoutScore:
        """Simulate `layout` under each load."""
        gains = []
        speedups = []
        meets_limits = True
        rejections = []
        for demand, reference in self._references:
            forecast = self._simulator.simulate(layout, demand)
            gain = forecast.figures.compute_gain(reference.figures, self._objective)
            gains.append(gain)
            speedups.append(forecast.figures.compute_speedup(reference.figures) or 0)
            is_target = demand is self._target.demand
            if is_target:
                meets_limits = forecast.figures.meets_limits(self._objective)
            if self._target.is_default and gain < (MIN_GAIN_AT_HEAVIEST if is_target else MIN_GAIN_AT_LIGHTER):
                rejections.append(Rejection(RejectionCause.SLOWER_UNDER_LOAD, gain, demand.rate))
            elif reference.figures.meets_limits(self._objective) and not forecast.figures.meets_limits(self._objective):
                rejections.append(Rejection(RejectionCause.MISSES_LIMITS, gain, demand.rate))
        worst_rejection = min(rejections, key=lambda rejection: rejection.gain or 0, default=None)
        mean_gain = math.prod(gains) ** (1 / len(gains))
        return LayoutScore(layout, mean_gain, max(speedups), meets_limits, worst_rejection)

    def find_rejection(self, score: LayoutScore, has_measured_gain: bool) -> Rejection | None:
        """Return why the layout of `score` does not replace the reference, or None if it does."""
        if score.rejection:
            return score.rejection
        restores_limits = score.meets_limits and not self._reference_meets_limits
        if restores_limits or has_measured_gain or score.gain >= MIN_SIMULATED_GAIN:
            return None
        return Rejection(RejectionCause.NO_SIMULATED_GAIN, score.gain)

    def search_threshold(
        self, routed_choices: np.ndarray, busy_choices: np.ndarray, kv_tokens: Mapping[str, int | None]
    ) -> tuple[int, LayoutScore]:
        """Return the best limit on the requests in flight up to which `routed_choices` apply, and its score."""
        best: tuple[int, LayoutScore] | None = None
        for threshold in iterate_thresholds(self._simulator.max_concurrency):
            score = self.score_layout(build_colocated_layout(routed_choices, busy_choices, threshold, kv_tokens))
            if best is None or score.improves_on(best[1]):
                best = (threshold, score)
            if score.rejection:  # A higher threshold shares the GPU more often.
                break
        assert best is not None
        return best

    def search_replicas(self, choices: np.ndarray, engine_ids: list[int]) -> LayoutScore:
        """Give each further GPU to the engine with the most work for each of its replicas, then try single moves."""
        level_choices = choices[:, None]
        replica_counts = dict.fromkeys(engine_ids, 1)
        busy_s = self._simulator.simulate(Layout(level_choices, replica_counts), Demand(concurrency=1)).busy_s
        for _ in range(self._target.gpu_count - len(engine_ids)):
            replica_counts[max(engine_ids, key=lambda engine: busy_s[engine] / replica_counts[engine])] += 1
        best = self.score_layout(Layout(level_choices, replica_counts))
        for source in engine_ids:
            for destination in engine_ids:
                if source != destination and replica_counts[source] > 1:
                    moves = {source: replica_counts[source] - 1, destination: replica_counts[destination] + 1}
                    score = self.score_layout(Layout(level_choices, replica_counts | moves))
                    best = score if score.improves_on(best) else best
        return best

    @cached_property
    def _references(self) -> list[tuple[Demand, Forecast]]:
        target = self._target
        demands = [target.demand]
        if target.is_default:
            loads = self._scorer.loads
            demands += [reproduce_load(load, target.gpu_count) for load in loads[:1] if load != target.load]
            demands += [Demand(rate=rate) for rate in self._simulator.list_rates(self._reference)]
        forecasts = [(demand, self._simulator.simulate(self._reference, demand)) for demand in demands if demand]
        return [(demand, forecast) for demand, forecast in forecasts if forecast.is_in_range]

    @cached_property
    def _reference_meets_limits(self) -> bool:
        return all(
            forecast.figures.meets_limits(self._objective)
            for demand, forecast in self._references
            if demand is self._target.demand
        )


def iterate_thresholds(max_concurrency: float) -> Iterator[int]:
    """Yield counts of requests in flight from 1 to `max_concurrency`, each about half as large again as the last."""
    threshold = 1
    while threshold < max_concurrency:
        yield threshold
        threshold = math.ceil(1.4 * threshold)
    yield max(math.ceil(max_concurrency), 1)


def build_colocated_layout(
    routed_choices: np.ndarray, busy_choices: np.ndarray, threshold: int, kv_tokens: Mapping[str, int | None]
) -> Layout:
    """Return the layout on one GPU that follows `routed_choices` up to `threshold` requests in flight."""
    return Layout(np.column_stack([*[routed_choices] * threshold, busy_choices]), None, kv_tokens)
