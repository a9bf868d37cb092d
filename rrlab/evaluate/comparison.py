"""Compare two scored routers: which requests change mode, and what that costs."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rrlab.evaluate.function_policy import RouteFunction
from rrlab.evaluate.metrics import PolicyMetrics
from rrlab.evaluate.policy import Policy
from rrlab.evaluate.ratios import Ratio, compute_ratio
from rrlab.quality.budget import QualityBudget
from rrlab.routers.base import Router
from rrlab.traces.matrix import Matrix, gather_chosen


@dataclass(frozen=True)
class RouterEvaluation:
    """The result of scoring an existing router on a trace table."""

    router: Router | RouteFunction
    name: str
    matrix: Matrix
    policy: Policy
    metrics: PolicyMetrics
    budget: QualityBudget
    fitted_on_these_traces: bool
    notes: list[str]

    @property
    def baseline_name(self) -> str:
        return self.matrix.modes[self.matrix.baseline]

    def to_dict(self) -> dict[str, Any]:
        """Return the record of `rrlab evaluate --json`."""
        return {**self.metrics.to_dict(), "fitted_on_these_traces": self.fitted_on_these_traces, "notes": self.notes}


@dataclass(frozen=True)
class OutcomeDeltas:
    """Means of the new router's outcome minus the old router's. None means unmeasured."""

    latency_delta_ms: float | None
    energy_delta_j: float | None
    score_delta_pp: float | None


@dataclass(frozen=True)
class ModeTransition:
    """The requests that the old router sends to `old_mode` and the new one to `new_mode`."""

    old_mode: str
    new_mode: str
    share: float
    deltas: OutcomeDeltas

    def to_dict(self) -> dict[str, Any]:
        return {"from": self.old_mode, "to": self.new_mode, "share": self.share, **asdict(self.deltas)}


@dataclass(frozen=True)
class RouterComparison:
    """The effect of replacing the router `old` by `new`."""

    moved_share: float
    speedup: Ratio
    deltas: OutcomeDeltas
    transitions: list[ModeTransition]  # the largest share first
    old: RouterEvaluation
    new: RouterEvaluation

    def to_dict(self) -> dict[str, Any]:
        """Return the record of `rrlab compare --json`."""
        return {
            "moved_share": self.moved_share,
            "speedup": self.speedup.value,
            "speedup_ci": self.speedup.interval_list,
            **asdict(self.deltas),
            "moves": [transition.to_dict() for transition in self.transitions],
            "old": self.old.to_dict(),
            "new": self.new.to_dict(),
        }


def compare_evaluations(old: RouterEvaluation, new: RouterEvaluation) -> RouterComparison:
    """Compare two routers that were scored on the same matrix."""
    matrix = old.matrix
    old_choices = old.policy.choices
    new_choices = new.policy.choices
    moved_mask = old_choices != new_choices

    def compute_deltas(request_mask: np.ndarray) -> OutcomeDeltas:
        def compute_mean_delta(values: np.ndarray) -> float | None:
            differences = gather_chosen(values, new_choices) - gather_chosen(values, old_choices)
            return matrix.compute_mean(np.where(request_mask, differences, np.nan))

        return OutcomeDeltas(
            latency_delta_ms=compute_mean_delta(matrix.latency_ms),
            energy_delta_j=compute_mean_delta(matrix.energy_j),
            score_delta_pp=compute_mean_delta(100 * matrix.score),
        )

    transitions = []
    for old_mode, new_mode in np.unique(np.column_stack([old_choices, new_choices])[moved_mask], axis=0):
        request_mask = (old_choices == old_mode) & (new_choices == new_mode)
        share = float(request_mask.mean())
        deltas = compute_deltas(request_mask)
        transitions.append(ModeTransition(matrix.modes[old_mode], matrix.modes[new_mode], share, deltas))
    return RouterComparison(
        moved_share=float(moved_mask.mean()),
        speedup=compute_ratio(old.policy.compute_latency_ms(matrix), new.policy.compute_latency_ms(matrix), matrix),
        deltas=compute_deltas(np.ones(len(matrix), bool)),
        transitions=sorted(transitions, key=lambda transition: -transition.share),
        old=old,
        new=new,
    )
