"""Select the candidates of a deployment: the best single mode under a load, and the tables that may beat it."""

from dataclasses import replace

import numpy as np

from rrlab.deploy.demand import Target, get_best_mode, list_unmeasured_modes
from rrlab.deploy.layout_search import LayoutSearch
from rrlab.deploy.load_simulation import TraceCalibrator
from rrlab.deploy.tables import count_engines, list_mode_indices
from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.export_selection import (
    ExportCandidate,
    add_failover_rules,
    beats_single_modes,
    build_static_candidate,
)
from rrlab.evaluate.loads import MeasuredLoad
from rrlab.evaluate.policy import STATIC_PREFIX
from rrlab.evaluate.ratios import ComparisonOutcome
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.features.names import LOAD_FEATURES
from rrlab.learn.config import TrainingConfig
from rrlab.learn.trainers.registry import select_cost_model_trainers
from rrlab.stats.intervals import MIN_GROUPS

# A mode is unreliable if its share of failed requests exceeds that of another by this much.
MAX_EXCESS_FAILURE_RATE = 0.05


def limit_to_device(scorer: PolicyScorer, device_mb: float | None) -> PolicyScorer:
    """Return a scorer with `device_mb` as its memory limit, if the user set none and not all modes fit in it."""
    matrix = scorer.matrix
    if scorer.config.memory_mb or not device_mb:
        return scorer
    if (
        matrix.compute_memory_mb([matrix.baseline])
        <= device_mb
        < matrix.compute_memory_mb(range(len(matrix.modes)))
        < np.inf
    ):
        return PolicyScorer(matrix, replace(scorer.config, memory_mb=device_mb))
    return scorer


def refine_busy_export(
    evaluation: EvaluationResult,
    scorer: PolicyScorer,
    target: Target,
    calibrator: TraceCalibrator,
    export: ExportCandidate,
) -> ExportCandidate:
    """Return `export`, the best under `target.load` without a learned table, or one mode that is better.

    That is a mode which other loads favour, or one that avoids failures without a second engine.
    """
    load_scorer = scorer.isolate_load(target.load)
    reliable_modes = _list_reliable_modes(scorer, target.load)
    modes = list_mode_indices(scorer, export.table)
    if len(modes) > 1 and (count_engines(scorer, modes) == 1 or not reliable_modes):
        return export
    if reliable_modes and (len(modes) > 1 or modes[0] not in reliable_modes):
        return build_static_candidate(load_scorer, reliable_modes[0])
    mode = modes[0]
    best_mode = get_best_mode(scorer, target.load)
    if target.is_default and _beats_baseline_under_some_load(evaluation, best_mode):
        mode = best_mode
    if not target.is_measured:
        mode = _simulate_single_modes(evaluation, scorer, target, calibrator, mode)
    is_acceptable = mode in reliable_modes or mode in list_unmeasured_modes(scorer, target.load)
    replacement = build_static_candidate(load_scorer, mode)
    return replacement if is_acceptable and add_failover_rules(load_scorer, replacement) is replacement else export


def select_training_load(scorer: PolicyScorer, target: Target) -> MeasuredLoad:
    """Return the load to learn a table for. It is fixed before any test, so that one table is tested."""
    matrix = scorer.matrix
    if not target.is_default or target.gpu_count > 1 or count_engines(scorer, range(len(matrix.modes))) == 1:
        return target.load
    # Engines that share a GPU gain most when it is idle.
    loads = scorer.loads[: scorer.loads.index(target.load)]
    return next((load for load in loads if len(np.unique(matrix.groups[load.request_mask])) >= MIN_GROUPS), target.load)


