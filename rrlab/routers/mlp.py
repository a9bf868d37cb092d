"""Store an ensemble of small multi-layer perceptrons as plain data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from rrlab.routers import kernels
from rrlab.routers.cost_model import CostModelRouter, parse_cost_model_router
from rrlab.routers.feature_batch import Encoding

_INPUT_PARAMETER_COUNT = 6


def compute_input_offsets(encoding: Encoding) -> np.ndarray:
    """Return each feature's first row in `MlpModel.first`, followed by the row of the bias.

    A feature has one row for a missing value, and then one per label, or one if it is numeric.
    """
    row_counts = []
    for name in encoding.names:
        value_row_count = len(encoding.labels[name]) if name in encoding.labels else 1
        row_counts.append(1 + value_row_count)
    return np.cumsum([0, *row_counts])


@dataclass(frozen=True)
class MlpModel:
    """Implement `CostModel` with an ensemble of two-layer networks. The field names are keys of the router file.

    Attributes:
        inputs: One row per feature: its offset in `first`, then the scaling parameters unit, low, high, center and
            spread, which are all 0 for a categorical feature.
        first: (inputs + bias) x (members * width hidden units, then one skip connection per output).
        second: members x (one row of weights per unit, then the biases) x width.
        last: outputs x (members * width).
    """

    inputs: np.ndarray
    first: np.ndarray
    second: np.ndarray
    last: np.ndarray

    @property
    def kernel(self) -> Any:
        return kernels.choose_mlp_mode

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.inputs, self.first, self.second, self.last

    def predict(self, x: np.ndarray) -> np.ndarray:
        outputs = np.empty((len(x), len(self.last)), np.float32)
        kernels.predict_mlp_batch(*self.arrays, np.ascontiguousarray(x), outputs)
        return outputs

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": "mlp",
            "inputs": self.inputs.tolist(),
            "first": self.first.tolist(),
            "second": self.second.tolist(),
            "last": self.last.tolist(),
        }


class _StoredMlp(BaseModel):
    inputs: list[list[float]]
    first: list[list[float]]
    second: list[list[list[float]]] = Field(min_length=1)
    last: list[list[float]]


def parse_mlp_router(data: dict[str, Any], source: str) -> CostModelRouter:
    """Parse a router file of the kind "mlp"; see `parse_cost_model_router`."""
    return parse_cost_model_router(data, source, _parse_model)


def _parse_model(data: object, encoding: Encoding, output_count: int) -> MlpModel:
    stored = _StoredMlp.model_validate(data)
    member_count = len(stored.second)
    width = max(len(stored.second[0]) - 1, 0)
    unit_count = member_count * width
    if unit_count + output_count > kernels.MAX_STACK_ELEMENTS:
        raise ValueError(f"more than {kernels.MAX_STACK_ELEMENTS:,} hidden units")

    offsets = compute_input_offsets(encoding)
    model = MlpModel(
        inputs=_parse_array("inputs", stored.inputs, (len(encoding.names), _INPUT_PARAMETER_COUNT), np.float64),
        first=_parse_array("first", stored.first, (int(offsets[-1]) + 1, unit_count + output_count), np.float32),
        second=_parse_array("second", stored.second, (member_count, width + 1, width), np.float32),
        last=_parse_array("last", stored.last, (output_count, unit_count), np.float32),
    )
    categorical_mask = [name in encoding.labels for name in encoding.names]
    has_expected_offsets = np.array_equal(model.inputs[:, 0], offsets[:-1])
    has_expected_types = np.array_equal(model.inputs[:, 1] == 0, categorical_mask)
    if not has_expected_offsets or not has_expected_types:
        raise ValueError("`inputs` does not match `features` and `labels`")
    return model


def _parse_array(key: str, values: list[Any], expected_shape: tuple[int, ...], dtype: type) -> np.ndarray:
    if not _has_shape(values, expected_shape):
        raise ValueError(f"`{key}` must have the shape {expected_shape} for these features and modes")
    array: np.ndarray = np.array(values, dtype).reshape(expected_shape)  # an empty list has only one dimension
    if not np.isfinite(array).all():
        raise ValueError(f"`{key}` must contain only finite numbers")
    return array


def _has_shape(values: list[Any], shape: tuple[int, ...]) -> bool:
    if len(values) != shape[0]:
        return False
    return len(shape) == 1 or all(_has_shape(row, shape[1:]) for row in values)
