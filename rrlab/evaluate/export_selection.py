"""Select what rules.json holds: the learned table, a single mode, the baseline, or one of them with failover rules."""

from dataclasses import dataclass

import numpy as np

from rrlab.evaluate.overhead import measure_decision_cost
from rrlab.evaluate.policy import FAILOVER_POLICY, STATIC_PREFIX, Policy
from rrlab.evaluate.ratios import Ratio
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.learn.failures import avoid_failures
from rrlab.learn.inference import route_matrix
from rrlab.quality.result import QualityStatus
from rrlab.routers.rule_table import RuleTable
from rrlab.stats.intervals import MIN_GROUPS

# Rounding error must not make two identical policies differ.
GAIN_TOLERANCE = 1e-12
MIN_COMPARED_GROUPS = 3


@dataclass(frozen=True)
class ExportCandidate:
    """A rule table that could be exported, and the policy that it is scored as."""

    name: str
    table: RuleTable
    policy: Policy
    held_out_mask: np.ndarray | None = None  # the requests that `table` was not fitted on; None if it is not learned


def select_export(scorer: PolicyScorer, learned: ExportCandidate | None, comparison_count: int) -> ExportCandidate:
    """Return the fastest candidate, changed if necessary so that no mode gets a kind of request that it fails.

    Decision overhead is excluded from every comparison, so that a timing never changes the result.

    Args:
        scorer: The matrix and the training configuration.
        learned: The learned table with its cross-fitted choices, or None if nothing was trained.
        comparison_count: The number of intervals that must hold simultaneously.
    """
    fastest = _select_fastest(scorer, learned, comparison_count)
    failover = add_failover_rules(scorer, fastest)
    if failover is fastest:
        return fastest
    if not (failover.policy.quality.is_certified or scorer.config.allow_unproven):
        failover = add_failover_rules(scorer, build_static_candidate(scorer, scorer.static_policies.best_safe_mode))
    if learned is None or failover.name != FAILOVER_POLICY or add_failover_rules(scorer, learned) is not learned:
        return failover
    if is_better(scorer, failover.policy.choices, learned.policy.choices, comparison_count):
        return failover
    return learned


def _select_fastest(scorer: PolicyScorer, learned: ExportCandidate | None, comparison_count: int) -> ExportCandidate:
    """Return the table if it beats the best single mode, else that mode; the baseline if neither beats it."""
    baseline = build_static_candidate(scorer, scorer.matrix.baseline)
    static = build_static_candidate(scorer, scorer.usable_modes[0])

    def beats_baseline(candidate: ExportCandidate) -> bool:
        return is_better(scorer, candidate.policy.choices, baseline.policy.choices, comparison_count)

    if learned is None:
        return static if beats_baseline(static) else baseline
    if beats_single_modes(scorer, learned.policy.choices, comparison_count):
        return learned
    is_gain_from_gap = bool(find_coverage_gap_modes(scorer, learned.policy.choices, comparison_count))
    return static if beats_baseline(static) or (beats_baseline(learned) and not is_gain_from_gap) else baseline


def beats_single_modes(scorer: PolicyScorer, choices: np.ndarray, comparison_count: int) -> bool:
    """Return whether `choices` clearly beat the best single mode, for a reason other than a gap in the timings."""
    static_choices = scorer.static_policies.create_choices(scorer.usable_modes[0])
    if not is_better(scorer, choices, static_choices, comparison_count):
        return False
    return not find_coverage_gap_modes(scorer, choices, comparison_count)


def find_coverage_gap_modes(scorer: PolicyScorer, choices: np.ndarray, comparison_count: int) -> list[int]:
    """List the partly timed modes on which the gain of `choices` rests, and which might do as well alone."""
    static_policies = scorer.static_policies
    timed_mask = ~np.isnan(scorer.costs[:, scorer.matrix.baseline])
    gap_modes = [
        mode
        for mode in np.unique(choices[timed_mask]).tolist()
        if mode not in static_policies.ranked_modes
        and np.isnan(scorer.costs[timed_mask, mode]).any()
        and static_policies.harmless_mask[mode]
        and not is_better(scorer, choices, static_policies.create_choices(mode), comparison_count)
    ]
    if not gap_modes:
        return []
    static_choices = static_policies.create_choices(scorer.usable_modes[0])
    remaining_choices = np.where(np.isin(choices, gap_modes), static_choices, choices)
    return [] if is_better(scorer, remaining_choices, static_choices, comparison_count) else gap_modes


