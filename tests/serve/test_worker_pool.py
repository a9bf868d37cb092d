"""Memory limits, fallbacks and recovery, against fake workers."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.fake_server import ScriptedHandler, start_fake_server
from tests.serve.support import HELLO_REQUEST, make_greeting, run_gateway, wait_until, write_experiment
from tests.support import write_rule_table

# Its KV cache holds 8 tokens per MB.
MODEL_CONFIG = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}


def write_memory_limited_experiment(directory, a_url, b_url, settings=""):
    """Write an experiment whose two modes take 300 MB of 400 MB, which leaves a KV cache of 800 tokens."""
    (directory / "config.json").write_text(json.dumps(MODEL_CONFIG))
    mode_toml = 'config = "config.json"\nweights_mb = 100\nworkspace_mb = 50\n'
    write_experiment(directory, a_url, b_url, f"memory_mb = 400\n{settings}", mode_toml, mode_toml)


def test_requests_over_memory_limit_are_queued_or_rejected(tmp_path):
    may_respond = threading.Event()

    def respond_when_released(body):
        may_respond.wait(timeout=120)
        return make_greeting(body)

    with start_fake_server(respond_when_released) as server_a, start_fake_server(make_greeting) as server_b:
        write_memory_limited_experiment(tmp_path, server_a.url, server_b.url, "queue = 1")
        with run_gateway(tmp_path) as gateway, ThreadPoolExecutor() as executor:
            admitted = executor.submit(gateway.request_mode, max_tokens=600)
            wait_until(lambda: server_a.request_bodies)
            queued = executor.submit(gateway.request_mode, max_tokens=600)
            wait_until(lambda: "rrlab_waiting_requests 1.0" in gateway.fetch_page("/metrics"))

            with pytest.raises(openai.RateLimitError) as queue_full:
                gateway.send_chat(max_tokens=600)
            assert queue_full.value.response.headers["Retry-After"] == "1"
            with pytest.raises(openai.InternalServerError, match="more memory than the limit"):
                gateway.send_chat("b", max_tokens=900)
            assert gateway.request_mode("b", max_tokens=100) == "b"
            assert len(server_a.request_bodies) == 1

            may_respond.set()
            assert admitted.result() == queued.result() == "a"
            rows = gateway.wait_for_log_rows(5)
            assert "rrlab_reserved_bytes 3.145728e+08" in gateway.fetch_page("/metrics")  # 300 MB
    assert sorted((row["admission"], row["path"], row["status"]) for row in rows) == [
        ("deferred", "overflow", "ok"),
        ("direct", "warm", "ok"),
        ("direct", "warm", "ok"),
        ("rejected", "overflow", "rejected"),
        ("rejected", "overflow", "rejected"),
    ]


def test_reservation_includes_batched_prompts_and_tools(tmp_path):
    cases = [
        ({"prompt": ["hi"] * 9}, 503),
        ({"prompt": [7] * 9}, 200),
        ({"messages": HELLO_REQUEST, "tools": ["x" * 3000]}, 503),
        ({"messages": HELLO_REQUEST}, 200),
    ]
    with start_fake_server(make_greeting) as server:
        write_memory_limited_experiment(tmp_path, server.url, server.url)
        with run_gateway(tmp_path) as gateway:
            for body, expected_status in cases:
                assert gateway.post_body(json.dumps(body | {"max_tokens": 100}).encode()) == expected_status


def test_dead_worker_uses_fallback_or_rejects_until_recovery(tmp_path):
    with start_fake_server(make_greeting) as server_a:
        with start_fake_server(make_greeting) as stopped_server:
            pass
        b_extra = f'fallback = "a"\n[modes.c]\nurl = "{stopped_server.url}"'
        write_experiment(tmp_path, server_a.url, stopped_server.url, b_extra=b_extra)
        write_rule_table(tmp_path / "rules.json", "a", ({"task": ["b"]}, "b"), ({"task": ["c"]}, "c"))
        with run_gateway(tmp_path) as gateway:
            assert gateway.fetch_worker_states() == {"b": "dead", "c": "dead", "a": "ready"}
            assert gateway.request_mode("b") == "a"
            row = gateway.wait_for_log_rows(1)[0]
            assert row.items() >= {"choice": "b", "worker": "a", "admission": "fallback", "path": "overflow"}.items()

            with pytest.raises(openai.InternalServerError, match="its worker is down") as rejection:
                gateway.send_chat("c")
            assert rejection.value.status_code == 503
            assert rejection.value.response.headers["Retry-After"] == "1"

            with start_fake_server(make_greeting, port=stopped_server.server_port):
                wait_until(lambda: gateway.request_mode("b") == "b")


def test_request_is_retried_on_fallback_when_worker_has_stopped(tmp_path):
    with start_fake_server(make_greeting) as server_a, start_fake_server(make_greeting) as server_b:
        write_experiment(tmp_path, server_a.url, server_b.url, b_extra='fallback = "a"')
        with run_gateway(tmp_path) as gateway:
            server_b.shutdown()
            server_b.server_close()
            assert gateway.request_mode("b") == "a"
            assert gateway.fetch_worker_states()["b"] == "dead"


def test_repeated_server_errors_and_failed_probe_mark_worker_dead(tmp_path):
    with start_fake_server(make_greeting) as server_a, start_fake_server(lambda _: 500) as server_b:
        write_experiment(tmp_path, server_a.url, server_b.url)
        with run_gateway(tmp_path) as gateway:
            for _ in range(3):
                with pytest.raises(openai.InternalServerError):
                    gateway.send_chat("b")
            wait_until(lambda: gateway.fetch_worker_states()["b"] == "dead")


class SleepAwareHandler(ScriptedHandler):
    """Also accepts requests to sleep and wake, and records their paths in the server's `control_paths`."""

    def do_POST(self):
        if self.path.startswith("/v1/"):
            super().do_POST()
            return
        self.server.control_paths.append(self.path)
        self.send_response(200)
        self.end_headers()


def test_running_servers_that_exceed_memory_switch_by_sleep_and_wake(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODEL_CONFIG))
    mode_toml = 'config = "config.json"\nweights_mb = 250\nworkspace_mb = 50\nswitch = "sleep"\n'
    with start_fake_server(make_greeting) as server_a, start_fake_server(make_greeting) as server_b:
        for server in (server_a, server_b):
            server.RequestHandlerClass = SleepAwareHandler
            server.control_paths = []
        write_experiment(
            tmp_path, server_a.url, server_b.url, "memory_mb = 400\nleast_stay_s = 0", mode_toml, mode_toml
        )
        with run_gateway(tmp_path) as gateway:
            assert gateway.request_mode("b", max_tokens=2) == "b"
            assert gateway.fetch_worker_states() == {"a": "cold", "b": "ready"}
    assert server_a.control_paths == ["/sleep", "/wake_up", "/sleep"]
    assert server_b.control_paths == ["/sleep", "/wake_up"]
