"""The `tree` router: a decision tree whose leaves are modes, grown to minimize the cost of its own choices."""

from functools import partial

import numpy as np
from pydantic import Field

from rrlab.config.base import Settings
from rrlab.learn.calibration.penalties import QualityPenalties
from rrlab.learn.context import TrainingContext
from rrlab.learn.fitting import Fitting
from rrlab.learn.rule_simplification import finalize_table
from rrlab.learn.trainers.base import RouterFactory, Trainer
from rrlab.learn.tree_splitting import Split, SplitNode, TreeNode, find_best_split, grow_tree, iterate_leaves
from rrlab.routers.feature_batch import FeatureBatch
from rrlab.routers.rule_table import Rule, RuleTable

TEMPERATURE_RATIO = 0.05  # the soft minimum's temperature, relative to the typical cost difference between modes


class TreeHyperparameters(Settings):
    depth: int = Field(default=5, ge=0, le=8)
    least_leaf: int = Field(default=10, ge=1)  # the minimum number of requests in a leaf
    evidence: float = Field(default=1.0, ge=0)  # the standard errors that a subtree must save, or else it is pruned


class TreeTrainer(Trainer[TreeHyperparameters]):
    name = "tree"
    hyperparameter_model = TreeHyperparameters
    search_space = {"depth": (2, 8), "least_leaf": (2, 100), "evidence": (0.2, 4.0)}

    def fit(self, context: TrainingContext, hyperparameters: TreeHyperparameters) -> RouterFactory:
        batch = FeatureBatch(context.fitting.features)

        def build_router(penalties: QualityPenalties) -> RuleTable:
            table = fit_tree(context.fitting, context.compute_penalized_costs(penalties), hyperparameters)
            return finalize_table(table, penalties, context, batch)

        return build_router


def fit_tree(fitting: Fitting, costs: np.ndarray, hyperparameters: TreeHyperparameters) -> RuleTable:
    """Grow and prune a tree on `costs`, which is requests x modes without NaN, and return it as a table."""
    min_leaf_size = max(1, min(hyperparameters.least_leaf, len(costs) // 10))
    find_split = partial(_find_cost_split, fitting, costs, min_leaf_size)
    tree = grow_tree(np.arange(len(costs)), find_split, hyperparameters.depth)
    tree = _prune_tree(tree, costs, fitting.groups, hyperparameters.evidence)
    rules = [
        Rule(leaf.conditions, fitting.modes[_find_cheapest_mode(costs, leaf.rows)]) for leaf in iterate_leaves(tree)
    ]
    return RuleTable(rules[:-1], rules[-1].mode)


def _find_cheapest_mode(costs: np.ndarray, rows: np.ndarray) -> int:
    return int(costs[rows].sum(axis=0).argmin())


def _find_cost_split(fitting: Fitting, costs: np.ndarray, min_leaf_size: int, rows: np.ndarray) -> Split | None:
    """Find the split of `rows` that most reduces the soft minimum of the modes' mean costs.

    A soft minimum also credits a split that only brings another mode close, which the next split can then use.
    """
    excess_costs = costs[rows] - costs[rows, _find_cheapest_mode(costs, rows), None]
    mode_temperatures = TEMPERATURE_RATIO * np.abs(excess_costs).mean(axis=0)
    temperature = np.median(mode_temperatures[mode_temperatures > 0]) if mode_temperatures.any() else 1.0

    def score_nodes(cost_sums: np.ndarray, row_counts: np.ndarray) -> np.ndarray:
        mean_costs = cost_sums / row_counts[:, None]
        min_costs = mean_costs.min(axis=1)
        log_sums = np.log(np.exp((min_costs[:, None] - mean_costs) / temperature).sum(axis=1))
        return row_counts * (temperature * log_sums - min_costs)

    split = find_best_split(fitting.binning, fitting.bins[rows], excess_costs, score_nodes, min_leaf_size)
    if split is not None and split.gain > 0:
        return split
    return None


def _prune_tree(node: TreeNode, costs: np.ndarray, groups: np.ndarray, min_standard_errors: float) -> TreeNode:
    """Collapse, from the leaves up, each subtree that saves at most `min_standard_errors`, clustered by group."""
    if not isinstance(node, SplitNode):
        return node
    subtree = SplitNode(
        node.conditions,
        matched=_prune_tree(node.matched, costs, groups, min_standard_errors),
        unmatched=_prune_tree(node.unmatched, costs, groups, min_standard_errors),
    )
    rows_by_leaf = [leaf.rows for leaf in iterate_leaves(subtree)]
    rows = np.concatenate(rows_by_leaf)
    subtree_costs = np.concatenate([costs[leaf, _find_cheapest_mode(costs, leaf)] for leaf in rows_by_leaf])
    savings = costs[rows, _find_cheapest_mode(costs, rows)] - subtree_costs
    standard_error = np.linalg.norm(np.bincount(groups[rows], savings))
    if savings.sum() > min_standard_errors * standard_error:
        return subtree
    return rows