def build_static_candidate(scorer: PolicyScorer, mode_index: int) -> ExportCandidate:
    """Build the candidate that sends every request to one mode, and so needs one engine."""
    mode = scorer.matrix.modes[mode_index]
    return ExportCandidate(STATIC_PREFIX + mode, RuleTable([], mode), scorer.static_policies.get_policy(mode_index))


def add_failover_rules(scorer: PolicyScorer, candidate: ExportCandidate) -> ExportCandidate:
    """Return `candidate` itself if it sends no request to a failing mode, and otherwise a changed, retested copy."""
    matrix = scorer.matrix
    if not scorer.failure_regions:
        return candidate
    replacement_modes = _rank_replacement_modes(scorer, candidate.table)
    table = avoid_failures(candidate.table, scorer.failure_regions, matrix.modes, replacement_modes)
    choices = route_matrix(table, matrix)
    changed_mask = choices != route_matrix(candidate.table, matrix)
    if not changed_mask.any():
        return candidate
    if (choices == choices[0]).all() and scorer.evaluator.uses_only_safe_modes(choices):
        return build_static_candidate(scorer, int(choices[0]))
    quality = scorer.evaluator.compute_verdict(choices, candidate.held_out_mask)
    # A learned table keeps its cross-fitted choices on the other requests.
    scored_choices = np.where(changed_mask, choices, candidate.policy.choices)
    policy = Policy(scored_choices, quality, measure_decision_cost(table, matrix))
    return ExportCandidate(FAILOVER_POLICY, table, policy, candidate.held_out_mask)


def _rank_replacement_modes(scorer: PolicyScorer, table: RuleTable) -> list[int]:
    """List the modes that are not violated and fit in memory beside `table`: safe, certified, then the rest."""
    matrix = scorer.matrix
    static_policies = scorer.static_policies
    resident_modes = {matrix.modes.index(mode) for mode in table.modes}
    memory_limit_mb = scorer.config.memory_mb or np.inf
    qualities = {mode: static_policies.get_policy(mode).quality for mode in static_policies.ranked_modes}
    modes = [
        mode
        for mode, quality in qualities.items()
        if quality.quality is not QualityStatus.VIOLATED
        and matrix.compute_memory_mb(resident_modes | {mode}) <= memory_limit_mb
    ]
    return sorted(modes, key=lambda mode: (not scorer.evaluator.safe_mask[mode], not qualities[mode].is_certified))


def is_better(scorer: PolicyScorer, choices: np.ndarray, reference_choices: np.ndarray, comparison_count: int) -> bool:
    """Compare by the latency limits, then by the gain's lower bound.

    Traces that are too small for any interval are compared by the gain itself. If only this load has so few groups,
    the gain must be clear either on them or over all loads together.
    """
    static_policies = scorer.static_policies
    meets_limits = static_policies.meets_limits(choices)
    if meets_limits != static_policies.meets_limits(reference_choices):
        return meets_limits
    has_few_groups = scorer.matrix.group_count < MIN_GROUPS
    min_groups = MIN_GROUPS if has_few_groups else MIN_COMPARED_GROUPS
    gain = scorer.compute_objective_gain(reference_choices, choices, comparison_count, min_groups)
    if _is_clear_gain(gain):
        return True
    if (gain.value or 0) <= 1 + GAIN_TOLERANCE or gain.group_count >= MIN_GROUPS:
        return False
    if has_few_groups:
        return True
    pooled_scorer = scorer.pooled_scorer
    return pooled_scorer is not scorer and _is_clear_gain(
        pooled_scorer.compute_objective_gain(reference_choices, choices, comparison_count, min_groups)
    )


def _is_clear_gain(gain: Ratio) -> bool:
    return gain.interval is not None and gain.interval[0] > 1 + GAIN_TOLERANCE
