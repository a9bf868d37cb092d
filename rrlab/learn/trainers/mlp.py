"""The `mlp` router: an ensemble of small neural networks that predicts each mode's cost."""

from collections.abc import Callable

from rrlab.fork_server import preload_function
from rrlab.learn.fitting import Fitting
from rrlab.learn.models.hyperparameters import MlpHyperparameters
from rrlab.learn.trainers.base import CostModelTrainer
from rrlab.routers.cost_model import CostModel


class MlpTrainer(CostModelTrainer[MlpHyperparameters]):
    name = "mlp"
    hyperparameter_model = MlpHyperparameters
    search_space = {
        "width": (8, 64),
        "steps": (200, 2000),
        "learning_rate": (0.003, 0.05),
        "weight_decay": (0.03, 5.0),
    }
    teacher_names = (name,)

    def fit_cost_model(self, fitting: Fitting, hyperparameters: MlpHyperparameters) -> CostModel:
        return self.start_cost_model_fit(fitting, hyperparameters)()

    def start_cost_model_fit(self, fitting: Fitting, hyperparameters: MlpHyperparameters) -> Callable[[], CostModel]:
        from rrlab.learn.models.mlp import convert_ensemble, start_ensemble_fit

        finish_fit = start_ensemble_fit(fitting, hyperparameters)
        return lambda: convert_ensemble(finish_fit())

    def import_libraries(self) -> None:
        from rrlab.learn.models.mlp import TRAINING_FUNCTION_PATH

        preload_function(TRAINING_FUNCTION_PATH)
