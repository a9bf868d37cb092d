"""The inputs that all trainers share when they are fitted to one set of requests."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rrlab.learn.calibration.penalties import QualityPenalties
from rrlab.learn.calibration.regions import Regions
from rrlab.learn.derived_features import DerivedFeature
from rrlab.learn.failures import FailureRegion
from rrlab.learn.fitting import Fitting
from rrlab.quality.evaluator import QualityEvaluator
from rrlab.routers.cost_model import CostModel
from rrlab.routers.rule_table import RuleTable
from rrlab.traces.matrix import Matrix


@dataclass(frozen=True)
class FittingEvidence:
    """All fitting requests, timed or not. They estimate the lossy modes' risk."""

    evaluator: QualityEvaluator
    regions: Regions
    timed_mask: np.ndarray


@dataclass(frozen=True)
class TrainingContext:
    """The timed fitting requests, and the estimates that are computed from them once for all trainers.

    Attributes:
        evaluator: Their outcomes and quality evidence.
        evidence: The same for the untimed fitting requests as well.
        base_fitting: Their costs, and the features that the traces hold.
        fitting: `base_fitting` with the derived features added.
        derived_features: The features that plug-ins compute.
        regions: The partition of the feature space that quality penalties are stated on.
        failure_regions: Where a mode fails and another answers.
        cost_models: The models fitted to `fitting`, by trainer name. Their mean is the predicted cost.
        rule: The user's rule table, if there is one.
    """

    evaluator: QualityEvaluator
    evidence: FittingEvidence
    base_fitting: Fitting
    fitting: Fitting
    derived_features: list[DerivedFeature]
    regions: Regions
    failure_regions: list[FailureRegion]
    cost_models: dict[str, CostModel]
    rule: RuleTable | None

    @property
    def matrix(self) -> Matrix:
        return self.evaluator.matrix

    @property
    def modes(self) -> tuple[str, ...]:
        return self.fitting.modes

    def predict_costs(self, base_x: np.ndarray) -> np.ndarray:
        """Return the expected costs, requests x modes, for features in the encoding of `base_fitting`."""
        x = np.column_stack([base_x, *(feature.predict(base_x) for feature in self.derived_features)])
        outputs = np.mean([model.predict(x) for model in self.cost_models.values()], axis=0)
        relative_costs = outputs[:, :-1]
        log_scales = outputs[:, -1:].astype(float)
        return relative_costs * np.exp(log_scales)

    @cached_property
    def predicted_costs(self) -> np.ndarray:
        """Return the expected costs of the fitting requests."""
        return self.predict_costs(self.base_fitting.x)

    @cached_property
    def evidence_costs(self) -> np.ndarray:
        """Return the expected costs of the requests of `evidence`."""
        if self.evidence.timed_mask.all():
            return self.predicted_costs
        return self.predict_costs(self.base_fitting.encode(self.evidence.evaluator.matrix.features))

    @cached_property
    def imputed_costs(self) -> np.ndarray:
        """Return the measured costs, with gaps filled in by the predicted ratios between modes. For fitting only."""
        costs = self.base_fitting.costs
        is_measured = ~np.isnan(costs)
        predicted_totals = (self.predicted_costs * is_measured).sum(axis=1)
        scale_factors = np.nansum(costs, axis=1) / np.maximum(predicted_totals, 1e-9)
        return np.where(is_measured, costs, self.predicted_costs * scale_factors[:, None])

    def compute_penalized_costs(self, penalties: QualityPenalties) -> np.ndarray:
        """Return `imputed_costs` plus `penalties`, times the weights of the requests. Every value is finite."""
        return self.matrix.apply_weights(penalties.add_to_costs(self.imputed_costs, self.regions.request_regions))
