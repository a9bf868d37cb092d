"""LightGBM models of each mode's cost.

Most trees learn the typical relative cost under a Huber loss, which is robust to outliers. A few more, which split only
on significant evidence, then add the outliers' contribution to the mean.
"""

from typing import NamedTuple

import lightgbm
import numpy as np

from rrlab.learn.fitting import Fitting
from rrlab.learn.models.hyperparameters import GbmHyperparameters
from rrlab.learn.models.lightgbm_text import parse_trees
from rrlab.routers.gbm import GbmModel, GbmTree

SCALE_TREE_COUNT = 48
RESIDUAL_TREE_COUNT = 16
MIN_RESIDUAL_SPLIT_CHI_SQUARE = 14


class FittedBooster(NamedTuple):
    """A LightGBM booster in its text format, and its trees as router files store them."""

    model_text: str
    trees: list[GbmTree]


def fit_gbm(fitting: Fitting, hyperparameters: GbmHyperparameters) -> GbmModel:
    """Fit the boosters, and return them as a model that predicts without LightGBM."""
    return convert_boosters(fitting, fit_boosters(fitting, hyperparameters))


def build_inputs(bins: np.ndarray) -> np.ndarray:
    """Return the boosters' inputs: `bins`, and a constant column because LightGBM needs at least one."""
    return np.column_stack([bins, np.zeros(len(bins))]).astype(np.float32)


def fit_boosters(fitting: Fitting, hyperparameters: GbmHyperparameters) -> list[list[FittedBooster]]:
    """Return the boosters that sum to each output: each mode's relative cost, then the logarithm of the cost scale."""
    fitter = _BoosterFitter(fitting, hyperparameters)
    scale_booster = fitter.fit_scale()
    predicted_scales = np.exp(fitter.predict(scale_booster))
    huber_weights = predicted_scales**0.25 / (predicted_scales**0.25).mean()
    mean_weights = fitting.compute_mean_weights(predicted_scales)
    boosters = []
    for mode_index, relative_costs in enumerate(fitting.relative_costs.T):
        centered_costs = relative_costs - fitting.median_relative_costs[mode_index]
        huber_booster = fitter.fit_typical_cost(centered_costs, huber_weights, fitting.huber_deltas[mode_index])
        residuals = relative_costs - fitter.predict(huber_booster)
        boosters.append([huber_booster, fitter.fit_residual_mean(residuals, mean_weights)])
    return [*boosters, [scale_booster]]


def convert_boosters(fitting: Fitting, boosters: list[list[FittedBooster]]) -> GbmModel:
    """Convert the result of `fit_boosters` to the model that router files store."""
    trees_by_output = [[tree for booster in output for tree in booster.trees] for output in boosters]
    return GbmModel(fitting.binning.edges, trees_by_output)


class _BoosterFitter:
    """Fits the three kinds of booster to one `Fitting`. A target is NaN for the requests that it excludes."""

    def __init__(self, fitting: Fitting, hyperparameters: GbmHyperparameters) -> None:
        self._fitting = fitting
        self._hyperparameters = hyperparameters
        self._inputs = build_inputs(fitting.bins)

    def predict(self, booster: FittedBooster) -> np.ndarray:
        """Return the booster's raw scores on the fitting requests, as the converted model computes them."""
        return convert_boosters(self._fitting, [[booster]]).predict(self._fitting.x)[:, 0].astype(float)

    def fit_scale(self) -> FittedBooster:
        return self._train_booster(
            self._fitting.cost_scales,
            np.ones(len(self._inputs)),
            tree_count=SCALE_TREE_COUNT,
            min_leaf_size=20,
            overrides={"objective": "gamma", "num_leaves": 6, "learning_rate": 0.2},
        )

    def fit_typical_cost(self, targets: np.ndarray, weights: np.ndarray, huber_delta: float) -> FittedBooster:
        return self._train_booster(
            targets,
            weights,
            tree_count=self._hyperparameters.trees,
            min_leaf_size=self._hyperparameters.least_leaf,
            overrides={"objective": "huber", "alpha": huber_delta, "boost_from_average": False},
        )

    def fit_residual_mean(self, residuals: np.ndarray, weights: np.ndarray) -> FittedBooster:
        is_measured = ~np.isnan(residuals)
        measured_residuals = residuals[is_measured]
        measured_weights = weights[is_measured]
        weighted_mean = measured_residuals @ measured_weights / max(measured_weights.sum(), 1e-300)
        weighted_deviations = measured_weights * (measured_residuals - weighted_mean)
        noise_variance = (weighted_deviations**2).sum() / max(is_measured.sum(), 1)
        min_gain = MIN_RESIDUAL_SPLIT_CHI_SQUARE * noise_variance
        return self._train_booster(
            residuals,
            weights,
            tree_count=RESIDUAL_TREE_COUNT,
            min_leaf_size=100,
            overrides={"objective": "l2", "num_leaves": 4, "learning_rate": 0.3, "min_gain_to_split": min_gain},
        )

    def _train_booster(
        self,
        targets: np.ndarray,
        weights: np.ndarray,
        *,
        tree_count: int,
        min_leaf_size: int,
        overrides: dict[str, object],
    ) -> FittedBooster:
        rows = np.flatnonzero(~np.isnan(targets))
        if not len(rows):  # a mode that was never measured is never eligible, so its model is arbitrary
            rows = np.arange(1)
            targets = np.ones(1)
        parameters: dict[str, object] = {
            "num_leaves": self._hyperparameters.leaves,
            "learning_rate": self._hyperparameters.learning_rate,
            "min_data_in_leaf": max(1, min(min_leaf_size, len(rows) // 10)),
            "lambda_l2": min(self._hyperparameters.l2, len(rows) / 100),
            "min_data_in_bin": 1,
            "min_data_per_group": 5,
            "cat_smooth": 2,
            "max_cat_to_onehot": 12,
            "seed": self._fitting.seed,
            "deterministic": True,
            "force_col_wise": True,
            "num_threads": 1,  # gives the same trees on any machine
            "verbosity": -1,
        }
        categorical_features = np.flatnonzero(self._fitting.binning.categorical_mask).tolist()
        dataset = lightgbm.Dataset(
            self._inputs[rows], targets[rows], weight=weights[rows], categorical_feature=categorical_features
        )
        # Otherwise LightGBM would write the model as text, and parse it again.
        booster = lightgbm.train(parameters | overrides, dataset, tree_count, keep_training_booster=True)
        model_text = booster.model_to_string()
        return FittedBooster(model_text, parse_trees(model_text))
