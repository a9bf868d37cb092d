"""Compute speed-up against memory, and the cost of switching modes instead of keeping them resident."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rrlab.evaluate.ratios import Ratio, compute_ratio
from rrlab.learn.config import TrainingConfig
from rrlab.learn.cross_validation import cross_fit_routers
from rrlab.learn.trainers.registry import TABLE_ROUTER
from rrlab.traces.matrix import Matrix, gather_chosen

# The number of memory limits tried between the baseline's size and the size of the unlimited table.
CURVE_POINT_COUNT = 4


@dataclass(frozen=True)
class MemoryCurvePoint:
    """The cross-fitted table under one memory limit. `budget_mb` is None for no limit."""

    budget_mb: float | None
    used_mb: float
    modes: list[str]
    speedup: Ratio
    is_certified: bool

    def to_dict(self) -> dict[str, Any]:
        return {
            "budget_mb": self.budget_mb,
            "used_mb": self.used_mb,
            "modes": self.modes,
            "speedup": self.speedup.value,
            "speedup_ci": self.speedup.interval_list,
        }


@dataclass(frozen=True)
class SwitchingEstimate:
    """The simulated result of serving the unlimited table within the limit by loading modes on demand."""

    switch_share: float  # of the requests, those that load a mode
    speedup: float | None  # None if a required load time is unknown
    break_even_load_s: float | None  # None if no request loads a mode

    def to_dict(self) -> dict[str, Any]:
        return {
            "simulated": True,
            "switch_share": self.switch_share,
            "speedup": self.speedup,
            "break_even_load_s": self.break_even_load_s,
        }


@dataclass(frozen=True)
class MemoryTradeoff:
    """The table's speed-up at several memory limits, in ascending order and ending with no limit."""

    budget_mb: float
    curve: list[MemoryCurvePoint]
    switching: SwitchingEstimate

    def to_dict(self) -> dict[str, Any]:
        """Return the `memory` entry of results.json."""
        return {
            "budget_mb": self.budget_mb,
            "curve": [point.to_dict() for point in self.curve],
            "switching": self.switching.to_dict(),
        }


def compute_memory_tradeoff(
    matrix: Matrix, config: TrainingConfig, budget_mb: float, load_times_s: Mapping[str, float]
) -> MemoryTradeoff:
    """Cross-fit a table at several memory limits, and simulate mode switching within `budget_mb`.

    Args:
        matrix: Traces with `memory_mb` for every mode.
        config: The training configuration. Its routers and memory limit are replaced.
        budget_mb: The user's memory limit.
        load_times_s: The time to load each mode, where it is known.
    """
    unlimited, unlimited_choices = _fit_curve_point(matrix, config, None)
    baseline_mb = matrix.compute_memory_mb([matrix.baseline])
    grid_mb = np.linspace(baseline_mb, max(unlimited.used_mb, baseline_mb), CURVE_POINT_COUNT + 1)[:-1]
    points = {}
    for limit_mb in sorted({budget_mb, *np.ceil(grid_mb).tolist()}):
        points[limit_mb], _ = _fit_curve_point(matrix, config, limit_mb)

    # The order of the traces is not kept, so requests arrive in a random order with each group together.
    group_ranks = np.random.default_rng(config.seed).permutation(matrix.groups.max() + 1)
    arrival_order = group_ranks[matrix.groups].argsort(kind="stable")
    load_mask = np.empty(len(matrix), bool)
    load_mask[arrival_order] = simulate_mode_loads(unlimited_choices[arrival_order], matrix, budget_mb)
    switching = SwitchingEstimate(
        switch_share=float(load_mask.mean()),
        speedup=_compute_switching_speedup(matrix, unlimited_choices, load_mask, load_times_s),
        break_even_load_s=_compute_break_even_load_s(matrix, points[budget_mb], unlimited, load_mask),
    )
    return MemoryTradeoff(budget_mb, [*points.values(), unlimited], switching)


def simulate_mode_loads(choices: np.ndarray, matrix: Matrix, budget_mb: float) -> np.ndarray:
    """Mark the requests whose server evicts the least recently used one. Loading into free memory is not counted."""
    resident_modes = OrderedDict[int, int]()  # the latest mode of each resident server
    load_mask = np.zeros(len(choices), bool)
    for request_index, mode in enumerate(choices.tolist()):
        engine_id = matrix.engine_ids[mode]
        resident_modes[engine_id] = mode
        resident_modes.move_to_end(engine_id)
        while len(resident_modes) > 1 and matrix.compute_memory_mb(resident_modes.values()) > budget_mb:
            resident_modes.popitem(last=False)
            load_mask[request_index] = True
    return load_mask


def _fit_curve_point(
    matrix: Matrix, config: TrainingConfig, limit_mb: float | None
) -> tuple[MemoryCurvePoint, np.ndarray]:
    """Cross-fit the table under `limit_mb`, and return its curve point and its choices."""
    trained, choices_by_router = cross_fit_routers(matrix, replace(config, routers=(), memory_mb=limit_mb))
    choices = choices_by_router[TABLE_ROUTER]
    modes = sorted(trained[TABLE_ROUTER].router.modes)
    speedup = compute_ratio(matrix.latency_ms[:, matrix.baseline], gather_chosen(matrix.latency_ms, choices), matrix)
    used_mb = matrix.compute_memory_mb(matrix.modes.index(mode) for mode in modes)
    return MemoryCurvePoint(limit_mb, used_mb, modes, speedup, trained[TABLE_ROUTER].quality.is_certified), choices


def _compute_switching_speedup(
    matrix: Matrix, choices: np.ndarray, load_mask: np.ndarray, load_times_s: Mapping[str, float]
) -> float | None:
    mode_load_ms = 1000 * np.array([load_times_s.get(mode, np.nan) for mode in matrix.modes])
    # The launch of a shared server is recorded under only one of its modes.
    mode_load_ms = np.array([np.fmin.reduce(mode_load_ms[matrix.engine_ids == engine]) for engine in matrix.engine_ids])
    load_ms = np.where(load_mask, mode_load_ms[choices], 0)
    if np.isnan(load_ms).any():
        return None
    latency_ms = gather_chosen(matrix.latency_ms, choices) + load_ms
    return compute_ratio(matrix.latency_ms[:, matrix.baseline], latency_ms, matrix).value


def _compute_break_even_load_s(
    matrix: Matrix, resident: MemoryCurvePoint, unlimited: MemoryCurvePoint, load_mask: np.ndarray
) -> float | None:
    """Return the load time at which switching the unlimited table's modes is as fast as the resident table."""
    if not (load_mask.any() and resident.speedup.value and unlimited.speedup.value):
        return None
    mean_baseline_ms = matrix.compute_mean(matrix.latency_ms[:, matrix.baseline]) or 0
    saved_ms = mean_baseline_ms * (1 / resident.speedup.value - 1 / unlimited.speedup.value)
    return float(max(saved_ms, 0) / 1000 / load_mask.mean())
