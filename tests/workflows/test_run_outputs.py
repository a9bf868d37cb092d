"""Check which files `rrlab run` writes, replaces and deletes."""

import json

import pytest

import rrlab
from rrlab.errors import StorageError
from tests.fake_server import make_answer_events, start_fake_server
from tests.support import compute_crossover_latency, make_traces

OPTIONS = {"baseline": "base", "lossless": ["short", "long"], "routers": ["tree"]}
TRAINABLE_TRACES = make_traces(60, compute_crossover_latency)
UNTRAINABLE_TRACES = make_traces(19, compute_crossover_latency)
USER_CONTENT = "written by the user\n"


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(USER_CONTENT)
    return path


def read_directory_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def server():
    with start_fake_server(lambda body: make_answer_events("text")) as fake_server:
        yield fake_server


@pytest.fixture
def experiment_path(server, tmp_path, monkeypatch):
    """Write an experiment with four unmeasured requests into the working directory."""
    monkeypatch.chdir(tmp_path)
    requests = [{"request_id": f"r{index}", "prompt": f"question {index}", "max_tokens": 5} for index in range(4)]
    (tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, requests)))
    path = tmp_path / "experiment.toml"
    path.write_text(
        'model = "a"\nbaseline = "a"\n[workload]\nfile = "requests.jsonl"\n'
        f'[modes.a]\nurl = "{server.url}"\n[modes.b]\nmodel = "b"\nurl = "{server.url}"\n'
    )
    return path


def test_run_collects_into_output_directory(experiment_path, tmp_path):
    rrlab.run(experiment_path, out=tmp_path / "out")
    assert rrlab.read_traces(tmp_path / "out/traces.csv").request_id.nunique() == 4


def test_run_without_output_directory_writes_nothing(experiment_path, tmp_path):
    files_before = read_directory_tree(tmp_path)
    assert rrlab.run(experiment_path, out=None)["requests"] == 4
    assert read_directory_tree(tmp_path) == files_before


def test_run_refuses_user_file_before_collecting(experiment_path, server, tmp_path):
    write_user_file(tmp_path / "out/report.html")
    with pytest.raises(StorageError, match=r"report\.html"):
        rrlab.run(experiment_path, out=tmp_path / "out")
    assert not server.request_bodies


@pytest.mark.parametrize("name", ["routers/tree.json", "routers/table.json", "decisions.csv", "rules.json"])
def test_run_refuses_user_file_with_output_name(tmp_path, name):
    write_user_file(tmp_path / name)
    files_before = read_directory_tree(tmp_path)
    with pytest.raises(StorageError, match=name):
        rrlab.run(traces=TRAINABLE_TRACES, **OPTIONS, out=tmp_path)
    assert read_directory_tree(tmp_path) == files_before


def test_force_replaces_only_files_that_run_writes(tmp_path):
    write_user_file(tmp_path / "routers/tree.json")
    unrelated_path = write_user_file(tmp_path / "routers/gbm.json")
    rrlab.run(traces=TRAINABLE_TRACES, **OPTIONS, out=tmp_path, force=True)
    assert rrlab.load(tmp_path / "routers/tree.json").modes
    assert unrelated_path.read_text() == USER_CONTENT


def test_run_deletes_its_stale_routers_but_not_user_files(tmp_path):
    user_path = write_user_file(tmp_path / "routers/gbm.json")
    rrlab.run(traces=TRAINABLE_TRACES, **OPTIONS, out=tmp_path)
    assert (tmp_path / "routers/tree.json").exists()
    rrlab.run(traces=UNTRAINABLE_TRACES, **OPTIONS, out=tmp_path)
    assert list(tmp_path.glob("routers/*")) == [user_path]
    assert user_path.read_text() == USER_CONTENT


def test_run_keeps_stale_router_that_is_its_input(tmp_path):
    rrlab.run(traces=TRAINABLE_TRACES, **OPTIONS, out=tmp_path)
    rule_path = tmp_path / "routers/tree.json"
    rrlab.run(traces=UNTRAINABLE_TRACES, baseline="base", routers=["table"], rule=rule_path, out=tmp_path)
    assert list(tmp_path.glob("routers/*")) == [rule_path]


@pytest.mark.parametrize(
    ("option", "name", "content"),
    [
        ("rule", "rules.json", '{"format": 1, "kind": "rules", "default": "base", "rules": []}'),
        ("params", "results.json", '{"tree": {"depth": 2}}'),
        ("traces", "decisions.csv", "request_id,mode,latency_ms\nr0,base,1\n"),
    ],
    ids=["rule", "params", "traces"],
)
def test_run_never_replaces_input(tmp_path, option, name, content):
    input_path = tmp_path / name
    input_path.write_text(content)
    options = {"traces": UNTRAINABLE_TRACES, option: input_path}
    with pytest.raises(StorageError, match="is an input"):
        rrlab.run(**options, baseline="base", out=tmp_path, force=True)
    assert input_path.read_text() == content
