"""Place a learned table on the hardware, or find why it should not be deployed."""

from collections import Counter
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from rrlab.config.experiment import Experiment
from rrlab.deploy.demand import Target, compute_throughput
from rrlab.deploy.layout_search import MIN_GAIN_AT_HEAVIEST, LayoutSearch, build_colocated_layout
from rrlab.deploy.load_simulation import Layout, LoadSimulator, TraceCalibrator, route_at_each_level
from rrlab.deploy.plan import Placement, Rejection, RejectionCause
from rrlab.deploy.tables import add_busy_rules, count_engines, list_engine_ids, list_mode_indices, prune_modes
from rrlab.engines.residency import Residency, plan_residency
from rrlab.evaluate.export_selection import ExportCandidate, add_failover_rules, beats_single_modes, is_better
from rrlab.evaluate.loads import MeasuredLoad
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.features.names import CONCURRENCY
from rrlab.learn.inference import route_matrix
from rrlab.traces.matrix import gather_chosen

# Without a simulation, routing when idle is trusted up to this share of the time in which the GPU is busy.
MAX_UNSIMULATED_UTILIZATION = 0.25


@dataclass(frozen=True)
class Hardware:
    """The memory of one GPU, where it is known, and the launch settings of the modes."""

    memory_mb: float | None = None
    experiment: Experiment | None = None

    def plan_residency(self, scorer: PolicyScorer, mode_indices: set[int]) -> Residency:
        """Return the memory of the modes on one GPU.

        The device must hold what the gateway would reserve, and the user's limit what the traces measured.
        """
        modes = [scorer.matrix.modes[mode_index] for mode_index in sorted(mode_indices)]
        residency = plan_residency(scorer.matrix, modes, self.memory_mb, self.experiment)
        limit_mb = scorer.config.memory_mb
        if residency.fits is False or limit_mb in (None, self.memory_mb):
            return residency
        return plan_residency(scorer.matrix, modes, limit_mb, None, self.memory_mb)


@dataclass(frozen=True)
class PlacedExport:
    """An export with its placement.

    Attributes:
        export: The table.
        placement: Where its modes run.
        layout: How to simulate it.
        gain_load: The measured load under which it beats the best single mode.
        max_routed_concurrency: The most requests in flight at which it routes, if it has such a limit.
        simulated_gain: Its simulated speed-up over the busy mode, if no measurement shows the gain.
    """

    export: ExportCandidate
    placement: Placement
    layout: Layout
    gain_load: MeasuredLoad
    max_routed_concurrency: int | None = None
    simulated_gain: float | None = None


