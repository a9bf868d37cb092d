"""Forwarding, logging and metrics, against fake workers."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import quote, unquote

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import rrlab
from tests.fake_server import (
    ScriptedHandler,
    make_answer_events,
    make_delta_event,
    start_fake_server,
    start_stale_connection_server,
)
from tests.serve.support import HELLO_REQUEST, join_content, make_greeting, run_gateway, wait_until, write_experiment
from tests.support import SPECIAL_CHARACTER_NAMES, write_rule_table

SECRET = "sk-test-0123456789"


def respond_or_refuse(body):
    return 422 if "invalid" in body else make_greeting(body)


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    """Send one whole, two streamed and one invalid request through a gateway, and return what was observed."""
    directory = tmp_path_factory.mktemp("gateway")
    with start_fake_server(make_greeting) as server_a, start_fake_server(respond_or_refuse) as server_b:
        write_experiment(directory, server_a.url, server_b.url)
        with run_gateway(directory) as gateway:
            response = gateway.send_chat("%C3%BC", extra_body={"unknown": {"x": [1.5]}})
            chunks = list(gateway.send_chat("b", stream=True, max_tokens=9).parse())
            usage_chunks = list(gateway.send_chat("b", stream=True, stream_options={"include_usage": True}).parse())
            with pytest.raises(openai.UnprocessableEntityError) as error:
                gateway.send_chat("b", extra_body={"invalid": 1})
            return SimpleNamespace(
                response=response,
                chunks=chunks,
                usage_chunks=usage_chunks,
                error_text=error.value.response.text,
                upstream_bodies=server_a.request_bodies,
                rows=gateway.wait_for_log_rows(4),
                metrics=gateway.fetch_page("/metrics"),
                model_ids=[model.id for model in gateway.create_client().models.list()],
                log_path=directory / "log.jsonl",
            )


def test_models_route_lists_experiment_model(traffic):
    assert traffic.model_ids == ["m"]


def test_response_header_names_mode(traffic):
    assert traffic.response.headers["x-rrlab-mode"] == "a"


def test_unknown_fields_pass_through_in_both_directions(traffic):
    assert traffic.upstream_bodies == [{"model": "model-a", "messages": HELLO_REQUEST, "unknown": {"x": [1.5]}}]
    assert traffic.response.parse().unknown_field == 1


def test_client_key_is_not_sent_to_worker(traffic):
    assert traffic.error_text == "refused None"


def test_stream_is_forwarded_whole(traffic):
    assert join_content(traffic.chunks) == "Hi there"


def test_usage_event_is_forwarded_only_on_request(traffic):
    assert len(traffic.usage_chunks) == len(traffic.chunks) + 1
    assert traffic.usage_chunks[-1].usage.completion_tokens == 2


def test_log_has_one_row_per_request(traffic):
    outcomes = [(row["task"], row["worker"], row["status"]) for row in traffic.rows]
    assert outcomes == [("ü", "a", "ok"), ("b", "b", "ok"), ("b", "b", "ok"), ("b", "b", "error")]


def test_log_is_trace_table_with_features(traffic):
    row = rrlab.read_traces(traffic.log_path).iloc[1]
    assert row[["max_tokens", "prefix_chars", "output_tokens", "path"]].tolist() == [9, 5, 2, "warm"]


def test_logged_durations_add_up_to_latency(traffic):
    row = traffic.rows[1]
    assert row["queue_ms"] + row["reload_ms"] + row["prefill_ms"] + row["decode_ms"] == pytest.approx(row["latency_ms"])


def test_prefill_is_logged_only_for_streamed_response(traffic):
    assert traffic.rows[0]["prefill_ms"] is None
    assert traffic.rows[1]["prefill_ms"] >= 50


def test_log_contains_no_prompt(traffic):
    assert "hello" not in traffic.log_path.read_text()


def test_metrics_count_requests(traffic):
    assert 'rrlab_requests_total{mode="b",path="warm",status="ok"} 2.0' in traffic.metrics


def test_summary_command_counts_outcomes_by_mode(traffic, run_cli):
    summaries = json.loads(run_cli("summary", traffic.log_path, "--json").stdout)
    assert [(summary["mode"], summary["ok"], summary["failed"]) for summary in summaries] == [("a", 1, 0), ("b", 2, 1)]


def test_worker_error_that_quotes_key_is_redacted(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKER_KEY", SECRET)
    with start_fake_server(lambda _: 401) as server:
        write_experiment(tmp_path, server.url, server.url, a_extra='api_key_env = "WORKER_KEY"')
        with run_gateway(tmp_path) as gateway:
            with pytest.raises(openai.AuthenticationError) as error:
                gateway.send_chat()
            rows = gateway.wait_for_log_rows(1)
    assert error.value.response.text == "refused Bearer ***"
    assert SECRET not in json.dumps(rows)


def test_client_disconnect_cancels_upstream_request(tmp_path):
    long_stream = [make_delta_event(content="x"), 0.02] * 3000
    with start_fake_server(lambda _: long_stream) as server:
        write_experiment(tmp_path, server.url, server.url)
        with run_gateway(tmp_path) as gateway:
            with gateway.send_chat(stream=True).parse() as stream:
                next(stream)
            wait_until(lambda: server.disconnected_bodies, timeout_s=20)
            assert gateway.wait_for_log_rows(1)[0]["status"] == "cancelled"
            assert 'rrlab_worker_requests{mode="a"} 0.0' in gateway.fetch_page("/metrics")


def test_incomplete_stream_is_error(tmp_path):
    def truncate_stream(body):
        if "abort" in body:
            return [make_delta_event("abort")]
        if "n" in body:  # only one of the choices finishes
            return [make_delta_event("stop", content="a"), None]
        return [make_delta_event(content="half"), None]

    with start_fake_server(truncate_stream) as server:
        write_experiment(tmp_path, server.url, server.url)
        with run_gateway(tmp_path) as gateway:
            list(gateway.send_chat(stream=True, extra_body={"abort": 1}).parse())
            for fields in ({}, {"n": 2}):
                with pytest.raises(openai.APIError, match="stream ended before the response was complete"):
                    list(gateway.send_chat(stream=True, **fields).parse())
            assert [row["status"] for row in gateway.wait_for_log_rows(3)] == ["error"] * 3


def test_shutdown_lets_open_stream_finish(tmp_path):
    with start_fake_server(lambda _: [make_delta_event(content="a"), 1.5, *make_answer_events("b")]) as server:
        write_experiment(tmp_path, server.url, server.url)
        with run_gateway(tmp_path) as gateway:
            stream = gateway.send_chat(stream=True).parse()
            gateway.process.send_signal(signal.SIGTERM)
            assert join_content(stream) == "ab"
            assert gateway.process.wait() == 0
            assert gateway.wait_for_log_rows(1)[0]["status"] == "ok"


def test_shutdown_ends_stream_with_error_after_drain_timeout(tmp_path, monkeypatch):
    def end_headers(handler):
        """Give the body a length. As with a real engine's chunked body, closing the connection then does not end it."""
        handler.send_header("Content-Length", "1000000")
        BaseHTTPRequestHandler.end_headers(handler)

    monkeypatch.setattr(ScriptedHandler, "end_headers", end_headers)
    with start_fake_server(lambda _: [make_delta_event(content="a"), 30.0]) as server:
        write_experiment(tmp_path, server.url, server.url, "drain_s = 0.2")
        with run_gateway(tmp_path) as gateway:
            stream = gateway.send_chat(stream=True).parse()
            gateway.process.terminate()
            with pytest.raises(openai.APIError, match="before the response was complete"):
                list(stream)
            assert gateway.wait_for_log_rows(1)[0]["status"] == "error"


