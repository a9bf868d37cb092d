import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies

from rrlab.capacity.simulator import Slo, simulate_pool
from rrlab.capacity.traffic import Traffic
from tests.capacity.support import make_arrivals, make_profile


def make_traffic(*requests):
    """Return traffic from (arrival_s, prompt_tokens, output_tokens) tuples."""
    return Traffic.from_table(pd.DataFrame(requests, columns=["arrival_s", "prompt_tokens", "output_tokens"]))


def test_step_times_match_manual_calculation():
    simulation = simulate_pool(make_traffic((0, 600, 3), (0.01, 100, 1)), [make_profile()])
    # The steps prefill 512 tokens; prefill 88 and the second prompt's 100; and decode over 600 and 601 tokens.
    step_ends_ms = np.cumsum([10 + 51.2, 10 + 18.8, 11 + 0.6, 11 + 0.601])
    assert simulation.ttft_ms == pytest.approx([step_ends_ms[1], step_ends_ms[1] - 10])
    assert simulation.latency_ms == pytest.approx([step_ends_ms[3], step_ends_ms[1] - 10])
    assert simulation.compute_tbt_ms(99) == pytest.approx(11.6, rel=0.01)


def test_full_kv_cache_preempts_and_recomputes_newest_request():
    profile = make_profile(kv_tokens=96, prefill_token_ms=1, decode_seq_ms=0, context_token_ms=0)
    simulation = simulate_pool(make_traffic((0, 32, 30), (0, 32, 30)), [profile])
    # Both generate 17 tokens. The first then finishes alone, and the second prefills its 49 tokens again.
    assert simulation.requests["preemption_count"].tolist() == [0, 1]
    assert simulation.latency_ms == pytest.approx([74 + 29 * 10, 74 + 29 * 10 + 59 + 12 * 10])


def test_single_sequence_server_matches_m_d_1_queue():
    arrival_s = np.random.default_rng(0).exponential(0.2, 100_000).cumsum()
    traffic = Traffic.from_table(pd.DataFrame({"arrival_s": arrival_s, "prompt_tokens": 400, "output_tokens": 1}))
    simulation = simulate_pool(traffic, [make_profile(max_seqs=1, step_ms=60)])  # 100 ms a request, at half load
    assert simulation.latency_ms.mean() == pytest.approx(150, rel=0.02)  # the Pollaczek-Khinchine formula


ROUTED_REQUESTS = strategies.tuples(
    strategies.floats(0, 2), strategies.integers(1, 90), strategies.integers(1, 38), strategies.integers(0, 1)
)


@given(
    routed_requests=strategies.lists(ROUTED_REQUESTS, min_size=1, max_size=40).map(sorted),
    max_seqs=strategies.integers(1, 8),
    max_batch_tokens=strategies.integers(1, 64),
    replica_count=strategies.integers(1, 3),
    tokens_per_step=strategies.sampled_from([1, 1.3, 20]),
)
def test_every_request_finishes_within_batch_limits(
    routed_requests, max_seqs, max_batch_tokens, replica_count, tokens_per_step
):
    traffic = make_traffic(*(request[:3] for request in routed_requests))
    mode_indices = np.array([request[3] for request in routed_requests])
    limits = {"max_seqs": max_seqs, "max_batch_tokens": max_batch_tokens, "reload_s": 0.1}
    profiles = [
        make_profile(kv_tokens=128, **limits),
        make_profile(kv_tokens=300, tokens_per_step=tokens_per_step, draft_tokens=3, lookahead_steps=1, **limits),
    ]
    simulation = simulate_pool(traffic, profiles, replica_count, mode_indices=mode_indices)
    requests = simulation.requests
    assert (requests["generated_tokens"] == traffic.output_tokens).all()
    assert simulation.gap_histogram.sum() == (traffic.output_tokens - 1).sum()
    assert (requests["arrival_s"] + requests["reload_s"] <= requests["start_s"] + 1e-9).all()
    assert (requests["start_s"] < requests["first_token_s"]).all()
    assert (requests["first_token_s"] <= requests["last_token_s"]).all()
    assert simulation.maxima["step_tokens"] <= max_batch_tokens
    assert simulation.maxima["decoding_seqs"] <= max_seqs
    assert simulation.maxima["context_tokens"] <= 300


