"""Rank the single modes, and select the best one under the same quality test as the policy compared with it."""

from functools import cached_property, cmp_to_key, partial

import numpy as np

from rrlab.evaluate.metrics import compute_p95
from rrlab.evaluate.policy import Policy
from rrlab.learn.calibration.regions import find_regions
from rrlab.learn.fitting import Fitting
from rrlab.learn.objective import Objective
from rrlab.quality.evaluator import QualityEvaluator
from rrlab.quality.result import QualityResult


class StaticPolicies:
    """The policies that send every request to one mode. Modes are identified by their index in `matrix.modes`.

    A single mode needs no fitting, so it is selected on all requests. That can only favour it over a router.
    """

    def __init__(self, evaluator: QualityEvaluator, objective: Objective, memory_limit_mb: float | None = None) -> None:
        self._evaluator = evaluator
        self._matrix = evaluator.matrix
        self._objective = objective
        self._memory_limit_mb = np.inf if memory_limit_mb is None else memory_limit_mb
        self._policies: dict[int, Policy] = {}
        self._parent: StaticPolicies | None = None
        self._ranking_rows: np.ndarray | slice = slice(None)
        self._ranking_evaluator = evaluator

    def select_load(self, request_mask: np.ndarray, load_evaluator: QualityEvaluator) -> StaticPolicies:
        """Return the same policies, ranked on the requests of one load, which `load_evaluator` holds."""
        selection = StaticPolicies(self._evaluator, self._objective, self._memory_limit_mb)
        selection._policies = self._policies
        selection._parent = self
        selection._ranking_rows = request_mask
        selection._ranking_evaluator = load_evaluator
        return selection

    def create_choices(self, mode_index: int) -> np.ndarray:
        """Return the choices that send every request to `mode_index`."""
        return np.full(len(self._matrix), mode_index, np.int16)

    def get_policy(self, mode_index: int) -> Policy:
        """Return the policy of `mode_index`, running its quality test on first use."""
        if mode_index not in self._policies:
            choices = self.create_choices(mode_index)
            self._policies[mode_index] = Policy(choices, self._evaluator.compute_verdict(choices))
        return self._policies[mode_index]

    def meets_limits(self, choices: np.ndarray) -> bool:
        """Return whether `choices` meet every p95 limit of the objective. An unmeasured percentile fails."""
        matrix = self._ranking_evaluator.matrix
        return all(
            (compute_p95(matrix, choices[self._ranking_rows], column) or np.inf) <= limit_ms
            for column, limit_ms in self._objective.limits_ms.items()
        )

    def select_reference_mode(self, quality: QualityResult) -> int:
        """Return the single mode that a policy with this quality result is compared with."""
        return self.best_certified_mode if quality.is_certified else self.best_within_budget_mode

    @cached_property
    def ranked_modes(self) -> list[int]:
        """List the baseline and the eligible modes by cost, with those that meet the latency limits first."""
        costs = self._compute_costs()
        modes = dict.fromkeys([self._matrix.baseline, *self._find_eligible_modes(costs)])
        modes_by_cost = sorted(modes, key=cmp_to_key(partial(self._compare_costs, costs)))
        return sorted(modes_by_cost, key=lambda mode: not self.meets_limits(self.create_choices(mode)))

    @cached_property
    def best_safe_mode(self) -> int:
        """Return the best of the baseline and the lossless modes."""
        return next(mode for mode in self.ranked_modes if self._evaluator.safe_mask[mode])

    @cached_property
    def best_certified_mode(self) -> int:
        """Return the best mode that passes the quality test."""
        return next(mode for mode in self.ranked_modes if self.get_policy(mode).quality.is_certified)

    @cached_property
    def best_within_budget_mode(self) -> int:
        """Return the best mode whose observed loss is within the budget, certified or not."""
        return next(mode for mode in self.ranked_modes if self.is_within_budget(mode))

    def is_within_budget(self, mode_index: int) -> bool:
        """Return whether the observed loss of `mode_index` is within the budget."""
        return not self._evaluator.find_metrics_over_budget(self.create_choices(mode_index))

    @cached_property
    def harmless_mask(self) -> np.ndarray:
        """Return, per mode, whether it significantly harms no task, whatever the requests that it was timed on."""
        if self._parent:
            return self._parent.harmless_mask
        return _find_usable_modes(self._evaluator, np.broadcast_to(1.0, self._matrix.latency_ms.shape))

    @cached_property
    def lossy_distributions(self) -> list[list[int]]:
        """List the lossy modes, grouped by output distribution, with the cheapest first."""
        modes_by_distribution: dict[int, list[int]] = {}
        lossy_modes = np.flatnonzero(~self._evaluator.safe_mask).tolist()
        for mode in sorted(lossy_modes, key=cmp_to_key(partial(self._compare_costs, self._compute_costs()))):
            modes_by_distribution.setdefault(int(self._evaluator.distribution_ids[mode]), []).append(mode)
        return list(modes_by_distribution.values())

    def _compute_costs(self) -> np.ndarray:
        matrix = self._ranking_evaluator.matrix
        return matrix.apply_weights(self._objective.compute_costs(matrix))

    def _find_eligible_modes(self, costs: np.ndarray) -> list[int]:
        """List the modes that were measured in every region, significantly harm no task, and fit in memory."""
        if self._parent:  # One load may hold too few requests to show a harm.
            eligible_mask = _find_usable_modes(self._ranking_evaluator, costs) & self.harmless_mask
        elif np.isnan(costs).any():
            eligible_mask = _find_usable_modes(self._evaluator, costs)
        else:
            eligible_mask = self.harmless_mask
        modes = np.flatnonzero(eligible_mask).tolist()
        return [mode for mode in modes if self._matrix.compute_memory_mb([mode]) <= self._memory_limit_mb]

    def _compare_costs(self, costs: np.ndarray, mode: int, other_mode: int) -> int:
        """Return -1 if `mode` is cheaper, on the requests measured in both or else relative to the baseline."""
        paired_gain = _compute_gain(costs, mode, other_mode)
        if paired_gain is not None:
            return int(np.sign(1 - paired_gain))
        gain = _compute_gain(costs, mode, self._matrix.baseline) or 0
        other_gain = _compute_gain(costs, other_mode, self._matrix.baseline) or 0
        return int(np.sign(other_gain - gain))


def _compute_gain(costs: np.ndarray, mode: int, reference_mode: int) -> float | None:
    is_paired = ~np.isnan(costs[:, reference_mode] + costs[:, mode])
    reference_total, total = (costs[:, column][is_paired].sum() for column in (reference_mode, mode))
    return float(reference_total / total) if reference_total and total else None


def _find_usable_modes(evaluator: QualityEvaluator, costs: np.ndarray) -> np.ndarray:
    """Return a mask of the modes that have `costs` in every region of the traces, and significantly harm none."""
    matrix = evaluator.matrix
    regions = find_regions(Fitting(matrix.features, costs, matrix.modes, matrix.groups, 0), evaluator)
    if regions.has_tasks:  # The last region holds the unseen tasks.
        return regions.eligible_mask[:-1].all(axis=0)
    return regions.eligible_mask.all(axis=0)
