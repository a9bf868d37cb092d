"""Distillation of predicted costs into a short list of rules.

Each rule is a box in the binned feature space, and a list of overlapping boxes needs fewer rules than a tree. Rules
are added where the most regret remains, and after each addition every rule is refitted to the requests that reach it.
A request's regret in a mode is its cost there minus its lowest cost.
"""

from dataclasses import dataclass

import numpy as np
from numba import njit

from rrlab.learn.binning import MISSING_BIN, Binning
from rrlab.routers.rule_table import Rule, RuleTable

PROPOSAL_COUNT = 12  # random boxes that are tried for each added rule
MAX_PASSES = 4  # over the features, when fitting one box
CONDITION_COST_RATIO = 0.25  # the gain that a condition must add, relative to the minimum gain of a rule
NEW_RULE_GAIN_RATIO = 1.5  # the gain that a new rule must add, relative to the same


@dataclass
class _Box:
    bin_masks: np.ndarray  # features x bins; a feature whose mask includes MISSING_BIN has no condition
    mode_index: int
    match_mask: np.ndarray  # per request
    gain: float


@njit(cache=True)
def _find_best_bin_range(bin_gains: np.ndarray, condition_cost: float) -> tuple[int, int]:
    """Return the first and last bin of the run with the greatest gain. Each bound costs half of `condition_cost`."""
    bound_cost = condition_cost / 2
    last_bin = len(bin_gains) - 1
    best_gain = -np.inf
    best_range = (1, 1)
    run_gain = 0.0
    run_start = 1
    for run_end in range(1, last_bin + 1):
        if run_gain < -bound_cost:
            run_gain = -bound_cost
            run_start = run_end
        run_gain += bin_gains[run_end]
        net_gain = run_gain - bound_cost if run_end < last_bin else run_gain
        if net_gain > best_gain:
            best_gain = net_gain
            best_range = (run_start, run_end)
    return best_range


@njit(cache=True)
def _select_bins(bin_gains: np.ndarray, mask_size: int, is_categorical: bool, condition_cost: float) -> np.ndarray:
    """Return the mask of one feature's best condition, or a full mask if no condition gains `condition_cost`."""
    bin_mask = np.zeros(mask_size, np.bool_)
    if is_categorical:
        # Numba takes three seconds to compile the assignment of an array to a slice, so this is a loop.
        for bin_index in range(1, len(bin_gains)):
            bin_mask[bin_index] = bin_gains[bin_index] > 0
    else:
        first_bin, last_bin = _find_best_bin_range(bin_gains, condition_cost)
        bin_mask[first_bin : last_bin + 1] = True
    if bin_gains.sum() >= bin_gains[bin_mask[: len(bin_gains)]].sum() - condition_cost:
        bin_mask[:] = True
    return bin_mask


@njit(cache=True)
def _fit_box(
    bins: np.ndarray,
    gains: np.ndarray,
    bin_masks: np.ndarray,
    bin_counts: np.ndarray,
    categorical_mask: np.ndarray,
    condition_cost: float,
) -> tuple[float, np.ndarray]:
    """Optimize `bin_masks` in place, one feature at a time, to maximize the total of `gains` inside the box.

    `bins` is features x requests. The loops over requests multiply by booleans, which avoids mispredicted branches.

    Returns:
        The total gain, and the mask of the requests inside the box.
    """
    feature_count, request_count = bins.shape
    failed_condition_counts = np.zeros(request_count, np.uint8)
    for feature in range(feature_count):
        if not bin_masks[feature, MISSING_BIN]:
            for row in range(request_count):
                failed_condition_counts[row] += not bin_masks[feature, bins[feature, row]]

    converged_feature_count = 0
    for step in range(MAX_PASSES * feature_count):
        if converged_feature_count == feature_count:
            break
        feature = step % feature_count
        feature_bins = bins[feature]
        old_mask = bin_masks[feature].copy()
        bin_gains = np.zeros(bin_counts[feature])
        for row in range(request_count):
            meets_other_conditions = failed_condition_counts[row] == (not old_mask[feature_bins[row]])
            bin_gains[feature_bins[row]] += gains[row] * meets_other_conditions
        new_mask = _select_bins(bin_gains, len(old_mask), categorical_mask[feature], condition_cost)
        converged_feature_count += 1
        if (new_mask != old_mask).any():
            for row in range(request_count):
                bin_index = feature_bins[row]
                failed_condition_counts[row] += np.uint8(old_mask[bin_index]) - np.uint8(new_mask[bin_index])
            for mask_index in range(len(new_mask)):
                bin_masks[feature, mask_index] = new_mask[mask_index]
            converged_feature_count = 1

    match_mask = failed_condition_counts == 0
    total_gain = 0.0
    for row in range(request_count):
        total_gain += gains[row] * match_mask[row]
    return total_gain, match_mask


