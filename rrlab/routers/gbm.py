"""Store gradient-boosted trees as plain data, and convert them to the bit masks that the kernel reads."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from rrlab.routers import kernels
from rrlab.routers.cost_model import CostModelRouter, parse_cost_model_router
from rrlab.routers.feature_batch import Encoding

# Either a leaf's value or [feature_index, test, left, right]. A request goes left if its bin is at most `test` (an
# integer) or is in `test` (a list).
type GbmTree = float | list[Any]

_MAX_LEAF_VALUE = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class GbmModel:
    """Implement `CostModel` with one ensemble of trees per output.

    Attributes:
        edges: Each feature's bin edges. A missing value is in bin 0, and any other in bin 1 + the number of edges
            below it.
        trees: Each output's trees.
    """

    edges: list[list[float]]
    trees: list[list[GbmTree]]

    @property
    def kernel(self) -> Any:
        return kernels.choose_gbm_mode

    @cached_property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """Return the edges (features x edges), leaf masks (features x bins x trees) and leaf values.

        The leaf values have the shape outputs x trees x leaves. Shorter lists are padded.
        """
        bin_count = _count_bins(self.edges)
        edges = np.full((len(self.edges), bin_count - 2), np.inf)
        for feature_index, feature_edges in enumerate(self.edges):
            edges[feature_index, : len(feature_edges)] = feature_edges

        output_count = len(self.trees)
        trees_per_output = max(map(len, self.trees))
        leaf_values = np.zeros((output_count, trees_per_output, kernels.MAX_LEAVES), np.float32)
        encoder = _MaskEncoder(bin_count)
        for output_index, output_trees in enumerate(self.trees):
            for tree_index, tree in enumerate(output_trees):
                tree_leaves: list[float] = []
                encoder.add_subtree(tree, output_index * trees_per_output + tree_index, tree_leaves)
                leaf_values[output_index, tree_index, : len(tree_leaves)] = tree_leaves
        return edges, encoder.build_masks(len(edges), output_count * trees_per_output), leaf_values

    def predict(self, x: np.ndarray) -> np.ndarray:
        outputs = np.empty((len(x), len(self.trees)), np.float32)
        kernels.predict_gbm_batch(*self.arrays, np.ascontiguousarray(x), outputs)
        return outputs

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "gbm", "edges": self.edges, "trees": self.trees}


def _count_bins(edges: list[list[float]]) -> int:
    """Return the bin count of the feature with the most edges, including the bin for a missing value."""
    return max(map(len, edges), default=0) + 2


class _MaskEncoder:
    """Collects the splits of all trees, and converts them to leaf masks at once.

    Leaves are numbered left to right. A bin that goes right eliminates the leaves on the left.
    """

    def __init__(self, bin_count: int) -> None:
        self._bins = range(bin_count)
        self._numeric_splits: list[tuple[int, int, int, int]] = []  # feature, first bin on the right, tree, mask
        self._categorical_splits: list[tuple[int, list[int], int, int]] = []  # feature, bins on the left, tree, mask

    def add_subtree(self, node: GbmTree, tree_index: int, leaf_values: list[float]) -> None:
        """Record the splits of `node`, and append its leaves to `leaf_values`, which holds those on its left."""
        if not isinstance(node, list):
            leaf_values.append(node)
            return
        feature_index, test, left, right = node
        first_leaf = len(leaf_values)
        self.add_subtree(left, tree_index, leaf_values)
        mask = kernels.ALL_LEAVES_MASK ^ ((1 << len(leaf_values)) - (1 << first_leaf))
        if isinstance(test, list):
            self._categorical_splits.append((feature_index, test, tree_index, mask))
        elif right_bins := self._bins[test + 1 :]:
            self._numeric_splits.append((feature_index, right_bins.start, tree_index, mask))
        self.add_subtree(right, tree_index, leaf_values)

    def build_masks(self, feature_count: int, tree_count: int) -> np.ndarray:
        """Return features x bins x trees: the leaves that remain possible."""
        masks = np.full((feature_count, len(self._bins), tree_count), kernels.ALL_LEAVES_MASK, np.uint16)
        *indices, split_masks = np.array(self._numeric_splits, int).reshape(-1, 4).T
        np.bitwise_and.at(masks, tuple(indices), split_masks.astype(np.uint16))
        for bin_index in self._bins[1:]:
            masks[:, bin_index] &= masks[:, bin_index - 1]
        for feature_index, left_bins, tree_index, mask in self._categorical_splits:
            bin_masks = masks[feature_index, :, tree_index]
            left_masks = bin_masks[left_bins]
            bin_masks &= mask
            bin_masks[left_bins] = left_masks
        return masks


class _StoredGbm(BaseModel):
    # Integers stay integers, so that saving a loaded router reproduces its file. Any beyond int64 are read as floats.
    edges: list[list[Annotated[int, Field(strict=True, gt=-(2**63), lt=2**63)] | float]]
    trees: list[list[Any]]  # checked by _validate_tree


def parse_gbm_router(data: dict[str, Any], source: str) -> CostModelRouter:
    """Parse a router file of the kind "gbm"; see `parse_cost_model_router`."""
    return parse_cost_model_router(data, source, _parse_model)


def _parse_model(data: object, encoding: Encoding, output_count: int) -> GbmModel:
    stored = _StoredGbm.model_validate(data)
    feature_count = len(encoding.names)
    if len(stored.edges) != feature_count:
        raise ValueError(f"`edges` has {len(stored.edges)} entries, expected {feature_count}: one for each feature")
    if len(stored.trees) != output_count:
        raise ValueError(f"`trees` has {len(stored.trees)} entries, expected {output_count}: one more than `modes`")
    if output_count * max(1, *map(len, stored.trees)) > kernels.MAX_STACK_ELEMENTS:
        raise ValueError(f"more than {kernels.MAX_STACK_ELEMENTS:,} trees")
    bin_count = _count_bins(stored.edges)
    for output_trees in stored.trees:
        for tree in output_trees:
            _validate_tree(tree, feature_count, bin_count)
    return GbmModel(stored.edges, stored.trees)


def _validate_tree(tree: object, feature_count: int, bin_count: int) -> None:
    """Raise ValueError unless `tree` is a `GbmTree` whose indices are in range and whose leaves fit in a mask."""
    pending_nodes = [tree]
    leaf_count = 0
    while pending_nodes:
        match pending_nodes.pop():
            case int() | float() as value if abs(value) <= _MAX_LEAF_VALUE:
                leaf_count += 1
            case [feature_index, test, left, right] if _is_valid_split(feature_index, test, feature_count, bin_count):
                pending_nodes += [left, right]
            case _:
                raise ValueError(
                    "a node in `trees` is neither a finite number nor a valid [feature, test, left, right]"
                )
    if leaf_count > kernels.MAX_LEAVES:
        raise ValueError(f"a tree has {leaf_count} leaves, and the limit is {kernels.MAX_LEAVES}")


def _is_valid_split(feature_index: object, test: object, feature_count: int, bin_count: int) -> bool:
    if not _is_index(feature_index, feature_count):
        return False
    if isinstance(test, list):
        return all(_is_index(bin_index, bin_count) for bin_index in test)
    return isinstance(test, int)


def _is_index(value: object, size: int) -> bool:
    return type(value) is int and 0 <= value < size  # NumPy would treat a bool as a mask
