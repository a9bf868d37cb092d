"""Growth of a decision tree over binned features, and its conversion to a list of rules."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rrlab.learn.binning import MISSING_BIN, Binning
from rrlab.routers.conditions import Conditions, intersect_conditions

# Maps candidate nodes' target sums (nodes x columns) and row counts to their scores. A split gains the score it adds.
type NodeScorer = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Split(NamedTuple):
    gain: float
    conditions: Conditions
    match_mask: np.ndarray  # over the rows that were split


class SplitNode(NamedTuple):
    conditions: Conditions
    matched: TreeNode
    unmatched: TreeNode


type TreeNode = SplitNode | np.ndarray  # a leaf is the array of its row indices


class LeafRule(NamedTuple):
    conditions: Conditions
    rows: np.ndarray


def _list_categorical_candidates(bin_sums: np.ndarray, bin_sizes: np.ndarray) -> np.ndarray:
    """Return candidates x bins: for each target column, every prefix and suffix of the labels ordered by their mean."""
    occupied_bins = np.flatnonzero(bin_sizes[1:]) + 1
    label_count = len(occupied_bins)
    label_means = bin_sums[occupied_bins] / bin_sizes[occupied_bins, None]
    label_ranks = label_means.argsort(axis=0).argsort(axis=0).T
    prefixes = (label_ranks[:, None, :] <= np.arange(label_count)[:, None]).reshape(-1, label_count or 1)
    candidates = np.zeros((2 * len(prefixes), len(bin_sizes)), bool)
    candidates[:, occupied_bins] = np.vstack([prefixes, ~prefixes])
    # Of two equivalent splits, the one that lists fewer labels comes first and wins the tie.
    return candidates[np.argsort(candidates.sum(axis=1), kind="stable")]


def _list_numeric_candidates(bin_sizes: np.ndarray) -> np.ndarray:
    """Return candidates x bins: the bins above each threshold and, if values are missing, those below it too."""
    bins = np.arange(len(bin_sizes))
    occupied_bins = np.flatnonzero(bin_sizes[1:]) + 1
    first_bins = (occupied_bins[:-1] + occupied_bins[1:] + 1) // 2  # midway through a run of empty bins
    above_threshold = bins >= np.append(first_bins, 1)[:, None]
    if not bin_sizes[MISSING_BIN]:
        return above_threshold
    below_threshold = ~above_threshold[:-1] & (bins != MISSING_BIN)
    return np.vstack([above_threshold, below_threshold])


def find_best_split(
    binning: Binning, bins: np.ndarray, targets: np.ndarray, score_nodes: NodeScorer, min_leaf_size: int
) -> Split | None:
    """Find the condition on one feature that gains the most. A missing value never matches it.

    Args:
        binning: The bins of each feature.
        bins: Rows x features.
        targets: Rows x columns, whose sums `score_nodes` receives.
        score_nodes: The split criterion; higher is better.
        min_leaf_size: The smallest number of rows on either side.

    Returns:
        The split, or None if no condition leaves `min_leaf_size` rows on both sides.
    """
    row_count = len(targets)
    max_leaf_size = row_count - min_leaf_size
    target_sums = targets.sum(axis=0)
    parent_score = score_nodes(target_sums[None], np.array([row_count]))[0]
    categorical_mask = binning.categorical_mask
    best_split = None
    for feature_index, bin_count in enumerate(binning.bin_counts):
        feature_bins = bins[:, feature_index].astype(np.intp)
        bin_sizes = np.bincount(feature_bins, minlength=bin_count)
        if bin_sizes.max() > max_leaf_size:
            continue
        bin_sums = np.column_stack([np.bincount(feature_bins, column, bin_count) for column in targets.T])
        if categorical_mask[feature_index]:
            candidates = _list_categorical_candidates(bin_sums, bin_sizes)
        else:
            candidates = _list_numeric_candidates(bin_sizes)
        candidate_sizes = candidates @ bin_sizes
        candidates = candidates[(candidate_sizes >= min_leaf_size) & (candidate_sizes <= max_leaf_size)]
        if not len(candidates):
            continue

        matched_sums = candidates @ bin_sums
        matched_sizes = candidates @ bin_sizes
        matched_scores = score_nodes(matched_sums, matched_sizes)
        unmatched_scores = score_nodes(target_sums - matched_sums, row_count - matched_sizes)
        gains = matched_scores + unmatched_scores - parent_score
        is_tied_for_best = gains >= gains.max() - 1e-12 * abs(parent_score)
        best_index = int(is_tied_for_best.argmax())
        if best_split is None or gains[best_index] > best_split.gain:
            matched_bins = candidates[best_index]
            condition = binning.build_condition(feature_index, np.flatnonzero(matched_bins))
            conditions = {binning.encoding.names[feature_index]: condition}
            best_split = Split(float(gains[best_index]), conditions, matched_bins[feature_bins])
    return best_split


def grow_tree(rows: np.ndarray, find_split: Callable[[np.ndarray], Split | None], max_depth: int) -> TreeNode:
    """Split the row indices `rows` recursively, until `find_split` returns None or `max_depth` is reached."""
    split = find_split(rows) if max_depth else None
    if split is None:
        return rows
    return SplitNode(
        split.conditions,
        matched=grow_tree(rows[split.match_mask], find_split, max_depth - 1),
        unmatched=grow_tree(rows[~split.match_mask], find_split, max_depth - 1),
    )


def iterate_leaves(node: TreeNode, inherited_conditions: Conditions | None = None) -> Iterator[LeafRule]:
    """Yield the leaves as first-match rules, each of which states only the conditions that its path matched."""
    conditions = inherited_conditions or {}
    if isinstance(node, SplitNode):
        yield from iterate_leaves(node.matched, intersect_conditions(conditions, node.conditions))
        yield from iterate_leaves(node.unmatched, conditions)
    else:
        yield LeafRule(conditions, node)
