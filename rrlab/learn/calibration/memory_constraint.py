"""Selection of the modes that stay loaded under a memory limit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from rrlab.learn.calibration.penalties import QualityPenalties
from rrlab.traces.matrix import Matrix

MAX_SAMPLED_REQUESTS = 1000
MAX_ENUMERATED_SETS = 2000  # if there are more, a greedily built set is compared too

type ModeSet = tuple[int, ...]  # mode indices


def _enumerate_mode_sets(
    matrix: Matrix, modes: list[int], limit_mb: float, selected_modes: ModeSet = ()
) -> Iterator[ModeSet]:
    """Yield every set that fits and has no capacity for a later mode. `modes` must be sorted by descending size."""
    feasible_modes = [mode for mode in modes if matrix.compute_memory_mb((*selected_modes, mode)) <= limit_mb]
    if matrix.compute_memory_mb((*selected_modes, *feasible_modes)) <= limit_mb:
        yield (*selected_modes, *feasible_modes)
        return
    # The smaller modes of the largest mode's server need no further memory, so they are selected together with it.
    engine_id = matrix.engine_ids[feasible_modes[0]]
    server_modes = [mode for mode in feasible_modes if matrix.engine_ids[mode] == engine_id]
    other_modes = [mode for mode in feasible_modes if mode not in server_modes]
    yield from _enumerate_mode_sets(matrix, other_modes, limit_mb, (*selected_modes, *server_modes))
    yield from _enumerate_mode_sets(matrix, other_modes, limit_mb, selected_modes)


def _build_greedy_mode_set(
    matrix: Matrix, modes: list[int], limit_mb: float, compute_cost: Callable[[ModeSet], float]
) -> ModeSet:
    """Add the mode that gives the lowest cost, until no other fits."""
    selected_modes: ModeSet = ()
    while True:
        extended_sets = [(*selected_modes, mode) for mode in modes if mode not in selected_modes]
        feasible_sets = [mode_set for mode_set in extended_sets if matrix.compute_memory_mb(mode_set) <= limit_mb]
        if not feasible_sets:
            return selected_modes
        selected_modes = min(feasible_sets, key=compute_cost)


def apply_memory_limit(
    penalties: QualityPenalties, predicted_costs: np.ndarray, matrix: Matrix, limit_mb: float
) -> QualityPenalties:
    """Return `penalties` with every mode disallowed except the set that fits and has the lowest penalized cost.

    The selection is part of each candidate and sees only the fitting requests, so the guarantee covers it.

    Args:
        penalties: The penalties without a memory limit.
        predicted_costs: The expected costs of the fitting requests, requests x modes.
        matrix: The source of each mode's memory. Its baseline alone is always a candidate set.
        limit_mb: The memory available to all modes together.
    """
    allowed_mask = penalties.allowed_mask
    rows = slice(None, None, 1 + len(predicted_costs) // MAX_SAMPLED_REQUESTS)
    costs = predicted_costs[rows] + penalties.values[penalties.regions.request_regions[rows]]

    def compute_cost(mode_set: ModeSet) -> float:
        # One mode must be allowed in every region, to serve as a table's default.
        if not allowed_mask[:, mode_set].all(axis=0).any():
            return np.inf
        return costs[:, mode_set].min(axis=1).sum()

    modes_by_size = np.argsort(-matrix.min_sizes_mb, kind="stable")
    usable_modes = [int(mode) for mode in modes_by_size if allowed_mask[:, mode].any()]
    mode_sets = list(islice(_enumerate_mode_sets(matrix, usable_modes, limit_mb), MAX_ENUMERATED_SETS))
    if len(mode_sets) == MAX_ENUMERATED_SETS:
        mode_sets.append(_build_greedy_mode_set(matrix, usable_modes, limit_mb, compute_cost))
    mode_sets.append((matrix.baseline,))
    is_selected = np.isin(np.arange(len(matrix.modes)), min(mode_sets, key=compute_cost))
    return replace(penalties, values=np.where(is_selected, penalties.values, np.inf))
