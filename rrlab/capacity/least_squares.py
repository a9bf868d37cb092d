"""Fit a profile's coefficients by nonlinear least squares, with few simulations.

A small change of a coefficient can reorder the schedule, so the residuals are noisy and have no useful derivative. Each
iteration therefore regresses them on points around the current one, and takes a Gauss-Newton step on that linear model.
The points lie along the model's principal axes, each far enough for its effect to exceed the noise.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.optimize import lsq_linear

from rrlab.capacity.profile import MAX_LOOKAHEAD_STEPS, Profile

# Coefficients are handled in units of their scales.
START_VALUE = 0.3
INITIAL_OFFSET = 0.05
MAX_OFFSET = 0.25
DAMPING = 1e-3
STEP_LENGTHS = (1, 0.5, 0.2)
# A step may raise the loss by this factor, which keeps the search from stopping at a dip in the noise.
MAX_LOSS_GROWTH = 1.3
MIN_RELATIVE_GAIN = 0.01
NEGLIGIBLE_LOSS = 1e-8
_BOUNDS_BY_FIELD = {"step_ms": (1e-3, np.inf), "lookahead_steps": (0, MAX_LOOKAHEAD_STEPS)}


class Objective(NamedTuple):
    """The pseudo-Huber loss of a profile's residuals: those beyond `huber_delta` count less than their squares."""

    compute_residuals: Callable[[Profile], np.ndarray]  # with a norm of about 1 for an error of 100%
    huber_delta: float = np.inf

    def compute_slopes(self, residuals: np.ndarray) -> np.ndarray:
        """Return the weight of each squared residual in iteratively reweighted least squares."""
        return 1 / np.sqrt(1 + (residuals / self.huber_delta) ** 2)

    def sum_losses(self, residuals: np.ndarray) -> float:
        return float(np.sum(2 * residuals**2 / (1 + 1 / self.compute_slopes(residuals))))

    def compute_loss(self, profile: Profile) -> float:
        return self.sum_losses(self.compute_residuals(profile))


class Fit(NamedTuple):
    profile: Profile
    loss: float


def compute_stratum_errors(stratum_indices: np.ndarray, simulated: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """Return the log ratio of each stratum's means, weighted so that the squares sum to their mean over the rows.

    Averaging removes most of the noise of where in a step each request arrives.
    """
    row_counts = np.bincount(stratum_indices)
    used_mask = row_counts > 0
    simulated_sums = np.bincount(stratum_indices, simulated)[used_mask]
    errors = np.log(simulated_sums / np.bincount(stratum_indices, measured)[used_mask])
    return errors * np.sqrt(row_counts[used_mask] / len(stratum_indices))


def build_start(template: Profile, scales: Mapping[str, float]) -> Profile:
    """Return `template` with initial values for the fields in `scales`."""
    return template.model_copy(update={name: float(START_VALUE * scale) for name, scale in scales.items()})


def fit_coefficients(objective: Objective, start: Profile, scales: Mapping[str, float], max_iterations: int) -> Fit:
    """Minimize `objective` over non-negative coefficients.

    Args:
        objective: The loss.
        start: The initial profile.
        scales: The fields to fit, each with a value at which it has a substantial effect.
        max_iterations: The maximum number of linear models, each of which takes two simulations for each field.
    """
    scale_values = np.array(list(scales.values()))
    lower_bounds, upper_bounds = np.array([_BOUNDS_BY_FIELD.get(name, (0, np.inf)) for name in scales]).T / scale_values

    def clip_points(points: np.ndarray) -> np.ndarray:
        return np.clip(points, lower_bounds, upper_bounds)

    def build_profile(point: np.ndarray) -> Profile:
        return start.model_copy(update=dict(zip(scales, (point * scale_values).tolist(), strict=True)))

    point = clip_points(np.array([getattr(start, name) for name in scales]) / scale_values)
    residuals = objective.compute_residuals(build_profile(point))
    best = Fit(build_profile(point), objective.sum_losses(residuals))
    offsets = INITIAL_OFFSET * np.eye(len(point))
    for _ in range(max_iterations):
        samples = clip_points(point + np.vstack([offsets, -offsets]))
        sample_residuals = np.array([objective.compute_residuals(build_profile(sample)) for sample in samples])
        jacobian = np.linalg.lstsq(samples - point, sample_residuals - residuals)[0].T
        weights = np.sqrt(objective.compute_slopes(residuals))
        matrix = np.vstack([weights[:, np.newaxis] * jacobian, DAMPING * np.eye(len(point))])
        target = np.concatenate([-weights * residuals, np.zeros(len(point))])
        solution = lsq_linear(matrix, target, (lower_bounds - point, upper_bounds - point), method="bvls")
        for step_length in STEP_LENGTHS:
            candidate = clip_points(point + step_length * solution.x)
            candidate_residuals = objective.compute_residuals(build_profile(candidate))
            loss = objective.sum_losses(candidate_residuals)
            if loss < MAX_LOSS_GROWTH * best.loss:
                point = candidate
                residuals = candidate_residuals
                best = min(best, Fit(build_profile(point), loss), key=lambda fit: fit.loss)
                break
        if 2 * solution.cost > (1 - MIN_RELATIVE_GAIN) * (target @ target) or best.loss < NEGLIGIBLE_LOSS:
            break
        _, singular_values, axes = np.linalg.svd(matrix, full_matrices=False)
        offsets = np.minimum(np.sqrt(best.loss) / singular_values, MAX_OFFSET)[:, np.newaxis] * axes
    return best
