"""Compute the figures of a chosen export under each load, from measurements where they hold and else by simulation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rrlab.deploy.curves import compute_measured_curves, simulate_curves
from rrlab.deploy.demand import Demand, get_best_mode, list_unmeasured_modes, reproduce_load
from rrlab.deploy.figures import LoadFigures
from rrlab.deploy.layout_search import build_colocated_layout
from rrlab.deploy.load_simulation import HighestRate, Layout, LoadSimulator
from rrlab.deploy.placement import PlacedExport, Placer
from rrlab.deploy.plan import DeploymentPlan, LoadVerdict, Placement, Rejection, SpeedupCurves
from rrlab.deploy.tables import count_engines, list_mode_indices
from rrlab.evaluate.evaluation import EvaluationResult, evaluate_with_scorer
from rrlab.evaluate.export_selection import ExportCandidate
from rrlab.evaluate.loads import MeasuredLoad
from rrlab.evaluate.policy import STATIC_PREFIX
from rrlab.evaluate.ratios import Ratio

EXPORT_LABEL = "rules.json"
UNGUARDED_LABEL = "the table, routing at any load"
IDLE_ONLY_LABEL = "the table, routing when idle"


@dataclass(frozen=True)
class LearnedTable:
    """A table's `evaluation` under `load`. `candidate` is None unless it beats every single mode there."""

    evaluation: EvaluationResult
    load: MeasuredLoad
    candidate: ExportCandidate | None


