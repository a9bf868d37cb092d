"""Test which failures a resumed collection measures again."""

import pytest

from rrlab.collect.collector import collect_traces
from rrlab.collect.retries import MAX_ATTEMPTS
from rrlab.collect.status import is_collection_incomplete
from tests.collect.support import MAX_TOKENS, echo_prompt, get_prompt, list_measured_requests, write_experiment
from tests.fake_server import start_fake_server

FAILING_REQUEST = ("question 3", "a")


def make_failing_script(response):
    def respond(body):
        is_failing = (get_prompt(body), body["model"]) == FAILING_REQUEST and body["max_tokens"] == MAX_TOKENS
        return response if is_failing else echo_prompt(body)

    return respond


@pytest.mark.parametrize("response", [429, 503, 500, [None]])
def test_transient_failure_is_measured_again(tmp_path, traces_path, response):
    with start_fake_server(make_failing_script(response)) as server:
        experiment = write_experiment(tmp_path, server.url, 4)
        assert collect_traces(experiment, traces_path).status.ne("ok").sum() == 1
        server.script = echo_prompt
        table = collect_traces(experiment, traces_path)
    assert table.status.tolist() == ["ok"] * 8


@pytest.mark.parametrize(("status_code", "expected_count"), [(400, 1), (429, MAX_ATTEMPTS)])
def test_attempts_are_bounded(tmp_path, traces_path, status_code, expected_count):
    with start_fake_server(make_failing_script(status_code)) as server:
        experiment = write_experiment(tmp_path, server.url, 4)
        for _ in range(MAX_ATTEMPTS + 1):
            collect_traces(experiment, traces_path)
    assert list_measured_requests(server).count(FAILING_REQUEST) == expected_count


def test_failed_answer_is_collected_again(tmp_path, traces_path):
    with start_fake_server(make_failing_script(503)) as server:
        experiment = write_experiment(tmp_path, server.url, 4, limit=2)
        collect_traces(experiment, traces_path)
        assert "rejected" in set(collect_traces(experiment, traces_path, top_up=["b"]).status)
        server.script = echo_prompt
        assert set(collect_traces(experiment, traces_path).status) == {"ok"}


def test_table_with_pending_retry_is_usable_without_its_server(tmp_path, traces_path, caplog):
    with start_fake_server(make_failing_script(429)) as server:
        experiment = write_experiment(tmp_path, server.url, 4)
        expected_table = collect_traces(experiment, traces_path)
        server.script = lambda _: 500
        assert not is_collection_incomplete(experiment, traces_path)
        assert collect_traces(experiment, traces_path).equals(expected_table)
    assert "Retries and teacher forcing are skipped" in caplog.text
