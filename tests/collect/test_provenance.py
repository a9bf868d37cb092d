"""Test which changes a resumed collection accepts."""

import pytest

import rrlab
from rrlab.collect import provenance
from rrlab.collect.collector import collect_traces
from rrlab.engines.fingerprints import compute_files_fingerprint
from rrlab.errors import EngineError, InputError
from tests.collect.support import FailingScript, echo_prompt, list_measured_requests, write_experiment
from tests.fake_server import start_fake_server


@pytest.fixture
def experiment(tmp_path, traces_path, echo_server):
    """Return an experiment that has been collected into `traces_path`."""
    experiment = write_experiment(tmp_path, echo_server.url)
    collect_traces(experiment, traces_path)
    return experiment


def assert_refused(experiment, traces_path, message):
    original_bytes = traces_path.read_bytes()
    with pytest.raises(InputError, match=message):
        collect_traces(experiment, traces_path)
    assert rrlab.read_traces(traces_path).shape[0] == 16
    assert traces_path.read_bytes() == original_bytes


@pytest.mark.usefixtures("experiment")
def test_added_requests_and_modes_are_measured_once(tmp_path, traces_path, echo_server):
    extended_experiment = write_experiment(tmp_path, echo_server.url, 9, f'[modes.c]\nurl = "{echo_server.url}"')
    assert len(collect_traces(extended_experiment, traces_path)) == 27
    assert len(list_measured_requests(echo_server)) == 27


@pytest.mark.usefixtures("experiment")
def test_changed_mode_is_refused(tmp_path, traces_path, echo_server):
    changed_experiment = write_experiment(tmp_path, echo_server.url, 9, "request = {top_p = 0.1}")
    assert_refused(changed_experiment, traces_path, "mode 'b' has changed its `request`")


def test_changed_request_is_refused(experiment, traces_path):
    workload_path = experiment.workload.file
    workload_path.write_text(workload_path.read_text().replace("question 2", "other"))
    assert_refused(experiment, traces_path, "request 'r2' has changed")


@pytest.mark.usefixtures("experiment")
@pytest.mark.parametrize("request_count", [8, 9], ids=["finished", "unfinished"])
def test_changed_url_is_refused(tmp_path, traces_path, echo_server, request_count):
    with start_fake_server(echo_prompt) as other_server:
        changed_experiment = write_experiment(tmp_path, echo_server.url, request_count, b_url=other_server.url)
        assert_refused(changed_experiment, traces_path, "mode 'b' has changed its url")
    assert list_measured_requests(other_server) == []


def test_weights_of_equal_size_have_different_fingerprints(tmp_path):
    for name in "xy":
        (tmp_path / f"{name}.gguf").write_bytes(bytes(10**6) + name.encode() * 10**5)
    assert compute_files_fingerprint([tmp_path / "x.gguf"]) != compute_files_fingerprint([tmp_path / "y.gguf"])


def test_request_incomplete_on_another_device_is_measured_again(tmp_path, traces_path, monkeypatch):
    script = FailingScript(9)
    with start_fake_server(script) as server:
        experiment = write_experiment(tmp_path, server.url)
        monkeypatch.setattr(provenance, "compute_device_id", lambda _: "first")
        with pytest.raises(EngineError, match="9 rows"):
            collect_traces(experiment, traces_path)
        monkeypatch.setattr(provenance, "compute_device_id", lambda _: "second")
        script.remaining_count = 100
        server.request_bodies.clear()
        table = collect_traces(experiment, traces_path)
    assert len(list_measured_requests(server)) == 8
    devices = table.groupby("request_id").device.agg(list).tolist()
    assert devices == [["first", "first"]] * 4 + [["second", "second"]] * 4
