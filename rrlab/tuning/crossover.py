"""Explain a tuned threshold by each mode's cost along its feature."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from rrlab.evaluate.scoring import PolicyScorer
from rrlab.features.names import CONCURRENCY
from rrlab.learn.coordinate_descent import Threshold, list_candidate_values
from rrlab.learn.inference import route_matrix
from rrlab.routers.feature_batch import FeatureBatch
from rrlab.routers.rule_table import RuleTable
from rrlab.traces.matrix import compute_mean_by_index, gather_chosen
from rrlab.tuning.constraints import Interval
from rrlab.tuning.objective_units import compute_objective_values

MAX_BIN_COUNT = 20
MIN_BIN_SIZE = 12  # requests
NEGLIGIBLE_COST_SHARE = 0.01  # of the cost of the requests that a threshold decides


class ThresholdReason(StrEnum):
    """Why a threshold has its tuned value. The values are stored in tune.json."""

    FROZEN = "frozen"
    NO_EFFECT = "no_effect"  # no request's mode depends on it
    CROSSOVER = "crossover"  # it costs at most NEGLIGIBLE_COST_SHARE more than the crossover
    ALWAYS_CHEAPER = "always_cheaper"  # no split is cheaper than the rule's mode for every request
    NEVER_CHEAPER = "never_cheaper"  # no split is cheaper than the later rules for every request
    BOUND = "bound"  # the cheapest value is outside the user's bound
    SHARED_GPU = "shared_gpu"  # it was chosen by simulating the engines on one GPU
    CONSTRAINED = "constrained"  # the search also weighs quality, failures and the latency limits


@dataclass(frozen=True)
class CostCurves:
    """The mean objective in bins of a threshold's feature, over the requests whose mode the threshold decides.

    Attributes:
        rule_mode: The mode of the threshold's rule.
        fallback_modes: The modes that the later rules give to those requests.
        feature_values: The median of each bin, ascending.
        mode_costs: For each mode of the traces, its mean in each bin, or NaN.
        fallback_costs: The same for the choices of the later rules.
        crossover: The threshold that minimizes the objective alone, or None if no split beats both of its ends.
    """

    rule_mode: str
    fallback_modes: list[str]
    feature_values: np.ndarray
    mode_costs: dict[str, np.ndarray]
    fallback_costs: np.ndarray
    crossover: float | None
    reason: ThresholdReason


def compute_cost_curves(
    threshold: Threshold, table: RuleTable, scorer: PolicyScorer, interval: Interval, is_simulated: bool
) -> CostCurves:
    """Compare the mode of the rule that has `threshold` with every other mode, along the threshold's feature.

    Args:
        threshold: A threshold of `table`.
        table: The tuned table.
        scorer: Has the objective, and the requests that the search saw.
        interval: The values that the user permitted.
        is_simulated: The table's thresholds on concurrency were changed by simulation.
    """
    matrix = scorer.matrix
    batch = FeatureBatch(matrix.features)
    rule_mode = table.rules[threshold.rule_index].mode
    sign = 1 if threshold.side == "max" else -1  # negation turns a lower bound into an upper bound
    all_costs = compute_objective_values(scorer.config.objective, matrix)
    fallback_choices = route_matrix(RuleTable(table.rules[threshold.rule_index + 1 :], table.default), matrix)
    all_fallback_costs = np.where(fallback_choices < 0, np.nan, gather_chosen(all_costs, fallback_choices))
    all_gains = all_fallback_costs - all_costs[:, matrix.modes.index(rule_mode)]
    first_matches = threshold.replace_value(table, sign * np.inf).match_rules(matrix.features)
    request_mask = (first_matches == threshold.rule_index) & ~np.isnan(all_gains)

    features = batch.get_numbers(threshold.feature)[request_mask]
    fallback_costs = all_fallback_costs[request_mask]
    fallback_modes = [matrix.modes[index] for index in np.unique(fallback_choices[request_mask])]
    tuned_value = threshold.get_value(table)
    # The tuned value is first, so that it wins a tie.
    values = [tuned_value, *list_candidate_values(threshold, batch)]
    gains = matrix.apply_weights(all_gains)[request_mask]
    total_gains = np.array([gains[sign * features <= sign * value].sum() for value in values])
    best_value = values[total_gains.argmax()]
    match_count = (sign * features <= sign * best_value).sum()
    has_crossover = 0 < match_count < len(features) and total_gains.max() > max(gains.sum(), 0)

    if interval.low == interval.high:
        reason = ThresholdReason.FROZEN
    elif set(fallback_modes) <= {rule_mode}:
        reason = ThresholdReason.NO_EFFECT
    elif interval.clip(best_value) != best_value:
        reason = ThresholdReason.BOUND
    elif is_simulated and threshold.feature == CONCURRENCY:
        reason = ThresholdReason.SHARED_GPU
    elif total_gains.max() - total_gains[0] > NEGLIGIBLE_COST_SHARE * fallback_costs.sum():
        reason = ThresholdReason.CONSTRAINED
    elif has_crossover:
        reason = ThresholdReason.CROSSOVER
    else:
        reason = ThresholdReason.ALWAYS_CHEAPER if gains.sum() > 0 else ThresholdReason.NEVER_CHEAPER

    bins = _assign_bins(features)
    bin_count = bins.max(initial=-1) + 1
    return CostCurves(
        rule_mode=rule_mode,
        fallback_modes=fallback_modes,
        feature_values=np.array([np.median(features[bins == index]) for index in range(bin_count)]),
        mode_costs={
            mode: compute_mean_by_index(bins, costs, bin_count)
            for mode, costs in zip(matrix.modes, all_costs[request_mask].T, strict=True)
        },
        fallback_costs=compute_mean_by_index(bins, fallback_costs, bin_count),
        crossover=best_value if has_crossover else None,
        reason=reason,
    )


def _assign_bins(values: np.ndarray) -> np.ndarray:
    """Return consecutive bin indices: one for each distinct value if there are few, else one for each quantile."""
    distinct_values, value_indices = np.unique(values, return_inverse=True)
    bin_count = int(np.clip(len(values) // MIN_BIN_SIZE, 2, MAX_BIN_COUNT))
    if len(distinct_values) <= bin_count:
        return value_indices
    edges = np.quantile(values, np.arange(1, bin_count) / bin_count)
    return np.unique(np.searchsorted(edges, values), return_inverse=True)[1]
