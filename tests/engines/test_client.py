import asyncio
import threading

import pytest

from rrlab.engines.client import (
    Endpoint,
    GenerationResult,
    ToolCallText,
    apply_chunk,
    generate_completion,
    open_session,
)
from tests.fake_server import make_answer_events, make_delta_event, start_fake_server, start_stale_connection_server


def generate_completions(script, request_count=1, timeout_s=20, **endpoint_fields):
    """Send `request_count` concurrent requests to a fake server that runs `script`."""

    async def send_requests(endpoint):
        async with open_session() as session:
            requests = [generate_completion(session, endpoint, {}, timeout_s) for _ in range(request_count)]
            return await asyncio.gather(*requests)

    with start_fake_server(script) as server:
        return asyncio.run(send_requests(Endpoint(server.url, "m", **endpoint_fields)))


def test_role_only_chunk_is_not_the_first_token():
    events = [make_delta_event(role="assistant", content=""), 0.1, *make_answer_events("hi")]
    [result] = generate_completions(lambda _: events)
    assert 100 <= result.ttft_ms <= result.latency_ms


def test_reasoning_counts_as_first_token_but_not_as_output():
    events = [make_delta_event(reasoning_content="hm"), 0.3, *make_answer_events("hi")]
    [result] = generate_completions(lambda _: events)
    assert result.ttft_ms < result.latency_ms - 50
    assert result.output == "hi"


def test_token_count_comes_from_usage():
    [result] = generate_completions(lambda _: make_answer_events("five tokens in one chunk", completion_tokens=5))
    assert result.output_tokens == 5


def test_token_count_is_unknown_without_usage():
    [result] = generate_completions(lambda _: make_answer_events("hi")[:2])
    assert result.status == "ok"
    assert result.output_tokens is None


@pytest.mark.parametrize(
    ("response", "expected_status"),
    [
        ([make_delta_event(content="a"), {"error": {"message": "engine died"}}], "error"),
        ([make_delta_event(content="a")], "error"),
        ([make_delta_event("abort")], "error"),
        (["not an object"], "error"),
        (500, "error"),
        (429, "rejected"),
        ([make_delta_event(content="a"), 2.0], "timeout"),
    ],
)
def test_failure_is_returned_with_its_status(response, expected_status):
    [result] = generate_completions(lambda _: response, timeout_s=0.5)
    assert result.status == expected_status
    assert result.error
    assert result.latency_ms > 0


def test_api_key_is_redacted_from_error():
    [result] = generate_completions(lambda _: 401, api_key="sk-secret")
    assert result.error == "HTTP 401: refused Bearer ***"


def test_secret_values_are_redacted_from_error():
    [result] = generate_completions(lambda _: [{"error": "bad field FAKE6"}], secret_values=("FAKE6",))
    assert result.error == "error event: bad field ***"


def test_client_has_no_connection_limit():
    request_count = 130  # aiohttp's default limit is 100.
    barrier = threading.Barrier(request_count, timeout=15)
    results = generate_completions(lambda _: make_answer_events(str(barrier.wait())), request_count)
    assert {result.status for result in results} == {"ok"}


def test_result_fields_match_the_journal_format():
    assert list(vars(GenerationResult())) == [
        *("status", "latency_ms", "ttft_ms", "prompt_tokens", "output_tokens", "cached_tokens"),
        *("queue_ms", "prefill_ms", "decode_ms", "finish_reason", "output", "error", "reasoning", "tool_calls"),
    ]


def test_reasoning_is_kept_apart_from_output():
    result = GenerationResult()
    for delta in ({"reasoning_content": "a"}, {"reasoning": "b"}, {"content": "c"}):
        apply_chunk(result, {"choices": [{"delta": delta}]}, 1)
    assert (result.reasoning, result.output) == ("ab", "c")


def test_interleaved_tool_calls_are_assembled_by_index():
    result = GenerationResult()
    for index, function in [(0, {"name": "f", "arguments": "{"}), (1, {"name": "g"}), (0, {"arguments": "}"})]:
        apply_chunk(result, {"choices": [{"delta": {"tool_calls": [{"index": index, "function": function}]}}]}, 1)
    assert result.tool_calls == [ToolCallText("f", "{}"), ToolCallText("g", "")]


def apply_chunks(*chunks):
    result = GenerationResult()
    for chunk in chunks:
        apply_chunk(result, chunk, 1)
    return result


