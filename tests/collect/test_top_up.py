"""Test the collection of untimed answers."""

import time

import pytest

import rrlab
from rrlab.collect.collector import collect_evidence, collect_traces
from rrlab.collect.plan import plan_collection
from rrlab.collect.status import count_remaining_evidence, needs_measurements
from rrlab.errors import InputError
from tests.collect.support import echo_prompt, get_prompt, list_measured_requests, write_experiment
from tests.fake_server import make_answer_events, start_fake_server


def test_top_up_certifies_mode_without_changing_its_timing(tmp_path):
    traces_path = tmp_path / "traces.csv"
    loads_toml = "[collect]\nconcurrency = [1, 2]"

    def respond_slowly_in_baseline(body):
        delay_s = 0.02 if body["model"] == "a" else 0.0
        return [delay_s, *make_answer_events(get_prompt(body))]

    def evaluate_mode_b():
        results = rrlab.run(
            tmp_path / "e.toml", budget=0, routers=["tree"], features=[], min_similarity=0.1, max_drop=5, out=tmp_path
        )
        return results["policies"]["static:b"]

    with start_fake_server(respond_slowly_in_baseline) as server:
        collect_traces(write_experiment(tmp_path, server.url, 84, loads_toml), traces_path)
        initial_metrics = evaluate_mode_b()
        table = collect_traces(write_experiment(tmp_path, server.url, 800, loads_toml), traces_path, top_up=["b"])
    final_metrics = evaluate_mode_b()

    assert initial_metrics["quality"] == "unproven"
    assert final_metrics["quality"] == "certified"
    assert rrlab.load(tmp_path / "rules.json").modes == ("b",)
    untimed_rows = table[table.latency_ms.isna()]
    assert (
        untimed_rows.groupby(["mode", "concurrency"]).score.agg(["size", "sum"]).to_numpy().tolist() == [[716, 358]] * 4
    )
    assert final_metrics["speedup"] == initial_metrics["speedup"]
    assert final_metrics["coverage"] == initial_metrics["coverage"]


def test_top_up_retries_requests_rejected_by_overload(tmp_path, traces_path):
    in_flight = []

    def reject_above_two_in_flight(body):
        if len(in_flight) >= 2:
            return 429
        in_flight.append(body)
        time.sleep(0.02)
        in_flight.pop()
        return echo_prompt(body | {"model": "a"})

    with start_fake_server(reject_above_two_in_flight) as server:
        collect_traces(write_experiment(tmp_path, server.url, 2), traces_path)
        table = collect_traces(write_experiment(tmp_path, server.url, 60), traces_path, top_up=["b"])
    assert table.score.count() == 60
    assert table.score.min() == 1
    assert set(table.status) == {"ok"}


@pytest.mark.parametrize(
    ("mode", "message"), [("a", "cannot top up 'a'"), ("c", "cannot top up 'c'"), ("b", "adds to collected traces")]
)
def test_invalid_top_up_is_refused(tmp_path, traces_path, echo_server, mode, message):
    with pytest.raises(InputError, match=message):
        collect_traces(write_experiment(tmp_path, echo_server.url), traces_path, top_up=[mode])


@pytest.fixture
def limited_experiment(tmp_path, traces_path, echo_server):
    """An experiment with 8 timed requests, which are collected, and a pool of 40 in groups of 4."""
    experiment = write_experiment(tmp_path, echo_server.url, 48, limit=8)
    collect_traces(experiment, traces_path)
    return experiment


def collect_round(experiment, traces_path, count, deadline_s=None):
    return collect_evidence(
        experiment, traces_path, ["b"], scored_count=count, unscored_count=count, deadline_s=deadline_s
    )


def read_untimed_rows(traces_path):
    table = rrlab.read_traces(traces_path)
    return table[table.latency_ms.isna()]


def test_evidence_round_takes_whole_groups(limited_experiment, traces_path):
    result = collect_round(limited_experiment, traces_path, 5)
    assert result.added == (6, 6)
    assert (
        result.remaining == count_remaining_evidence(plan_collection(limited_experiment), traces_path, "b") == (14, 14)
    )
    assert read_untimed_rows(traces_path).groupby("group").size().tolist() == [8, 8, 8]


def test_evidence_is_not_taken_in_workload_order(limited_experiment, traces_path):
    collect_round(limited_experiment, traces_path, 6)
    assert set(read_untimed_rows(traces_path).group) != {"2", "3", "4"}


def test_evidence_rounds_send_each_request_once(limited_experiment, traces_path, echo_server):
    results = [collect_round(limited_experiment, traces_path, 12) for _ in range(3)]
    assert [result.added for result in results] == [(12, 12), (8, 8), (0, 0)]
    sent_requests = list_measured_requests(echo_server)
    assert len(sent_requests) == len(set(sent_requests)) == 96


def test_untimed_rows_have_comparisons_and_lengths(limited_experiment, traces_path):
    collect_round(limited_experiment, traces_path, 1)
    rows = read_untimed_rows(traces_path).query("mode == 'b'")
    assert set(rows.disagreeing_tokens) == set(rows.output_tokens) == {1}
    assert set(rows.finish_reason) == {"stop"}


def test_table_with_untimed_rows_is_complete(limited_experiment, traces_path):
    collect_round(limited_experiment, traces_path, 1)
    expected_text = traces_path.read_text()
    assert not needs_measurements(limited_experiment, traces_path, None)
    collect_traces(limited_experiment, traces_path)
    assert traces_path.read_text() == expected_text


def test_evidence_round_reports_its_deadline(limited_experiment, traces_path):
    result = collect_round(limited_experiment, traces_path, 1, deadline_s=time.monotonic())
    assert result.is_stopped_by_deadline
    assert result.added == (0, 0)


def test_edited_table_has_no_remaining_evidence(limited_experiment, traces_path):
    traces_path.write_text(traces_path.read_text() + "\n")
    assert count_remaining_evidence(plan_collection(limited_experiment), traces_path, "b") == (0, 0)
