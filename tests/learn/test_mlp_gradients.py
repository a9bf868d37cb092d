"""Test the MLP's hand-written gradients against autograd."""

import numpy as np
import torch

from rrlab.learn.models.mlp_arrays import Targets
from rrlab.learn.models.mlp_gradients import (
    SCALE_LOSS_WEIGHT,
    backpropagate_gradients,
    compute_activations,
    compute_output_gradients,
)


def compute_reference_loss(outputs, targets, rows):
    relative_costs = torch.from_numpy(targets.relative_costs)[rows]
    log_scales = outputs[..., -1]
    errors = (outputs[..., :-1] - relative_costs.nan_to_num()).abs() * ~relative_costs.isnan()
    clipped_errors = torch.minimum(errors, torch.from_numpy(targets.huber_deltas))
    weights = torch.exp(0.25 * log_scales.detach())
    huber_loss = ((clipped_errors * (2 * errors - clipped_errors)).sum(dim=-1) * weights).mean() / weights.mean()
    gamma_deviance = (torch.from_numpy(targets.cost_scales)[rows] * torch.exp(-log_scales) + log_scales).mean()
    return huber_loss + SCALE_LOSS_WEIGHT * gamma_deviance


def test_gradients_equal_those_of_autograd():
    rng = np.random.default_rng(0)

    def draw_tensor(*shape):
        return torch.from_numpy(rng.normal(0, 0.4, shape).astype(np.float32))

    relative_costs = rng.random((50, 3), np.float32)
    relative_costs[::4, 1] = np.nan
    targets = Targets(relative_costs, rng.random(50, np.float32), np.array([0.1, 0.5, 2], np.float32), np.ones(3))
    rows = torch.from_numpy(rng.integers(50, size=(2, 40)))
    inputs = draw_tensor(50, 5)[rows]
    weights = [draw_tensor(2, *shape).requires_grad_() for shape in ((5, 8), (8, 8), (8, 4))]
    biases = [draw_tensor(2, 1, size).requires_grad_() for size in (8, 8, 4)]
    activations = compute_activations(inputs, weights, biases)
    expected = torch.autograd.grad(compute_reference_loss(activations[-1], targets, rows), [*weights, *biases])

    with torch.no_grad():
        output_gradients = compute_output_gradients(activations[-1].detach().numpy(), rows.numpy(), targets)
        weight_gradients, bias_gradients = backpropagate_gradients(output_gradients, activations, weights)
    torch.testing.assert_close([*weight_gradients, *bias_gradients], list(expected), rtol=1e-6, atol=1e-9)
