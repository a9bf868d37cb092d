import pytest

from rrlab.collect.collector import collect_traces
from rrlab.traces.metadata import read_metadata
from rrlab.traces.metadata_checks import list_metadata_notes
from tests.collect.support import MAX_TOKENS, write_experiment
from tests.fake_server import make_answer_events, start_fake_server


def stop_early_in_mode_b(body):
    return make_answer_events("text", completion_tokens=2 if body["model"] == "b" else MAX_TOKENS)


def collect_notes(tmp_path, traces_path, **request_fields):
    with start_fake_server(stop_early_in_mode_b) as server:
        collect_traces(write_experiment(tmp_path, server.url, request_count=2, **request_fields), traces_path)
    return list_metadata_notes(read_metadata(traces_path))


def test_ignored_ignore_eos_is_noted_once_for_its_mode(tmp_path, traces_path):
    [note] = collect_notes(tmp_path, traces_path, ignore_eos=True)
    assert "mode 'b' ignores ignore_eos: an output that should have 5 tokens ended after 2 tokens" in note


@pytest.mark.parametrize("request_fields", [{}, {"ignore_eos": True, "stop": "."}])
def test_permitted_early_stop_is_not_noted(tmp_path, traces_path, request_fields):
    assert collect_notes(tmp_path, traces_path, **request_fields) == []
