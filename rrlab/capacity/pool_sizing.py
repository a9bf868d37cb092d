"""Pools of replicas that split the traffic by prompt length, and the replica counts that they need."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from rrlab.capacity.profile import Profile
from rrlab.capacity.request_work import estimate_idle_costs
from rrlab.capacity.simulator import MAX_REPLICAS, Simulation, Slo, simulate_pool
from rrlab.capacity.traffic import Traffic
from rrlab.routers.conditions import Range
from rrlab.routers.metadata import RouterMetadata
from rrlab.routers.rule_table import Rule, RuleTable
from rrlab.stats.bisection import bisect_interval

IDLE_SHARE_BISECTION_STEPS = 6


@dataclass(frozen=True)
class Pool:
    """Replicas that serve the requests with `above_tokens` < prompt_tokens <= `max_tokens`."""

    above_tokens: float
    max_tokens: float  # infinite for the last pool
    profile: Profile  # with the pool's own batch limits
    replica_count: int

    @property
    def gpu_count(self) -> int:
        return self.replica_count * self.profile.gpus

    def select_traffic(self, traffic: Traffic) -> Traffic:
        return traffic.select_prompt_range(self.above_tokens, self.max_tokens)

    def simulate_traffic(self, traffic: Traffic, slo: Slo) -> Simulation:
        """Simulate the pool on its part of `traffic`."""
        return _simulate_with_rejections(self.select_traffic(traffic), self.profile, self.replica_count, slo)

    def compute_idle_share(self, traffic: Traffic, slo: Slo) -> float:
        """Return the unused share of capacity: 0.2 if the pool alone would meet `slo` at 1.25 times the rate."""
        pool_traffic = self.select_traffic(traffic)

        def is_attainable(idle_share: float) -> bool:
            return _meets_slo(pool_traffic.scale_rate(1 / (1 - idle_share)), self.profile, self.replica_count, slo)

        low, _ = bisect_interval(is_attainable, 0.0, 1.0, IDLE_SHARE_BISECTION_STEPS)
        return low


@dataclass(frozen=True)
class PoolPlan:
    """Pools that together cover every prompt length, shortest prompts first."""

    pools: tuple[Pool, ...]

    @property
    def gpu_count(self) -> int:
        return sum(pool.gpu_count for pool in self.pools)

    @property
    def pool_names(self) -> list[str]:
        return [format_pool_name(number) for number in range(1, len(self.pools) + 1)]

    def meets_slo(self, traffic: Traffic, slo: Slo) -> bool:
        """Return whether `traffic` as a whole meets `slo`, which an individual pool need not."""
        return bool(np.max(sum(_compute_violation_shares(pool, traffic, slo) for pool in self.pools)) <= 1)

    def build_rule_table(self, metadata: RouterMetadata) -> RuleTable:
        """Return a table whose modes are `pool_names`. A prompt of unknown length goes to the unbounded last pool."""
        *bounded_names, last_name = self.pool_names
        rules = [
            Rule({"prompt_tokens": Range(None, pool.max_tokens)}, name)
            for pool, name in zip(self.pools[:-1], bounded_names, strict=True)
        ]
        return RuleTable(rules, last_name, metadata.to_dict())


def format_pool_name(pool_number: int) -> str:
    return f"pool-{pool_number}"


def resize_plan(plan: PoolPlan, traffic: Traffic, slo: Slo, *, may_shrink: bool = True) -> PoolPlan | None:
    """Return `plan` with the minimum replica counts that meet `slo` on `traffic`, or None if a pool cannot meet it.

    Each pool is first sized to meet `slo` alone. Replicas are then removed while the traffic as a whole still meets
    it, since that is all that is required of a single pool. Unless `may_shrink`, no pool gets fewer replicas than
    it has in `plan`.
    """
    min_counts = [1 if may_shrink else pool.replica_count for pool in plan.pools]
    pools = []
    for pool, min_count in zip(plan.pools, min_counts, strict=True):
        pool_traffic = pool.select_traffic(traffic)
        replica_count = find_min_replicas(pool_traffic, pool.profile, slo, pool.replica_count, min_count=min_count)
        if replica_count is None:
            return None
        pools.append(replace(pool, replica_count=replica_count))
    if len(pools) > 1:
        pools = _remove_redundant_replicas(pools, min_counts, traffic, slo)
    return PoolPlan(tuple(pools))


def find_min_replicas(
    traffic: Traffic, profile: Profile, slo: Slo, initial_count: int, max_count: int = MAX_REPLICAS, min_count: int = 1
) -> int | None:
    """Return the minimum number of replicas, from `min_count` up, that meets `slo`, or None if `max_count` does not.

    The search is exponential from `initial_count`, and then binary.
    """
    if max_count > min_count:
        max_count = min(max_count, max(_estimate_peak_concurrency(traffic, profile), min_count))
    failing_count = min_count - 1
    passing_count = None
    count = min(max(initial_count, min_count), max_count)
    step = 1
    while failing_count < max_count and (passing_count is None or passing_count - failing_count > 1):
        if _meets_slo(traffic, profile, count, slo):
            passing_count = count
        else:
            failing_count = count
        if passing_count is None:
            count = min(count + step, max_count)
        else:
            count = max(passing_count - step, (failing_count + passing_count) // 2)
        step *= 2
    return passing_count


def _remove_redundant_replicas(pools: list[Pool], min_counts: list[int], traffic: Traffic, slo: Slo) -> list[Pool]:
    """Remove one replica at a time, from the pool where that leaves the fewest violations, while `slo` holds."""

    @cache
    def compute_pool_shares(pool_index: int, replica_count: int) -> np.ndarray:
        return _compute_violation_shares(replace(pools[pool_index], replica_count=replica_count), traffic, slo)

    def compute_max_share(counts: list[int]) -> float:
        return np.max(sum(compute_pool_shares(index, count) for index, count in enumerate(counts)))

    replica_counts = [pool.replica_count for pool in pools]
    while True:
        candidates = []
        for pool_index, count in enumerate(replica_counts):
            if count > min_counts[pool_index]:
                candidate = replica_counts.copy()
                candidate[pool_index] -= 1
                candidates.append(candidate)
        best_candidate = min(candidates, key=compute_max_share, default=None)
        if best_candidate is None or compute_max_share(best_candidate) > 1:
            break
        replica_counts = best_candidate
    return [replace(pool, replica_count=count) for pool, count in zip(pools, replica_counts, strict=True)]


def _compute_violation_shares(pool: Pool, traffic: Traffic, slo: Slo) -> np.ndarray:
    """Return the pool's TTFT and TBT violations, as shares of those that `slo` allows on all of `traffic`."""
    counters = pool.simulate_traffic(traffic, slo).counters
    violations = np.array([counters["ttft_violations"], counters["tbt_violations"]])
    return violations / (np.array(slo.count_allowed_violations(traffic)) + 1e-9)


def _simulate_with_rejections(
    traffic: Traffic, profile: Profile, replica_count: int, slo: Slo, stop_early: bool = False
) -> Simulation:
    """Simulate `traffic`, counting each request that exceeds the KV cache as a TTFT violation."""
    fit_mask = traffic.compute_fit_mask(profile)
    return simulate_pool(
        traffic.select_requests(fit_mask),
        [profile],
        replica_count,
        slo=slo,
        stop_early=stop_early,
        rejected_count=int((~fit_mask).sum()),
    )


def _meets_slo(traffic: Traffic, profile: Profile, replica_count: int, slo: Slo) -> bool:
    return _simulate_with_rejections(traffic, profile, replica_count, slo, stop_early=True).meets_slo


def _estimate_peak_concurrency(traffic: Traffic, profile: Profile) -> int:
    """Return the replica count at which each request has a replica to itself, so that more cannot help."""
    costs = estimate_idle_costs(traffic, profile)
    isolated_latency_ms = costs["ttft_ms"] + costs["decode_ms"]
    finished_counts = np.searchsorted(np.sort(traffic.arrival_s + isolated_latency_ms / 1000), traffic.arrival_s)
    return int((np.arange(len(traffic)) - finished_counts).max(initial=0)) + 1
