"""Test that a collection replaces only the files that it wrote."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import rrlab
from rrlab.collect import distributed
from rrlab.collect.collector import collect_traces
from rrlab.errors import InputError, StorageError
from tests.collect.support import echo_prompt, get_prompt, read_files, write_experiment
from tests.fake_server import start_fake_server

UNRELATED_TABLE = "request_id,mode,latency_ms\nx,a,5\n"
UNRELATED_CONTENTS = ["notes without a newline", '{"owner": "me"}\n']


@pytest.fixture
def experiment(tmp_path, echo_server):
    return write_experiment(tmp_path, echo_server.url)


def edit_table(path):
    rrlab.write_traces(rrlab.read_traces(path).assign(energy_j=2.5), path)


def test_unrelated_table_is_replaced_only_with_force(experiment, traces_path):
    traces_path.write_text(UNRELATED_TABLE)
    with pytest.raises(InputError, match="collect into a new file"):
        collect_traces(experiment, traces_path)
    assert traces_path.read_text() == UNRELATED_TABLE
    assert len(collect_traces(experiment, traces_path, force=True)) == 16


@pytest.mark.parametrize("content", UNRELATED_CONTENTS)
@pytest.mark.parametrize(("name", "force"), [("t.csv.journal", True), ("t.csv.lock", True), ("t.csv.meta.json", False)])
def test_unrelated_file_is_refused_before_any_work(
    tmp_path, experiment, traces_path, echo_server, name, force, content
):
    (tmp_path / name).write_text(content)
    original_files = read_files(tmp_path)
    with pytest.raises(StorageError, match=f"{name}: already exists"):
        collect_traces(experiment, traces_path, force=force)
    assert read_files(tmp_path) == original_files
    assert echo_server.request_bodies == []


def test_force_replaces_unrelated_metadata_file(tmp_path, experiment, traces_path):
    (tmp_path / "t.csv.meta.json").write_text("notes")
    collect_traces(experiment, traces_path, force=True)
    assert '"starts"' in (tmp_path / "t.csv.meta.json").read_text()


def test_force_never_overwrites_workload(experiment):
    with pytest.raises(StorageError, match="is an input"):
        collect_traces(experiment, experiment.workload.file, force=True)


def test_complete_edited_table_is_returned_unmodified(experiment, traces_path):
    collect_traces(experiment, traces_path)
    edit_table(traces_path)
    assert set(collect_traces(experiment, traces_path).energy_j) == {2.5}


def test_incomplete_edited_table_is_replaced_only_with_force(tmp_path, experiment, traces_path, echo_server):
    collect_traces(experiment, traces_path)
    edit_table(traces_path)
    extended_experiment = write_experiment(tmp_path, echo_server.url, 9)
    with pytest.raises(StorageError, match="If it was edited, move it aside"):
        collect_traces(extended_experiment, traces_path)
    assert "energy_j" in traces_path.read_text()
    assert len(collect_traces(extended_experiment, traces_path, force=True)) == 18


def test_table_created_during_collection_is_not_replaced(tmp_path, traces_path):
    def create_table_and_respond(body):
        if get_prompt(body) == "question 7":
            traces_path.write_text(UNRELATED_TABLE)
        return echo_prompt(body)

    with start_fake_server(create_table_and_respond) as server:
        experiment = write_experiment(tmp_path, server.url)
        with pytest.raises(StorageError, match="move it aside"):
            collect_traces(experiment, traces_path)
    assert traces_path.read_text() == UNRELATED_TABLE
    traces_path.unlink()
    assert len(collect_traces(experiment, traces_path)) == 16


@pytest.fixture
def collect_distributed(experiment, traces_path, monkeypatch):
    """Return a function that runs `collect_on_ray` with an in-process executor of two nodes in place of Ray."""
    executor = SimpleNamespace(
        node_resources=[{"CPU": 1}, {"CPU": 1}],
        run_jobs=lambda jobs, **_options: [job() for job in jobs],
        can_add_gpu_nodes=lambda: False,
    )
    monkeypatch.setattr(distributed, "connect_ray_cluster", lambda _address: nullcontext(executor))
    # A job sets this variable; registering it here restores it after the test.
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    return lambda **options: distributed.collect_on_ray(experiment, traces_path, "in-process", **options)


@pytest.mark.parametrize(
    "name",
    [
        "t.csv",
        "t.csv.meta.json",
        "t.csv.shards",
        "t.csv.shards/merged.journal",
        "t.csv.shards/2-of-2.csv",
        "t.csv.shards/2-of-2.csv.journal",
        "t.csv.shards/2-of-2.csv.meta.json",
    ],
)
def test_distributed_collection_refuses_unrelated_file(tmp_path, echo_server, collect_distributed, name):
    write_experiment(tmp_path, echo_server.url, 40)
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("notes")
    with pytest.raises(InputError):
        collect_distributed()
    assert path.read_text() == "notes"
    assert echo_server.request_bodies == []


def test_distributed_collection_replaces_edited_table_only_with_force(traces_path, collect_distributed):
    collect_distributed()
    assert len(collect_distributed()) == 16
    edit_table(traces_path)
    with pytest.raises(StorageError, match="If it was edited"):
        collect_distributed()
    assert "energy_j" not in collect_distributed(force=True)
