"""Find the output distributions for which more quality evidence could change the export. Nothing is trained."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from rrlab.evaluate.ratios import MIN_REPORTED_GAIN, ComparisonOutcome, compute_ratio
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.features.names import LOAD_FEATURES
from rrlab.learn.config import TrainingConfig
from rrlab.quality.evaluator import QualityEvaluator
from rrlab.quality.gaps import GapCause, find_evidence_gaps
from rrlab.quality.result import QualityStatus
from rrlab.traces.matrix import Matrix, compute_mean_by_index, gather_chosen

FEATURE_BIN_COUNT = 4
# More requests of the same kind cannot close these gaps.
PERMANENT_GAP_CAUSES = {
    GapCause.EMPTY_OUTPUTS,
    GapCause.EMPTY_AT_MAX_TOKENS,
    GapCause.SCORES_AT_FLOOR,
    GapCause.SCORES_AT_CHANCE,
}


@dataclass(frozen=True)
class UnsettledDistribution:
    """Modes that share one quality test, and whose use in the export depends on more evidence.

    Attributes:
        mode: The cheapest of `modes`, on which to collect evidence.
        modes: Every mode of the distribution.
        gain: The estimated gain in the objective from using them, over the other modes that are certified now.
        more_scored_requests: The estimated number that certification needs. None if there is no evidence yet, or if
            more requests would probably refute the modes.
        more_unscored_requests: The same for unscored requests.
        has_verdict: Whether they are certified or violated on all traffic together, so that both counts are 0. More
            evidence can still show a task that they harm, certify a rule table that uses them on some requests, or
            refute a claim to be lossless.
    """

    mode: str
    modes: tuple[str, ...]
    gain: float
    more_scored_requests: int | None
    more_unscored_requests: int | None
    has_verdict: bool = False


def find_unsettled_distributions(
    matrix: Matrix, config: TrainingConfig, load_name: str | None = None
) -> list[UnsettledDistribution]:
    """List the distributions that make the export faster wherever they are not refuted, the largest gain first.

    If `load_name` is a measured load, only a gain under it counts.
    """
    if config.allow_unproven:
        return []
    scorer = PolicyScorer(matrix, config)
    scorer = next((scorer.isolate_load(load) for load in scorer.loads if load.name == load_name), scorer)
    static_policies = scorer.static_policies
    fitting_modes = np.flatnonzero(matrix.min_sizes_mb <= (config.memory_mb or np.inf)).tolist()
    certified_modes = [mode for mode in fitting_modes if static_policies.get_policy(mode).quality.is_certified]
    # Quality does not depend on the load, so a load's few requests cannot exempt it from a refutation.
    request_features = [name for name in config.features if name not in LOAD_FEATURES]
    unsettled = list(_iterate_useful_lossless_modes(scorer))
    for distribution_modes in static_policies.lossy_distributions:
        modes = [mode for mode in distribution_modes if mode in fitting_modes]
        if not modes:
            continue
        quality = static_policies.get_policy(modes[0]).quality
        if quality.quality is QualityStatus.UNMEASURED and _has_only_uninformative_requests(matrix):
            continue
        other_modes = [mode for mode in certified_modes if mode not in modes] or [matrix.baseline]
        is_violated = quality.quality is QualityStatus.VIOLATED
        gains = []
        for cells in _iterate_partitions(matrix, request_features if is_violated else config.features):
            refuted_mask = _find_refuted_requests(scorer.evaluator, cells, modes[0]) if is_violated else False
            gains.append(_estimate_gain(scorer, cells, other_modes, modes, refuted_mask))
        if max(gains) <= MIN_REPORTED_GAIN:
            continue
        names = tuple(matrix.modes[mode] for mode in modes)
        has_verdict = is_violated or quality.is_certified
        counts = (0, 0) if has_verdict else (quality.more_scored_requests, quality.more_unscored_requests)
        unsettled.append(UnsettledDistribution(names[0], names, max(gains), *counts, has_verdict))
    return sorted(unsettled, key=lambda distribution: -distribution.gain)


def _iterate_useful_lossless_modes(scorer: PolicyScorer) -> Iterator[UnsettledDistribution]:
    """Yield each lossless mode that gains over the baseline and the faster ones that were yielded."""
    matrix = scorer.matrix
    partitions = list(_iterate_partitions(matrix, scorer.config.features))
    useful_modes = [matrix.baseline]
    for mode in scorer.static_policies.ranked_modes:
        if mode == matrix.baseline or not scorer.evaluator.safe_mask[mode]:
            continue
        gain = max(_estimate_gain(scorer, cells, useful_modes, [mode]) for cells in partitions)
        if gain > MIN_REPORTED_GAIN:
            useful_modes.append(mode)
            name = matrix.modes[mode]
            yield UnsettledDistribution(name, (name,), gain, 0, 0, has_verdict=True)


def _has_only_uninformative_requests(matrix: Matrix) -> bool:
    gaps = [gap for gap in find_evidence_gaps(matrix) if gap.cause in PERMANENT_GAP_CAUSES]
    return sum(gap.request_count for gap in gaps) >= matrix.keys.request_id.nunique()


def _iterate_partitions(matrix: Matrix, feature_names: Iterable[str]) -> Iterator[np.ndarray]:
    """Yield each request's cell index under coarse partitions that stand in for a trained table."""
    yield np.zeros(len(matrix), int)
    for name in feature_names:
        values = matrix.features[name]
        if values.dtype == float and values.nunique() > FEATURE_BIN_COUNT:
            values = pd.qcut(values, FEATURE_BIN_COUNT, duplicates="drop")
        yield pd.factorize(values, use_na_sentinel=False)[0]


def _find_refuted_requests(evaluator: QualityEvaluator, cells: np.ndarray, mode: int) -> np.ndarray:
    """Return a mask of the requests in the cells on whose own evidence `mode` is violated."""
    refuted_mask = np.zeros(len(cells), bool)
    for cell in np.unique(cells):
        cell_mask = cells == cell
        verdict = evaluator.select_requests(cell_mask).compute_verdict(np.full(cell_mask.sum(), mode))
        refuted_mask[cell_mask] = verdict.quality is QualityStatus.VIOLATED
    return refuted_mask


def _estimate_gain(
    scorer: PolicyScorer,
    cells: np.ndarray,
    current_modes: list[int],
    added_modes: list[int],
    refuted_mask: np.ndarray | bool = False,
) -> float:
    """Return the gain from `added_modes`, outside `refuted_mask`, with one mode per cell, or 1 if insignificant."""
    current_costs = _compute_table_costs(scorer, cells, current_modes)
    new_costs = _compute_table_costs(scorer, cells, current_modes + added_modes)
    gain = compute_ratio(current_costs, np.where(refuted_mask, current_costs, new_costs), scorer.matrix)
    if gain.interval and gain.outcome is not ComparisonOutcome.WIN:
        return 1.0
    return gain.value or 1.0


def _compute_table_costs(scorer: PolicyScorer, cells: np.ndarray, modes: list[int]) -> np.ndarray:
    """Return each request's cost in the one of `modes` that saves most over the baseline in the request's cell."""
    excess_costs = scorer.costs[:, modes] - scorer.costs[:, [scorer.matrix.baseline]]
    cell_means = np.column_stack([compute_mean_by_index(cells, column, cells.max() + 1) for column in excess_costs.T])
    best_modes = np.array(modes)[np.nan_to_num(cell_means, nan=np.inf).argmin(axis=1)]
    return gather_chosen(scorer.costs, best_modes[cells])