def configure_load_training(
    run_scorer: PolicyScorer, scorer: PolicyScorer, load: MeasuredLoad, gpu_count: int
) -> TrainingConfig | None:
    """Return the settings of a table that is learned from the timings under `load`, and does not read the load.

    Such a table has one decision for each request, so that its certificate holds under any mix of loads. The result is
    None if the table that is trained for `run_scorer` is already one.
    """
    config = scorer.config
    matrix = scorer.matrix
    varying_names = [name for name in config.features if name in LOAD_FEATURES and matrix.features[name].nunique() > 1]
    memory_mb = config.memory_mb if gpu_count == 1 else None  # Separate GPUs do not share it.
    if scorer.isolate_load(load) is run_scorer and not varying_names and memory_mb == config.memory_mb:
        return None
    return replace(
        config,
        features=tuple(name for name in config.features if name not in LOAD_FEATURES),
        routers=tuple(trainer.name for trainer in select_cost_model_trainers(config.routers)),
        rule=None,
        memory_mb=memory_mb,
    )


def find_in_engine_table(evaluation: EvaluationResult, target: Target) -> tuple[ExportCandidate, MeasuredLoad] | None:
    """Return the table that was learned from all loads, with the heaviest load under which it wins.

    It qualifies only if it is lossless and runs in one engine, so that its timings hold under every load.
    """
    scorer = evaluation.scorer
    learned = evaluation.learned_candidate
    if learned is None or len(scorer.loads) == 1 or scorer.failure_regions:
        return None
    if not target.is_default or target.gpu_count > 1:
        return None
    modes = list_mode_indices(scorer, learned.table)
    if count_engines(scorer, modes) > 1 or not scorer.evaluator.uses_only_safe_modes(np.array(modes)):
        return None
    loads = scorer.loads[: scorer.loads.index(target.load) + 1]
    for load in reversed(loads):
        if beats_single_modes(
            scorer.isolate_load(load), learned.policy.choices, evaluation.comparison_count * len(loads)
        ):
            return learned, load
    return None


def _list_reliable_modes(scorer: PolicyScorer, load: MeasuredLoad) -> list[int]:
    """List the usable modes under `load` that fail no kind of request, nor far more than another, the best first."""
    modes = scorer.isolate_load(load).usable_modes
    failure_rates = np.nanmean(scorer.matrix.failure_rate[load.request_mask][:, modes], axis=0)
    return [
        mode
        for mode, failure_rate in zip(modes, failure_rates, strict=True)
        if failure_rate <= failure_rates.min() + MAX_EXCESS_FAILURE_RATE
        and not any(region.failing_mask[mode] for region in scorer.failure_regions)
    ]


def _beats_baseline_under_some_load(evaluation: EvaluationResult, mode_index: int) -> bool:
    metrics = evaluation.metrics[STATIC_PREFIX + evaluation.matrix.modes[mode_index]]
    if evaluation.config.objective.energy_weight:
        return False
    return any(entry.speedup.outcome is ComparisonOutcome.WIN for entry in metrics.by_load.values())


def _simulate_single_modes(
    evaluation: EvaluationResult, scorer: PolicyScorer, target: Target, calibrator: TraceCalibrator, measured_mode: int
) -> int:
    """Return the mode that is best under the user's arrivals, of those that are best under some measured load."""
    acceptable_modes = {*_list_reliable_modes(scorer, target.load), *list_unmeasured_modes(scorer, target.load)}
    candidate_modes = {
        mode
        for mode in acceptable_modes.intersection(get_best_mode(scorer, load) for load in scorer.loads)
        if (mode == scorer.matrix.baseline or _beats_baseline_under_some_load(evaluation, mode))
        and not calibrator.find_failure([mode])
    }
    simulator = calibrator.create_simulator(candidate_modes | {measured_mode})
    if simulator is None:
        return measured_mode
    search = LayoutSearch(scorer, simulator, target, simulator.create_single_layout(measured_mode, target.gpu_count))
    if not search.has_loads:
        return measured_mode
    scores = {
        mode: search.score_layout(simulator.create_single_layout(mode, target.gpu_count))
        for mode in sorted(candidate_modes - {measured_mode})
    }
    winners = [mode for mode, score in scores.items() if not search.find_rejection(score, has_measured_gain=False)]
    return max(winners, key=lambda mode: (scores[mode].meets_limits, scores[mode].gain), default=measured_mode)
