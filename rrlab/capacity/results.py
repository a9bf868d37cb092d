"""The results of pool planning, and their form in pools.json."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from rrlab.capacity.extrapolation import Extrapolation, select_largest_extrapolations
from rrlab.capacity.pool_planner import SEARCHED_PLAN, UNPOOLED_PLAN
from rrlab.capacity.pool_sizing import Pool, PoolPlan
from rrlab.capacity.scenarios import TrafficScenario
from rrlab.capacity.simulator import Slo
from rrlab.features.drift import DriftChange, TrafficSketch, format_drift_change

POOLS_FORMAT_VERSION = 1
type ExtrapolationFormatter = Callable[[Extrapolation], str]


@dataclass(frozen=True)
class PoolResult:
    """One pool on the test traffic: at the size that it needs there, or as planned if no size meets the SLO."""

    pool: Pool
    planned_gpu_count: int
    request_share: float
    gpu_share: float | None  # None if no size meets the SLO
    mean_decode_batch: float
    gpu_s_per_request: float | None
    idle_share: float
    ttft_ms: float | None  # at the SLO's percentile, like `tbt_ms`
    tbt_ms: float | None
    extrapolations: list[Extrapolation]

    @property
    def recommended_gpu_count(self) -> int:
        """Return the size that covers both the planning and the test traffic."""
        return max(self.planned_gpu_count, self.pool.gpu_count)

    def to_dict(self, format_extrapolation: ExtrapolationFormatter) -> dict[str, Any]:
        pool = self.pool
        return {
            "above_tokens": pool.above_tokens,
            "most_tokens": None if pool.max_tokens == math.inf else pool.max_tokens,
            "mode": pool.profile.mode,
            "max_seqs": pool.profile.max_seqs,
            "max_batch_tokens": pool.profile.max_batch_tokens,
            "planned_gpus": self.planned_gpu_count,
            "gpus": pool.gpu_count,
            "request_share": self.request_share,
            "decode_batch": self.mean_decode_batch,
            "gpu_s_per_request": self.gpu_s_per_request,
            "idle_share": self.idle_share,
            "ttft_ms": self.ttft_ms,
            "tbt_ms": self.tbt_ms,
            "outside_range": [format_extrapolation(extrapolation) for extrapolation in self.extrapolations],
        }


@dataclass(frozen=True)
class ScenarioResult:
    """The GPUs that a plan's pools need in a what-if scenario. Counts are None if no size meets the SLO."""

    gpu_count: int | None
    gpu_counts_by_pool: list[int | None]
    relative_change: float | None  # from the unchanged test traffic; 0.1 is 10% more GPUs


@dataclass(frozen=True)
class PlanResult:
    """A plan that was chosen on the planning traffic, and how it does on the test traffic."""

    plan: PoolPlan
    meets_slo_as_planned: bool
    gpu_count: int | None  # what the test traffic needs; None if no size meets the SLO
    rejected_count: int  # of test requests that exceed their pool's KV cache
    pools: list[PoolResult]
    scenarios: dict[TrafficScenario, ScenarioResult]

    @property
    def recommended_gpu_count(self) -> int:
        return sum(pool.recommended_gpu_count for pool in self.pools)

    def to_dict(self, format_extrapolation: ExtrapolationFormatter) -> dict[str, Any]:
        return {
            "planned_gpus": self.plan.gpu_count,
            "plan_holds": self.meets_slo_as_planned,
            "gpus": self.gpu_count,
            "unserved": self.rejected_count,
            "pools": [pool.to_dict(format_extrapolation) for pool in self.pools],
            "what_if": {
                scenario.value: {"gpus": result.gpu_count, "by_pool": result.gpu_counts_by_pool}
                for scenario, result in self.scenarios.items()
            },
        }


@dataclass(frozen=True)
class RequestCounts:
    """The field names are the keys of `requests` in pools.json."""

    earlier: int  # the planning traffic
    later: int  # the test traffic
    too_large: int  # for every mode's KV cache
    failed: int  # and without lengths


@dataclass(frozen=True)
class PoolsResult:
    """Every plan's result. A plan that cannot meet the SLO on the planning traffic is None, but never `searched`."""

    slo: Slo
    speed: float
    request_counts: RequestCounts
    test_rate: float | None  # in requests a second
    planning_sketch: TrafficSketch
    drift: list[DriftChange]  # from the planning to the test traffic
    notes: list[str]
    plans: dict[str, PlanResult | None]

    @property
    def feasible_plans(self) -> dict[str, PlanResult]:
        return {name: plan for name, plan in self.plans.items() if plan is not None}

    @property
    def searched(self) -> PlanResult:
        return self.feasible_plans[SEARCHED_PLAN]

    @property
    def unpooled_gpu_count(self) -> int | None:
        unpooled = self.plans[UNPOOLED_PLAN]
        return None if unpooled is None else unpooled.gpu_count

    @property
    def pooling_gain(self) -> float | None:
        """Return the unpooled plan's GPU count over the searched plan's, or None unless pooling needs fewer."""
        pooled_count = self.searched.gpu_count
        unpooled_count = self.unpooled_gpu_count
        if pooled_count is None or unpooled_count is None or pooled_count >= unpooled_count:
            return None
        return unpooled_count / pooled_count

    @property
    def largest_extrapolations(self) -> list[Extrapolation]:
        extrapolations = []
        for plan in self.feasible_plans.values():
            for pool in plan.pools:
                extrapolations += pool.extrapolations
        return select_largest_extrapolations(extrapolations)

    def to_dict(self, format_extrapolation: ExtrapolationFormatter) -> dict[str, Any]:
        """Return pools.json, which stores each extrapolation as the text that `format_extrapolation` returns."""
        return {
            "format": POOLS_FORMAT_VERSION,
            "simulated": True,
            "limits": asdict(self.slo),
            "speed": self.speed,
            "requests": asdict(self.request_counts),
            "rate": self.test_rate,
            "drift": [format_drift_change(change) for change in self.drift],
            "notes": self.notes,
            "fleets": {
                name: None if plan is None else plan.to_dict(format_extrapolation) for name, plan in self.plans.items()
            },
        }
