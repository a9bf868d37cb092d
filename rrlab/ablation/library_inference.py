"""Route through the training libraries' own predict functions, to measure the time that compilation saves."""

from collections.abc import Callable

import lightgbm
import numpy as np
import torch

from rrlab.learn.fitting import Fitting
from rrlab.learn.hyperparameters import Hyperparameters
from rrlab.learn.models.gbm import build_inputs, fit_boosters
from rrlab.learn.models.mlp import build_design_matrix, start_ensemble_fit
from rrlab.learn.models.mlp_training import Ensemble
from rrlab.learn.plugins import create_row_encoder
from rrlab.learn.trainers.classifiers import build_requestrouter_tree, encode_one_hot, fit_classifier
from rrlab.routers.mlp import compute_input_offsets


def build_library_routes(fitting: Fitting, hyperparameters: Hyperparameters) -> dict[str, Callable[..., str]]:
    """Fit a tree, a GBM and an MLP, and return for each a function from feature keywords to a mode name.

    The functions predict on NumPy rows, without a DataFrame. The tree is scikit-learn's, at RequestRouter's depth.
    """
    modes = fitting.modes
    encode_row = create_row_encoder(fitting.encoding)
    tree = fit_classifier(fitting, build_requestrouter_tree(fitting.seed))
    # The last output of the GBM and of the MLP is the scale of all costs, which does not affect the choice.
    fitted_by_mode = fit_boosters(fitting, hyperparameters.get_for_trainer("gbm"))[:-1]
    boosters_by_mode = [
        [lightgbm.Booster(model_str=fitted.model_text) for fitted in mode_boosters] for mode_boosters in fitted_by_mode
    ]
    fitted_mlp = start_ensemble_fit(fitting, hyperparameters.get_for_trainer("mlp"))()
    ensemble = Ensemble(fitted_mlp.members)
    linear_weights = torch.from_numpy(fitted_mlp.linear_weights)
    column_count = compute_input_offsets(fitting.encoding)[-1]

    def route_with_tree(**features: object) -> str:
        return modes[tree.predict(encode_one_hot(fitting, encode_row(features)))[0]]

    def route_with_gbm(**features: object) -> str:
        row = build_inputs(fitting.binning.assign_bins(encode_row(features)))
        costs = [sum(booster.predict(row, num_threads=1)[0] for booster in boosters) for boosters in boosters_by_mode]
        return modes[np.argmin(costs)]

    def route_with_mlp(**features: object) -> str:
        with torch.inference_mode():
            inputs = torch.from_numpy(build_design_matrix(fitted_mlp.scaling, encode_row(features), column_count))
            outputs = ensemble(inputs) + torch.addmm(linear_weights[-1], inputs, linear_weights[:-1])
            return modes[outputs[0, :-1].argmin()]

    return {"tree": route_with_tree, "gbm": route_with_gbm, "mlp": route_with_mlp}
