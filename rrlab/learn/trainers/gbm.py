"""The `gbm` router: gradient-boosted trees that predict each mode's cost."""

from importlib import import_module

from rrlab.learn.fitting import Fitting
from rrlab.learn.models.hyperparameters import GbmHyperparameters
from rrlab.learn.trainers.base import CostModelTrainer
from rrlab.routers.cost_model import CostModel


class GbmTrainer(CostModelTrainer[GbmHyperparameters]):
    name = "gbm"
    hyperparameter_model = GbmHyperparameters
    search_space = {
        "trees": (16, 256),
        "leaves": (2, 16),
        "learning_rate": (0.03, 0.4),
        "least_leaf": (5, 200),
        "l2": (0.1, 100.0),
    }

    def fit_cost_model(self, fitting: Fitting, hyperparameters: GbmHyperparameters) -> CostModel:
        from rrlab.learn.models.gbm import fit_gbm

        return fit_gbm(fitting, hyperparameters)

    def import_libraries(self) -> None:
        import_module("rrlab.learn.models.gbm")
