"""Features that plug-ins compute from the other features."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rrlab.config.plugins import import_function
from rrlab.learn.fitting import Fitting
from rrlab.learn.plugins import FeaturePlugin, Predictor, add_output_validation, create_row_encoder
from rrlab.routers.base import FeatureColumns, Router
from rrlab.routers.feature_batch import Encoding, FeatureBatch
from rrlab.stats.splits import assign_folds
from rrlab.traces.matrix import Matrix

FEATURE_FOLD_COUNT = 4


@dataclass(frozen=True)
class DerivedFeature:
    """A fitted feature plug-in."""

    name: str  # the name of the plug-in's function
    predict: Predictor
    cross_fitted_values: np.ndarray  # per fitting request, from a predictor that was fitted without its group


def fit_derived_feature(import_path: str, fitting: Fitting, matrix: Matrix) -> DerivedFeature:
    """Fit the feature plug-in at `import_path` to `fitting`, whose outcomes `matrix` holds."""
    plugin: FeaturePlugin = import_function(import_path)
    cross_fitted_values = np.empty(len(matrix))
    folds = assign_folds(fitting.groups, matrix.tasks, FEATURE_FOLD_COUNT, fitting.seed)
    for fold in np.unique(folds):
        is_held_out = folds == fold
        is_fitted = ~is_held_out
        fold_fitting = replace(
            fitting,
            features=fitting.features[is_fitted],
            costs=fitting.costs[is_fitted],
            groups=fitting.groups[is_fitted],
        )
        fold_predictor = add_output_validation(plugin(fold_fitting, matrix.select_requests(is_fitted)), import_path)
        cross_fitted_values[is_held_out] = fold_predictor(fold_fitting.encode(fitting.features[is_held_out]))
    predictor = add_output_validation(plugin(fitting, matrix), import_path)
    _, _, function_name = import_path.rpartition(":")
    return DerivedFeature(function_name, predictor, cross_fitted_values)


@dataclass
class DerivedFeatureRouter(Router):
    """Computes the derived features, then calls `router`. Its file is `router`'s, which expects them as input."""

    router: Router
    encoding: Encoding  # of the features that the plug-ins read
    derived_features: list[DerivedFeature]
    about: dict[str, Any] = field(default_factory=dict)

    @property
    def modes(self) -> tuple[str, ...]:
        return self.router.modes

    @property
    def features(self) -> tuple[str, ...]:
        return self.encoding.names

    def compile_route(self) -> Callable[..., str]:
        encode_row = create_row_encoder(self.encoding)
        route_with_derived = self.router.route

        def route(**features: object) -> str:
            row = encode_row(features)
            derived_values = {feature.name: feature.predict(row)[0] for feature in self.derived_features}
            return route_with_derived(**features, **derived_values)

        return route

    def choose_mode_indices(self, columns: FeatureColumns) -> np.ndarray:
        x = self.encoding.encode(FeatureBatch(columns))
        derived_columns = {feature.name: feature.predict(x) for feature in self.derived_features}
        return self.router.choose_mode_indices({**columns, **derived_columns})

    def to_dict(self) -> dict[str, Any]:
        return self.router.to_dict()
