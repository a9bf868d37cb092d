"""Split requests so that groups stay whole and strata stay in proportion."""

import numpy as np


def assign_split_positions(groups: np.ndarray, strata: np.ndarray, seed: int) -> np.ndarray:
    """Assign each request a position in (0, 1), equal within a group and evenly spaced within a stratum.

    Any range of positions is therefore a split that keeps groups whole and strata in proportion.

    Args:
        groups: The group of each request.
        strata: The stratum of each request. A group belongs to the stratum of its first request.
        seed: The seed of the order within each stratum.
    """
    rng = np.random.default_rng(seed)
    _, first_requests, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    group_count = len(first_requests)
    _, stratum_indices, stratum_sizes = np.unique(strata[first_requests], return_inverse=True, return_counts=True)

    shuffled_groups = np.lexsort((rng.random(group_count), stratum_indices))
    stratum_starts = np.cumsum(stratum_sizes) - stratum_sizes
    ranks_in_stratum = np.empty(group_count)
    ranks_in_stratum[shuffled_groups] = np.arange(group_count) - np.repeat(stratum_starts, stratum_sizes)

    stratum_offsets = rng.random(len(stratum_sizes))
    quantiles_in_stratum = (ranks_in_stratum + stratum_offsets[stratum_indices]) / stratum_sizes[stratum_indices]
    overall_ranks = quantiles_in_stratum.argsort().argsort()
    group_positions = (overall_ranks + 0.5) / group_count
    return group_positions[group_indices]


def assign_folds(groups: np.ndarray, strata: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Assign each request a fold index below `fold_count`, from its position in `assign_split_positions`."""
    return (assign_split_positions(groups, strata, seed) * fold_count).astype(int)
