"""Describe the requests that a mode fails as conditions with exact thresholds (sequential covering)."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from rrlab.learn.binning import choose_round_threshold
from rrlab.routers.conditions import Condition, Conditions, Range, intersect_conditions
from rrlab.routers.feature_batch import FeatureBatch

MAX_KINDS = 8
MAX_CONDITIONS = 3
CONCENTRATION_ALPHA = 1e-4  # low, because each condition is the best of many


class _Candidate(NamedTuple):
    score: float
    conditions: Conditions


def find_failure_kinds(features: pd.DataFrame, failing_mask: np.ndarray) -> list[Conditions]:
    """Return first-match conditions on `features` in which the requests of `failing_mask` are concentrated."""
    batch = FeatureBatch(features)
    failure_rates = failing_mask.astype(float)
    remaining_mask = np.ones(len(failing_mask), bool)
    kinds: list[Conditions] = []
    while len(kinds) < MAX_KINDS:
        conditions = _grow_conditions(features, failure_rates, remaining_mask)
        if not conditions:
            break
        kinds.append(conditions)
        remaining_mask &= ~batch.match_conditions(conditions)
    return kinds


def _grow_conditions(features: pd.DataFrame, failure_rates: np.ndarray, request_mask: np.ndarray) -> Conditions:
    """Add conditions for as long as each selects significantly more failures than it leaves out."""
    batch = FeatureBatch(features)
    conditions: Conditions = {}
    for _ in range(MAX_CONDITIONS):
        rates = failure_rates[request_mask]
        if not rates.any():
            break
        candidates = _iterate_candidates(features[request_mask], rates)
        best = max(candidates, key=lambda candidate: candidate.score, default=None)
        if best is None:
            break
        match_mask = batch.match_conditions(best.conditions)
        if not _is_concentrated(rates, match_mask[request_mask]):
            break
        conditions = intersect_conditions(conditions, best.conditions)
        request_mask = request_mask & match_mask
    return conditions


def _iterate_candidates(features: pd.DataFrame, rates: np.ndarray) -> Iterator[_Candidate]:
    """Yield the best label set of each categorical feature, and the best lower and upper bound of each numeric one."""
    for name, values in features.items():
        by_value = pd.Series(rates, values.index).groupby(values, observed=True).agg(["mean", "sum", "size"])
        is_numeric = values.dtype == float
        if is_numeric:
            orderings = [by_value, by_value.iloc[::-1]]
        else:
            orderings = [by_value.sort_values("mean", ascending=False, kind="stable")]
        for ordered in orderings:
            scores = _score_prefixes(ordered["sum"].to_numpy(), ordered["size"].to_numpy(), rates)
            if not scores.size:
                continue
            last_index = int(scores.argmax())
            condition: Condition
            if is_numeric:
                condition = _build_range(float(ordered.index[last_index]), float(ordered.index[last_index + 1]))
            else:
                condition = frozenset(ordered.index[: last_index + 1])
            yield _Candidate(float(scores[last_index]), {str(name): condition})


def _score_prefixes(failure_counts: np.ndarray, request_counts: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Return, for each proper prefix of the values, its standardized excess of failures over the mean of `rates`."""
    sizes = request_counts.cumsum()[:-1]
    excess_counts = failure_counts.cumsum()[:-1] - sizes * rates.mean()
    return excess_counts / np.sqrt(sizes * (1 - sizes / len(rates)))


def _build_range(included_value: float, excluded_value: float) -> Range:
    """Return the one-sided range that contains `included_value` and not `excluded_value`."""
    low, high = sorted([included_value, excluded_value])
    bound = choose_round_threshold(low, high)
    is_integer = low.is_integer() and high.is_integer()
    if bound == excluded_value or (is_integer and not bound.is_integer()):
        bound = included_value
    if is_integer:
        bound = int(bound)
    if included_value > excluded_value:
        return Range(min=bound)
    return Range(max=bound)


def _is_concentrated(rates: np.ndarray, match_mask: np.ndarray) -> bool:
    """Return whether the matching requests fail significantly more often than the others (a binomial test)."""
    other_rates = rates[~match_mask]
    expected_rate = (other_rates.sum() + 1) / (len(other_rates) + 2)
    failure_count = round(rates[match_mask].sum())
    return bool(bdtrc(failure_count - 1, int(match_mask.sum()), expected_rate) < CONCENTRATION_ALPHA)