@dataclass(frozen=True)
class Placer:
    """Places tables under `target`, against the export `busy`, which is the best there without a learned table."""

    scorer: PolicyScorer
    target: Target
    hardware: Hardware
    calibrator: TraceCalibrator
    busy: ExportCandidate
    comparison_count: int

    def plan_residency(self, mode_indices: set[int]) -> Residency:
        """Return the memory of the modes on one GPU."""
        return self.hardware.plan_residency(self.scorer, mode_indices)

    def plan_busy_placement(self) -> PlacedExport:
        """Place `busy` itself. It has several modes only if it avoids failures."""
        modes = self._busy_modes
        engine_ids = list_engine_ids(self.scorer, modes)
        if len(engine_ids) == 1:
            placement = Placement.SINGLE if len(modes) == 1 else Placement.IN_ENGINE
            return PlacedExport(self.busy, placement, self._replicate_engine(self.busy, modes), self.target.load)
        if len(engine_ids) <= self.target.gpu_count:
            replica_counts = Counter(islice(cycle(engine_ids), self.target.gpu_count))
            layout = Layout(self.busy.policy.choices[:, None], replica_counts)
            return PlacedExport(self.busy, Placement.SEPARATE, layout, self.target.load)
        layout = Layout(self.busy.policy.choices[:, None], None, self.plan_residency(modes).kv_tokens)
        return PlacedExport(self.busy, Placement.COLOCATED, layout, self.target.load)

    def plan_table_placement(self, learned: ExportCandidate, load: MeasuredLoad) -> PlacedExport | Rejection | None:
        """Place `learned`. Return None unless it beats `busy` under `load` even with each mode timed alone."""
        load_scorer = self.scorer.isolate_load(load)
        has_busy_timings = not np.isnan(gather_chosen(load_scorer.costs, self.busy.policy.choices)).all()
        if has_busy_timings and not is_better(
            load_scorer, learned.policy.choices, self.busy.policy.choices, self.comparison_count
        ):
            return None
        resident_modes = self._busy_modes if self.target.gpu_count == 1 else set()
        routed = prune_modes(load_scorer, learned, resident_modes, self._is_placeable)
        modes = set(list_mode_indices(self.scorer, routed.table))
        if routed is not learned and not beats_single_modes(load_scorer, routed.policy.choices, self.comparison_count):
            fitted_before = self._is_placeable({*list_mode_indices(self.scorer, learned.table), *resident_modes})
            return (
                Rejection(RejectionCause.NO_GAIN_WITH_FEWER_ENGINES) if fitted_before else self._create_size_rejection()
            )
        if not self._is_quality_confirmed(routed):
            return Rejection(RejectionCause.NOT_CONFIRMED)
        if count_engines(self.scorer, modes) == 1:
            placed = self._plan_in_engine_placement(routed, modes, load)
            if placed:
                return placed
        if not self._is_placeable(modes | resident_modes):
            return self._create_size_rejection()
        if self.target.gpu_count > 1:
            return self._plan_separate_placement(routed, modes, load)
        return self._plan_colocated_placement(routed, modes | resident_modes, load)

    @property
    def _busy_modes(self) -> set[int]:
        return set(list_mode_indices(self.scorer, self.busy.table))

    def _create_size_rejection(self) -> Rejection:
        return Rejection(RejectionCause.TOO_FEW_GPUS if self.target.gpu_count > 1 else RejectionCause.DOES_NOT_FIT)

    def _is_placeable(self, mode_indices: set[int]) -> bool:
        """Return whether the modes fit, and leave the busy mode a KV cache that holds the target's requests."""
        if self.target.gpu_count > 1:
            fits_alone = all(self.plan_residency({mode}).fits is not False for mode in mode_indices)
            return fits_alone and count_engines(self.scorer, mode_indices) <= self.target.gpu_count
        residency = self.plan_residency(mode_indices)
        if residency.fits is False:
            return False
        matrix = self.scorer.matrix
        load = self.target.load
        lengths = matrix.features.reindex(columns=["prompt_tokens"]).assign(
            output=matrix.output_tokens[:, matrix.baseline]
        )
        required_tokens = (load.concurrency or 1) * lengths[load.request_mask].mean().sum()
        return all((residency.kv_tokens.get(mode) or np.inf) >= required_tokens for mode in self.busy.table.modes)

    def _is_quality_confirmed(self, routed: ExportCandidate) -> bool:
        """Test a certified table again, with the evaluator that every other command uses."""
        if not routed.policy.quality.is_certified or add_failover_rules(self.scorer, routed) is not routed:
            return True
        choices = route_matrix(routed.table, self.scorer.matrix)
        return self.scorer.evaluator.is_certified(choices, routed.held_out_mask)

    def _replicate_engine(self, export: ExportCandidate, mode_indices: set[int]) -> Layout:
        engine_id = int(self.scorer.matrix.engine_ids[min(mode_indices)])
        choices = export.policy.choices[:, None]
        if CONCURRENCY in export.table.features:
            max_concurrency = (self.scorer.loads[-1].concurrency or 1) * self.target.gpu_count
            choices = route_at_each_level(export.table, self.scorer.matrix, max_concurrency)
        return Layout(choices, {engine_id: self.target.gpu_count})

    def _plan_in_engine_placement(
        self, routed: ExportCandidate, modes: set[int], load: MeasuredLoad
    ) -> PlacedExport | None:
        """Route under the measured loads at which that is no slower than `busy`. None if it needs another engine."""
        loads = self.scorer.loads[: self.scorer.loads.index(self.target.load) + 1] if self.target.is_default else [load]
        slower_index = next((index for index, entry in enumerate(loads) if self._is_slower(routed, entry)), None)
        if slower_index is None:
            return PlacedExport(routed, Placement.IN_ENGINE, self._replicate_engine(routed, modes), load)
        concurrency = loads[slower_index - 1].concurrency
        if (
            load not in loads[:slower_index]
            or not concurrency
            or count_engines(self.scorer, modes | self._busy_modes) > 1
        ):
            return None
        threshold = round(concurrency * self.target.gpu_count)
        export = add_busy_rules(self.scorer, routed, self.busy, threshold)
        return PlacedExport(export, Placement.IN_ENGINE, self._replicate_engine(export, modes), load, threshold)

    def _is_slower(self, routed: ExportCandidate, load: MeasuredLoad) -> bool:
        gain = self.scorer.isolate_load(load).compute_objective_gain(self.busy.policy.choices, routed.policy.choices)
        return (gain.value or 0) < MIN_GAIN_AT_HEAVIEST

    def _create_search(self, simulator: LoadSimulator | None) -> LayoutSearch | None:
        if simulator is None:
            return None
        search = LayoutSearch(self.scorer, simulator, self.target, self.plan_busy_placement().layout)
        return search if search.has_loads else None

    def _list_simulated_modes(self, routed: ExportCandidate) -> set[int]:
        return {*np.unique(routed.policy.choices).tolist(), *self._busy_modes}

    def _plan_separate_placement(
        self, routed: ExportCandidate, modes: set[int], load: MeasuredLoad
    ) -> PlacedExport | Rejection:
        # The tables of the folds may use modes that the exported one has no GPU for.
        choices = np.where(np.isin(routed.policy.choices, list(modes)), routed.policy.choices, min(modes))
        search = self._create_search(self.calibrator.create_simulator(modes | self._busy_modes))
        if search is None:
            return Rejection(RejectionCause.NOT_SIMULATED)
        score = search.search_replicas(choices, list_engine_ids(self.scorer, modes))
        rejection = search.find_rejection(score, has_measured_gain=False)
        return rejection or PlacedExport(routed, Placement.SEPARATE, score.layout, load, None, score.best_speedup)

    def _plan_colocated_placement(
        self, routed: ExportCandidate, modes: set[int], load: MeasuredLoad
    ) -> PlacedExport | Rejection:
        target = self.target
        kv_tokens = self.plan_residency(modes).kv_tokens
        routed_choices = routed.policy.choices
        busy_choices = self.busy.policy.choices
        is_idle_target = target.is_measured and target.load.is_idle
        search = None
        if not is_idle_target:
            search = self._create_search(self.calibrator.create_simulator(self._list_simulated_modes(routed)))
        if search is None:
            if not self._allows_idle_routing(load):
                return Rejection(RejectionCause.NOT_SIMULATED)
            layout = build_colocated_layout(routed_choices, busy_choices, 1, kv_tokens)
            return PlacedExport(add_busy_rules(self.scorer, routed, self.busy, 1), Placement.COLOCATED, layout, load, 1)
        threshold, score = search.search_threshold(routed_choices, busy_choices, kv_tokens)
        has_measured_gain = target.is_default and load.is_idle
        export = add_busy_rules(self.scorer, routed, self.busy, threshold)
        simulated_gain = None if has_measured_gain else score.best_speedup
        placed = PlacedExport(export, Placement.COLOCATED, score.layout, load, threshold, simulated_gain)
        return search.find_rejection(score, has_measured_gain) or placed

    def _allows_idle_routing(self, load: MeasuredLoad) -> bool:
        """Return whether the timings under `load` are those of an idle GPU, and the target leaves it idle at times."""
        demand = self.target.demand
        if self.target.is_measured or demand is None or demand.rate is None:
            return load.is_light
        return load.is_light and demand.rate <= MAX_UNSIMULATED_UTILIZATION * (
            compute_throughput(self.scorer, load) or 0
        )
