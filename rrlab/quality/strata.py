"""Strata: sets of requests whose mean loss must meet the budget separately."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rrlab.quality.budget import QualityMetric

NO_STRATUM = -1  # the id of a request that holds no evidence about any lossy mode


@dataclass(frozen=True)
class Stratum:
    """The requests of one task that one metric measures. `task_index` is 0 if all tasks are tested together."""

    task_index: int
    metric: QualityMetric

    @classmethod
    def from_id(cls, stratum_id: int) -> Self:
        """Decode an id from `compute_stratum_ids`."""
        task_index, metric_value = divmod(int(stratum_id), len(QualityMetric))
        return cls(task_index, QualityMetric(metric_value))


def compute_stratum_ids(task_indices: np.ndarray | int, metrics: np.ndarray) -> np.ndarray:
    """Encode each request's stratum as a non-negative integer, for vectorized grouping."""
    return len(QualityMetric) * task_indices + metrics
