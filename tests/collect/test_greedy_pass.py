"""Test that sampled requests are timed as they are, and compared only under greedy decoding."""

from collections import Counter
from itertools import count

import pytest

from rrlab.collect import greedy_pass
from rrlab.collect.collector import collect_traces
from rrlab.collect.rescoring import rescore_traces
from rrlab.collect.status import is_collection_incomplete, needs_measurements
from rrlab.errors import EngineError
from tests.collect.support import MAX_TOKENS, get_prompt, rewrite_journal_in_release_format, write_experiment
from tests.fake_server import make_answer_events, start_fake_server


@pytest.fixture
def sampling_server():
    """A server whose outputs are equal in all modes at temperature 0, and never equal otherwise."""
    sample_numbers = count()

    def respond(body):
        return make_answer_events(f"sample {next(sample_numbers)}" if body["temperature"] else get_prompt(body), 2)

    with start_fake_server(respond) as server:
        yield server


def count_requests_by_model(server, temperature):
    return Counter(
        body["model"]
        for body in server.request_bodies
        if body["max_tokens"] == MAX_TOKENS and body["temperature"] == temperature
    )


def test_sampled_requests_are_timed_as_they_are(tmp_path, traces_path, sampling_server):
    table = collect_traces(write_experiment(tmp_path, sampling_server.url, temperature=0.7), traces_path)
    assert count_requests_by_model(sampling_server, 0.7) == {"a": 8, "b": 8}
    assert table.latency_ms.count() == len(table) == 16


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.7}, {"extra_toml": "[shared]\nrequest = {temperature = 0.7}"}],
    ids=["request", "mode"],
)
def test_sampled_requests_are_compared_by_greedy_answers(tmp_path, traces_path, sampling_server, settings):
    table = collect_traces(write_experiment(tmp_path, sampling_server.url, **settings), traces_path)
    comparisons = table.query("mode == 'b'")[["compared_tokens", "disagreeing_tokens", "similarity"]]
    assert comparisons.to_numpy().tolist() == [[2, 0, 1]] * 8


def test_mode_with_its_own_temperature_is_not_compared(tmp_path, traces_path, sampling_server):
    experiment = write_experiment(
        tmp_path, sampling_server.url, extra_toml="request = {temperature = 2}", temperature=1
    )
    assert "compared_tokens" not in collect_traces(experiment, traces_path)


def test_one_mode_answers_for_its_distribution(tmp_path, traces_path, sampling_server, monkeypatch):
    labels = {"a": "a", "b": "b", "c": "b"}
    monkeypatch.setattr("rrlab.collect.distributions.label_distributions", lambda _: labels)
    mode_toml = f'[modes.c]\nmodel = "c"\nurl = "{sampling_server.url}"'
    table = collect_traces(write_experiment(tmp_path, sampling_server.url, 4, mode_toml, temperature=1), traces_path)
    assert count_requests_by_model(sampling_server, 0) == {"a": 4, "b": 4}
    assert table.groupby("mode").distribution.first().dropna().to_dict() == {"b": "b", "c": "b"}


def test_lossless_mode_answers_a_sample_beside_a_baseline_repeat(tmp_path, traces_path, sampling_server, monkeypatch):
    monkeypatch.setattr(greedy_pass, "LOSSLESS_SAMPLE_SIZE", 3)
    experiment = write_experiment(tmp_path, sampling_server.url, extra_toml="lossless = true", temperature=1)
    table = collect_traces(experiment, traces_path)
    assert count_requests_by_model(sampling_server, 0) == {"a": 6, "b": 3}
    assert table.groupby(["mode", "repeat"]).compared_tokens.count().to_dict() == {
        ("a", 0): 0,
        ("a", 1): 3,
        ("b", 0): 3,
    }


def test_greedy_pass_resumes(tmp_path, traces_path, sampling_server):
    respond = sampling_server.script

    def stop_generating_in_greedy_pass(body):
        return 500 if count_requests_by_model(sampling_server, 0)["b"] else respond(body)

    experiment = write_experiment(tmp_path, sampling_server.url, temperature=1)
    sampling_server.script = stop_generating_in_greedy_pass
    with pytest.raises(EngineError):
        collect_traces(experiment, traces_path)
    assert is_collection_incomplete(experiment, traces_path)

    sampling_server.script = respond
    sampling_server.request_bodies.clear()
    assert collect_traces(experiment, traces_path).compared_tokens.count() == 8
    assert count_requests_by_model(sampling_server, 0) == {"b": 8}
    assert not needs_measurements(experiment, traces_path, None)


@pytest.mark.parametrize(("temperature", "has_counts"), [(0, True), (0.7, False)])
def test_release_journal_gives_counts_only_for_greedy_requests(
    tmp_path, traces_path, sampling_server, temperature, has_counts
):
    experiment = write_experiment(tmp_path, sampling_server.url, temperature=temperature)
    collect_traces(experiment, traces_path)
    rewrite_journal_in_release_format(traces_path)
    table = rescore_traces(experiment, traces_path, tmp_path / "new.csv")
    assert ("compared_tokens" in table) == ("similarity" in table) == has_counts
