"""Choose what to deploy under a load: a router, and a placement of its modes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd

from rrlab.deploy.demand import (
    DeploymentOptions,
    Target,
    resolve_target,
)
from rrlab.deploy.load_simulation import TraceCalibrator
from rrlab.deploy.placement import Hardware, PlacedExport, Placer
from rrlab.deploy.plan import DeploymentPlan, Rejection
from rrlab.deploy.plan_builder import LearnedTable, PlanBuilder
from rrlab.deploy.selection import (
    configure_load_training,
    find_in_engine_table,
    limit_to_device,
    refine_busy_export,
    select_training_load,
)
from rrlab.evaluate.evaluation import (
    EvaluationResult,
    count_costed_groups,
    cross_fit_on_scorer,
    evaluate_all_policies,
    evaluate_with_scorer,
)
from rrlab.evaluate.export_selection import select_export
from rrlab.evaluate.loads import MeasuredLoad
from rrlab.evaluate.policy import DEPLOYMENT_POLICY
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.fork_server import stop_fork_server
from rrlab.learn.config import TrainingConfig
from rrlab.learn.cross_validation import CrossFit
from rrlab.learn.trainers.registry import select_cost_model_trainers
from rrlab.process_pool import release_free_memory, start_job
from rrlab.progress import report_progress
from rrlab.quality.result import QualityResult
from rrlab.stats.intervals import MIN_GROUPS
from rrlab.traces.compression import decompress_table
from rrlab.traces.matrix import Matrix
from rrlab.traces.schema import get_load_names

MAX_BACKGROUND_CELLS = 2_000_000  # requests x modes; two trainings at once need more memory
SLICE_ROW_COUNT = 2**18  # bounds the memory of a scan of the trace table


@dataclass(frozen=True)
class _LoadTraining:
    """The training of a table for `load`. `config` is None if the run's own table serves."""

    load: MeasuredLoad
    config: TrainingConfig | None
    get_cross_fit: Callable[[], CrossFit | None]


def evaluate_and_plan(
    matrix: Matrix,
    config: TrainingConfig,
    table: pd.DataFrame,
    options: DeploymentOptions,
    hardware: Hardware,
    rule_quality: QualityResult | None,
) -> tuple[EvaluationResult, DeploymentPlan]:
    """Score every policy, and choose the export under the user's load, or else under the heaviest measured one.

    Args:
        matrix: The requests to score on.
        config: What to train, the objective and the quality budget.
        table: The traces, from which the simulator is calibrated.
        options: The user's load and GPUs.
        hardware: The memory of a GPU.
        rule_quality: As for `evaluate_policies`.

    Returns:
        The result of `evaluate_policies` with the plan's export, and the plan.

    Raises:
        InputError: `options` names a load that the traces lack, or `config.rule` a mode that they lack.
    """
    run_scorer = PolicyScorer(matrix, config)
    scorer = limit_to_device(run_scorer, hardware.memory_mb if options.gpu_count == 1 else None)
    target = resolve_target(scorer, options)
    with _start_load_training(run_scorer, scorer, target) as training:
        evaluation = evaluate_all_policies(run_scorer, rule_quality=rule_quality)
        report_progress("Planning the deployment")
        learned = _find_learned_table(evaluation, scorer, target, training)
    stop_fork_server()  # No MLP is trained from here on, and the simulator needs the memory.
    return _plan_deployment(evaluation, scorer, target, learned, table, hardware)


@contextmanager
def _start_load_training(run_scorer: PolicyScorer, scorer: PolicyScorer, target: Target) -> Iterator[_LoadTraining]:
    """Yield the training for the load. A small one runs beside the run's own, which leaves cores idle."""
    load = select_training_load(scorer, target)
    config = configure_load_training(run_scorer, scorer, load, target.gpu_count)
    if config is None:
        yield _LoadTraining(load, None, lambda: None)
        return
    job = partial(cross_fit_on_scorer, scorer.isolate_load(load), config, router_names=())
    if count_costed_groups(scorer.isolate_load(load)) < MIN_GROUPS:
        yield _LoadTraining(load, config, lambda: None)
    elif config.has_user_plugins:
        yield _LoadTraining(load, config, job)
    elif scorer.matrix.latency_ms.size > MAX_BACKGROUND_CELLS:
        cross_fit = job()  # Scoring would leave its arrays in memory during the training.
        release_free_memory()
        yield _LoadTraining(load, config, lambda: cross_fit)
    else:
        for trainer in select_cost_model_trainers(config.routers):
            trainer.import_libraries()
        with start_job(job) as get_cross_fit:
            yield _LoadTraining(load, config, get_cross_fit)


def _plan_deployment(
    evaluation: EvaluationResult,
    scorer: PolicyScorer,
    target: Target,
    learned: LearnedTable,
    table: pd.DataFrame,
    hardware: Hardware,
) -> tuple[EvaluationResult, DeploymentPlan]:
    calibrator = TraceCalibrator(scorer, table)
    busy = learned.evaluation.export
    if learned.load != target.load or learned.evaluation.exports_learned_table:
        busy = select_export(scorer.isolate_load(target.load), None, evaluation.comparison_count)
    failover = busy if busy.table.rules else None
    busy = refine_busy_export(evaluation, scorer, target, calibrator, busy)
    placer = Placer(scorer, target, hardware, calibrator, busy, evaluation.comparison_count)
    routed = learned.candidate or failover
    outcome = placer.plan_table_placement(routed, learned.load) if routed else None
    placed = outcome if isinstance(outcome, PlacedExport) else placer.plan_busy_placement()
    evaluation = evaluation.replace_export(placed.export)
    rejection = outcome if isinstance(outcome, Rejection) and learned.candidate else None
    skipped_load_names = sorted(_find_timed_load_names(table) - {load.name for load in scorer.loads})
    return evaluation, PlanBuilder(evaluation, placer, placed, learned).build_plan(rejection, skipped_load_names)


def _find_timed_load_names(table: pd.DataFrame) -> set[str]:
    names: set[str] = set()
    for start in range(0, len(table), SLICE_ROW_COUNT):
        rows = table.iloc[start : start + SLICE_ROW_COUNT]
        load_columns = rows.reindex(columns=["load", "concurrency"])[rows["latency_ms"].notna()].drop_duplicates()
        names.update(get_load_names(decompress_table(load_columns).astype({"load": "str"})))
    return names


def _find_learned_table(
    evaluation: EvaluationResult, scorer: PolicyScorer, target: Target, training: _LoadTraining
) -> LearnedTable:
    in_engine_table = find_in_engine_table(evaluation, target)
    if in_engine_table:
        candidate, load = in_engine_table
        return LearnedTable(evaluate_with_scorer(scorer.isolate_load(load), None), load, candidate)
    load = training.load
    load_evaluation = evaluation
    if training.config:
        cross_fit = training.get_cross_fit()
        load_evaluation = evaluate_with_scorer(scorer.isolate_load(load), cross_fit, training.config.routers)
    export = load_evaluation.export
    if not load_evaluation.exports_learned_table:
        return LearnedTable(load_evaluation, load, None)
    # Only the run's own table is routers/table.json.
    candidate = export if load_evaluation is evaluation else replace(export, name=DEPLOYMENT_POLICY)
    return LearnedTable(load_evaluation, load, candidate)