def test_early_stopping_does_not_change_slo_result():
    traffic = Traffic.from_table(make_arrivals(1000, 20))

    def list_results(stop_early):
        return [
            simulate_pool(traffic, [make_profile()], count, slo=Slo(1000, 70), stop_early=stop_early).meets_slo
            for count in range(1, 9)
        ]

    results = list_results(stop_early=True)
    assert results == list_results(stop_early=False)
    assert not results[0]
    assert results[-1]


def test_load_tie_goes_to_replica_with_mode_loaded():
    traffic = make_traffic(*((100 * index, 10, 10) for index in range(6)))
    profiles = [make_profile(reload_s=10), make_profile(reload_s=10)]
    simulation = simulate_pool(traffic, profiles, 2, mode_indices=np.arange(6) % 2)
    assert simulation.requests["reload_s"].tolist() == [0, 10, 0, 0, 0, 0]


def test_prefill_cost_grows_with_depth():
    profile = make_profile(prefill_token_ms=0, prefill_depth_ms=1e-3)
    simulation = simulate_pool(make_traffic((0, 600, 1)), [profile])
    assert simulation.ttft_ms == pytest.approx(2 * 10 + 1e-3 * (512 * 256 + 88 * (512 + 44)))


def test_request_cost_delays_batch_and_overhead_does_not():
    traffic = make_traffic((0, 10, 1), (0, 10, 1))
    simulation = simulate_pool(traffic, [make_profile(request_ms=3, overhead_ms=100)])
    assert simulation.latency_ms == pytest.approx(10 + 2 + 2 * 3 + 100)


def test_speculation_takes_fewer_steps_that_cost_more():
    profile = make_profile(tokens_per_step=2.5, draft_tokens=4, draft_token_ms=0.5, context_token_ms=0)
    simulation = simulate_pool(make_traffic((0, 10, 21)), [profile])
    assert simulation.latency_ms - simulation.ttft_ms == pytest.approx(8 * (10 + 1 + 2))
    assert simulation.gap_histogram.sum() == 20


def test_longest_context_slows_decode_step():
    profile = make_profile(context_skew_ms=0.01, context_token_ms=0)
    simulation = simulate_pool(make_traffic((0, 400, 2), (0, 100, 2)), [profile])
    assert simulation.latency_ms - simulation.ttft_ms == pytest.approx(10 + 2 + 0.01 * 300)


def test_lookahead_defers_arrival_by_one_step():
    profile = make_profile(lookahead_steps=1, prefill_token_ms=0, decode_seq_ms=0, context_token_ms=0)
    simulation = simulate_pool(make_traffic((0, 10, 9), (0.015, 10, 1)), [profile])
    assert simulation.ttft_ms == pytest.approx([10, 5 + 10 + 10])


@pytest.mark.parametrize(
    ("prefix_caching", "cached_tokens", "expected_prefill_tokens"),
    [(False, None, 100), (True, None, 36), (True, 0, 100)],
)
def test_prefix_is_skipped_by_caching_mode_unless_hits_are_recorded(
    prefix_caching, cached_tokens, expected_prefill_tokens
):
    request = {"arrival_s": 0, "prompt_tokens": 100, "output_tokens": 1, "prefix_tokens": 70}
    traffic = Traffic.from_table(pd.DataFrame([request | {"cached_tokens": cached_tokens}]))
    simulation = simulate_pool(traffic, [make_profile(prefix_caching=prefix_caching)])
    assert simulation.ttft_ms == pytest.approx(10 + 0.1 * expected_prefill_tokens)
