"""The gateway appends only to its own log."""

import shutil

import pytest

from rrlab.errors import InputError, StorageError
from rrlab.serve import lifecycle
from rrlab.serve.request_log import open_request_log
from rrlab.workflows.serve import serve_experiment
from tests.fake_server import start_fake_server
from tests.serve.support import make_greeting, write_experiment
from tests.support import ROOT

STORED_LOG_PATH = ROOT / "tests/stored/1/gate/gateway.jsonl"


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "log.jsonl"


@pytest.mark.parametrize(
    "content",
    [
        b'{"request_id": 1, "mode": "a", "latency_ms": 5}\n',
        b'{"question": "2 + 2?", "choice": "B"}\n',
        b"notes\n",
        b"[]\n",
        b"\xff\n",
    ],
)
def test_log_refuses_unrelated_file(log_path, content):
    log_path.write_bytes(content)
    with pytest.raises(StorageError, match="already exists"), open_request_log(log_path, inputs=[]):
        pass
    assert log_path.read_bytes() == content


@pytest.mark.parametrize("content", [b"", STORED_LOG_PATH.read_bytes()], ids=["rotated", "stored"])
def test_log_appends_to_own_file(log_path, content):
    log_path.write_bytes(content)
    with open_request_log(log_path, inputs=[]) as request_log:
        assert request_log.append_row({"request_id": "new"})
    assert log_path.read_bytes() == content + b'{"request_id": "new"}\n'


def test_log_requires_jsonl_suffix(tmp_path):
    with pytest.raises(InputError, match=r"must end in \.jsonl"), open_request_log(tmp_path / "log.csv", inputs=[]):
        pass


def test_serve_refuses_log_that_is_experiment_input(tmp_path, log_path, monkeypatch):
    monkeypatch.setattr(lifecycle, "WorkerPool", lambda *_: pytest.fail("the gateway started"))
    shutil.copy(STORED_LOG_PATH, log_path)
    with start_fake_server(make_greeting) as server:
        experiment_path = write_experiment(
            tmp_path, server.url, server.url, b_extra='[workload]\nlengths = "log.jsonl"'
        )
        with pytest.raises(StorageError, match="is an input"):
            serve_experiment(experiment_path, tmp_path / "rules.json", port=0, log_path=log_path)
    assert log_path.read_bytes() == STORED_LOG_PATH.read_bytes()
