"""Test a pool plan on traffic that it was not chosen on."""

from collections.abc import Mapping

import numpy as np

from rrlab.capacity.extrapolation import find_extrapolations
from rrlab.capacity.pool_sizing import Pool, PoolPlan, resize_plan
from rrlab.capacity.results import PlanResult, PoolResult, ScenarioResult
from rrlab.capacity.scenarios import TrafficScenario
from rrlab.capacity.simulator import Slo
from rrlab.capacity.traffic import Traffic


def evaluate_plan(
    plan: PoolPlan, traffic: Traffic, scenarios: Mapping[TrafficScenario, Traffic], slo: Slo
) -> PlanResult:
    """Test `plan` on `traffic`, and find the sizes that its pools need there and in each of `scenarios`."""
    resized_plan = resize_plan(plan, traffic, slo)
    gpu_count = None if resized_plan is None else resized_plan.gpu_count
    tested_plan = resized_plan or plan
    rejected_count = 0
    pool_results = []
    for planned_pool, pool in zip(plan.pools, tested_plan.pools, strict=True):
        rejected_count += int((~pool.select_traffic(traffic).compute_fit_mask(pool.profile)).sum())
        pool_results.append(_evaluate_pool(pool, planned_pool.gpu_count, gpu_count, traffic, slo))
    return PlanResult(
        plan=plan,
        meets_slo_as_planned=plan.meets_slo(traffic, slo),
        gpu_count=gpu_count,
        rejected_count=rejected_count,
        pools=pool_results,
        scenarios={
            scenario: _evaluate_scenario(tested_plan, gpu_count, scenario_traffic, slo)
            for scenario, scenario_traffic in scenarios.items()
        },
    )


def _evaluate_pool(
    pool: Pool, planned_gpu_count: int, total_gpu_count: int | None, traffic: Traffic, slo: Slo
) -> PoolResult:
    simulation = pool.simulate_traffic(traffic, slo)
    request_count = len(pool.select_traffic(traffic))
    gpu_s = float(pool.gpu_count * np.ptp(traffic.arrival_s))
    return PoolResult(
        pool=pool,
        planned_gpu_count=planned_gpu_count,
        request_share=request_count / len(traffic),
        gpu_share=pool.gpu_count / total_gpu_count if total_gpu_count else None,
        mean_decode_batch=simulation.mean_decode_batch,
        gpu_s_per_request=gpu_s / request_count if request_count else None,
        idle_share=pool.compute_idle_share(traffic, slo),
        ttft_ms=float(np.percentile(simulation.ttft_ms, slo.percentile)) if len(simulation.requests) else None,
        tbt_ms=simulation.compute_tbt_ms(slo.percentile),
        extrapolations=find_extrapolations(simulation, pool.profile),
    )


def _evaluate_scenario(plan: PoolPlan, reference_gpu_count: int | None, traffic: Traffic, slo: Slo) -> ScenarioResult:
    # Added tokens raise the number of violations that a percentile allows, so a smaller pool could meet `slo` on more
    # work, by serving the original requests worse.
    resized_plan = resize_plan(plan, traffic, slo, may_shrink=False)
    if resized_plan is None:
        return ScenarioResult(gpu_count=None, gpu_counts_by_pool=[None for _ in plan.pools], relative_change=None)
    return ScenarioResult(
        gpu_count=resized_plan.gpu_count,
        gpu_counts_by_pool=[pool.gpu_count for pool in resized_plan.pools],
        relative_change=resized_plan.gpu_count / reference_gpu_count - 1 if reference_gpu_count else None,
    )
