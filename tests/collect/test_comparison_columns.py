"""Test the columns that describe and compare outputs, including teacher-forced counts."""

import pytest

from rrlab.collect import comparison_columns
from rrlab.collect.collector import collect_traces
from rrlab.collect.status import needs_measurements
from rrlab.engines.server import Server
from rrlab.engines.teacher_forcing import TokenComparison
from tests.collect.support import write_experiment
from tests.fake_server import make_answer_events, make_delta_event, start_fake_server


def collect_mode_b_rows(directory, script, **request_fields):
    with start_fake_server(script) as server:
        table = collect_traces(write_experiment(directory, server.url, 2, **request_fields), directory / "t.csv")
    return table[table["mode"] == "b"]


def differ_at_fourth_token(body):
    return make_answer_events("w x y z " if body["model"] == "a" else "w x y q ", 4)


def test_streamed_reasoning_is_compared(tmp_path):
    def reason_by_model(body):
        return [make_delta_event(reasoning_content=body["model"]), *make_answer_events("yes", 2)]

    assert set(collect_mode_b_rows(tmp_path, reason_by_model).disagreeing_tokens) == {1}


def test_empty_outputs_are_no_evidence(tmp_path):
    rows = collect_mode_b_rows(tmp_path, lambda _: make_answer_events(""))
    assert "similarity" not in rows
    assert set(rows.compared_tokens) == {0}
    assert set(rows.output_defect) == {"empty"}


def test_streamed_tool_call_is_validated(tmp_path):
    tool_call = {"index": 0, "function": {"name": "search", "arguments": '{"query": '}}
    rows = collect_mode_b_rows(tmp_path, lambda _: [make_delta_event("tool_calls", tool_calls=[tool_call])])
    assert set(rows.output_defect) == {"invalid_tool_call"}


def test_chance_score_is_recorded(tmp_path):
    rows = collect_mode_b_rows(tmp_path, differ_at_fourth_token, answer="w", choices=["w", "x", "y", "z"])
    assert set(rows.chance_score) == {0.25}


def test_tokenizer_omits_special_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(comparison_columns, "load_tokenizer", lambda *_: lambda text, _: f"^{text}")
    experiment = write_experiment(tmp_path, "http://127.0.0.1:1/v1").model_copy(update={"tokenizer": "any"})
    assert comparison_columns.load_output_tokenizer(experiment)("ab") == "ab"


@pytest.mark.parametrize(
    ("forced", "expected_counts"), [(TokenComparison(4, 3), [4, 3]), (TokenComparison(5, 0), [4, 1]), (None, [4, 1])]
)
def test_higher_of_forced_and_free_running_disagreement_is_recorded(
    tmp_path, traces_path, monkeypatch, forced, expected_counts
):
    async def compare_forced_output(server, body, output, output_tokens, finish_reason):
        assert (server.mode_name, output, output_tokens, finish_reason) == ("b", "w x y z ", 4, "stop")
        return forced

    monkeypatch.setattr("rrlab.collect.forced_comparisons.supports_teacher_forcing", lambda *_: True)
    monkeypatch.setattr(Server, "compare_forced_output", compare_forced_output)
    with start_fake_server(differ_at_fourth_token) as server:
        experiment = write_experiment(tmp_path, server.url, 2, answer=None)
        rows = collect_traces(experiment, traces_path).query("mode == 'b'")
    assert rows[["compared_tokens", "disagreeing_tokens"]].to_numpy().tolist() == [expected_counts] * 2
    assert not needs_measurements(experiment, traces_path, None)
