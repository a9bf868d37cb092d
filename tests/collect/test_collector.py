"""Test whole collections on a fake server."""

import errno
import logging
import os
from types import SimpleNamespace

import pytest

import rrlab
from rrlab.collect.collector import collect_traces
from rrlab.collect.progress import use_progress_listener
from rrlab.errors import EngineError, InputError, StorageError
from tests.collect.support import FailingScript, echo_prompt, get_prompt, list_measured_requests, write_experiment
from tests.fake_server import make_answer_events, make_delta_event, start_fake_server


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    directory = tmp_path_factory.mktemp("collection")
    with start_fake_server(echo_prompt) as server:
        table = collect_traces(write_experiment(directory, server.url), directory / "t.csv")
    return SimpleNamespace(server=server, table=table.set_index(["mode", "request_id"]))


def test_modes_are_warmed_up_first(collection):
    first_bodies = collection.server.request_bodies[:6]
    assert {body["model"] for body in first_bodies if "Warm-up" in get_prompt(body)} == {"a", "b"}


def test_modes_are_interleaved_in_random_order(collection):
    requests = list_measured_requests(collection.server)
    assert [prompt for prompt, _ in requests] == [f"question {index // 2}" for index in range(16)]
    assert {mode for _, mode in requests[::2]} == {"a", "b"}


def test_outputs_are_scored_and_compared_with_baseline(collection):
    assert collection.table.score["a", "r1"] == 1
    assert collection.table.score["b", "r1"] == 0
    assert collection.table.similarity["b", "r0"] == pytest.approx(2 / 3, abs=1e-4)


def test_rows_have_prompt_lengths(collection):
    lengths = collection.table.loc[("a", "r1"), ["prompt_chars", "prefix_chars", "prompt_tokens"]]
    assert lengths.tolist() == [10, 9, 9]


def test_unmeasured_column_is_omitted(collection):
    assert "energy_j" not in collection.table


def test_collection_resumes_after_server_failure(tmp_path, traces_path):
    script = FailingScript(9)
    with start_fake_server(script) as server:
        experiment = write_experiment(tmp_path, server.url)
        with pytest.raises(EngineError, match=r"e.toml: mode '.': the server at .* stopped.* 9 rows"):
            collect_traces(experiment, traces_path)
        assert len(rrlab.read_traces(traces_path)) == 9
        with (tmp_path / "t.csv.journal").open("a") as journal_file:
            journal_file.write('{"kind": "row", "request_id": "partial')
        script.remaining_count = 100
        server.request_bodies.clear()
        table = collect_traces(experiment, traces_path)
        assert len(collect_traces(experiment, traces_path)) == 16
    assert len(table) == 16
    assert set(table.status) == {"ok"}
    assert len(list_measured_requests(server)) == 7
    priming_bodies = [body for body in server.request_bodies if get_prompt(body) == "question 3"]
    assert ("a", 1) in [(body["model"], body["max_tokens"]) for body in priming_bodies]


def test_refused_request_is_recorded_without_score(tmp_path):
    def refuse_one_request(body):
        if get_prompt(body) == "question 3" and body["model"] == "b":
            return 400
        return echo_prompt(body)

    with start_fake_server(refuse_one_request) as server:
        table = collect_traces(write_experiment(tmp_path, server.url), tmp_path / "t.jsonl")
    failures = table[table.status != "ok"]
    assert failures[["request_id", "mode"]].to_numpy().tolist() == [["r3", "b"]]
    assert failures.score.isna().all()


def test_hung_request_is_recorded_as_timeout(tmp_path, traces_path):
    with start_fake_server(lambda body: [5.0] if get_prompt(body) == "question 2" else echo_prompt(body)) as server:
        table = collect_traces(write_experiment(tmp_path, server.url, 4, "[collect]\ntimeout_s = 0.5"), traces_path)
    failures = table[table.status != "ok"]
    assert failures[["request_id", "status"]].to_numpy().tolist() == [["r2", "timeout"]] * 2


