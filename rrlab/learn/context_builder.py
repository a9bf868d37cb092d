"""Construction of the `TrainingContext` that a configuration describes."""

from dataclasses import replace

import numpy as np

from rrlab.learn.calibration.regions import Regions, find_regions, split_by_failure
from rrlab.learn.config import TrainingConfig
from rrlab.learn.context import FittingEvidence, TrainingContext
from rrlab.learn.derived_features import fit_derived_feature
from rrlab.learn.failures import find_failure_regions
from rrlab.learn.fitting import Fitting
from rrlab.learn.trainers.registry import PRIMARY_COST_TRAINER, select_cost_model_trainers
from rrlab.quality.evaluator import QualityEvaluator
from rrlab.routers.feature_batch import FeatureBatch
from rrlab.traces.matrix import gather_chosen

SLO_PENALTIES = (0, 0.5, 2, 8, 32)  # the cost added to a request over a latency limit, in baseline means
# A 95th percentile leaves 5% of the requests above it. The target is lower, since it is measured on the fitting data.
TARGET_SLO_VIOLATION_RATE = 0.6 * 0.05
SLO_EXCESS_TOLERANCE = 1.05  # a smaller penalty is preferred if its excess is within this factor of the lowest


def build_context(evidence_evaluator: QualityEvaluator, config: TrainingConfig) -> TrainingContext:
    """Fit the regions to all requests of `evidence_evaluator`, and the features and cost models to the timed ones."""
    evidence_matrix = evidence_evaluator.matrix
    evidence_fitting = config.create_fitting(evidence_matrix)
    failure_regions = find_failure_regions(evidence_matrix, evidence_fitting)
    evidence_regions = find_regions(evidence_fitting, evidence_evaluator)
    evidence_regions = split_by_failure(evidence_regions, failure_regions, FeatureBatch(evidence_fitting.features))
    timed_mask = ~np.isnan(evidence_fitting.costs[:, evidence_matrix.baseline])

    evaluator = evidence_evaluator.select_requests(timed_mask)
    matrix = evaluator.matrix
    regions = evidence_regions.select_requests(timed_mask)
    base_fitting = evidence_fitting if timed_mask.all() else config.create_fitting(matrix)
    if config.objective.limits_ms:
        violation_rates = config.objective.compute_slo_violation_rates(matrix)
        base_fitting = _add_slo_penalty(base_fitting, regions, violation_rates, config)

    derived_features = [fit_derived_feature(path, base_fitting, matrix) for path in config.derived_features]
    fitting = base_fitting
    if derived_features:
        derived_columns = {feature.name: feature.cross_fitted_values for feature in derived_features}
        fitting = replace(base_fitting, features=base_fitting.features.assign(**derived_columns))

    pending_fits = {
        trainer.name: trainer.start_cost_model_fit(fitting, config.hyperparameters.get_for_trainer(trainer.name))
        for trainer in select_cost_model_trainers(config.routers)
    }
    return TrainingContext(
        evaluator=evaluator,
        evidence=FittingEvidence(evidence_evaluator, evidence_regions, timed_mask),
        base_fitting=base_fitting,
        fitting=fitting,
        derived_features=derived_features,
        regions=regions,
        failure_regions=failure_regions,
        cost_models={name: finish_fit() for name, finish_fit in pending_fits.items()},
        rule=config.rule,
    )


def _add_slo_penalty(
    fitting: Fitting, regions: Regions, violation_rates: list[np.ndarray], config: TrainingConfig
) -> Fitting:
    """Return `fitting` with the smallest of `SLO_PENALTIES` that meets the latency limits, or comes closest."""
    hyperparameters = config.hyperparameters.get_for_trainer(PRIMARY_COST_TRAINER.name)
    ineligible_penalties = np.where(regions.eligible_mask, 0, np.inf)[regions.request_regions]
    trials = []
    for slo_penalty in SLO_PENALTIES:
        penalized_fitting = replace(fitting, costs=fitting.costs + slo_penalty * sum(violation_rates))
        model = PRIMARY_COST_TRAINER.fit_cost_model(penalized_fitting, hyperparameters)
        relative_costs = model.predict(penalized_fitting.x)[:, :-1]
        choices = (relative_costs + ineligible_penalties).argmin(axis=1)
        excess_rate = sum(
            max(gather_chosen(rates, choices).mean() - TARGET_SLO_VIOLATION_RATE, 0) for rates in violation_rates
        )
        trials.append((excess_rate, penalized_fitting))
        if not excess_rate:
            break
    max_excess_rate = SLO_EXCESS_TOLERANCE * min(excess_rate for excess_rate, _ in trials)
    return next(trial_fitting for excess_rate, trial_fitting in trials if excess_rate <= max_excess_rate)
