"""Find the kinds of request that a mode fails, such as the prompts beyond its context length.

A kind is all requests, those with one label, or those beyond a threshold of one numeric feature, overall or within a
task. Transient failures, such as HTTP 429, are spread at random and form no kind.
"""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import xlogy

from rrlab.traces.matrix import Matrix

MIN_FAILURE_RATE = 0.5
MIN_FAILED_REQUESTS = 3
KIND_ALPHA = 0.002  # roughly the probability that random failures of one mode pass for a kind
MAX_KINDS = 50


def find_failing_requests(matrix: Matrix) -> np.ndarray:
    """Return requests x modes: whether the mode fails this kind of request, and a mode that does not answered it."""
    in_failed_kind = np.zeros(matrix.failure_rate.shape, bool)
    has_answer = matrix.failure_rate < 1
    for mode_index in np.flatnonzero((matrix.failure_rate > 0).any(axis=0)):
        in_failed_kind[:, mode_index] = _find_failed_kinds(matrix, matrix.failure_rate[:, mode_index])
    return in_failed_kind & (has_answer & ~in_failed_kind).any(axis=1, keepdims=True)


def _find_failed_kinds(matrix: Matrix, failure_rates: np.ndarray) -> np.ndarray:
    """Return a mask of the requests of every kind that one mode fails, found greedily."""
    in_failed_kind = np.zeros(len(matrix), bool)
    for _ in range(MAX_KINDS):
        remaining_rates = np.where(in_failed_kind, np.nan, failure_rates)
        if np.nansum(remaining_rates) < MIN_FAILED_REQUESTS:
            break
        kind_mask = _find_worst_kind(matrix, remaining_rates)
        if kind_mask is None:
            if np.nanmean(remaining_rates) >= MIN_FAILURE_RATE:
                in_failed_kind[:] = True
            break
        in_failed_kind |= kind_mask
    return in_failed_kind


def _find_worst_kind(matrix: Matrix, failure_rates: np.ndarray) -> np.ndarray | None:
    """Return a mask of the kind whose failure rate is most significantly above that of the rest, if there is one."""
    is_measured = ~np.isnan(failure_rates)
    request_count = int(is_measured.sum())
    failure_count = float(np.nansum(failure_rates))
    best_log_ratio = 0.0
    best_mask = None
    scan_count = 0
    for values in _iterate_orderings(matrix):
        scan_count += 1
        in_scan = is_measured & ~np.isnan(values)
        if failure_rates[in_scan].sum() < MIN_FAILED_REQUESTS:
            continue
        thresholds, value_indices = np.unique(values[in_scan], return_inverse=True)
        kind_sizes = np.bincount(value_indices).cumsum()
        kind_failures = np.bincount(value_indices, failure_rates[in_scan]).cumsum()
        log_ratios = _compute_log_likelihood_ratios(kind_failures, kind_sizes, failure_count, request_count)
        if log_ratios.max() > best_log_ratio:
            best_log_ratio = log_ratios.max()
            best_mask = values <= thresholds[log_ratios.argmax()]
    return best_mask if best_log_ratio > math.log(max(scan_count, 1) / KIND_ALPHA) else None


def _iterate_orderings(matrix: Matrix) -> Iterator[np.ndarray]:
    """Yield per-request values such that the requests up to any value are a kind. NaN excludes a request."""
    numeric_features = matrix.features.select_dtypes("number")
    if {"prompt_tokens", "max_tokens"} <= set(numeric_features):  # a context length limits their sum
        numeric_features = numeric_features.assign(_=numeric_features.prompt_tokens + numeric_features.max_tokens)
    scope_masks = [np.ones(len(matrix), bool)]
    if len(matrix.task_names) > 1:
        scope_masks += [matrix.tasks == task_index for task_index in np.unique(matrix.tasks)]
    for scope_mask in scope_masks:
        for values in numeric_features.to_numpy(float).T:
            yield np.where(scope_mask, values, np.nan)
            yield np.where(scope_mask, -values, np.nan)
    for _, labels in matrix.features.select_dtypes("category").items():
        label_codes = pd.factorize(labels, sort=True, use_na_sentinel=False)[0]
        for label_code in np.flatnonzero(np.bincount(label_codes) >= MIN_FAILED_REQUESTS):
            yield np.where(label_codes == label_code, 0.0, np.nan)


def _compute_log_likelihood_ratios(
    kind_failures: np.ndarray, kind_sizes: np.ndarray, failure_count: float, request_count: int
) -> np.ndarray:
    """Compare separate failure rates for each kind and for the rest with one rate. A kind that rarely fails gets 0."""
    log_ratios = (
        _compute_log_likelihood(kind_failures, kind_sizes)
        + _compute_log_likelihood(failure_count - kind_failures, request_count - kind_sizes)
        - _compute_log_likelihood(np.array(failure_count), np.array(request_count))
    )
    is_failing = kind_failures >= max(MIN_FAILURE_RATE, failure_count / request_count) * kind_sizes
    return np.where(is_failing & (kind_failures >= MIN_FAILED_REQUESTS), log_ratios, 0.0)


def _compute_log_likelihood(failure_counts: np.ndarray, request_counts: np.ndarray) -> np.ndarray:
    rates = np.clip(failure_counts / np.maximum(request_counts, 1), 0, 1)
    return request_counts * (xlogy(rates, rates) + xlogy(1 - rates, 1 - rates))
