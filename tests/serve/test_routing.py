"""Conversation affinity, router reloading and memory pressure."""

import pytest

from rrlab.engines.client import GenerationResult
from rrlab.serve.affinity import ConversationTurn, PrefixCacheState
from tests.fake_server import start_fake_server
from tests.serve.support import HELLO_REQUEST, make_greeting, run_gateway, wait_until, write_experiment
from tests.support import write_rule_table


@pytest.fixture
def server():
    with start_fake_server(make_greeting) as server:
        yield server


def make_follow_up(first_prompt):
    """Make the second turn of the conversation that started with `first_prompt`."""
    return [{"role": "user", "content": first_prompt}, {"role": "assistant", "content": "Hi"}, *HELLO_REQUEST]


@pytest.mark.parametrize(("a_extra", "expected_mode"), [("", "a"), ("prefix_cache = false", "b")])
def test_conversation_stays_only_on_safe_mode_that_caches_prefixes(tmp_path, server, a_extra, expected_mode):
    write_experiment(tmp_path, server.url, server.url, a_extra=a_extra)
    with run_gateway(tmp_path) as gateway:
        assert gateway.request_mode() == "a"
        assert gateway.request_mode("b", make_follow_up("hello")) == expected_mode
        assert gateway.request_mode("b", make_follow_up("unseen")) == "b"
        assert gateway.request_mode("b", [{"role": "user", "content": "lossy"}]) == "b"
        assert gateway.request_mode("", make_follow_up("lossy")) == "a"
        first_row, follow_up_row, *_ = gateway.wait_for_log_rows(5)
    assert follow_up_row["choice"] == "b"
    assert follow_up_row["group"] == first_row["request_id"]


def make_cache_state(mode_name, prefill_ms, decode_ms):
    cache = PrefixCacheState(mode_name, caches_prefixes=True)
    result = GenerationResult(prompt_tokens=100, output_tokens=50, prefill_ms=prefill_ms, decode_ms=decode_ms)
    cache.record_generation(result, served_previous_turn=False)
    return cache


@pytest.mark.parametrize(("prefill_ms", "expected_to_stay"), [(1, False), (10**6, True)])
def test_conversation_moves_when_decoding_saves_more_than_prefill_costs(prefill_ms, expected_to_stay):
    slow_cache = make_cache_state("a", prefill_ms=10, decode_ms=1000)
    fast_cache = make_cache_state("b", prefill_ms=prefill_ms, decode_ms=500)
    turn = ConversationTurn("conversation", slow_cache, context_tokens=150, output_tokens=50)
    assert turn.should_keep_affinity(fast_cache) == expected_to_stay


def test_router_reloads_only_valid_file(tmp_path, server):
    router_path = tmp_path / "rules.json"
    write_experiment(tmp_path, server.url, server.url)
    write_rule_table(router_path, "a")
    with run_gateway(tmp_path) as gateway:
        write_rule_table(router_path, "b")
        wait_until(lambda: gateway.request_mode() == "b")
        router_path.write_text("{")
        wait_until(lambda: "rrlab_failed_reloads 1.0" in gateway.fetch_page("/metrics"))
        write_rule_table(router_path, "unknown")
        wait_until(lambda: "rrlab_failed_reloads 2.0" in gateway.fetch_page("/metrics"))
        assert gateway.request_mode() == "b"


def test_memory_pressure_is_read_from_workers(tmp_path):
    kv_cache_usage = 0.1

    def render_metrics():
        return f'vllm:kv_cache_usage_perc{{engine="0"}} {kv_cache_usage}\n'

    with start_fake_server(make_greeting, render_metrics) as server:
        write_experiment(tmp_path, server.url, server.url)
        write_rule_table(tmp_path / "rules.json", "a", ({"memory_pressure": {"min": 0.8}}, "b"))
        with run_gateway(tmp_path) as gateway:
            assert gateway.request_mode() == "a"
            kv_cache_usage = 0.9
            wait_until(lambda: gateway.request_mode() == "b")


@pytest.mark.parametrize(
    ("conditions", "expected_message"),
    [
        ({"prompt_tokens": {"min": 1}}, "needs the experiment's `tokenizer`"),
        ({"region": ["eu"]}, "reads 'region', which a request does not show"),
        ({"memory_pressure": {"min": 0.5}}, "no worker reports it"),
    ],
)
def test_gateway_refuses_router_with_unavailable_feature(tmp_path, server, run_cli, conditions, expected_message):
    experiment_path = write_experiment(tmp_path, server.url, server.url)
    router_path = write_rule_table(tmp_path / "rules.json", "a", (conditions, "b"))
    process = run_cli("serve", experiment_path, "--router", router_path, "--port", 0)
    assert process.returncode == 2
    [message] = process.stderr.splitlines()
    assert expected_message in message
