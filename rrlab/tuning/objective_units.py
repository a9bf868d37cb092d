"""Express the routing objective in the unit that the user measured it in."""

from enum import StrEnum

import numpy as np

from rrlab.learn.objective import Objective
from rrlab.traces.matrix import Matrix


class ObjectiveMetric(StrEnum):
    """What a search minimizes. The values are stored in tune.json."""

    LATENCY = "latency_ms"
    ENERGY = "energy_j"
    WEIGHTED = "weighted_cost"  # latency and energy, each as a multiple of the baseline's mean


def get_objective_metric(objective: Objective) -> ObjectiveMetric:
    if objective.energy_weight == 0:
        return ObjectiveMetric.LATENCY
    return ObjectiveMetric.ENERGY if objective.energy_weight == 1 else ObjectiveMetric.WEIGHTED


def compute_objective_values(objective: Objective, matrix: Matrix) -> np.ndarray:
    """Return requests x modes: the objective in the unit of its `ObjectiveMetric`, or NaN where it is unmeasured."""
    match get_objective_metric(objective):
        case ObjectiveMetric.LATENCY:
            return matrix.latency_ms
        case ObjectiveMetric.ENERGY:
            return matrix.energy_j
        case ObjectiveMetric.WEIGHTED:
            return objective.compute_costs(matrix)
