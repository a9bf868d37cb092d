"""The stopping rules of successive halving: which modes to drop, and under which loads the ranking is settled.

Quality is unknown while modes are timed, so each rule must hold whichever lossy family turns out to be usable, and if
none does. A mode is dropped under all loads at once, and a load ends for all modes at once. Every mode that can be
exported is thus timed on the same requests.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from rrlab.collect.distributions import label_shared_distributions
from rrlab.collect.load_timings import LoadTimings, pair_timings
from rrlab.collect.strata import StratifiedWorkload
from rrlab.config.experiment import Experiment

# The maximum relative increase in routed latency from all drops of one round together.
MAX_LATENCY_INCREASE = 0.01
DROP_ALPHA = 0.01
# A ranking is settled when choosing wrongly would cost at most this share of the latency.
RANK_TOLERANCE = 0.03
PRECISION_ALPHA = 0.1
# Far below the report's 0.05, so that stopping on a difference adds almost no false gains.
SEPARATION_ALPHA = 0.001
# The requests that a rule table is trained on, at least, if routing may gain more than RANK_TOLERANCE.
MIN_ROUTING_REQUESTS = 256
# These numbers of timed groups suffice for any stratum before a drop, and before a load ends.
STRATUM_GROUPS_TO_DROP = 3
STRATUM_GROUPS_TO_SETTLE = 6
# The change in the machine's speed that is assumed between time slices or windows, while each mode has had only one.
MAX_UNCANCELLED_DRIFT = 0.1

type FamilyByMode = Mapping[str, Hashable]


@dataclass(frozen=True)
class StoppingDecision:
    """The modes to drop, slowest first, and the names of the loads that need no more timings."""

    dropped_modes: list[str]
    settled_loads: list[str]


def group_by_lossy_parts(experiment: Experiment) -> dict[str, Hashable]:
    """Return the family of each mode. The modes of one family have the same quality risk; None is the safe family."""
    distribution_by_mode = label_shared_distributions(experiment)
    family_by_mode: dict[str, Hashable] = {}
    for name, mode in experiment.modes.items():
        if mode.lossless or name == experiment.baseline:
            family_by_mode[name] = None
        elif mode.lossy_parts:
            family_by_mode[name] = tuple(mode.lossy_parts)
        else:
            family_by_mode[name] = distribution_by_mode.get(name, name)
    return family_by_mode


def decide_stops(
    table: pd.DataFrame,
    family_by_mode: FamilyByMode,
    baseline: str,
    workload: StratifiedWorkload,
    *,
    may_have_drift: bool = False,
) -> StoppingDecision:
    """Apply both stopping rules to the timings so far.

    Args:
        table: The timed rows of the completed rounds.
        family_by_mode: The modes that are still timed, as `group_by_lossy_parts` returns them.
        baseline: The mode that is never dropped.
        workload: The requests that the full grid would time.
        may_have_drift: Whether `table` holds a single time slice or window of each mode.
    """
    timings_by_load = pair_timings(table, list(family_by_mode))
    all_timings = list(timings_by_load.values())
    dropped_modes = []
    if all_timings and all(workload.is_covered(timings, STRATUM_GROUPS_TO_DROP) for timings in all_timings):
        margin = MAX_UNCANCELLED_DRIFT if may_have_drift else 0.0
        dropped_modes = _find_dominated_modes(all_timings, family_by_mode, baseline, margin)
    if may_have_drift:
        return StoppingDecision(dropped_modes, [])
    kept_families = {mode: family for mode, family in family_by_mode.items() if mode not in dropped_modes}
    settled_loads = [
        load_name
        for load_name, timings in timings_by_load.items()
        if workload.is_covered(timings, STRATUM_GROUPS_TO_SETTLE) and _is_load_settled(timings, kept_families, baseline)
    ]
    return StoppingDecision(dropped_modes, settled_loads)


def _list_usable_modes(modes: Sequence[str], family_by_mode: FamilyByMode, family: Hashable) -> list[str]:
    """Return those of `modes` that can be exported if `family` alone passes its quality test."""
    return [mode for mode in modes if family_by_mode[mode] in (None, family)]


def _find_dominated_modes(
    all_timings: list[LoadTimings], family_by_mode: FamilyByMode, baseline: str, margin: float
) -> list[str]:
    """Return the modes that can neither be the best single mode, nor improve routing by MAX_LATENCY_INCREASE."""

    def compute_routed_latency_ms(modes: list[str]) -> np.ndarray:
        """Return, for each load and family, the total latency of routing among its `modes` and the safe ones."""
        return np.array(
            [
                timings.route_by_class(_list_usable_modes(modes, family_by_mode, family)).sum()
                for timings in all_timings
                for family in dict.fromkeys(family_by_mode.values())
            ]
        )

    kept_modes = list(family_by_mode)
    limits_ms = (1 + MAX_LATENCY_INCREASE) * compute_routed_latency_ms(kept_modes)
    total_latency_ms = pd.concat(timings.latency_ms for timings in all_timings).sum()
    dominated_modes = []
    for mode in total_latency_ms.drop(baseline).sort_values(ascending=False).index:
        other_modes = [other_mode for other_mode in kept_modes if other_mode != mode]
        # Untimed answers may yet refute a claim to be lossless, so a lossless mode eliminates no other.
        family = family_by_mode[mode]
        reference_modes = [baseline, *(other for other in other_modes if family and family_by_mode[other] == family)]
        # One other mode must win under every load, so that `mode` is not the best single mode for any mix of loads.
        has_faster_mode = any(
            all(_is_outperformed(timings, mode, reference_mode, margin) for timings in all_timings)
            for reference_mode in reference_modes
        )
        if has_faster_mode and (compute_routed_latency_ms(other_modes) <= limits_ms).all():
            kept_modes = other_modes
            dominated_modes.append(mode)
    return dominated_modes


def _is_outperformed(timings: LoadTimings, mode: str, reference_mode: str, margin: float) -> bool:
    """Return whether `mode` is significantly slower by `margin`, and no better in energy or failures."""
    for outcomes in (timings.energy_j, timings.failure_rate):
        if (outcomes[reference_mode] - outcomes[mode]).sum() > 0:
            return False
    interval = timings.compute_interval(
        timings.get_latency_ms(mode), timings.get_latency_ms(reference_mode), DROP_ALPHA
    )
    return interval is not None and interval[0] > 1 + margin


def _is_load_settled(timings: LoadTimings, family_by_mode: FamilyByMode, baseline: str) -> bool:
    """Return whether more timings are unlikely to improve the export by RANK_TOLERANCE, whatever its quality."""
    total_latency_ms = timings.latency_ms.sum()
    best_modes = {baseline}
    pairs: list[tuple[str, str]] = []
    for family in dict.fromkeys(family_by_mode.values()):
        modes = _list_usable_modes(list(family_by_mode), family_by_mode, family)
        best_mode = str(total_latency_ms[modes].idxmin())
        if not _is_routing_settled(timings, modes, best_mode):
            return False
        best_modes.add(best_mode)
        pairs += [(best_mode, mode) for mode in modes]
    pairs += combinations(best_modes, 2)
    latency_ms = {mode: timings.get_latency_ms(mode) for mode in family_by_mode}
    if not all(_is_gain_settled(timings, latency_ms[mode], latency_ms[baseline]) for mode in best_modes):
        return False
    return all(_is_order_settled(timings, latency_ms[mode], latency_ms[other_mode]) for mode, other_mode in pairs)


def _is_routing_settled(timings: LoadTimings, modes: list[str], best_mode: str) -> bool:
    """Return whether routing among `modes` gains little over `best_mode`, or has enough timings to be learned."""
    single_mode_ms = timings.get_latency_ms(best_mode)
    limit_ms = (1 + RANK_TOLERANCE) * timings.route_by_class(modes).sum()
    if single_mode_ms.sum() <= limit_ms:
        return True
    if len(single_mode_ms) < MIN_ROUTING_REQUESTS:
        return False
    held_out_ms = timings.route_by_class(modes, leave_one_out=True)
    return held_out_ms.sum() <= limit_ms and _is_gain_settled(timings, held_out_ms, single_mode_ms)


def _is_order_settled(timings: LoadTimings, latency_ms: np.ndarray, reference_ms: np.ndarray) -> bool:
    """Return whether two policies are far apart, or their ratio is known to within RANK_TOLERANCE.

    The second test reads only the width of the interval. Reading its position would stop on lucky samples.
    """
    interval = timings.compute_interval(latency_ms, reference_ms, PRECISION_ALPHA)
    is_precise = interval is not None and math.sqrt(interval[1] / interval[0]) <= 1 + RANK_TOLERANCE
    return is_precise or _is_significantly_different(timings, latency_ms, reference_ms)


def _is_gain_settled(timings: LoadTimings, latency_ms: np.ndarray, reference_ms: np.ndarray) -> bool:
    """Return whether the gain over `reference_ms` is clear enough to be exported, or at most RANK_TOLERANCE."""
    interval = timings.compute_interval(reference_ms, latency_ms, PRECISION_ALPHA)
    is_small = interval is not None and interval[1] <= 1 + RANK_TOLERANCE
    return is_small or _is_significantly_different(timings, latency_ms, reference_ms)


def _is_significantly_different(timings: LoadTimings, latency_ms: np.ndarray, reference_ms: np.ndarray) -> bool:
    interval = timings.compute_interval(latency_ms, reference_ms, SEPARATION_ALPHA)
    return interval is not None and not interval[0] <= 1 <= interval[1]
