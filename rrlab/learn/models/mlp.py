"""A small PyTorch ensemble that predicts every mode's cost.

The hidden layers learn the typical relative cost under a Huber loss, which is robust to outliers. A ridge regression
on the inputs then adds the outliers' contribution to the mean, as far as the data support it.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rrlab.fork_server import start_call
from rrlab.learn.fitting import Fitting
from rrlab.learn.models.hyperparameters import MlpHyperparameters
from rrlab.learn.models.mlp_arrays import Members, Targets
from rrlab.routers.kernels import standardize_in_place
from rrlab.routers.mlp import MlpModel, compute_input_offsets

SCALING_PARAMETER_COUNT = 6
TRAINING_FUNCTION_PATH = "rrlab.learn.models.mlp_training:train_members"  # Importing its module imports PyTorch.


class FittedEnsemble(NamedTuple):
    """The input scaling, the networks, and the linear term that is added to their mean."""

    scaling: np.ndarray
    members: Members
    linear_weights: np.ndarray  # inputs x outputs, with the intercepts in an extra last row


def start_ensemble_fit(fitting: Fitting, hyperparameters: MlpHyperparameters) -> Callable[[], FittedEnsemble]:
    """Start to train the networks, and return a function that waits for them and fits the linear term."""
    scaling = compute_input_scaling(fitting)
    inputs = build_design_matrix(scaling, fitting.x, compute_input_offsets(fitting.encoding)[-1])
    arrays = (fitting.relative_costs, fitting.cost_scales, fitting.huber_deltas, fitting.median_relative_costs)
    targets = Targets(*(np.ascontiguousarray(values, np.float32) for values in arrays))
    wait_for_members = start_call(TRAINING_FUNCTION_PATH, inputs, targets, hyperparameters, fitting.seed)

    def finish_fit() -> FittedEnsemble:
        members, outputs = wait_for_members()
        return FittedEnsemble(scaling, members, _fit_linear_term(fitting, inputs.astype(float), outputs.astype(float)))

    return finish_fit


def compute_input_scaling(fitting: Fitting) -> np.ndarray:
    """Return `MlpModel.inputs`: per feature, its input offset and then its scaling parameters, 0 if categorical."""
    scaling = np.zeros((len(fitting.encoding.names), SCALING_PARAMETER_COUNT))
    scaling[:, 0] = compute_input_offsets(fitting.encoding)[:-1]
    for feature_index in np.flatnonzero(~fitting.binning.categorical_mask):
        scaling[feature_index, 1:] = _compute_numeric_scaling(fitting.x[:, feature_index])
    return scaling


def _compute_numeric_scaling(values: np.ndarray) -> tuple[float, float, float, float, float]:
    """Return the unit, minimum and maximum of `values`, and the mean and standard deviation of their logarithms."""
    values = values[~np.isnan(values)]
    if not len(values):
        values = np.zeros(1)
    shifted_values = values - values.min()
    positive_values = shifted_values[shifted_values > 0]
    unit = float(np.quantile(positive_values, 0.25)) if len(positive_values) else 1.0
    log_values = np.log1p(shifted_values / unit)
    return unit, values.min(), values.max(), log_values.mean(), log_values.std() or 1.0


def build_design_matrix(scaling: np.ndarray, x: np.ndarray, column_count: int) -> np.ndarray:
    """Return the network's inputs for the encoded features `x`.

    Each feature has a flag for a missing value, followed by its standardized number or its one-hot label.
    """
    inputs = np.zeros((len(x), column_count), np.float32)
    for scaling_parameters, values in zip(scaling, x.T, strict=True):
        offset = int(scaling_parameters[0])
        is_numeric = scaling_parameters[1] != 0
        is_missing = np.isnan(values)
        inputs[is_missing, offset] = 1
        present_values = values[~is_missing]
        if is_numeric:
            standardize_in_place(present_values, scaling_parameters)
            inputs[~is_missing, offset + 1] = present_values
        else:
            inputs[~is_missing, offset + 1 + present_values.astype(int)] = 1
    return inputs


def _fit_linear_term(fitting: Fitting, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Return `FittedEnsemble.linear_weights`, fitted to the residuals of the members' mean `outputs`."""
    from sklearn.linear_model import RidgeCV  # The first import overlaps with the training.

    linear_weights = np.zeros((inputs.shape[1] + 1, outputs.shape[1]), np.float32)
    weights = fitting.compute_mean_weights(np.exp(outputs[:, -1]))
    residuals = fitting.relative_costs - outputs[:, :-1]
    modes_by_coverage: dict[bytes, list[int]] = defaultdict(list)
    for mode_index, is_unmeasured in enumerate(np.isnan(residuals).T):
        modes_by_coverage[is_unmeasured.tobytes()].append(mode_index)
    for modes in modes_by_coverage.values():  # Modes with the same requests share one matrix decomposition.
        is_measured = ~np.isnan(residuals[:, modes[0]])
        if is_measured.sum() > 1 and inputs.shape[1]:
            ridge = RidgeCV(np.logspace(1, 6, 11), alpha_per_target=True)
            ridge.fit(inputs[is_measured], residuals[:, modes][is_measured], weights[is_measured])
            linear_weights[:-1, modes] = ridge.coef_.reshape(len(modes), -1).T
            linear_weights[-1, modes] = ridge.intercept_
    return linear_weights


def convert_ensemble(ensemble: FittedEnsemble) -> MlpModel:
    """Convert `ensemble` to the model that router files store, which predicts without PyTorch."""
    first_weights, second_weights, last_weights = ensemble.members.weights
    first_biases, second_biases, last_biases = ensemble.members.biases
    linear_weights = ensemble.linear_weights.copy()
    linear_weights[-1] += last_biases.mean(axis=0)[0]
    first_layer = np.hstack([*np.concatenate([first_weights, first_biases], axis=1), linear_weights])
    second_layer = np.concatenate([second_weights.transpose(0, 2, 1), second_biases], axis=1)
    last_layer = np.vstack(list(last_weights)).T / np.float32(len(last_weights))
    layers = map(np.ascontiguousarray, (first_layer, second_layer, last_layer))
    return MlpModel(ensemble.scaling, *layers)
