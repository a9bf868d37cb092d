"""Test shards, their merging, and their placement on a cluster."""

from types import SimpleNamespace

import pytest

import rrlab
from rrlab.collect.collector import collect_traces
from rrlab.collect.distributed import ShardPlacement, plan_shard_placement
from rrlab.collect.rescoring import rescore_traces
from rrlab.collect.shards import Shard, parse_shard
from rrlab.errors import InputError, StorageError
from rrlab.report.table_summary import format_table_summary
from rrlab.traces.metadata import read_metadata, write_metadata
from rrlab.workflows.collect import CollectOptions, run_collection
from rrlab.workflows.experiment import load_experiment
from rrlab.workflows.merge import merge_tables
from rrlab.workloads.scorers import SCORER_VERSION
from rrlab.workloads.synthetic import generate_requests
from tests.collect.support import echo_prompt, write_experiment
from tests.fake_server import start_fake_server

LOCAL_URL_MODE = '[modes.b]\nurl = "http://127.0.0.1:8000/v1"'
GPU_NODES = [{"CPU": 4}, {"CPU": 64, "GPU": 8}, {"CPU": 32, "GPU": 3}]


@pytest.fixture(scope="module")
def shards(tmp_path_factory, run_cli):
    """Collect 40 requests in three shards, as a job array that counts from 0 does."""
    directory = tmp_path_factory.mktemp("shards")
    paths = [directory / f"{index}.csv" for index in range(3)]
    with start_fake_server(echo_prompt) as server:
        experiment = write_experiment(directory, server.url, 40)
        assert run_cli("collect", experiment.path, "--shard", "0/3", "--out", paths[0]).returncode == 0
        for index in (1, 2):
            run_collection(CollectOptions(experiment.path, paths[index], shard=f"{index}/3"))
    return SimpleNamespace(experiment=experiment, paths=paths)


def test_each_group_is_in_exactly_one_shard(shards):
    groups = [int(group) for path in shards.paths for group in set(rrlab.read_traces(path).group)]
    assert sorted(groups) == list(range(10))


def test_shard_is_not_resumed_as_whole_workload(shards):
    with pytest.raises(InputError, match="was started with --shard 3/3"):
        collect_traces(shards.experiment, shards.paths[0])


def test_merged_shards_are_complete_table(shards, traces_path, run_cli):
    result = run_cli("merge", *shards.paths, "--out", traces_path)
    assert result.stdout == f"{traces_path}: 40 requests in 80 rows\n"
    assert rrlab.run(shards.experiment.path, traces=traces_path, out=None)["requests"] == 40


def test_merge_names_missing_shards(shards, traces_path):
    summary = merge_tables(shards.paths[1:], traces_path)
    assert format_table_summary(summary)[1:] == ["These shards were not given: 3/3."]


def test_merge_refuses_duplicate_rows(shards, tmp_path):
    merge_tables(shards.paths, tmp_path / "all.csv")
    with pytest.raises(InputError, match=r"1\.csv and .*all\.csv both hold request 'r"):
        merge_tables([shards.paths[1], tmp_path / "all.csv"], tmp_path / "twice.csv")


def test_merge_never_overwrites_input(shards):
    with pytest.raises(StorageError, match="is an input"):
        merge_tables(shards.paths, shards.paths[0], force=True)


@pytest.mark.parametrize("name", ["t.csv", "t.csv.meta.json"])
def test_merge_replaces_existing_file_only_with_force(shards, tmp_path, traces_path, name):
    (tmp_path / name).write_text("notes")
    with pytest.raises(StorageError, match="already exists"):
        merge_tables(shards.paths, traces_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["notes"]
    assert merge_tables(shards.paths, traces_path, force=True).row_count == 80


def test_forced_merge_leaves_no_stale_metadata(shards, tmp_path, traces_path):
    merge_tables(shards.paths, traces_path)
    (tmp_path / "other.csv").write_text("request_id,mode,latency_ms\nx,a,5\n")
    merge_tables([tmp_path / "other.csv"], traces_path, force=True)
    assert read_metadata(traces_path).starts == []


def test_merge_refuses_modes_with_different_settings(tmp_path, echo_server):
    paths = [tmp_path / "1.csv", tmp_path / "2.csv"]
    collect_traces(write_experiment(tmp_path, echo_server.url, 40), paths[0], shard=Shard(1, 2))
    seeded_experiment = write_experiment(tmp_path, echo_server.url, 40, "request = { seed = 1 }")
    collect_traces(seeded_experiment, paths[1], shard=Shard(2, 2))
    with pytest.raises(InputError, match="measured mode 'b' with other settings"):
        merge_tables(paths, tmp_path / "all.csv")


def test_workload_change_moves_no_request_between_shards():
    requests = generate_requests(60, 0)
    remaining_requests = requests[20:]
    shard = Shard(2, 3)
    expected_requests = [request for request in shard.select_requests(requests) if request in remaining_requests]
    assert shard.select_requests(remaining_requests[::-1]) == expected_requests[::-1]


@pytest.mark.parametrize("text", ["3/2", "1/0", "1", "-1/2", "a/b"])
def test_malformed_shard_is_refused(text):
    with pytest.raises(InputError, match="is not I/N"):
        parse_shard(text)


def write_vllm_experiment(directory, extra_toml=""):
    path = directory / "e.toml"
    path.write_text(f'model = "m"\nbaseline = "a"\n[workload]\ngenerate = 9\n[modes.a]\nengine = "vllm"\n{extra_toml}')
    return load_experiment(path)


@pytest.mark.parametrize(
    ("extra_toml", "nodes", "expected_placement"),
    [
        ("", GPU_NODES, ShardPlacement(11, {"num_gpus": 1, "num_cpus": 0})),
        ('args = ["-tp", "2"]', GPU_NODES, ShardPlacement(5, {"num_gpus": 2, "num_cpus": 0})),
        (LOCAL_URL_MODE, [{"GPU": 1}, {"GPU": 4}, {"GPU": 4}], ShardPlacement(2, {"num_gpus": 4, "num_cpus": 0})),
        ("", [{"CPU": 2}, {"CPU": 8}, {"CPU": 8}], ShardPlacement(2, {"num_cpus": 8})),
    ],
)
def test_each_shard_has_exclusive_gpus_or_node(tmp_path, extra_toml, nodes, expected_placement):
    assert plan_shard_placement(write_vllm_experiment(tmp_path, extra_toml), nodes) == expected_placement


def test_remote_server_is_not_distributed(tmp_path):
    experiment = write_vllm_experiment(tmp_path, '[modes.b]\nurl = "http://server.example/v1"')
    with pytest.raises(InputError, match="the same server at once"):
        plan_shard_placement(experiment, GPU_NODES)


def test_merge_refuses_scores_of_different_scorer_versions(shards, tmp_path, traces_path):
    earlier_path = shards.paths[0].copy_into(tmp_path)
    write_metadata(read_metadata(shards.paths[0]).model_copy(update={"scorer_version": 1}), earlier_path)
    with pytest.raises(InputError, match=r"0\.csv has the scores of an earlier version"):
        merge_tables([shards.paths[1], earlier_path], traces_path)
    rescore_traces(shards.experiment, shards.paths[0], earlier_path, force=True)
    merge_tables([shards.paths[1], earlier_path], traces_path)
    assert read_metadata(traces_path).scorer_version == SCORER_VERSION
