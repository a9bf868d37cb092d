"""A feature plug-in: the output length, predicted before generation."""

from dataclasses import replace

import numpy as np

from rrlab.errors import InputError
from rrlab.learn.fitting import Fitting
from rrlab.learn.models.gbm import fit_gbm
from rrlab.learn.models.hyperparameters import GbmHyperparameters
from rrlab.learn.plugins import Predictor
from rrlab.traces.matrix import Matrix


def predicted_output_tokens(fitting: Fitting, matrix: Matrix) -> Predictor:
    """Fit a predictor of the mean length of the baseline's output, given the other features.

    Router files store the name of this function as the name of the feature.

    Raises:
        InputError: `matrix` has no `output_tokens` for the baseline.
    """
    output_tokens = matrix.output_tokens[:, matrix.baseline]
    is_measured = ~np.isnan(output_tokens)
    if not is_measured.any():
        raise InputError(
            f"{matrix.source}: the feature predicted_output_tokens needs the baseline's output_tokens, which is not "
            "measured. Add that column to the traces, or remove the feature."
        )
    # With the length as the only cost, the model's last output is its logarithm. Adding 1 admits empty outputs.
    lengths = np.where(is_measured, output_tokens, np.nanmean(output_tokens))[:, None] + 1
    model = fit_gbm(replace(fitting, costs=lengths), GbmHyperparameters(trees=1))

    def predict(x: np.ndarray) -> np.ndarray:
        log_lengths = model.predict(x)[:, -1].astype(float)
        return np.exp(log_lengths).round() - 1

    return predict
