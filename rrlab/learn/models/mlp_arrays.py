"""The inputs and the result of the MLP's training, as NumPy arrays. It may run in another process."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Targets:
    """The arrays of a `Fitting` that the training reads, as float32."""

    relative_costs: np.ndarray  # NaN where unmeasured
    cost_scales: np.ndarray
    huber_deltas: np.ndarray
    median_relative_costs: np.ndarray


@dataclass(frozen=True)
class Members:
    """Independent networks with two hidden layers. Each list has one array for each layer."""

    weights: list[np.ndarray]  # members x inputs x outputs
    biases: list[np.ndarray]  # members x 1 x outputs
