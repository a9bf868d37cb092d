"""The signatures of plug-ins, and the helpers that trainer plug-ins and feature plug-ins share."""

from collections.abc import Callable, Mapping

import numpy as np

from rrlab.errors import InputError
from rrlab.learn.fitting import Fitting
from rrlab.routers.feature_batch import Encoding
from rrlab.traces.matrix import Matrix

type Predictor = Callable[[np.ndarray], np.ndarray]  # takes features in the encoding of `Fitting.x`
type TrainerPlugin = Callable[[Fitting], Predictor]  # its predictor returns expected costs, requests x modes
type FeaturePlugin = Callable[[Fitting, Matrix], Predictor]  # its predictor returns one number per request


def add_output_validation(predictor: Predictor, import_path: str, row_shape: tuple[int, ...] = ()) -> Predictor:
    """Wrap `predictor` so that it raises `InputError` unless it returns finite numbers of `row_shape` per request."""

    def predict(x: np.ndarray) -> np.ndarray:
        values = np.asarray(predictor(x), float)
        expected_shape = (len(x), *row_shape)
        if values.shape != expected_shape:
            problem = f"shape {values.shape}"
        elif not np.isfinite(values).all():
            problem = "NaN or infinity"
        else:
            return values
        raise InputError(
            f"{import_path}: its predictor must return finite numbers of shape {expected_shape}, got {problem}"
        )

    return predict


def create_row_encoder(encoding: Encoding) -> Callable[[Mapping[str, object]], np.ndarray]:
    """Return a function that encodes one request's features as an array of one row, without a DataFrame."""
    label_indices: dict[str, dict[object, int]] = {
        name: {label: index for index, label in enumerate(labels)} for name, labels in encoding.labels.items()
    }

    def encode_row(features: Mapping[str, object]) -> np.ndarray:
        row = [
            label_indices[name].get(features.get(name, "")) if name in label_indices else features.get(name)
            for name in encoding.names
        ]
        return np.array([row], float)

    return encode_row
