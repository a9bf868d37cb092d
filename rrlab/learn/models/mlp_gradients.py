"""The gradients of the MLP's loss, and its optimizer.

At this size, autograd and `torch.optim` take longer than the matrix products. The operations here are theirs in the
same order, so the weights are bit-identical.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numba import njit

from rrlab.learn.models.mlp_arrays import Targets

SCALE_LOSS_WEIGHT = 0.05


def compute_output_gradients(outputs: np.ndarray, rows: np.ndarray, targets: Targets) -> torch.Tensor:
    """Return the gradient of the loss on the requests `rows`, with respect to the members' `outputs`.

    The loss is the Huber loss of the relative costs, weighted by the fourth root of the predicted scale, plus
    `SCALE_LOSS_WEIGHT` times the gamma deviance of the scale. The weights count as constants.
    """
    log_scales = outputs[..., -1]
    weights = torch.from_numpy(0.25 * log_scales).exp_()
    gradients = np.empty_like(outputs)
    _write_output_gradients(
        outputs,
        rows,
        weights.numpy(),
        weights.mean().item(),
        torch.from_numpy(-log_scales).exp_().numpy(),
        targets.relative_costs,
        targets.cost_scales,
        targets.huber_deltas,
        gradients,
    )
    return torch.from_numpy(gradients)


@njit(cache=True, error_model="numpy")
def _write_output_gradients(
    outputs: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    mean_weight: float,
    inverse_scales: np.ndarray,
    relative_costs: np.ndarray,
    cost_scales: np.ndarray,
    huber_deltas: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """Fill `gradients`. An error e, clipped to c, has the loss c * (2e - c). Simplifying would change the rounding."""
    zero = np.float32(0)
    two = np.float32(2)
    huber_gradient = np.float32(1) / np.float32(mean_weight) / np.float32(rows.size)
    deviance_gradient = np.float32(SCALE_LOSS_WEIGHT) / np.float32(rows.size)
    for member in range(rows.shape[0]):
        for index in range(rows.shape[1]):
            row = rows[member, index]
            request_gradient = huber_gradient * weights[member, index]
            for mode in range(len(huber_deltas)):
                difference = outputs[member, index, mode] - relative_costs[row, mode]
                error = abs(difference)
                clipped_error = min(error, huber_deltas[mode])
                factor_gradient = request_gradient * clipped_error
                clipped_gradient = request_gradient * (two * error - clipped_error) - factor_gradient
                gradient = two * factor_gradient + (clipped_gradient if error <= huber_deltas[mode] else zero)
                gradients[member, index, mode] = np.sign(difference) * gradient if error > 0 else zero  # 0 for NaN
            scale_gradient = deviance_gradient * cost_scales[row] * inverse_scales[member, index]
            gradients[member, index, -1] = deviance_gradient - scale_gradient


def compute_activations(
    inputs: torch.Tensor, weights: Sequence[torch.Tensor], biases: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Return `inputs`, each hidden layer and the outputs, all as members x requests x units."""
    first_hidden = torch.baddbmm(biases[0], inputs, weights[0]).relu_()
    second_hidden = torch.baddbmm(biases[1], first_hidden, weights[1]).relu_()
    return [inputs, first_hidden, second_hidden, torch.baddbmm(biases[2], second_hidden, weights[2])]


def backpropagate_gradients(
    output_gradients: torch.Tensor, activations: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return the gradients of each layer's weights and of its biases, given the result of `compute_activations`."""
    weight_gradients = []
    bias_gradients = []
    gradients = output_gradients
    for layer in reversed(range(len(weights))):
        weight_gradients.append(activations[layer].mT.bmm(gradients))
        bias_gradients.append(gradients.sum(dim=1, keepdim=True))
        if layer:
            gradients = torch.ops.aten.threshold_backward(gradients.bmm(weights[layer].mT), activations[layer], 0)
    return weight_gradients[::-1], bias_gradients[::-1]


class AdamW:
    """PyTorch's AdamW update at its defaults. Creating a `torch.optim.AdamW` would import torch's whole compiler."""

    def __init__(self, parameters: list[torch.Tensor], weight_decay: float) -> None:
        self._parameters = parameters
        self._weight_decay = weight_decay
        self._first_moments = [torch.zeros_like(parameter) for parameter in parameters]
        self._second_moments = [torch.zeros_like(parameter) for parameter in parameters]
        self._step_count = np.zeros((), np.float32)
        self._step_tensors = [torch.from_numpy(self._step_count)] * len(parameters)

    def apply_gradients(self, gradients: list[torch.Tensor], learning_rate: float) -> None:
        self._step_count += 1
        torch._fused_adamw_(
            self._parameters,
            gradients,
            self._first_moments,
            self._second_moments,
            [],
            self._step_tensors,
            lr=learning_rate,
            beta1=0.9,
            beta2=0.999,
            weight_decay=self._weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
