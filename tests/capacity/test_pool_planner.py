from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from rrlab.capacity.plan_evaluation import evaluate_plan
from rrlab.capacity.pool_planner import search_plans
from rrlab.capacity.pool_sizing import PoolPlan, resize_plan
from rrlab.capacity.scenarios import build_scenarios
from rrlab.capacity.simulator import Slo
from rrlab.capacity.traffic import Traffic
from tests.capacity.support import make_arrivals, make_profile

SLO = Slo(ttft_ms=400, tbt_ms=70, ttft_ms_per_1k=300)


@pytest.fixture(scope="module")
def traffic():
    return Traffic.from_table(make_arrivals(3000, 150))


@pytest.fixture(scope="module")
def plans(traffic):
    return search_plans(traffic, [make_profile(kv_tokens=20_000)], SLO, 4)


def test_pools_partition_traffic(plans, traffic):
    for plan in plans.values():
        assert sum(len(pool.select_traffic(traffic)) for pool in plan.pools) == len(traffic)


def test_every_plan_meets_slo(plans, traffic):
    assert all(plan.meets_slo(traffic, SLO) for plan in plans.values())


def test_removing_any_replica_violates_slo(plans, traffic):
    for plan in plans.values():
        for index, pool in enumerate(plan.pools):
            if pool.replica_count > 1:
                pools = list(plan.pools)
                pools[index] = replace(pool, replica_count=pool.replica_count - 1)
                assert not PoolPlan(tuple(pools)).meets_slo(traffic, SLO)


def test_searched_plan_needs_fewest_gpus(plans):
    assert plans["searched"].gpu_count <= min(plans["unpooled"].gpu_count, plans["70/20/10"].gpu_count)


def test_search_keeps_one_pool_at_low_load():
    plans = search_plans(Traffic.from_table(make_arrivals(500, 0.5)), [make_profile()], SLO, 4)
    assert {name: plan.gpu_count for name, plan in plans.items()} == {"unpooled": 1, "70/20/10": 3, "searched": 1}


def test_long_outputs_that_dilute_percentile_do_not_shrink_fleet():
    rng = np.random.default_rng(1)
    arrivals = {
        "arrival_s": rng.exponential(1 / 60, 500).cumsum(),
        "prompt_tokens": rng.lognormal(7, 1, 500).clip(1, 12_000),
        "output_tokens": rng.geometric(0.03, 500),
    }
    traffic = Traffic.from_table(pd.DataFrame(arrivals))
    slo = Slo(ttft_ms=1000, tbt_ms=30)
    profile = make_profile(step_ms=15, prefill_token_ms=0.08, decode_seq_ms=0.05, context_token_ms=1e-4)
    plan = search_plans(traffic, [profile], slo, 1)["unpooled"]
    scenarios = build_scenarios(traffic)
    assert resize_plan(plan, scenarios["long_outputs"], slo).gpu_count < plan.gpu_count
    assert evaluate_plan(plan, traffic, scenarios, slo).scenarios["long_outputs"].gpu_count == plan.gpu_count
