"""The gate's output files: stored records, overwrite protection and secrets. The workers are fake."""

import json
import shutil

import pytest

from rrlab.errors import InputError, StorageError
from rrlab.gate.history import append_record, read_records
from rrlab.storage.hashing import hash_value
from rrlab.workflows.gate import run_gate
from tests.fake_server import make_answer_events, start_fake_server
from tests.serve.support import write_experiment
from tests.support import ROOT

STORED_HISTORY_PATH = ROOT / "tests/stored/1/decisions.jsonl"
FIELD_SECRET = "field-secret-0123456789"
KEY_SECRET = "key-secret-0123456789"
GATE_TOML = """
[workload]
file = "requests.jsonl"
max_tokens = 4
[gate]
requests = 2
max_p95_ms = 120000
max_error_rate = 0
primary = { mode = "b", device = "cpu", preload = [] }
fallback = { mode = "a", device = "cpu", preload = [] }
"""


def quote_request_in_error(body):
    return [{"error": {"message": f"invalid field {body['tenant']}"}}]


def write_gate_experiment(directory, a_url, b_url):
    (directory / "requests.jsonl").write_text('{"prompt": "one"}\n{"prompt": "two"}\n')
    b_extra = f'api_key_env = "WORKER_KEY"\nrequest = {{ tenant = "{FIELD_SECRET}" }}\n{GATE_TOML}'
    return write_experiment(directory, a_url, b_url, b_extra=b_extra)


@pytest.fixture(scope="module", autouse=True)
def set_worker_key():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("WORKER_KEY", KEY_SECRET)
        yield


@pytest.fixture(scope="module")
def measured_directory(tmp_path_factory):
    """Run the gate once, with a primary whose errors quote a secret, and return the experiment's directory."""
    directory = tmp_path_factory.mktemp("gate")
    with (
        start_fake_server(lambda _: make_answer_events("Hi")) as server_a,
        start_fake_server(quote_request_in_error) as server_b,
    ):
        run_gate(write_gate_experiment(directory, server_a.url, server_b.url), out=directory / "out")
    return directory


@pytest.fixture
def directory(measured_directory, tmp_path):
    return shutil.copytree(measured_directory, tmp_path / "copy")


@pytest.fixture
def unmeasured_experiment_path(tmp_path):
    """Yield an experiment, and check afterwards that the gate did no work on it."""
    with start_fake_server(lambda _: 500) as server:
        yield write_gate_experiment(tmp_path, server.url, server.url)
    assert not server.request_bodies
    assert not (tmp_path / "runs").exists()


def check_status(directory, force=False):
    return run_gate(directory / "e.toml", out=directory / "out", measure=False, force=force)


@pytest.mark.parametrize("path", [STORED_HISTORY_PATH, ROOT / "tests/stored/1/gate/decisions.jsonl"])
def test_stored_records_round_trip(path):
    expected_records = [json.loads(line) for line in path.read_text().splitlines()]
    assert [record.to_dict() for record in read_records(path)] == expected_records


@pytest.mark.parametrize("line", ['{"format": 2}', '{"format": 1, "decision": {}}'])
def test_invalid_record_error_names_line(tmp_path, line):
    path = tmp_path / "decisions.jsonl"
    path.write_text(f"{line}\n")
    with pytest.raises(InputError, match="line 1: is not a decision record of format 1"):
        read_records(path)


def test_append_restores_missing_newline(tmp_path):
    path = tmp_path / "decisions.jsonl"
    path.write_text(STORED_HISTORY_PATH.read_text().strip())
    records = read_records(path)
    append_record(path, records[-1])
    assert read_records(path) == [*records, records[-1]]


@pytest.mark.parametrize("force", [False, True])
def test_gate_refuses_unrelated_history_file(unmeasured_experiment_path, tmp_path, force):
    path = tmp_path / "decisions.jsonl"
    path.write_text('{"decision": "hire"}\n')
    with pytest.raises(StorageError, match=r"decisions\.jsonl: already exists"):
        run_gate(unmeasured_experiment_path, out=tmp_path, force=force)
    assert path.read_text() == '{"decision": "hire"}\n'


def test_gate_refuses_history_file_that_is_input(unmeasured_experiment_path, tmp_path):
    (tmp_path / "decisions.jsonl").symlink_to("requests.jsonl")
    with pytest.raises(StorageError, match="is an input"):
        run_gate(unmeasured_experiment_path, out=tmp_path, force=True)


def test_gate_refuses_unrelated_worksheet(unmeasured_experiment_path, tmp_path):
    path = tmp_path / "worksheet.html"
    path.write_text("<p>Budget</p>")
    with pytest.raises(StorageError, match="--force"):
        run_gate(unmeasured_experiment_path, out=tmp_path)
    assert path.read_text() == "<p>Budget</p>"


def test_force_replaces_unrelated_worksheet(directory):
    path = directory / "out/worksheet.html"
    path.write_text("<p>Budget</p>")
    check_status(directory, force=True)
    assert "Use a, which passes." in path.read_text()


def test_status_requires_decision(unmeasured_experiment_path, tmp_path):
    with pytest.raises(InputError, match="holds no decision"):
        run_gate(unmeasured_experiment_path, out=tmp_path, measure=False)


def test_outputs_contain_no_secret(measured_directory):
    output_text = "".join(path.read_text() for path in (measured_directory / "out").rglob("*") if path.is_file())
    assert "b served nothing" in output_text
    assert FIELD_SECRET not in output_text
    assert KEY_SECRET not in output_text


def test_changed_secret_field_makes_decision_stale(directory):
    path = directory / "e.toml"
    path.write_text(path.read_text().replace(FIELD_SECRET, "another-tenant"))
    assert check_status(directory).stale_parts == ["runtime"]


def test_record_with_unmasked_secrets_is_current_and_not_copied(directory):
    history_path = directory / "out/decisions.jsonl"
    record = json.loads(history_path.read_text())
    record["configuration"]["runtime"]["modes"]["b"]["request"] = {"tenant": FIELD_SECRET}
    record["candidates"]["primary"]["readings"]["error"] = f"invalid field {FIELD_SECRET}"
    history_path.write_text(json.dumps(record))

    status = check_status(directory)

    assert status.is_passing
    assert FIELD_SECRET not in json.dumps(status.to_dict())
    assert FIELD_SECRET not in (directory / "out/worksheet.html").read_text()


def test_stored_environment_digest_of_credential_is_dropped(tmp_path):
    record = json.loads(STORED_HISTORY_PATH.read_text())
    record["configuration"]["runtime"]["modes"]["f16"]["env"] = {"HF_TOKEN": hash_value(KEY_SECRET)}
    path = tmp_path / "decisions.jsonl"
    path.write_text(json.dumps(record))
    assert read_records(path)[0].configuration.runtime.modes["f16"].env == {"HF_TOKEN": None}
