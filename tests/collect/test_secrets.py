"""Test that no secret reaches a journal, a metadata file, the dry run or an error."""

import json
from types import SimpleNamespace

import pytest

from rrlab.collect.collector import collect_traces
from rrlab.collect.dry_run import plan_dry_run
from rrlab.collect.provenance import describe_mode
from rrlab.errors import InputError
from rrlab.report.dry_run import format_dry_run
from rrlab.storage.hashing import hash_value
from rrlab.workflows.experiment import load_experiment
from rrlab.workflows.merge import merge_tables
from rrlab.workflows.rescore import rescore_table
from tests.collect.support import echo_prompt, get_prompt, read_files, write_experiment
from tests.fake_server import start_fake_server

SECRET_REQUEST_TOML = 'request = { api_key = "SECRET-1", user = "SECRET-2" }'
LAUNCHED_EXPERIMENT_TOML = """
model = "m"
baseline = "a"
[workload]
generate = 4
[modes.a]
engine = "vllm"
args = ["--hf-token", "SECRET-1", "--otlp-traces-endpoint", "https://user:SECRET-2@127.0.0.1/x"]
env = { S3_PASS = "SECRET-3", STORAGE_ACCOUNT = "SECRET-4" }
request = { api_key = "SECRET-5" }
"""


def read_collection_text(traces_path):
    files = read_files(traces_path.parent)
    return "".join(content.decode() for name, content in files.items() if name.startswith(traces_path.name))


def test_api_key_reaches_no_file(tmp_path, traces_path, monkeypatch):
    monkeypatch.setenv("KEY", "sk-secret")
    with start_fake_server(lambda body: 401 if get_prompt(body) == "question 1" else echo_prompt(body)) as server:
        collect_traces(write_experiment(tmp_path, server.url, extra_toml='api_key_env = "KEY"'), traces_path)
    text = read_collection_text(traces_path)
    assert "Bearer ***" in text
    assert "sk-secret" not in text


def test_request_fields_quoted_by_server_reach_no_file(tmp_path, traces_path):
    def quote_body_in_error(body):
        if get_prompt(body) == "question 1":
            return [{"error": f"invalid fields {body.get('api_key')} {body.get('user')}"}]
        return echo_prompt(body)

    with start_fake_server(quote_body_in_error) as server:
        collect_traces(write_experiment(tmp_path, server.url, extra_toml=SECRET_REQUEST_TOML), traces_path)
    text = read_collection_text(traces_path)
    assert "invalid fields *** ***" in text
    assert "SECRET" not in text


@pytest.fixture
def launched_experiment(tmp_path):
    (tmp_path / "e.toml").write_text(LAUNCHED_EXPERIMENT_TOML)
    return load_experiment(tmp_path / "e.toml")


def test_mode_description_holds_no_secret_or_its_digest(launched_experiment):
    text = describe_mode(launched_experiment, "a").model_dump_json()
    assert "SECRET" not in text
    assert hash_value("SECRET-3") not in text
    assert hash_value("SECRET-4") not in text


def test_dry_run_holds_no_secret(launched_experiment):
    assert "SECRET" not in "\n".join(format_dry_run(plan_dry_run(launched_experiment)))


@pytest.fixture
def unmasked_collection(tmp_path, traces_path, echo_server):
    """Return a collection whose journal and metadata hold mode b's request fields in clear, as format 1 allows."""
    experiment = write_experiment(tmp_path, echo_server.url, extra_toml=SECRET_REQUEST_TOML)
    collect_traces(experiment, traces_path)
    metadata_path = tmp_path / "t.csv.meta.json"
    metadata = json.loads(metadata_path.read_text())
    [start] = metadata["starts"]
    start["modes"]["b"]["settings"]["request"] = experiment.modes["b"].request
    metadata_path.write_text(json.dumps(metadata))
    journal_path = tmp_path / "t.csv.journal"
    _, *other_lines = journal_path.read_text().splitlines(keepends=True)
    journal_path.write_text("".join([json.dumps(start), "\n", *other_lines]))
    return SimpleNamespace(experiment=experiment, metadata_path=metadata_path, journal_path=journal_path)


def test_unmasked_journal_resumes_without_copying_secrets(tmp_path, traces_path, echo_server, unmasked_collection):
    original_journal = unmasked_collection.journal_path.read_text()
    table = collect_traces(write_experiment(tmp_path, echo_server.url, 9, SECRET_REQUEST_TOML), traces_path)
    assert len(table) == 18
    assert "SECRET" not in unmasked_collection.metadata_path.read_text()
    assert "SECRET" not in unmasked_collection.journal_path.read_text().removeprefix(original_journal)


def test_rescore_copies_no_secret(tmp_path, traces_path, unmasked_collection):
    rescore_table(unmasked_collection.experiment.path, traces_path, tmp_path / "new.csv")
    assert "SECRET" not in (tmp_path / "new.csv.meta.json").read_text()


@pytest.mark.usefixtures("unmasked_collection")
def test_merge_copies_no_secret(tmp_path, traces_path):
    merge_tables([traces_path], tmp_path / "new.csv")
    assert "SECRET" not in (tmp_path / "new.csv.meta.json").read_text()


@pytest.mark.usefixtures("unmasked_collection")
def test_changed_masked_setting_is_refused(tmp_path, traces_path, echo_server):
    experiment = write_experiment(tmp_path, echo_server.url, 9, SECRET_REQUEST_TOML.replace("SECRET-2", "SECRET-3"))
    with pytest.raises(InputError, match="mode 'b' has changed") as error_info:
        collect_traces(experiment, traces_path)
    assert "SECRET" not in str(error_info.value)


@pytest.mark.usefixtures("unmasked_collection")
def test_rotated_credential_is_accepted(tmp_path, traces_path, echo_server):
    experiment = write_experiment(tmp_path, echo_server.url, 9, SECRET_REQUEST_TOML.replace("SECRET-1", "SECRET-3"))
    assert len(collect_traces(experiment, traces_path)) == 18
