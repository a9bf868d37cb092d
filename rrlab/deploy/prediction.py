"""Predict an existing router's gain over the best single mode, with its engines on one GPU under one load."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from rrlab.deploy.demand import Demand, find_similar_load
from rrlab.deploy.load_simulation import Layout, LoadSimulator, TraceCalibrator, route_at_each_level
from rrlab.deploy.placement import Hardware
from rrlab.deploy.tables import count_engines
from rrlab.evaluate.loads import MeasuredLoad
from rrlab.evaluate.policy import Policy
from rrlab.evaluate.ratios import Ratio, compute_ratio
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.quality.result import QualityStatus
from rrlab.routers.base import Router
from rrlab.traces.matrix import compute_nanmean


@dataclass(frozen=True)
class Prediction:
    """A router's predicted speed-up over `best_static_mode`, and the mean latency of each.

    `load_name` is the requested load, or else the measured one whose timings stand in for it.
    """

    best_static_mode: str
    gain: Ratio
    load_name: str
    routed_latency_ms: float | None
    single_latency_ms: float | None
    is_simulated: bool
    ignores_sharing: bool = False  # whether engines would overlap, and the prediction has each timed alone


class GainPredictor:
    """Predicts from the traces of `scorer`, which `table` holds, for a GPU like `hardware`."""

    def __init__(self, scorer: PolicyScorer, table: pd.DataFrame, hardware: Hardware) -> None:
        self._scorer = scorer
        self._calibrator = TraceCalibrator(scorer, table)
        self._hardware = hardware

    def predict_gain(self, router: Router, router_name: str, load_name: str, demand: Demand) -> Prediction:
        """Compare `router` under `demand` with the fastest single mode that passes the same quality test.

        The timings are used as they are if they hold that load and no engines overlap, or if nothing can be simulated.

        Raises:
            InputError: `router` chooses a mode that the traces lack.
        """
        scorer = self._scorer
        policy = scorer.create_policy(router, router_name)
        is_certified = (router.metadata.quality or policy.quality.quality) == QualityStatus.CERTIFIED
        measured_load = next((load for load in scorer.loads if load.name == load_name), None)
        load = measured_load or find_similar_load(scorer, demand, 1)
        prediction = self._predict_from_timings(policy, load, is_certified)
        used_modes = np.unique(policy.choices[load.request_mask]).tolist()
        if measured_load and (load.is_idle or count_engines(scorer, used_modes) == 1):
            return prediction
        return self._predict_by_simulation(router, load_name, demand, is_certified) or replace(
            prediction, ignores_sharing=True
        )

    def create_simulator(self, router: Router, other_modes: set[int]) -> LoadSimulator | None:
        """Return a simulator of the modes of `router` and of `other_modes`, or None if one cannot be simulated."""
        modes = self._scorer.matrix.modes
        if not set(router.used_modes) <= set(modes):
            return None
        return self._calibrator.create_simulator({*map(modes.index, router.used_modes), *other_modes})

    def build_layout(self, router: Router, simulator: LoadSimulator) -> Layout:
        """Return `router` with all of its engines on one GPU."""
        matrix = self._scorer.matrix
        residency = self._hardware.plan_residency(self._scorer, set(map(matrix.modes.index, router.used_modes)))
        return Layout(route_at_each_level(router, matrix, simulator.max_concurrency), None, residency.kv_tokens)

    def _find_best_mode(self, load: MeasuredLoad, is_certified: bool) -> int:
        static_policies = self._scorer.isolate_load(load).static_policies
        return static_policies.best_certified_mode if is_certified else static_policies.best_within_budget_mode

    def _predict_from_timings(self, policy: Policy, load: MeasuredLoad, is_certified: bool) -> Prediction:
        matrix = self._scorer.isolate_load(load).matrix
        best_mode = self._find_best_mode(load, is_certified)
        single_ms = matrix.latency_ms[:, best_mode]
        routed_ms = policy.compute_latency_ms(matrix)
        gain = compute_ratio(single_ms, routed_ms, matrix)
        return Prediction(
            matrix.modes[best_mode], gain, load.name, compute_nanmean(routed_ms), compute_nanmean(single_ms), False
        )

    def _predict_by_simulation(
        self, router: Router, load_name: str, demand: Demand, is_certified: bool
    ) -> Prediction | None:
        best_modes = {self._find_best_mode(load, is_certified) for load in self._scorer.loads}
        candidate_modes = {mode for mode in best_modes if not self._calibrator.find_failure([mode])}
        simulator = self.create_simulator(router, candidate_modes)
        if simulator is None or not candidate_modes:
            return None
        singles = {
            mode: simulator.simulate(simulator.create_single_layout(mode, 1), demand).reliable_figures
            for mode in sorted(candidate_modes)
        }
        best_mode = min(singles, key=lambda mode: singles[mode].latency_ms or np.inf)
        routed = simulator.simulate(self.build_layout(router, simulator), demand).figures
        gain = routed.compute_speedup(singles[best_mode])
        if gain is None:
            return None
        mode_name = self._scorer.matrix.modes[best_mode]
        return Prediction(mode_name, Ratio(gain), load_name, routed.latency_ms, singles[best_mode].latency_ms, True)
