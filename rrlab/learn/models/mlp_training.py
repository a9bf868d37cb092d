"""Train the MLP's networks with PyTorch, all in one batch. The fork server imports this module, but not pandas."""

import math

import numpy as np
import torch

from rrlab.learn.models.hyperparameters import MlpHyperparameters
from rrlab.learn.models.mlp_arrays import Members, Targets
from rrlab.learn.models.mlp_gradients import (
    AdamW,
    backpropagate_gradients,
    compute_activations,
    compute_output_gradients,
)

BATCH_SIZE = 256
WARMUP_STEPS = 30
FULL_DECAY_REQUEST_COUNT = 2000  # with more requests than this, the weight decay is reduced


class Ensemble(torch.nn.Module):
    """Predicts the mean of the outputs of `members`. Its parameters share their memory."""

    def __init__(self, members: Members) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(map(torch.from_numpy, members.weights))
        self.biases = torch.nn.ParameterList(map(torch.from_numpy, members.biases))
        self.requires_grad_(False)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        member_inputs = inputs.expand(len(self.weights[0]), -1, -1)
        return compute_activations(member_inputs, [*self.weights], [*self.biases])[-1].mean(dim=0)


def train_members(
    inputs: np.ndarray, targets: Targets, hyperparameters: MlpHyperparameters, seed: int
) -> tuple[Members, np.ndarray]:
    """Return the networks that are trained on the design matrix `inputs`, and their mean outputs for it."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # faster at this size, and gives the same sums on any number of cores
    try:
        generator = torch.Generator().manual_seed(seed)
        members = _create_members(inputs, targets, hyperparameters, generator)
        ensemble = Ensemble(members)
        _run_steps(ensemble, inputs, targets, hyperparameters, generator)
        return members, ensemble(torch.from_numpy(inputs)).numpy()
    finally:
        torch.set_num_threads(thread_count)


def warm_up_training() -> None:
    """Train for one step, which loads the kernels of PyTorch and numba."""
    cells = np.ones((2, 2), np.float32)
    train_members(cells, Targets(cells, cells[0], cells[0], cells[0]), MlpHyperparameters(steps=1), seed=0)


def _create_members(
    inputs: np.ndarray, targets: Targets, hyperparameters: MlpHyperparameters, generator: torch.Generator
) -> Members:
    """Return untrained networks that predict about the typical costs."""
    width = hyperparameters.width
    layer_shapes = [(inputs.shape[1], width), (width, width), (width, len(targets.median_relative_costs) + 1)]
    initial_deviations = [0.25, 1 / math.sqrt(width), 0.1 / math.sqrt(width)]
    weights = [
        (torch.randn(hyperparameters.members, *shape, generator=generator) * deviation).numpy()
        for shape, deviation in zip(layer_shapes, initial_deviations, strict=True)
    ]
    weights[0][:, ~inputs.any(axis=0)] = 0  # an input that is never set would keep its random weights
    biases = [torch.zeros(hyperparameters.members, 1, size).numpy() for _, size in layer_shapes]
    biases[2][..., :-1] = targets.median_relative_costs
    biases[2][..., -1] = torch.tensor(targets.cost_scales).mean().log().item()
    return Members(weights, biases)


def _run_steps(
    ensemble: Ensemble,
    inputs: np.ndarray,
    targets: Targets,
    hyperparameters: MlpHyperparameters,
    generator: torch.Generator,
) -> None:
    # A plain tensor is dispatched faster than a `Parameter`.
    weights = [parameter.data for parameter in ensemble.weights]
    biases = [parameter.data for parameter in ensemble.biases]
    request_count = len(inputs)
    # Weight decay compensates for a lack of data, so it decreases as the data grow.
    weight_decay = hyperparameters.weight_decay * min(1.0, math.sqrt(FULL_DECAY_REQUEST_COUNT / request_count))
    weight_optimizer = AdamW(weights, weight_decay)
    bias_optimizer = AdamW(biases, weight_decay=0)
    rows = torch.empty(hyperparameters.members, min(BATCH_SIZE, request_count), dtype=torch.int64)
    batch_inputs = torch.empty(*rows.shape, inputs.shape[1])
    row_array = rows.numpy()
    batch_array = batch_inputs.numpy()
    with torch.inference_mode():
        for step in range(hyperparameters.steps):
            schedule_factor = min((step + 1) / WARMUP_STEPS, 1 - step / hyperparameters.steps)
            learning_rate = hyperparameters.learning_rate * schedule_factor
            rows.random_(request_count, generator=generator)
            inputs.take(row_array, axis=0, out=batch_array, mode="clip")  # The default mode would copy twice.
            activations = compute_activations(batch_inputs, weights, biases)
            output_gradients = compute_output_gradients(activations[-1].numpy(), row_array, targets)
            weight_gradients, bias_gradients = backpropagate_gradients(output_gradients, activations, weights)
            weight_optimizer.apply_gradients(weight_gradients, learning_rate)
            bias_optimizer.apply_gradients(bias_gradients, learning_rate)
