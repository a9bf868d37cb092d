"""Test the collection behind `rrlab.run(experiment, out=None)`, which must write no file."""

import pytest

import rrlab
from rrlab.collect.collector import collect_traces
from rrlab.errors import StorageError
from rrlab.workflows.collect import use_temporary_traces
from tests.collect.support import list_measured_requests, read_files, write_experiment


@pytest.fixture
def experiment(tmp_path, traces_path, echo_server):
    """Return an experiment that has been collected into `traces_path`."""
    experiment = write_experiment(tmp_path, echo_server.url)
    collect_traces(experiment, traces_path)
    return experiment


def test_run_without_output_directory_writes_no_file(tmp_path, echo_server):
    experiment = write_experiment(tmp_path, echo_server.url)
    original_files = read_files(tmp_path)
    assert rrlab.run(experiment.path, routers=["tree"], out=None)["requests"] == 8
    assert read_files(tmp_path) == original_files


def test_complete_table_is_used_in_place(experiment, traces_path, caplog):
    with use_temporary_traces(experiment, traces_path, None) as path:
        assert path == traces_path
    assert caplog.messages == []


@pytest.mark.usefixtures("experiment")
def test_only_missing_rows_are_measured_in_temporary_copy(tmp_path, traces_path, echo_server, caplog):
    extended_experiment = write_experiment(tmp_path, echo_server.url, 9)
    original_files = read_files(tmp_path)
    with use_temporary_traces(extended_experiment, traces_path, None) as path:
        assert len(rrlab.read_traces(path)) == 18
    assert not path.parent.exists()
    assert len(list_measured_requests(echo_server)) == 18
    assert read_files(tmp_path) == original_files
    assert "will not be kept" in caplog.messages[0]


def test_corrected_answer_is_applied_to_temporary_copy(tmp_path, experiment, traces_path):
    workload_path = experiment.workload.file
    workload_path.write_text(workload_path.read_text().replace('"answer": 1}', '"answer": "question"}'))
    original_files = read_files(tmp_path)
    with use_temporary_traces(experiment, traces_path, None) as path:
        assert rrlab.read_traces(path).set_index(["mode", "request_id"]).score["b", "r1"] == 1
    assert read_files(tmp_path) == original_files


@pytest.mark.usefixtures("experiment")
def test_refusal_names_original_table(tmp_path, traces_path, echo_server):
    traces_path.write_text(traces_path.read_text() + "\n")
    extended_experiment = write_experiment(tmp_path, echo_server.url, 9)
    with (
        pytest.raises(StorageError, match=str(traces_path)),
        use_temporary_traces(extended_experiment, traces_path, None),
    ):
        pass
