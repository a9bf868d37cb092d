"""The interface that every trainer implements, whether it is built in or wraps a plug-in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from rrlab.learn.calibration.penalties import QualityPenalties
from rrlab.learn.context import TrainingContext
from rrlab.learn.fitting import Fitting
from rrlab.routers.base import Router
from rrlab.routers.cost_model import CostModel, CostModelRouter
from rrlab.routers.rule_table import Rule, RuleTable

type RouterFactory = Callable[[QualityPenalties], Router]


class Trainer[SettingsT = Any](ABC):
    """A way to learn routers. Calibration fits it once, then requests one router per set of quality penalties.

    One instance serves every training, so it must keep fitted state in the factory that `fit` returns. Its module must
    import LightGBM, PyTorch or scikit-learn only inside methods, because commands that train nothing read the registry.

    Attributes:
        name: The name of the policy, of its router file and of its section in the params file.
        hyperparameter_model: The `Settings` class of that section, with a default for every field; None if it has none.
        search_space: The range, on a logarithmic scale, in which `rrlab tune` searches each hyperparameter. Integer
            bounds give integer values.
        teacher_names: The optional cost models that must be fitted when this trainer is tuned.
        reads_derived_features: Whether its routers read the features of `context.fitting`, rather than only those of
            `context.base_fitting`.
    """

    name: str
    hyperparameter_model: type[SettingsT] | None = None
    search_space: Mapping[str, tuple[float, float]] = {}
    teacher_names: tuple[str, ...] = ()
    reads_derived_features: bool = True

    @abstractmethod
    def fit(self, context: TrainingContext, hyperparameters: SettingsT) -> RouterFactory:
        """Do the work that is independent of the penalties, and return a function that builds a router for any.

        The router should choose the mode with the lowest expected cost plus penalty.
        """


class CostModelTrainer[SettingsT = Any](Trainer[SettingsT]):
    """A trainer whose router is a cost model. The model also contributes to `TrainingContext.predicted_costs`."""

    @abstractmethod
    def fit_cost_model(self, fitting: Fitting, hyperparameters: SettingsT) -> CostModel:
        """Fit the model. It is called while the context is built, which stores the result under `name`."""

    def import_libraries(self) -> None:
        """Import what a fit needs, so that a process that is forked before the first fit does not import it again."""

    def start_cost_model_fit(self, fitting: Fitting, hyperparameters: SettingsT) -> Callable[[], CostModel]:
        """Return a function that gives the result of `fit_cost_model`. Override it to fit in the background."""
        return partial(self.fit_cost_model, fitting, hyperparameters)

    def fit(self, context: TrainingContext, hyperparameters: SettingsT) -> RouterFactory:
        model = context.cost_models[self.name]

        def build_router(penalties: QualityPenalties) -> Router:
            penalty_rows, row_indices = np.unique(penalties.values, axis=0, return_inverse=True)
            # The region table names a row of `penalty_rows` where an ordinary table names a mode.
            rules = [
                Rule(conditions, str(row_index))
                for conditions, row_index in zip(context.regions.conditions, row_indices, strict=True)
            ]
            region_table = RuleTable(rules[:-1], rules[-1].mode)
            return CostModelRouter(model, context.fitting.encoding, context.modes, region_table, penalty_rows)

        return build_router
