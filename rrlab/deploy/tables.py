"""Adapt a learned table for deployment: drop the modes that add little, and send busy traffic to one mode."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from rrlab.evaluate.export_selection import ExportCandidate
from rrlab.evaluate.overhead import measure_decision_cost
from rrlab.evaluate.policy import DEPLOYMENT_POLICY, Policy
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.features.names import CONCURRENCY, TASK
from rrlab.learn.failures import intersect_if_satisfiable
from rrlab.learn.inference import route_matrix
from rrlab.quality.result import QualityResult
from rrlab.routers.conditions import Conditions, Range
from rrlab.routers.rule_table import Rule, RuleTable
from rrlab.traces.matrix import gather_chosen

# A further engine must save this share of the cost.
MIN_ENGINE_SAVING = 0.01
BUSY_RULE_NOTE = "under load, engines that share the GPU slow each other"


def list_mode_indices(scorer: PolicyScorer, table: RuleTable) -> list[int]:
    """Return the index in the matrix of each mode of `table`."""
    return [scorer.matrix.modes.index(mode) for mode in table.modes]


def list_engine_ids(scorer: PolicyScorer, mode_indices: Collection[int]) -> list[int]:
    """List the distinct servers of the modes, in ascending order."""
    return sorted(set(scorer.matrix.engine_ids[list(mode_indices)].tolist()))


def count_engines(scorer: PolicyScorer, mode_indices: Collection[int]) -> int:
    """Return the number of servers that the modes need."""
    return len(list_engine_ids(scorer, mode_indices))


def prune_modes(
    scorer: PolicyScorer,
    candidate: ExportCandidate,
    resident_modes: Collection[int],
    is_placeable: Callable[[set[int]], bool],
) -> ExportCandidate:
    """Replace modes by others of the same output distribution, which leaves the table's quality unchanged.

    Args:
        scorer: Holds the timings of one load.
        candidate: The table to prune.
        resident_modes: Modes that the deployment needs in any case.
        is_placeable: Whether a set of modes fits the hardware. Until it does, modes are replaced at any cost.
    """
    while not scorer.failure_regions:  # A replacement could fail a kind of request that is too rare to show in costs.
        modes = {*list_mode_indices(scorer, candidate.table), *resident_modes}
        replacements = _list_replacements(scorer, candidate.policy.choices, modes, resident_modes)
        if not replacements:
            break
        cost_increase, old_mode, new_mode = min(replacements)
        if cost_increase >= MIN_ENGINE_SAVING and is_placeable(modes):
            break
        candidate = _replace_mode(scorer, candidate, old_mode, new_mode)
    return candidate


def add_busy_rules(
    scorer: PolicyScorer, routed: ExportCandidate, busy: ExportCandidate, max_routed_concurrency: int
) -> ExportCandidate:
    """Return the table that follows `routed` up to `max_routed_concurrency` requests in flight, and else `busy`.

    Traffic at any load is a mix of the two, so the result is within the quality budget if both are.
    """
    matrix = scorer.matrix
    conditions: Conditions = {CONCURRENCY: Range(min=max_routed_concurrency + 1)}
    is_busy_lossy = not scorer.evaluator.uses_only_safe_modes(np.array(list_mode_indices(scorer, busy.table)))
    if is_busy_lossy and TASK in routed.table.features and matrix.tasks.all():
        conditions[TASK] = frozenset(matrix.task_names[1:])  # `routed` has a safe mode for the other tasks.
    rules = []
    for rule in busy.table.rules_with_default:
        rule_conditions = intersect_if_satisfiable(rule.when, conditions)
        if rule_conditions is not None:
            rules.append(Rule(rule_conditions, rule.mode, BUSY_RULE_NOTE))
    table = RuleTable([*rules, *routed.table.rules], routed.table.default)
    features = matrix.features if CONCURRENCY in matrix.features else _add_concurrency(scorer)
    is_busy = table.match_rules(features) < len(rules)
    choices = np.where(is_busy, route_matrix(table, replace(matrix, features=features)), routed.policy.choices)
    quality = max(routed.policy.quality, busy.policy.quality, key=_rank_risk)
    is_unchanged = quality is routed.policy.quality and np.array_equal(choices, routed.policy.choices)
    policy = Policy(choices, quality, measure_decision_cost(table, matrix))
    return ExportCandidate(routed.name if is_unchanged else DEPLOYMENT_POLICY, table, policy, routed.held_out_mask)


def _add_concurrency(scorer: PolicyScorer) -> pd.DataFrame:
    """Return the features with the concurrency that each load's name implies. An unknown one is idle or very high."""
    concurrency = np.ones(len(scorer.matrix))
    for load in scorer.loads:
        concurrency[load.request_mask] = load.concurrency or (1 if load.is_light else np.finfo(float).max)
    return scorer.matrix.features.assign(**{CONCURRENCY: concurrency})


def _rank_risk(quality: QualityResult) -> tuple[bool, bool, float]:
    return not quality.is_certified, quality.deciding_limit is not None, quality.drop_bound_pp or 0


def _list_replacements(
    scorer: PolicyScorer, choices: np.ndarray, modes: set[int], resident_modes: Collection[int]
) -> list[tuple[float, int, int]]:
    """List the relative increase in cost, the old mode and the new one, for each replacement that frees an engine."""
    matrix = scorer.matrix
    static_policies = scorer.static_policies
    distribution_ids = scorer.evaluator.distribution_ids
    costs = gather_chosen(scorer.costs, choices)
    timed_mask = ~np.isnan(costs)
    resident_engine_ids = matrix.engine_ids[list(resident_modes)]
    replacements = []
    for old_mode in modes:
        if matrix.engine_ids[old_mode] in resident_engine_ids:
            continue
        for new_mode in modes:
            if (
                distribution_ids[new_mode] != distribution_ids[old_mode]
                or count_engines(scorer, [old_mode, new_mode]) == 1
            ):
                continue
            new_choices = np.where(choices == old_mode, new_mode, choices)
            cost_increase = gather_chosen(scorer.costs, new_choices)[timed_mask].sum() / costs[timed_mask].sum() - 1
            loses_limits = static_policies.meets_limits(choices) and not static_policies.meets_limits(new_choices)
            if not np.isnan(cost_increase) and not loses_limits:
                replacements.append((float(cost_increase), old_mode, new_mode))
    return replacements


def _replace_mode(scorer: PolicyScorer, candidate: ExportCandidate, old_mode: int, new_mode: int) -> ExportCandidate:
    modes = scorer.matrix.modes
    rules = [
        rule._replace(mode=modes[new_mode]) if rule.mode == modes[old_mode] else rule
        for rule in candidate.table.rules_with_default
    ]
    default_mode = rules[-1].mode
    while rules and rules[-1].mode == default_mode:
        rules.pop()
    choices = np.where(candidate.policy.choices == old_mode, new_mode, candidate.policy.choices)
    policy = replace(candidate.policy, choices=choices)
    return ExportCandidate(DEPLOYMENT_POLICY, RuleTable(rules, default_mode), policy, candidate.held_out_mask)
