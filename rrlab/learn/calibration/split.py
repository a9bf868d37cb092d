"""The split of the requests into those that fit the candidates and those that test them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from rrlab.quality.sample_size import CALIBRATION_SHARE
from rrlab.stats.splits import assign_split_positions
from rrlab.traces.matrix import Matrix

MAX_FITTING_REQUESTS = 100_000
# Above this group count, the fitting groups grow with the square root of it, and the test gets the rest.
FULL_SHARE_GROUP_COUNT = 4000
HASHED_SLICE_SIZE = 2**16  # bounds the memory of the Python strings


def compute_fitting_share(group_count: int) -> float:
    """Return the share of `group_count` groups to fit on. It never rises, so a test group stays in the test."""
    return (1 - CALIBRATION_SHARE) * min(1.0, FULL_SHARE_GROUP_COUNT / group_count) ** 0.5


@dataclass(frozen=True)
class RequestSplitter:
    """Selects the requests of `matrix` to fit on. One instance serves a training and its folds.

    Each method takes and returns a mask of `matrix`. The mask that it takes must keep groups whole.
    """

    matrix: Matrix
    is_timed: np.ndarray
    seed: int

    def select_calibration_requests(self, trainable_mask: np.ndarray) -> np.ndarray:
        """Return the requests to fit on when the other groups will test the candidates.

        A group's side depends on a hash of its first `request_id`, so added evidence does not reshuffle the split. The
        share of timed groups depends only on their own count, because untimed evidence cannot fit a cost model.
        """
        groups = self.matrix.groups
        positions = self._hashed_positions
        is_timed = self.is_timed & trainable_mask
        is_timed_group = np.bincount(groups, is_timed) > 0
        timed_share = min(compute_fitting_share(int(is_timed_group.sum())), MAX_FITTING_REQUESTS / is_timed.sum())
        untimed_share = compute_fitting_share(int(np.count_nonzero(np.bincount(groups, trainable_mask))))
        is_fitted = positions <= np.where(is_timed_group[groups], timed_share, untimed_share)
        # A task without a fitted group would be routed as an unseen task.
        min_positions = pd.Series(positions[is_timed]).groupby(self.matrix.tasks[is_timed]).min()
        return (is_fitted | np.isin(positions, min_positions)) & trainable_mask

    def select_all_requests(self, trainable_mask: np.ndarray) -> np.ndarray:
        """Return the requests to fit on when no test follows: all, up to `MAX_FITTING_REQUESTS` timed ones."""
        matrix = self.matrix
        is_timed = self.is_timed[trainable_mask]
        positions = assign_split_positions(matrix.groups[trainable_mask], matrix.tasks[trainable_mask], self.seed)
        is_fitted = trainable_mask.copy()
        is_fitted[trainable_mask] = positions <= max(MAX_FITTING_REQUESTS / is_timed.sum(), positions[is_timed].min())
        return is_fitted

    @cached_property
    def _hashed_positions(self) -> np.ndarray:
        return _hash_groups(self.matrix, self.seed)


def _hash_groups(matrix: Matrix, seed: int) -> np.ndarray:
    """Return each request's position in [0, 1], which is equal within a group."""
    _, first_requests, group_indices = np.unique(matrix.groups, return_index=True, return_inverse=True)
    request_ids = matrix.keys.request_id.array
    hash_key = f"{seed:016x}"[-16:]
    hashes = np.concatenate(
        [
            pd.util.hash_array(request_ids.take(rows).to_numpy(object), hash_key=hash_key, categorize=False)
            for rows in np.array_split(first_requests, 1 + len(first_requests) // HASHED_SLICE_SIZE)
        ]
    )
    return (hashes / 2.0**64)[group_indices]
