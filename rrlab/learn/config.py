"""Everything, apart from the traces, that determines what is learned."""

from dataclasses import dataclass, field

import numpy as np

from rrlab.learn.fitting import Fitting
from rrlab.learn.hyperparameters import Hyperparameters
from rrlab.learn.objective import Objective
from rrlab.learn.trainers.registry import DEFAULT_ROUTER_NAMES, ROUTER_NAMES
from rrlab.quality.budget import QualityBudget
from rrlab.quality.evaluator import QualityEvaluator
from rrlab.routers.rule_table import RuleTable
from rrlab.traces.matrix import Matrix


@dataclass(frozen=True)
class TrainingConfig:
    """The settings of one training.

    Attributes:
        features: The trace columns that routers may read.
        lossless: The modes, other than the baseline, whose true quality loss is zero.
        routers: Names of built-in trainers and import paths of plug-ins. The table is always trained as well.
        derived_features: Import paths of feature plug-ins.
        rule: The user's rule table.
        rule_untestable: Whether `rule` was fitted on these traces, so that they cannot certify it.
        rule_saw_requests: Whether `rule` was fitted or chosen on these requests, with or without a certificate.
        objective: The cost to minimize.
        budget: The quality loss to stay within.
        hyperparameters: The built-in trainers' settings.
        memory_mb: The memory available to all the modes that a router uses; None for no limit.
        allow_unproven: Whether the table may be an uncertified candidate.
        seed: The seed of every split and model.
    """

    features: tuple[str, ...]
    lossless: tuple[str, ...] = ()
    routers: tuple[str, ...] = DEFAULT_ROUTER_NAMES
    derived_features: tuple[str, ...] = ()
    rule: RuleTable | None = None
    rule_untestable: bool = False
    rule_saw_requests: bool = False
    objective: Objective = field(default_factory=Objective)
    budget: QualityBudget = field(default_factory=QualityBudget)
    hyperparameters: Hyperparameters = field(default_factory=Hyperparameters)
    memory_mb: float | None = None
    allow_unproven: bool = False
    seed: int = 0

    @property
    def has_user_plugins(self) -> bool:
        """Return whether training calls a function from outside this package."""
        names = (*self.routers, *self.derived_features)
        return not all(name in ROUTER_NAMES or name.startswith("rrlab.") for name in names)

    def create_evaluator(self, matrix: Matrix) -> QualityEvaluator:
        """Return the quality evaluator of `matrix`, with the baseline and the `lossless` modes as the safe ones."""
        safe_modes = [matrix.modes[matrix.baseline], *self.lossless]
        return QualityEvaluator(matrix, np.isin(matrix.modes, safe_modes), self.budget)

    def create_fitting(self, matrix: Matrix) -> Fitting:
        """Return the `features` of `matrix`, with its costs under `objective`."""
        features = matrix.features[list(self.features)]
        return Fitting(features, self.objective.compute_costs(matrix), matrix.modes, matrix.groups, self.seed)
