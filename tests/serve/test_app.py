"""Request validation and access control."""

import json

import pytest

from rrlab.errors import InputError
from rrlab.serve import lifecycle
from rrlab.workflows.serve import serve_experiment
from tests.fake_server import start_fake_server
from tests.serve.support import HELLO_REQUEST, make_greeting, run_gateway, write_experiment

CHAT_BODY = json.dumps({"messages": HELLO_REQUEST}).encode()


@pytest.fixture(scope="module")
def server():
    with start_fake_server(make_greeting) as server:
        yield server


@pytest.fixture(scope="module")
def keyless_gateway(server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("keyless")
    write_experiment(directory, server.url, server.url, "max_body_mb = 0.001")
    with run_gateway(directory) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def keyed_gateway(server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("keyed")
    write_experiment(directory, server.url, server.url)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RRLAB_API_KEY", "secret")
        with run_gateway(directory) as gateway:
            monkeypatch.undo()
            yield gateway


def assert_response_status(gateway, server, expected_status, body=CHAT_BODY, headers=None):
    """Assert the status of one request, and that it reaches `server` only if it succeeds."""
    server.request_bodies.clear()
    assert gateway.post_body(body, headers) == expected_status
    assert len(server.request_bodies) == (1 if expected_status == 200 else 0)


@pytest.mark.parametrize(
    "body", [b"{", b"[]", pytest.param(b"[" * 1040, id="nested"), b'{"messages": [1]}', b'{"messages": 1}', b"\xff"]
)
def test_malformed_body_is_refused(keyless_gateway, server, body):
    assert_response_status(keyless_gateway, server, 400, body)


def test_oversized_body_is_refused(keyless_gateway, server):
    assert_response_status(keyless_gateway, server, 413, b" " * 2000)


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Origin": "http://page.example"}, 403),
        ({"Host": "page.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 200),
    ],
)
def test_keyless_gateway_requires_loopback_headers(keyless_gateway, server, headers, expected_status):
    assert_response_status(keyless_gateway, server, expected_status, headers=headers)


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [({}, 401), ({"Authorization": "Bearer wrong"}, 401), ({"Authorization": "Bearer secret"}, 200)],
)
def test_keyed_gateway_requires_key(keyed_gateway, server, headers, expected_status):
    assert_response_status(keyed_gateway, server, expected_status, headers=headers)


def test_health_hides_workers_from_unauthorized_client(keyed_gateway):
    assert json.loads(keyed_gateway.fetch_page("/health")) == {"status": "ok"}


def test_non_loopback_host_requires_key(server, tmp_path, monkeypatch):
    monkeypatch.delenv("RRLAB_API_KEY", raising=False)
    # The server is replaced, so that a regression cannot open an unauthenticated port.
    monkeypatch.setattr(lifecycle, "_serve_requests", lambda *_: pytest.fail("the gateway started"))
    experiment_path = write_experiment(tmp_path, server.url, server.url)
    with pytest.raises(InputError, match="needs an API key"):
        serve_experiment(experiment_path, tmp_path / "rules.json", host="0.0.0.0")
