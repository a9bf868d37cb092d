"""/v1/responses, unknown paths, and requests or clients that the gateway cannot handle normally."""

import itertools
import json
import socket
from urllib.parse import urlsplit

import openai
import pytest

from tests.fake_server import make_delta_event, start_fake_server
from tests.serve.support import HELLO_REQUEST, make_greeting, run_gateway, wait_until, write_experiment
from tests.support import write_rule_table, write_word_tokenizer

TEMPLATE = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}{{ messages[0].content }}"


def respond(body):
    if "endless" in body:
        return itertools.repeat(make_delta_event(content="x" * 50_000))
    if "input" not in body:
        return make_greeting(body)
    usage = {"input_tokens": 7, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 3}}
    response = {"id": f"resp-{body['model']}", "status": "completed", "error": None, "usage": usage, "output": []}
    if not body.get("stream"):
        return response
    events = [
        {"type": "response.created", "response": response | {"status": "in_progress", "usage": None}},
        {"type": "response.output_text.delta", "delta": "Hi"},
    ]
    if body["input"] != "truncate":
        events.append({"type": "response.completed", "response": response})
    return [*events, None]


@pytest.fixture(scope="module")
def server():
    with start_fake_server(respond) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(server, tmp_path_factory):
    """Route prompts of at least three words to mode b."""
    directory = tmp_path_factory.mktemp("gateway")
    b_extra = 'request = {reasoning_effort = "low"}'
    path = write_experiment(directory, server.url, server.url, "timeout_s = 2", "max_in_flight = 1", b_extra)
    path.write_text(f'tokenizer = "{write_word_tokenizer(directory, TEMPLATE)}"\n{path.read_text()}')
    write_rule_table(directory / "rules.json", "a", ({"prompt_tokens": {"min": 3}}, "b"))
    with run_gateway(directory) as gateway:
        yield gateway


def send_responses_request(gateway, text, **fields):
    return gateway.create_client().responses.with_raw_response.create(model="m", input=text, **fields)


def wait_for_row(gateway, response):
    request_id = response.headers["x-rrlab-request-id"]
    return wait_until(lambda: [row for row in gateway.wait_for_log_rows(1) if row["request_id"] == request_id])[0]


@pytest.mark.parametrize("stream", [False, True])
def test_responses_request_is_routed_and_logged(gateway, stream):
    response = send_responses_request(gateway, "one two three", max_output_tokens=9, stream=stream)
    if stream:
        assert [event.type for event in response.parse()][-1] == "response.completed"
    row = wait_for_row(gateway, response)
    expected = {"mode": "b", "status": "ok", "max_tokens": 9, "output_tokens": 2, "cached_tokens": 3}
    assert {name: row[name] for name in expected} == expected
    assert (row["ttft_ms"] is not None) == stream


def test_mode_fields_get_their_responses_names(gateway, server):
    send_responses_request(gateway, "one two three")
    assert server.request_bodies[-1] == {"model": "model-b", "input": "one two three", "reasoning": {"effort": "low"}}


def test_stored_response_is_continued_on_its_worker(gateway):
    response_id = send_responses_request(gateway, "one two three").parse().id
    assert send_responses_request(gateway, "one", previous_response_id=response_id).headers["x-rrlab-mode"] == "b"


def test_truncated_responses_stream_ends_with_error(gateway):
    with pytest.raises(openai.APIError, match="before the response was complete"):
        list(send_responses_request(gateway, "truncate", stream=True).parse())


def test_background_response_is_refused(gateway):
    with pytest.raises(openai.BadRequestError, match="`background` is not supported"):
        send_responses_request(gateway, "one", background=True)


@pytest.mark.parametrize(("path", "expected_status"), [("/embeddings", 404), ("/chat/completions", 405)])
def test_other_routes_get_an_openai_error(gateway, path, expected_status):
    with pytest.raises(openai.APIStatusError) as error:
        gateway.create_client().get(path, cast_to=object)
    assert (error.value.status_code, error.value.type) == (expected_status, "invalid_request_error")


@pytest.mark.parametrize("message", [{"role": "system", "content": "a b c"}, {"role": "user", "content": ["a", 1]}])
def test_request_is_not_refused_for_its_features(gateway, message):
    assert gateway.request_mode(messages=[message]) == "a"


def test_client_that_stops_reading_loses_its_slot(gateway):
    body = json.dumps({"messages": HELLO_REQUEST, "stream": True, "endless": True})
    request = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with socket.create_connection(("127.0.0.1", urlsplit(gateway.url).port)) as connection:
        connection.sendall(request.encode())
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert gateway.request_mode() == "a"
