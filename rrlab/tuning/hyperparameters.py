"""Tune a trainer's hyperparameters by cross-validation, and score the result on held-out requests."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from optuna.trial import BaseTrial

from rrlab.evaluate.policy import Policy
from rrlab.evaluate.ratios import compute_ratio
from rrlab.learn.calibration.calibrator import Calibrator
from rrlab.learn.calibration.candidates import RouterCandidate
from rrlab.learn.config import TrainingConfig
from rrlab.learn.trainers.registry import get_trainer
from rrlab.routers.base import Router
from rrlab.stats.splits import assign_folds
from rrlab.traces.matrix import Matrix, gather_chosen
from rrlab.tuning.holdout import HoldoutSplit
from rrlab.tuning.results import LearnerTuningResult
from rrlab.tuning.search import StudyRunner, TrialParameters

DEFAULT_LEARNER_TRIALS = 30
SEARCH_FOLD_COUNT = 3


def tune_hyperparameters(
    trainer_name: str, split: HoldoutSplit, config: TrainingConfig, runner: StudyRunner
) -> LearnerTuningResult:
    """Search the `search_space` of the trainer `trainer_name`, starting from its hyperparameters in `config`."""
    matrix = split.search_matrix
    initial_values = config.hyperparameters.get_for_trainer(trainer_name).model_dump()
    initial_point: TrialParameters = {
        name: min(max(initial_values[name], low), high)
        for name, (low, high) in get_trainer(trainer_name).search_space.items()
    }
    folds = assign_folds(matrix.groups, matrix.tasks, SEARCH_FOLD_COUNT, config.seed)
    # The objective is sent to workers, so it must not refer to `split`.
    objective = partial(_evaluate_trial, trainer_name, matrix, config, folds, config.objective.compute_costs(matrix))
    best_values = runner.minimize_objective(trainer_name, objective, [initial_point])[0]

    def fit_policy(overrides: TrialParameters) -> tuple[Router, Policy]:
        calibrator, candidate = _fit_candidate(trainer_name, split.full_matrix, split.search_mask, config, overrides)
        quality = calibrator.compute_candidate_verdict(candidate)
        return candidate.router, split.test_scorer.create_policy(candidate.router, trainer_name, quality=quality)

    _, before = fit_policy({})
    router, after = fit_policy(best_values)
    return LearnerTuningResult(
        trainer_name, initial_values | best_values, split.compare_policies(before, after), router
    )


def _suggest_values(trial: BaseTrial, search_space: Mapping[str, tuple[float, float]]) -> TrialParameters:
    values: TrialParameters = {}
    for name, (low, high) in search_space.items():
        if isinstance(low, int):
            values[name] = trial.suggest_int(name, low, int(high), log=True)
        else:
            values[name] = trial.suggest_float(name, low, high, log=True)
    return values


def _fit_candidate(
    trainer_name: str, matrix: Matrix, trainable_mask: np.ndarray, config: TrainingConfig, overrides: TrialParameters
) -> tuple[Calibrator, RouterCandidate]:
    """Fit on all requests in `trainable_mask`, and select a router whose observed quality loss is within the budget."""
    trainer = get_trainer(trainer_name)
    hyperparameters = config.hyperparameters.override(trainer_name, overrides)
    trial_config = replace(config, hyperparameters=hyperparameters, routers=trainer.teacher_names)
    calibrator = Calibrator(
        config.create_evaluator(matrix), trial_config, calibrate=False, trainable_mask=trainable_mask
    )
    return calibrator, calibrator.select_uncertified(trainer)


def _evaluate_trial(
    trainer_name: str, matrix: Matrix, config: TrainingConfig, folds: np.ndarray, costs: np.ndarray, trial: BaseTrial
) -> list[float]:
    """Return the cross-validated cost of the trial's hyperparameters, as a share of the baseline's cost."""
    values = _suggest_values(trial, get_trainer(trainer_name).search_space)
    choices = np.empty(len(matrix), int)
    for fold in range(SEARCH_FOLD_COUNT):
        validation_mask = folds == fold
        _, candidate = _fit_candidate(trainer_name, matrix, ~validation_mask, config, values)
        choices[validation_mask] = candidate.choices[validation_mask]
    gain = compute_ratio(costs[:, matrix.baseline], gather_chosen(costs, choices), matrix)
    return [1 / (gain.value or 1)]