@pytest.mark.parametrize(
    ("finish_reason", "expected_reason"),
    [("eos_token", "stop"), ("STOP", "stop"), ("model_length", "length"), ("function_call", "tool_calls")],
)
def test_finish_reason_gets_its_openai_name(finish_reason, expected_reason):
    [result] = generate_completions(lambda _: [make_delta_event(finish_reason, content="a")])
    assert (result.status, result.finish_reason) == ("ok", expected_reason)


@pytest.mark.parametrize(("max_tokens", "expected_reason"), [(8, "length"), (9, "stop")])
def test_missing_finish_reason_is_inferred_from_usage(max_tokens, expected_reason):
    content, _, usage = make_answer_events("hi", completion_tokens=8)
    [result] = generate_completions(lambda _: [content, usage], request_fields={"max_tokens": max_tokens})
    assert (result.status, result.finish_reason) == ("ok", expected_reason)
    assert result.latency_ms >= result.ttft_ms


@pytest.mark.parametrize("last_event", [None, {"object": "error", "message": "died"}, make_delta_event("unknown")])
def test_usage_does_not_make_an_interrupted_stream_successful(last_event):
    content, _, usage = make_answer_events("hi")
    [result] = generate_completions(lambda _: [content, usage, last_event])
    assert result.status == "error"


def test_server_that_does_not_stream_is_named():
    [result] = generate_completions(lambda _: {"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}]})
    assert "must support stream=true" in result.error


@pytest.mark.parametrize(
    "delta",
    [
        {"content": [{"type": "thinking", "thinking": [{"text": "a"}]}, {"type": "text", "text": "b"}]},
        {"content": [{"type": "reasoning", "summary": [{"text": "a"}]}, {"type": "text", "text": "b"}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": "a"}], "content": "b"},
        {"reasoning": "a", "reasoning_details": [{"text": "a"}], "refusal": "b"},
    ],
)
def test_content_shapes_give_reasoning_and_output(delta):
    result = apply_chunks(make_delta_event(**delta))
    assert (result.reasoning, result.output) == ("a", "b")


@pytest.mark.parametrize(
    ("functions", "expected_calls"),
    [
        ([{"name": "f", "arguments": {}}, {"arguments": {"x": 1}}], [("f", '{"x": 1}')]),
        ([{"name": "f", "arguments": "{"}, {"name": "f", "arguments": "}"}], [("f", "{}")]),
        ([{"name": "f", "arguments": "{}"}, {"name": "g", "arguments": "{}"}], [("f", "{}"), ("g", "{}")]),
    ],
)
def test_tool_call_deltas_with_one_index_are_assembled(functions, expected_calls):
    result = apply_chunks(*(make_delta_event(tool_calls=[{"index": 0, "function": item}]) for item in functions))
    assert result.tool_calls == [ToolCallText(*call) for call in expected_calls]


COUNTS = {"prompt_tokens": 9, "completion_tokens": 4}


@pytest.mark.parametrize(
    ("chunks", "expected_counts"),
    [
        ([{"usage": {"prompt_tokens": -1, "completion_tokens": -1}}], (None, None, None)),
        ([{"usage": COUNTS}, {"usage": {"prompt_tokens": 0, "completion_tokens": 0}}], (9, 4, None)),
        ([{"usage": {"input_tokens": 9}}, {"usage": {"output_tokens": 4}}], (9, 4, None)),
        ([{"usage": COUNTS | {"prompt_cache_hit_tokens": 8}}], (9, 4, 8)),
        ([{"choices": [{"finish_reason": "stop", "usage": COUNTS}]}], (9, 4, None)),
        ([make_delta_event("stop") | {"x_groq": {"usage": COUNTS}}], (9, 4, None)),
        (
            [{"usage": COUNTS | {"total_tokens": 16, "completion_tokens_details": {"reasoning_tokens": 3}}}],
            (9, 7, None),
        ),
        (
            [{"usage": COUNTS | {"total_tokens": 13, "completion_tokens_details": {"reasoning_tokens": 3}}}],
            (9, 4, None),
        ),
    ],
)
def test_usage_dialects_give_token_counts(chunks, expected_counts):
    result = apply_chunks(*chunks)
    assert (result.prompt_tokens, result.output_tokens, result.cached_tokens) == expected_counts


def test_request_succeeds_when_every_pooled_connection_is_stale():
    async def send_requests(endpoint):
        async with open_session() as session:
            await asyncio.gather(*(generate_completion(session, endpoint, {"wait": True}, 20) for _ in range(5)))
            return await generate_completion(session, endpoint, {}, 20)

    with start_stale_connection_server(5) as server:
        assert asyncio.run(send_requests(Endpoint(server.url, "m"))).output == "hi"
