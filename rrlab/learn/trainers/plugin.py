"""The adapter from a user's trainer function to the `Trainer` interface."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np

from rrlab.config.plugins import import_function
from rrlab.errors import InputError
from rrlab.learn.calibration.penalties import QualityPenalties
from rrlab.learn.context import TrainingContext
from rrlab.learn.plugins import Predictor, TrainerPlugin, add_output_validation, create_row_encoder
from rrlab.learn.trainers.base import RouterFactory, Trainer
from rrlab.routers.base import FeatureColumns, Router
from rrlab.routers.codegen import assign_variable_names, compile_route_source, generate_route_source
from rrlab.routers.feature_batch import Encoding, FeatureBatch


class PluginTrainer(Trainer[None]):
    """Trains with the function at `import_path`, which has the form `module:function`."""

    def __init__(self, import_path: str) -> None:
        self.name = import_path

    def fit(self, context: TrainingContext, hyperparameters: None) -> RouterFactory:
        plugin: TrainerPlugin = import_function(self.name)
        predict_costs = add_output_validation(plugin(context.fitting), self.name, (len(context.modes),))
        return partial(PluginRouter, predict_costs, context.fitting.encoding, context.modes)


@dataclass
class PluginRouter(Router):
    """Chooses the mode with the lowest predicted cost plus penalty. It holds code, so it has no router file."""

    predict_costs: Predictor
    encoding: Encoding
    mode_names: tuple[str, ...]
    penalties: QualityPenalties
    about: dict[str, Any] = field(default_factory=dict)

    @property
    def modes(self) -> tuple[str, ...]:
        return self.mode_names

    @property
    def features(self) -> tuple[str, ...]:
        return self.encoding.names

    def compile_route(self) -> Callable[..., str]:
        regions = self.penalties.regions
        index_expressions = [str(index) for index in range(len(regions))]
        source = generate_route_source(regions.conditions, index_expressions, assign_variable_names(self.features))
        locate_region = cast(Callable[..., int], compile_route_source(source))
        encode_row = create_row_encoder(self.encoding)

        def route(**features: object) -> str:
            costs = self.predict_costs(encode_row(features))[0]
            return self.modes[(costs + self.penalties.values[locate_region(**features)]).argmin()]

        return route

    def choose_mode_indices(self, columns: FeatureColumns) -> np.ndarray:
        batch = FeatureBatch(columns)
        region_indices = self.penalties.regions.locate_requests(batch)
        costs = self.predict_costs(self.encoding.encode(batch))
        return (costs + self.penalties.values[region_indices]).argmin(axis=1)

    def to_dict(self) -> dict[str, Any]:
        raise InputError(
            "a plug-in's router holds code, so it cannot be saved: router files hold only data. "
            "Save the router of a built-in trainer instead."
        )
