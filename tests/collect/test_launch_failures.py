import sys

import pytest

from rrlab.collect.collector import collect_traces
from rrlab.collect.merging import merge_traces
from rrlab.collect.shards import Shard
from rrlab.collect.status import is_collection_incomplete
from rrlab.collect.table_summary import summarize_table
from rrlab.errors import EngineError, InputError
from rrlab.report.dry_run import format_dry_run
from rrlab.report.table_summary import format_table_summary
from rrlab.traces.metadata import read_metadata
from rrlab.traces.metadata_checks import list_metadata_notes
from rrlab.workflows.collect import CollectOptions, preview_collection
from tests.collect.support import write_json_lines
from tests.engines.support import AWQ_CONFIG, create_experiment, write_checkpoint, write_script
from tests.support import ROOT

SERVER_CODE = """
import signal, sys
from tests.fake_server import make_answer_events, start_fake_server
with start_fake_server(lambda body: make_answer_events("yes"), port=int(sys.argv[-1])):
    signal.pause()
"""
# The engine starts unless the file in $FAULT exists, and creates that in $NEXT_FAULT.
ENGINE_SCRIPT = f"""
[ "$1" = --version ] && exit
[ -e "$FAULT" ] && echo "ValueError: no kernel, key $SERVICE_API_KEY" && exit 1
[ -n "$NEXT_FAULT" ] && touch "$NEXT_FAULT"
PYTHONPATH={ROOT} exec {sys.executable} -S -c '{SERVER_CODE}' "$@"
"""
FAULTY_MODE = {"env": {"FAULT": "fault", "SERVICE_API_KEY": "FAKE-KEY"}, "lossless": True}


def write_experiment(directory, modes, together=True):
    write_checkpoint(directory / "m", AWQ_CONFIG)
    requests = [{"prompt": f"question {index}", "max_tokens": 4, "temperature": 1} for index in range(4)]
    write_json_lines(directory / "requests.jsonl", requests)
    shared = {"engine": "vllm", "executable": write_script(directory / "vllm", ENGINE_SCRIPT)}
    workload = {"file": "requests.jsonl"}
    return create_experiment(directory, modes, shared=shared, workload=workload, collect={"together": together})


def count_timed_rows(table):
    return table.dropna(subset="latency_ms")["mode"].value_counts().to_dict()


@pytest.mark.parametrize("together", [True, False])
def test_mode_that_exits_is_dropped_with_its_cause(tmp_path, traces_path, caplog, together):
    (tmp_path / "fault").touch()
    experiment = write_experiment(tmp_path, {"a": {}, "b": FAULTY_MODE, "c": {}}, together=together)
    table = collect_traces(experiment, traces_path)
    assert count_timed_rows(table) == {"a": 4, "c": 4}
    assert not is_collection_incomplete(experiment, traces_path)
    summary = "\n".join(format_table_summary(summarize_table(traces_path, table)))
    for text in (caplog.text, summary, read_metadata(traces_path).get_launch_failures()["b"]):
        assert "ValueError: no kernel, key ***" in text


def test_dropped_mode_is_measured_on_resume(tmp_path, traces_path):
    (tmp_path / "fault").touch()
    experiment = write_experiment(tmp_path, {"a": {}, "b": FAULTY_MODE})
    collect_traces(experiment, traces_path)
    (tmp_path / "fault").unlink()
    assert count_timed_rows(collect_traces(experiment, traces_path)) == {"a": 4, "b": 4}
    assert read_metadata(traces_path).launch_failures == []


def test_mode_that_fails_its_second_launch_is_dropped(tmp_path, traces_path):
    modes = {"a": {}, "b": {"env": {"FAULT": "fault", "NEXT_FAULT": "fault"}}}
    table = collect_traces(write_experiment(tmp_path, modes, together=False), traces_path)
    assert set(table["mode"]) == {"a"}
    assert list(read_metadata(traces_path).get_launch_failures()) == ["b"]


def test_baseline_that_exits_is_fatal(tmp_path, traces_path):
    (tmp_path / "fault").touch()
    with pytest.raises(EngineError, match="mode 'a'"):
        collect_traces(write_experiment(tmp_path, {"a": FAULTY_MODE, "b": {}}), traces_path)


def test_baseline_that_fails_preflight_stops_before_any_launch(tmp_path, traces_path):
    with pytest.raises(InputError, match="mode 'a': --quantization fp8 does not match"):
        collect_traces(write_experiment(tmp_path, {"a": {"preset": "fp8"}, "b": {}}), traces_path)
    assert not list(tmp_path.glob("*.logs"))


def test_modes_that_fail_preflight_are_in_the_notes(tmp_path, traces_path):
    modes = {"a": {}, "b": {"preset": "fp8"}, "c": {"executable": "./absent", "lossless": True}}
    collect_traces(write_experiment(tmp_path, modes), traces_path)
    quantization_note, executable_note = list_metadata_notes(read_metadata(traces_path))
    assert "--quantization fp8 does not match" in quantization_note
    assert "cannot find" in executable_note


def test_dry_run_names_every_mode_that_would_be_dropped(tmp_path):
    experiment = write_experiment(tmp_path, {"a": {}, "b": {"preset": "fp8"}, "c": {"executable": "./absent"}})
    lines = format_dry_run(preview_collection(CollectOptions(experiment.path)))
    assert lines[-2].startswith("Cannot launch here: 'b' (would be dropped): --quantization fp8 does not match")
    assert lines[-1].startswith("Cannot launch here: 'c' (would be dropped): cannot find")


def test_too_many_tasks_are_refused_before_any_launch(tmp_path, traces_path):
    experiment = write_experiment(tmp_path, {"a": {"executable": "./absent"}})
    requests = [{"prompt": f"p{index}", "max_tokens": 1, "task": f"t{index}"} for index in range(1001)]
    write_json_lines(tmp_path / "requests.jsonl", requests)
    with pytest.raises(InputError, match="`task` has 1,001 different values"):
        collect_traces(experiment, traces_path)


def test_shard_with_a_dropped_mode_merges_with_one_that_corrects_it(tmp_path):
    paths = [tmp_path / "1.csv", tmp_path / "2.csv"]
    for number, mode in enumerate([{"lossless": True}, FAULTY_MODE], 1):
        directory = tmp_path / str(number)
        experiment = write_experiment(directory, {"a": {}, "b": mode})
        (directory / "fault").touch()
        collect_traces(experiment, paths[number - 1], shard=Shard(number, 2))
    assert merge_traces(paths).metadata.get_modes()["b"].settings.env == {}