class PlanBuilder:
    """Computes the figures of the export `placed`, which is also that of `evaluation`."""

    def __init__(
        self, evaluation: EvaluationResult, placer: Placer, placed: PlacedExport, learned: LearnedTable
    ) -> None:
        self._evaluation = evaluation
        self._placer = placer
        self._placed = placed
        self._learned = learned
        self._scorer = placer.scorer
        self._target = placer.target
        self._modes = placer.scorer.matrix.modes
        self._best_modes = {load.name: get_best_mode(placer.scorer, load) for load in placer.scorer.loads}

    def build_plan(self, rejection: Rejection | None, skipped_load_names: list[str]) -> DeploymentPlan:
        placed = self._placed
        export = placed.export
        load_evaluation = self._evaluate_gain_load()
        reference_mode, gain = self._compute_gain(load_evaluation)
        verdicts = [self._compute_load_verdict(load) for load in self._scorer.loads]
        modes = set(list_mode_indices(self._scorer, export.table))
        if placed.placement is Placement.SEPARATE:
            modes = {max(modes, key=lambda mode: self._scorer.matrix.compute_memory_mb([mode]))}
        return DeploymentPlan(
            target=self._target,
            placement=placed.placement,
            evaluation=load_evaluation,
            routing_evaluation=self._learned.evaluation,
            gain_load=placed.gain_load,
            has_measured_gain=placed.simulated_gain is None,
            reference_mode=reference_mode,
            gain=gain,
            busy_modes=self._placer.busy.table.modes,
            max_routed_concurrency=placed.max_routed_concurrency,
            replica_counts=self._get_replica_counts_by_mode(),
            figures=self._compute_target_figures(verdicts),
            highest_rate=self._find_highest_rate(),
            residency=self._placer.plan_residency(modes),
            verdicts=verdicts,
            measured_curves=compute_measured_curves(self._evaluation, self._list_usable_modes()),
            simulated_curves=self._simulate_curves(),
            simulation_failure=self._placer.calibrator.find_failure(sorted(self._required_modes | self._table_modes)),
            rejection=rejection,
            skipped_load_names=skipped_load_names,
        )

    def _compute_gain(self, load_evaluation: EvaluationResult) -> tuple[str, Ratio]:
        """Return the mode that the export beat, and the gain in the objective."""
        placed = self._placed
        scorer = load_evaluation.scorer
        metrics = load_evaluation.exported_metrics
        busy_mode = self._placer.busy.table.default
        if placed.simulated_gain is not None:
            return busy_mode, Ratio(placed.simulated_gain)
        if placed.export is self._placer.busy:
            reference_mode, gain = load_evaluation.baseline_name, metrics.speedup
        else:
            reference_mode, gain = metrics.best_static, metrics.gain_vs_static
        if scorer.config.objective.energy_weight:
            reference_choices = scorer.static_policies.create_choices(self._modes.index(reference_mode))
            choices = placed.export.policy.choices
            gain = scorer.compute_objective_gain(reference_choices, choices, load_evaluation.comparison_count)
        return reference_mode, gain

    def _evaluate_gain_load(self) -> EvaluationResult:
        load = self._placed.gain_load
        if load == self._learned.load:
            return self._learned.evaluation.replace_export(self._placed.export)
        return evaluate_with_scorer(self._scorer.isolate_load(load), None).replace_export(self._placed.export)

    @cached_property
    def _required_modes(self) -> set[int]:
        return {
            *np.unique(self._placed.layout.choices).tolist(),
            *list_mode_indices(self._scorer, self._placer.busy.table),
        }

    @cached_property
    def _table_modes(self) -> set[int]:
        candidate = self._learned.candidate
        return set(np.unique(candidate.policy.choices).tolist()) if candidate else set()

    @cached_property
    def _simulated_modes(self) -> set[int]:
        """Return the required modes, and those of the alternatives that can be simulated together with them."""
        modes = self._required_modes
        for mode in sorted(self._table_modes | set(self._best_modes.values())):
            if self._placer.calibrator.create_simulator(modes | {mode}):
                modes = modes | {mode}
        return modes

    @cached_property
    def _simulator(self) -> LoadSimulator | None:
        calibrator = self._placer.calibrator
        if calibrator.find_failure(self._required_modes):
            return None
        return calibrator.create_simulator(self._simulated_modes)

    def _simulate(self, layout: Layout, demand: Demand | None) -> LoadFigures:
        if self._simulator is None or demand is None:
            return LoadFigures()
        return self._simulator.simulate(layout, demand).reliable_figures

    def _are_timings_valid(self, load: MeasuredLoad) -> bool:
        """Return whether, under `load`, the export's engines are as they were when each was timed alone."""
        placed = self._placed
        if placed.placement is not Placement.COLOCATED:
            return placed.placement is not Placement.SEPARATE
        if load.is_idle:
            return True
        if not load.is_closed_loop:
            return False
        engine_count = count_engines(self._scorer, np.unique(placed.export.policy.choices[load.request_mask]).tolist())
        has_smaller_cache = any(placed.layout.kv_tokens.values())
        return engine_count == 1 and not (has_smaller_cache and self._simulator)

    def _compute_load_verdict(self, load: MeasuredLoad) -> LoadVerdict:
        best_mode = self._best_modes[load.name]
        best_metrics = self._evaluation.metrics[STATIC_PREFIX + self._modes[best_mode]].by_load[load.name]
        if self._are_timings_valid(load):
            metrics = self._evaluation.exported_metrics.by_load[load.name]
            figures = LoadFigures.from_metrics(metrics)
            speedup = metrics.speedup.value
            gain = speedup / best_metrics.speedup.value if speedup and best_metrics.speedup.value else None
        else:
            demand = reproduce_load(load, self._target.gpu_count)
            figures = self._simulate(self._placed.layout, demand)
            gain = None
            if self._simulator and best_mode in self._simulated_modes:
                single_layout = self._simulator.create_single_layout(best_mode, self._target.gpu_count)
                gain = figures.compute_speedup(self._simulate(single_layout, demand))
            speedup = gain * best_metrics.speedup.value if gain and best_metrics.speedup.value else None
        unmeasured_modes = [self._modes[mode] for mode in list_unmeasured_modes(self._scorer, load)]
        return LoadVerdict(load, self._modes[best_mode], best_metrics.speedup, figures, gain, speedup, unmeasured_modes)

    def _compute_target_figures(self, verdicts: list[LoadVerdict]) -> LoadFigures:
        if self._target.is_measured:
            return next(verdict.figures for verdict in verdicts if verdict.load == self._target.load)
        return self._simulate(self._placed.layout, self._target.demand)

    def _find_highest_rate(self) -> HighestRate | None:
        if not self._scorer.config.objective.limits_ms or self._simulator is None:
            return None
        return self._simulator.find_highest_rate(self._placed.layout)

    def _get_replica_counts_by_mode(self) -> dict[str, int] | None:
        replica_counts = self._placed.layout.replica_counts
        if self._placed.placement is not Placement.SEPARATE or replica_counts is None:
            return None
        engine_ids = self._scorer.matrix.engine_ids
        modes = sorted(list_mode_indices(self._scorer, self._placed.export.table))
        return {self._modes[mode]: replica_counts[engine_ids[mode]] for mode in modes}

    def _list_usable_modes(self) -> list[str]:
        usable_modes = {mode for load in self._scorer.loads for mode in self._scorer.isolate_load(load).usable_modes}
        return [self._modes[mode] for mode in sorted(usable_modes)]

    def _simulate_curves(self) -> SpeedupCurves | None:
        simulator = self._simulator
        if simulator is None:
            return None
        busy = self._placer.busy
        busy_mode = self._modes.index(busy.table.default)
        single_modes = sorted({busy_mode, *self._best_modes.values()} & self._simulated_modes)
        layouts = {
            self._modes[mode]: simulator.create_single_layout(mode, self._target.gpu_count) for mode in single_modes
        }
        placement = self._placed.placement
        if placement is not Placement.SINGLE:
            layouts[EXPORT_LABEL] = self._placed.layout
        candidate = self._learned.candidate
        is_one_gpu = self._target.gpu_count == 1 and placement is not Placement.IN_ENGINE
        if candidate and is_one_gpu and self._table_modes <= self._simulated_modes:
            layouts[UNGUARDED_LABEL] = Layout(candidate.policy.choices[:, None])
            if placement is Placement.SINGLE:
                layouts[IDLE_ONLY_LABEL] = build_colocated_layout(candidate.policy.choices, busy.policy.choices, 1, {})
        return simulate_curves(simulator, layouts, self._modes[busy_mode])