class RuleDistiller:
    """Fits rule tables to one sample of requests.

    Each `fit` starts from the previous table, so that similar costs give similar tables, quickly.

    Args:
        binning: The bins of each feature.
        bins: The sample, requests x features.
        modes: The mode names.
        max_rules: The most rules that a table may have, excluding its default.
        min_gain_share: The share of the total cost that a rule must save.
        seed: The seed of the proposals for new rules.
    """

    def __init__(
        self,
        binning: Binning,
        bins: np.ndarray,
        modes: tuple[str, ...],
        *,
        max_rules: int,
        min_gain_share: float,
        seed: int,
    ) -> None:
        self._binning = binning
        self._bin_counts = binning.bin_counts
        self._categorical_mask = binning.categorical_mask
        self._bins = np.ascontiguousarray(bins.T)
        self._modes = modes
        self._max_rules = max_rules
        self._min_gain_share = min_gain_share
        self._rng = np.random.default_rng(seed)
        self._boxes: list[_Box] = []
        self._default_index = 0

    def fit(self, costs: np.ndarray) -> RuleTable:
        """Return a table with a low total of `costs`, which is requests x modes and finite."""
        min_gain = self._min_gain_share * costs.min(axis=1).sum()
        regrets = np.ascontiguousarray((costs - costs.min(axis=1, keepdims=True)).T)  # modes x requests
        remaining_regrets = self._refit_boxes(regrets, min_gain)
        has_features = len(self._bins) > 0
        max_additions = 2 * self._max_rules if has_features else 0
        for _ in range(max_additions):
            if remaining_regrets.sum() < min_gain or not self._try_add_box(regrets, remaining_regrets, min_gain):
                break
            remaining_regrets = self._refit_boxes(regrets, min_gain)
            if len(self._boxes) > self._max_rules:
                del self._boxes[int(np.argmin([box.gain for box in self._boxes]))]
                remaining_regrets = self._refit_boxes(regrets, min_gain)
        return RuleTable([self._build_rule(box) for box in self._boxes], self._modes[self._default_index])

    def _build_rule(self, box: _Box) -> Rule:
        conditions = {}
        for feature_index, name in enumerate(self._binning.encoding.names):
            bin_mask = box.bin_masks[feature_index, : self._bin_counts[feature_index]]
            if not bin_mask[MISSING_BIN]:
                conditions[name] = self._binning.build_condition(feature_index, np.flatnonzero(bin_mask))
        return Rule(conditions, self._modes[box.mode_index])

    def _find_first_matches(self) -> np.ndarray:
        """Return the index of the first box that holds each request, or the number of boxes if none does."""
        first_matches = np.full(self._bins.shape[1], len(self._boxes), np.int16)
        for index in reversed(range(len(self._boxes))):
            first_matches += self._boxes[index].match_mask * (index - first_matches)  # faster than a masked assignment
        return first_matches

    def _optimize_box(self, bin_masks: np.ndarray, mode_index: int, gains: np.ndarray, min_gain: float) -> _Box:
        condition_cost = CONDITION_COST_RATIO * min_gain
        gain, match_mask = _fit_box(
            self._bins, gains, bin_masks, self._bin_counts, self._categorical_mask, condition_cost
        )
        return _Box(bin_masks, mode_index, match_mask, gain)

    def _refit_boxes(self, regrets: np.ndarray, min_gain: float) -> np.ndarray:
        """Refit each box, last first, and drop those that gain less than `min_gain`. Return each request's regret."""
        first_matches = self._find_first_matches()
        self._default_index = int((regrets @ (first_matches == len(self._boxes))).argmin())
        fallthrough_regrets = regrets[self._default_index]  # under the later boxes only
        for index in reversed(range(len(self._boxes))):
            old_box = self._boxes[index]
            reaches_box = first_matches >= index
            mode_index = int((regrets @ (reaches_box & old_box.match_mask)).argmin())
            gains = (fallthrough_regrets - regrets[mode_index]) * reaches_box
            box = self._optimize_box(old_box.bin_masks, mode_index, gains, min_gain)
            if box.gain < min_gain:
                del self._boxes[index]
            else:
                self._boxes[index] = box
                fallthrough_regrets = np.where(box.match_mask, regrets[mode_index], fallthrough_regrets)
        return fallthrough_regrets

    def _try_add_box(self, regrets: np.ndarray, remaining_regrets: np.ndarray, min_gain: float) -> bool:
        """Propose boxes around requests drawn by their regret, and insert the best. Return whether one was added."""
        first_matches = self._find_first_matches()
        best_gain = NEW_RULE_GAIN_RATIO * min_gain
        best_index = 0
        best_box = None
        probabilities = remaining_regrets / remaining_regrets.sum()
        for row in self._rng.choice(len(probabilities), PROPOSAL_COUNT, p=probabilities):
            mode_index = int(regrets[:, row].argmin())
            index = int(self._rng.integers(first_matches[row] + 1))
            gains = (remaining_regrets - regrets[mode_index]) * (first_matches >= index)
            box = self._optimize_box(self._draw_bin_masks(row), mode_index, gains, min_gain)
            if box.gain > best_gain:
                best_gain = box.gain
                best_index = index
                best_box = box
        if best_box is None:
            return False
        self._boxes.insert(best_index, best_box)
        return True

    def _draw_bin_masks(self, row: int) -> np.ndarray:
        """Return a box of random size around the request at `row`, without conditions on its missing features."""
        radius_shares = self._rng.uniform(0.1, 0.4, len(self._bin_counts))
        radii = np.where(self._categorical_mask, 0, self._bin_counts * radius_shares)
        all_bins = np.arange(self._bin_counts.max())
        center_bins = self._bins[:, [row]].astype(int)
        is_nearby = (np.abs(all_bins - center_bins) <= radii[:, None]) & (all_bins != MISSING_BIN)
        return is_nearby | (center_bins == MISSING_BIN)