def test_token_count_of_wrong_type_is_unknown(tmp_path, traces_path):
    events = [make_delta_event("stop", content="x"), {"usage": {"prompt_tokens": 9, "completion_tokens": "many"}}]
    with start_fake_server(lambda _: events) as server:
        table = collect_traces(write_experiment(tmp_path, server.url, 2), traces_path)
    assert set(table.prompt_tokens) == {9}
    assert "output_tokens" not in table


def test_unreachable_server_is_reported_before_measuring(tmp_path, traces_path, echo_server, run_cli):
    with start_fake_server(echo_prompt) as stopped_server:
        experiment = write_experiment(tmp_path, echo_server.url, b_url=stopped_server.url)
    result = run_cli("collect", experiment.path, "--out", traces_path)
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1
    assert f"mode 'b': the server at {stopped_server.url}" in result.stderr
    assert list_measured_requests(echo_server) == []


def test_full_disk_loses_no_recorded_row(tmp_path, traces_path, echo_server, monkeypatch):
    sync_calls = []

    def sync_until_full(file_descriptor):
        sync_calls.append(file_descriptor)
        if len(sync_calls) > 6:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    experiment = write_experiment(tmp_path, echo_server.url)
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space left"):
        patch.setattr(os, "fsync", sync_until_full)
        collect_traces(experiment, traces_path)
    echo_server.request_bodies.clear()
    assert len(collect_traces(experiment, traces_path)) == 16
    assert len(list_measured_requests(echo_server)) == 11


def test_removed_request_keeps_its_score(tmp_path, traces_path, echo_server):
    original_table = collect_traces(write_experiment(tmp_path, echo_server.url, 8), traces_path)
    table = collect_traces(write_experiment(tmp_path, echo_server.url, 3), traces_path)
    assert table.score.equals(original_table.score)


def test_run_ignores_removed_requests(tmp_path, traces_path, echo_server):
    collect_traces(write_experiment(tmp_path, echo_server.url, 8), traces_path)
    experiment = write_experiment(tmp_path, echo_server.url, 3)
    assert rrlab.run(experiment.path, traces=traces_path, out=None)["requests"] == 3


def test_zero_budget_without_rows_is_refused(tmp_path, traces_path, echo_server):
    with pytest.raises(InputError, match="budget ended before any request"):
        collect_traces(write_experiment(tmp_path, echo_server.url), traces_path, budget_s=0)


def test_progress_is_logged_and_not_printed(tmp_path, traces_path, echo_server, caplog, capsys):
    with caplog.at_level(logging.INFO, "rrlab"):
        collect_traces(write_experiment(tmp_path, echo_server.url), traces_path)
    assert caplog.messages[-1] == "Measured 16/16 rows, 0 min 0 s left"
    assert capsys.readouterr() == ("", "")


def test_installed_listener_receives_progress(tmp_path, traces_path, echo_server):
    events = []
    listener = SimpleNamespace(
        start=lambda *counts: events.append(counts),
        update=lambda *counts: events.append(counts[:2]),
        stop=lambda: events.append("stop"),
    )
    with use_progress_listener(listener):
        collect_traces(write_experiment(tmp_path, echo_server.url, 1), traces_path)
    assert events == [(0, 2), (1, 2), (2, 2), "stop"]


def test_run_collects_once_and_uses_only_features_known_before_sending(tmp_path):
    with start_fake_server(echo_prompt) as server:
        experiment = write_experiment(tmp_path, server.url)
        rrlab.run(experiment.path, out=tmp_path / "out")
    results = rrlab.run(experiment.path, out=tmp_path / "out")
    assert results["requests"] == 8
    assert "prompt_chars" in results["settings"]["features"]
    assert "prompt_tokens" not in results["settings"]["features"]


def test_run_warns_about_mode_that_stops_early(tmp_path):
    def stop_early_in_mode_b(body):
        if body["model"] == "a":
            return [0.1, *make_answer_events("x", 20)]
        return [0.03, *make_answer_events("x", 4)]

    with start_fake_server(stop_early_in_mode_b) as server:
        results = rrlab.run(write_experiment(tmp_path, server.url, 4).path, out=tmp_path)
    assert results["answer"][1].startswith("Warning: b looks fast only because it stops early")
