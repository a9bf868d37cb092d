"""The final routers, and a decision for every request from routers that were trained without its group."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from rrlab.executors import create_local_executor
from rrlab.learn.calibration.calibrator import Calibrator
from rrlab.learn.calibration.candidates import CandidateSettings
from rrlab.learn.config import TrainingConfig
from rrlab.learn.inference import route_matrix
from rrlab.learn.trainers.base import Trainer
from rrlab.learn.trainers.registry import RULE_TUNED_ROUTER, TABLE_ROUTER, UNCERTIFIED_TABLE_ROUTER, get_trainer
from rrlab.progress import report_progress, track_items
from rrlab.quality.evaluator import QualityEvaluator
from rrlab.quality.result import QualityResult
from rrlab.routers.base import Router
from rrlab.stats.splits import assign_folds
from rrlab.traces.matrix import Matrix

FOLD_COUNT = 5


class TrainingProcedure(NamedTuple):
    """How a router was selected, so that each fold can repeat it."""

    trainer: Trainer
    certified_settings: CandidateSettings | None  # None if the router was selected on its observed loss

    def build_fold_router(self, calibrator: Calibrator) -> Router:
        """Return a fold's counterpart of the final router.

        A certified router is refitted at its own settings. A repeated test would have less evidence than the final
        one, and so would describe a slower router than the exported file.
        """
        if self.certified_settings is None:
            return calibrator.select_uncertified(self.trainer).router
        return calibrator.build_router(self.trainer, self.certified_settings)


@dataclass(frozen=True)
class TrainedRouter:
    """A final router, with the result of its quality test."""

    router: Router
    quality: QualityResult
    held_out_mask: np.ndarray  # the requests that this exact router was not fitted on
    procedure: TrainingProcedure


class CrossFit(NamedTuple):
    """The final routers, and under the same names each request's cross-fitted mode index."""

    routers: dict[str, TrainedRouter]
    choices: dict[str, np.ndarray]


def train_routers(matrix: Matrix, config: TrainingConfig) -> dict[str, TrainedRouter]:
    """Train `config.routers` and the table on `matrix`, and return them by name.

    If an uncertified table is faster than the certified one and `config.allow_unproven` is false, it is returned
    too, as `UNCERTIFIED_TABLE_ROUTER`.

    Raises:
        InputError: A plug-in cannot be imported, or its predictor returns invalid values.
    """
    return _train_final_routers(_create_final_calibrator(config.create_evaluator(matrix), config), config.routers)


def cross_fit_routers(
    matrix: Matrix,
    config: TrainingConfig,
    trainable_mask: np.ndarray | None = None,
    evaluator: QualityEvaluator | None = None,
    router_names: Sequence[str] | None = None,
) -> CrossFit:
    """Train the final routers, and repeat the training in `FOLD_COUNT` folds to route every request out of sample.

    Args:
        matrix: The requests to route.
        config: The training settings.
        trainable_mask: The requests that may be learned from; None for all.
        evaluator: `config.create_evaluator(matrix)`, if the caller has it, so that its arrays exist only once.
        router_names: The routers to train besides the table; None for `config.routers`.
    """
    if trainable_mask is None:
        trainable_mask = np.ones(len(matrix), bool)
    report_progress("Training routers")
    if evaluator is None or not trainable_mask.all():
        evaluator = config.create_evaluator(matrix.select_requests(trainable_mask))
    calibrator = _create_final_calibrator(evaluator, config)
    routers = _train_final_routers(calibrator, config.routers if router_names is None else router_names)
    choices = {name: np.empty(len(matrix), np.int16) for name in routers}
    folds = assign_folds(matrix.groups, matrix.tasks, FOLD_COUNT, config.seed)
    fold_masks = [folds == fold for fold in range(FOLD_COUNT)]
    jobs = [partial(_route_fold, matrix, in_fold, calibrator, trainable_mask, routers) for in_fold in fold_masks]
    with closing(create_local_executor(config.has_user_plugins).run_jobs(jobs)) as results:
        for in_fold, fold_choices in zip(fold_masks, track_items(results, "Cross-fitting", FOLD_COUNT), strict=True):
            for name in routers:
                choices[name][in_fold] = fold_choices[name]
    return CrossFit(routers, choices)


def _route_fold(
    matrix: Matrix,
    in_fold: np.ndarray,
    calibrator: Calibrator,
    trainable_mask: np.ndarray,
    routers: dict[str, TrainedRouter],
) -> dict[str, np.ndarray]:
    """Repeat the training of `routers` without the requests `in_fold`, and return each one's choices for those."""
    fold_calibrator = calibrator.create_fold(in_fold[trainable_mask])
    fold_requests = matrix.select_requests(in_fold)
    return {
        name: route_matrix(trained.procedure.build_fold_router(fold_calibrator), fold_requests)
        for name, trained in routers.items()
    }


def _create_final_calibrator(evaluator: QualityEvaluator, config: TrainingConfig) -> Calibrator:
    """Hold groups out for calibration only if that certifies a faster table."""
    if evaluator.has_lossy_evidence:
        calibrator = Calibrator(evaluator, config, calibrate=True)
        if calibrator.gains_from_test(get_trainer(TABLE_ROUTER)):
            return calibrator
    return Calibrator(evaluator, config, calibrate=False)


def _train_final_routers(calibrator: Calibrator, router_names: Sequence[str]) -> dict[str, TrainedRouter]:
    config = calibrator.config
    table_trainer = get_trainer(TABLE_ROUTER)
    gap = calibrator.measure_certification_gap(table_trainer)
    use_uncertified_table = gap.has_gain and config.allow_unproven
    # If most of the gain is uncertified, the other routers are compared with that gain, and their status says so.
    use_uncertified = use_uncertified_table or gap.is_mostly_uncertified

    routers = {name: _train_router(calibrator, get_trainer(name), use_uncertified) for name in router_names}
    routers[TABLE_ROUTER] = _train_router(calibrator, table_trainer, use_uncertified_table)
    if gap.has_gain and not config.allow_unproven:
        routers[UNCERTIFIED_TABLE_ROUTER] = _train_router(calibrator, table_trainer, use_uncertified=True)
    return routers


def _train_router(calibrator: Calibrator, trainer: Trainer, use_uncertified: bool) -> TrainedRouter:
    if use_uncertified:
        candidate = calibrator.select_uncertified(trainer)
        procedure = TrainingProcedure(trainer, None)
    else:
        candidate = calibrator.select_certified(trainer)
        procedure = TrainingProcedure(trainer, candidate.settings)
    quality = calibrator.compute_candidate_verdict(candidate)
    if trainer.name == RULE_TUNED_ROUTER:
        quality = calibrator.discount_inherited_fit(candidate.router, quality)
    return TrainedRouter(candidate.router, quality, calibrator.held_out_mask, procedure)
