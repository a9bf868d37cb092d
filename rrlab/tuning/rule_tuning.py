"""Tune a rule table under the quality budget, and score the result on held-out requests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rrlab.evaluate.scoring import PolicyScorer
from rrlab.learn.calibration.calibrator import Calibrator
from rrlab.learn.calibration.candidates import RouterCandidate
from rrlab.learn.config import TrainingConfig
from rrlab.learn.coordinate_descent import list_thresholds, remove_stale_notes
from rrlab.learn.inference import route_matrix
from rrlab.learn.trainers.registry import RULE_TUNED_ROUTER
from rrlab.learn.trainers.rule_tuned import build_requestrouter_template
from rrlab.quality.result import QualityResult, QualityStatus
from rrlab.routers.rule_table import RuleTable
from rrlab.traces.matrix import Matrix, gather_chosen
from rrlab.tuning.constraints import (
    Bound,
    format_parameter_name,
    list_rule_labels,
    resolve_constraints,
)
from rrlab.tuning.crossover import compute_cost_curves
from rrlab.tuning.explorer import build_explorer_data
from rrlab.tuning.holdout import HoldoutSplit
from rrlab.tuning.results import FrontTable, RuleTuningResult, ThresholdResult
from rrlab.tuning.rule_tuner import RefinementTrainer, RuleTuner
from rrlab.tuning.search import StudyRunner
from rrlab.tuning.sensitivity import compute_sensitivity
from rrlab.tuning.study_id import extend_study_id

DEFAULT_RULE_TRIALS = 200
MAX_FRONT_TABLES = 24

# Takes a table and a test of which tables are permitted, and returns it with other thresholds on load, or itself.
type LoadThresholdChooser = Callable[[RuleTable, Callable[[RuleTable], bool]], RuleTable]


@dataclass(frozen=True)
class RuleSearchOptions:
    """What to search. `resolve_constraints` describes `freeze` and `bounds`."""

    has_front: bool  # also search the Pareto front of latency, energy and quality
    freeze: Sequence[str]
    bounds: Sequence[tuple[str, Bound]]


def tune_rule_table(
    split: HoldoutSplit,
    config: TrainingConfig,
    runner: StudyRunner,
    options: RuleSearchOptions,
    stored_quality: QualityResult | None,
    choose_load_thresholds: LoadThresholdChooser,
) -> RuleTuningResult:
    """Tune `config.rule`, or a table with RequestRouter's structure if that is None.

    Args:
        split: The requests to search on and to score on.
        config: The objective, the quality budget and the table.
        runner: Runs or resumes the studies.
        options: What to search.
        stored_quality: The verdict in the file of `config.rule`, if it was reached on these traces and terms.
        choose_load_thresholds: Corrects the searched table for engines that share a GPU.

    Raises:
        InputError: The table routes a request to a mode that the traces lack, or a constraint is invalid.
    """
    matrix = split.full_matrix
    rule_config = _build_rule_config(config, matrix)
    full_scorer = PolicyScorer(matrix, rule_config)
    evaluator = full_scorer.evaluator
    calibrator = Calibrator(evaluator, rule_config, evaluator.has_lossy_evidence, split.search_mask)
    initial_table = config.rule
    if initial_table is None:
        initial_table = build_requestrouter_template(calibrator.context.base_fitting, matrix.modes[matrix.baseline])
    initial_quality = full_scorer.create_policy(
        initial_table, "the rule table", stored_quality=stored_quality, is_untestable=config.rule_untestable
    ).quality

    constraints = resolve_constraints(initial_table, matrix.modes, options.freeze, options.bounds)
    runner = replace(runner, study_id=extend_study_id(runner.study_id, constraints))
    tuner = RuleTuner(initial_table, calibrator, split.search_matrix, constraints)
    trainer = tuner.search_trainer(runner)
    candidate = _select_candidate(calibrator, trainer, initial_quality)
    assert isinstance(candidate.router, RuleTable)
    tuned_table = tuner.complete_table(candidate.router)
    tuned_quality = tuner.adjust_quality(tuned_table, calibrator.compute_candidate_verdict(candidate))
    keeps_initial_table = (
        config.rule is not None
        and initial_quality.is_certified
        and tuner.is_permitted(initial_table)
        and tuned_table.rules_with_default != initial_table.rules_with_default
        and _is_worse(tuned_table, tuned_quality, initial_table, full_scorer, split)
    )
    if keeps_initial_table:
        tuned_table = RuleTable(initial_table.rules, initial_table.default)
        tuned_quality = initial_quality
    shared_table = remove_stale_notes(choose_load_thresholds(tuned_table, tuner.is_permitted), initial_table)
    shared_quality = _carry_over_quality(tuner, calibrator, tuned_table, tuned_quality, shared_table)
    is_withheld = tuned_quality.is_certified and not shared_quality.is_certified and not config.allow_unproven
    is_simulated = not is_withheld and shared_table.rules != tuned_table.rules
    if not is_withheld:
        tuned_table = shared_table
        tuned_quality = shared_quality

    scorer = split.test_scorer
    before = scorer.create_policy(initial_table, "the rule table", quality=initial_quality)
    after = scorer.create_policy(tuned_table, "the tuned table", quality=tuned_quality)
    search_scorer = PolicyScorer(split.search_matrix, config)
    thresholds = [
        ThresholdResult(
            name=format_parameter_name(threshold, list_rule_labels(tuned_table)),
            interval=constraints.get_interval(threshold),
            sensitivity=compute_sensitivity(threshold, initial_table, tuned_table, split.search_matrix, scorer),
            cost_curves=compute_cost_curves(
                threshold, tuned_table, search_scorer, constraints.get_interval(threshold), is_simulated
            ),
        )
        for threshold in list_thresholds(tuned_table)
        if threshold.rule_index not in tuner.untested_rules
    ]
    return RuleTuningResult(
        name=RULE_TUNED_ROUTER if config.rule is None else "rule",
        initial_table=initial_table,
        tuned_table=tuned_table,
        tuned_quality=tuned_quality,
        keeps_initial_table=keeps_initial_table,
        withheld_table=shared_table if is_withheld else None,
        comparison=split.compare_policies(before, after),
        thresholds=thresholds,
        explorer_data=build_explorer_data(tuned_table, scorer, full_scorer),
        untested_rule_numbers=[index + 1 for index in tuner.untested_rules],
        has_untested_lossy_rule=tuner.has_untested_lossy_rule,
        front=_score_front(tuner.search_front(runner, trainer), tuner, calibrator, scorer) if options.has_front else [],
    )


def format_front_file_name(table_number: int | str) -> str:
    return f"front/table-{table_number}.json"


def _build_rule_config(config: TrainingConfig, matrix: Matrix) -> TrainingConfig:
    """Return `config` with the features that its rule table reads, and without other routers or derived features."""
    features = list(config.features)
    if config.rule is not None:
        features += [name for name in config.rule.features if name in matrix.features]
    return replace(config, routers=(), derived_features=(), features=tuple(dict.fromkeys(features)))


def _select_candidate(
    calibrator: Calibrator, trainer: RefinementTrainer, initial_quality: QualityResult
) -> RouterCandidate:
    gap = calibrator.measure_certification_gap(trainer)
    if gap.has_gain and calibrator.config.allow_unproven:
        return calibrator.select_uncertified(trainer)
    # An author whose table is uncertified already accepts that risk, and gets an uncertified table too.
    if gap.is_mostly_uncertified and not initial_quality.is_certified:
        return calibrator.select_uncertified(trainer)
    return calibrator.select_certified(trainer)


def _is_worse(
    table: RuleTable, quality: QualityResult, certified_table: RuleTable, scorer: PolicyScorer, split: HoldoutSplit
) -> bool:
    """Return whether `table`, whose verdict is `quality`, must not replace `certified_table`.

    The search certifies its tables on a part of the requests, so it can miss a table that passes on all of them.
    The memory limit, the latency limits and failures outrank the objective.
    """
    matrix = scorer.matrix
    config = scorer.config
    choices = route_matrix(table, matrix)
    certified_choices = route_matrix(certified_table, matrix)
    if config.memory_mb and matrix.compute_memory_mb(set(certified_choices.tolist())) > config.memory_mb:
        return False
    if not quality.is_certified and not config.allow_unproven:
        return True
    meets_limits = scorer.static_policies.meets_limits(choices)
    if meets_limits != scorer.static_policies.meets_limits(certified_choices):
        return not meets_limits
    failure_rates = np.nan_to_num(matrix.failure_rate)
    if gather_chosen(failure_rates, choices).sum() < gather_chosen(failure_rates, certified_choices).sum():
        return False
    costs = matrix.apply_weights(scorer.costs)
    extra_costs = gather_chosen(costs, choices) - gather_chosen(costs, certified_choices)
    return any(np.nansum(extra_costs[mask]) > 0 for mask in (split.search_mask, ~split.search_mask))


def _carry_over_quality(
    tuner: RuleTuner, calibrator: Calibrator, table: RuleTable, quality: QualityResult, changed_table: RuleTable
) -> QualityResult:
    """Return the verdict on `changed_table`. The test of `table` has spent the confidence for mixed tables."""
    evaluator = calibrator.evaluator
    choices = route_matrix(changed_table, evaluator.matrix)
    distribution_ids = evaluator.distribution_ids
    if np.array_equal(distribution_ids[choices], distribution_ids[route_matrix(table, evaluator.matrix)]):
        return quality
    verdict = evaluator.compute_verdict(choices, calibrator.held_out_mask)
    if verdict.is_certified and not evaluator.has_distribution_test(choices):
        verdict = QualityResult(QualityStatus.UNPROVEN)
    return tuner.adjust_quality(changed_table, verdict)


def _score_front(
    tables: list[RuleTable], tuner: RuleTuner, calibrator: Calibrator, scorer: PolicyScorer
) -> list[FrontTable]:
    """Test and score up to MAX_FRONT_TABLES of `tables`, evenly spaced."""
    indices = np.unique(np.linspace(0, len(tables) - 1, MAX_FRONT_TABLES).round().astype(int))
    evaluator = calibrator.evaluator
    front = []
    for number, index in enumerate(indices, 1):
        table = tuner.complete_table(tables[index])
        choices = route_matrix(table, evaluator.matrix)
        # The user chooses among these tables, so they share the probability of a wrong certificate.
        quality = tuner.adjust_quality(
            table, evaluator.compute_verdict(choices, calibrator.held_out_mask, len(indices))
        )
        file_name = format_front_file_name(number)
        metrics = scorer.score_policy(scorer.create_policy(table, file_name, quality=quality))
        front.append(FrontTable(file_name, table, quality, metrics))
    return front
