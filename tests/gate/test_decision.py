"""The gate's checks, costs and decision, on constructed measurements."""

from dataclasses import replace

import pandas as pd
import pytest

from rrlab.config.gate import GateConfig
from rrlab.gate.decision import choose_candidate, evaluate_candidate
from rrlab.gate.records import CandidateMeasurements, GateCandidates
from rrlab.stats.latency import summarize_requests

HOURLY_COSTS = {"hardware": 2, "power": 0.2, "host_and_storage": 0.3, "software": 0.1, "labour": 1}
LIMITS = {"max_p95_ms": 1000, "max_error_rate": 0.05, "max_cold_switch_s": 10}


def make_summary(p95_ms=500, success_count=20):
    """Make the summary of 20 requests that all took `p95_ms`."""
    statuses = ["ok"] * success_count + ["error"] * (20 - success_count)
    return summarize_requests(pd.DataFrame({"status": statuses, "latency_ms": p95_ms}))


PASSING_GPU = CandidateMeasurements(make_summary(), warm_s=2, cold_switch_s=5, overflowed=False, spilled=False)
PASSING_CPU = replace(PASSING_GPU, warm=make_summary(8000), warm_s=20)
GPU_WITH_ONE_FAILURE = replace(PASSING_GPU, warm=make_summary(success_count=19))
SLOW_CPU = replace(PASSING_CPU, warm=make_summary(9001))


def evaluate_candidates(gpu=PASSING_GPU, cpu=PASSING_CPU, gpu_preload=None, cpu_costs=HOURLY_COSTS, **settings):
    """Evaluate a primary GPU candidate and a fallback CPU candidate. `settings` are keys of the `[gate]` table."""
    config = GateConfig(
        **LIMITS | settings,
        primary={"mode": "gpu", "device": "gpu", "costs": HOURLY_COSTS, "preload": gpu_preload},
        fallback={"mode": "cpu", "device": "cpu", "costs": cpu_costs, "max_p95_ms": 9000},
    )
    return GateCandidates(
        evaluate_candidate(config, config.primary, gpu), evaluate_candidate(config, config.fallback, cpu)
    )


@pytest.mark.parametrize(
    ("changes", "check_name", "expected_verdict"),
    [
        ({"warm": make_summary(1001)}, "p95_ms", "fail"),
        ({"warm": make_summary(success_count=18)}, "error_rate", "fail"),
        ({"overflowed": True}, "vram_overflow", "fail"),
        ({"spilled": True}, "cpu_spill", "fail"),
        ({"cold_switch_s": 11}, "cold_switch_s", "fail"),
        ({"overflowed": None}, "vram_overflow", "unevaluated"),
        ({"spilled": None}, "cpu_spill", "unevaluated"),
        ({"warm": None}, "p95_ms", "unevaluated"),
    ],
)
def test_cheaper_primary_must_pass_every_check(changes, check_name, expected_verdict):
    candidates = evaluate_candidates(gpu=replace(PASSING_GPU, **changes))
    decision = choose_candidate(candidates)
    assert candidates.primary.checks[check_name].verdict == expected_verdict
    assert candidates.primary.verdict == expected_verdict
    assert decision.choice == "cpu"
    assert decision.passing
    assert decision.fallback is None


def test_failing_fallback_is_chosen_when_primary_fails():
    decision = choose_candidate(evaluate_candidates(replace(PASSING_GPU, spilled=True), SLOW_CPU))
    assert decision.choice == "cpu"
    assert not decision.passing


def test_failing_fallback_is_reported_behind_passing_primary():
    decision = choose_candidate(evaluate_candidates(GPU_WITH_ONE_FAILURE, SLOW_CPU))
    assert decision.choice == "gpu"
    assert decision.fallback_passing is False


def test_unset_limit_is_unevaluated():
    assert evaluate_candidates(max_error_rate=None).primary.verdict == "unevaluated"


@pytest.mark.parametrize(("all_resident", "expected_choice"), [(True, "gpu"), (False, "cpu")])
def test_preload_replaces_cold_switch_check_with_residency_check(all_resident, expected_choice):
    measurements = replace(PASSING_GPU, cold_switch_s=99, all_resident=all_resident)
    assert choose_candidate(evaluate_candidates(measurements, gpu_preload=["x"])).choice == expected_choice


def test_cost_per_success_includes_failures():
    candidates = evaluate_candidates(GPU_WITH_ONE_FAILURE, requests_per_hour=7200, cost_per_failure=0.01)
    assert candidates.primary.costs.per_success == pytest.approx((3.6 + 360 * 0.01) / 6840)


def test_per_worker_costs_scale_with_traffic():
    costs = evaluate_candidates(requests_per_hour=7200).fallback.costs
    assert costs.workers == 2
    assert costs.total == pytest.approx(6.1)


def test_cheaper_candidate_is_chosen_when_both_pass():
    decision = choose_candidate(
        evaluate_candidates(GPU_WITH_ONE_FAILURE, requests_per_hour=7200, cost_per_failure=0.01)
    )
    assert decision.choice == "cpu"
    assert decision.reason == "cheaper"
    assert decision.fallback == "gpu"


def test_missing_hourly_cost_prevents_cost_comparison():
    assert choose_candidate(evaluate_candidates(cpu_costs=HOURLY_COSTS | {"labour": None})).reason == "costs_blank"


def test_missing_failure_cost_prevents_cost_comparison():
    assert choose_candidate(evaluate_candidates(GPU_WITH_ONE_FAILURE)).reason == "costs_blank"


def test_lower_p95_breaks_cost_tie():
    fast_cpu = replace(PASSING_CPU, warm=make_summary(100))
    decision = choose_candidate(evaluate_candidates(cpu=fast_cpu, requests_per_hour=100))
    assert decision.choice == "cpu"
    assert decision.reason == "cost_tie"