def test_special_characters_survive_headers_log_and_metrics(tmp_path):
    names = SPECIAL_CHARACTER_NAMES
    with start_fake_server(make_greeting) as server:
        modes_toml = "".join(f'modes.{json.dumps(name)}.url = "{server.url}"\n' for name in names)
        (tmp_path / "e.toml").write_text(f'model = "m"\nbaseline = "NA"\n{modes_toml}')
        write_rule_table(tmp_path / "rules.json", "NA", *(({"task": [name]}, name) for name in names))
        with run_gateway(tmp_path) as gateway:
            assert [unquote(gateway.request_mode(quote(name))) for name in names] == names
            gateway.wait_for_log_rows(len(names))
            families = text_string_to_metric_families(gateway.fetch_page("/metrics"))
    assert {sample.labels.get("mode") for family in families for sample in family.samples} == {None, *names}
    assert rrlab.read_traces(tmp_path / "log.jsonl").task.tolist() == names


def test_worker_is_not_dead_when_every_pooled_connection_is_stale(tmp_path):
    body = {"model": "m", "messages": HELLO_REQUEST, "stream": True}
    with start_stale_connection_server(5) as server:
        write_experiment(tmp_path, server.url, server.url)
        with run_gateway(tmp_path) as gateway, ThreadPoolExecutor(5) as executor:
            assert set(executor.map(gateway.post_body, [json.dumps(body | {"wait": True}).encode()] * 5)) == {200}
            assert gateway.post_body(json.dumps(body).encode()) == 200
            assert gateway.wait_for_log_rows(6)[-1]["admission"] == "direct"
