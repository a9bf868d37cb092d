import numpy as np
import pandas as pd
import pytest

from rrlab.capacity.deployment_simulator import EngineSpec, simulate_deployment
from rrlab.capacity.simulator import simulate_pool
from rrlab.capacity.traffic import Traffic
from tests.capacity.support import make_arrivals, make_profile, make_work, simulate_single_engine

COLOCATED = [EngineSpec((0,), 0), EngineSpec((1,), 0)]
SEPARATE = [EngineSpec((0,), 0), EngineSpec((1,), 1)]
SHARED_BATCH = [EngineSpec((0, 1), 0)]
DECODE_ONLY = {"prefill_token_ms": 0, "context_token_ms": 0}


def make_requests(*lengths):
    return pd.DataFrame(lengths, columns=["prompt_tokens", "output_tokens"]).assign(arrival_s=0.0)


def send_together(work, engines):
    """Send all requests at once, alternating between the first two modes."""
    indices = np.arange(len(work.costs))
    return simulate_deployment(work, engines, indices[:, np.newaxis] % 2, indices, arrival_s=np.zeros(len(indices)))


def test_single_engine_matches_pool_simulation():
    arrivals = make_arrivals(300, 5)
    profile = make_profile(kv_tokens=7000, prefill_depth_ms=1e-5, request_ms=3, overhead_ms=5, lookahead_steps=1)
    simulation = simulate_single_engine(make_work(arrivals, profile), arrival_s=arrivals.arrival_s.to_numpy())
    expected = simulate_pool(Traffic.from_table(arrivals), [profile])
    assert expected.requests["preemption_count"].any()
    assert simulation.latency_ms == pytest.approx(expected.latency_ms)


@pytest.mark.parametrize(("sequence_count", "expected_ratio"), [(2, 1.96), (32, 1.62), (256, 1.17)])
def test_each_colocated_engine_pays_fixed_step_time(sequence_count, expected_ratio):
    profile = make_profile(step_ms=6.85, decode_seq_ms=0.13, max_seqs=256, **DECODE_ONLY)
    work = make_work(make_requests(*[(1, 50)] * sequence_count), profile, profile)
    ratios = send_together(work, COLOCATED).tpot_ms / send_together(work, SHARED_BATCH).tpot_ms
    assert ratios == pytest.approx(expected_ratio, abs=0.005)


def test_long_prefill_halves_speed_of_colocated_engine():
    profile = make_profile(prefill_token_ms=1, decode_seq_ms=0, context_token_ms=0)
    simulation = send_together(make_work(make_requests((490, 1), (1, 5)), profile, profile), COLOCATED)
    assert simulation.latency_ms == pytest.approx([500 + 51, 2 * 51])
    assert simulation.busy_s == pytest.approx([0.5, 0.051])


def test_engines_on_separate_gpus_do_not_interfere():
    work = make_work(make_requests((490, 9), (1, 5)), make_profile(), make_profile())
    idle_latency_ms = (work.costs["ttft_ms"] + work.costs["decode_ms"]).diagonal()
    assert send_together(work, SEPARATE).latency_ms == pytest.approx(idle_latency_ms)


def test_speculating_request_keeps_its_gain_in_shared_batch():
    plain = make_profile(decode_seq_ms=0, **DECODE_ONLY)
    # Calibration from traces sees speculation as short steps, since traces do not count steps.
    speculative = plain.model_copy(update={"step_ms": 2.5})
    simulation = send_together(make_work(make_requests((1, 41), (1, 41)), plain, speculative), SHARED_BATCH)
    assert simulation.tpot_ms == pytest.approx([10, 2.5])


def test_choice_depends_on_requests_in_flight():
    work = make_work(make_requests((10, 10)), make_profile(), make_profile())
    arrival_s = np.array([0, 0.01, 0.02, 10])
    simulation = simulate_deployment(work, COLOCATED, np.array([[1, 0]]), np.zeros(4, int), arrival_s=arrival_s)
    assert simulation.in_flight_counts.tolist() == [1, 2, 3, 1]
    assert simulation.mode_indices.tolist() == [1, 0, 0, 1]


def test_request_goes_to_least_loaded_replica():
    work = make_work(make_requests((100, 10)), make_profile())
    replicas = [EngineSpec((0,), 0), EngineSpec((0,), 1)]
    simulation = simulate_deployment(work, replicas, np.zeros((1, 1), int), np.zeros(2, int), arrival_s=np.zeros(2))
    assert simulation.latency_ms == pytest.approx(simulate_single_engine(work, concurrency=1).latency_ms[0])


def test_closed_loop_satisfies_littles_law():
    work = make_work(make_arrivals(500, 1), make_profile(overhead_ms=50))
    simulation = simulate_single_engine(work, concurrency=8)
    assert simulation.latency_ms.sum() / 1000 / simulation.duration_s == pytest.approx(8, rel=0.01)


def test_request_exceeding_kv_cache_is_rejected():
    work = make_work(make_requests((100, 10), (10, 1)), make_profile())
    engines = [EngineSpec((0,), 0, kv_tokens=64)]
    simulation = simulate_deployment(work, engines, np.zeros((2, 1), int), np.arange(2), concurrency=2)
    assert simulation.rejected_mask.tolist() == [True, False]
    assert np.isnan(simulation.latency_ms).tolist() == [True, False]


def test_mode_without_engine_is_refused():
    work = make_work(make_requests((1, 1), (1, 1)), make_profile(), make_profile())
    with pytest.raises(ValueError, match="no engine hosts"):
        send_together(work, COLOCATED[:1])
