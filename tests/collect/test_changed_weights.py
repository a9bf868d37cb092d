"""Test that a table never holds rows of two versions of a hub model or a draft model."""

import json

import pytest

from rrlab.collect.collector import collect_traces
from rrlab.collect.merging import merge_traces
from rrlab.collect.shards import Shard
from rrlab.engines.fingerprints import compute_launch_fingerprints
from rrlab.errors import InputError
from tests.collect.support import write_json_lines
from tests.collect.test_launch_failures import ENGINE_SCRIPT
from tests.engines.support import create_experiment, write_script


def cache_revision(directory, model, commit, weights, reference="main"):
    """Add a revision of `model` to the hub cache in `directory`, and point `reference` at it."""
    repository = directory / "hub" / f"models--{model.replace('/', '--')}"
    snapshot = repository / "snapshots" / (commit * 40)
    snapshot.mkdir(parents=True, exist_ok=True)
    (snapshot / "model.safetensors").write_text(weights)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / reference).write_text(commit * 40)


def write_experiment(directory, args=(), request_count=4, script=ENGINE_SCRIPT):
    """Write an experiment whose one mode loads org/m from the hub cache in `directory`."""
    requests = [{"prompt": f"question {index}", "max_tokens": 4} for index in range(request_count)]
    write_json_lines(directory / "requests.jsonl", requests)
    mode = {
        "engine": "vllm",
        "executable": write_script(directory / "vllm", script),
        "args": list(args),
        "env": {"HF_HOME": str(directory)},
        "config": "config.json",
        "weights_mb": 1,
    }
    workload = {"file": "requests.jsonl"}
    return create_experiment(directory, {"a": mode}, model="org/m", workload=workload, collect={"together": True})


def test_finished_collection_accepts_a_revision_only_with_the_same_weights(tmp_path, traces_path):
    experiment = write_experiment(tmp_path)
    cache_revision(tmp_path, "org/m", "a", "first")
    collect_traces(experiment, traces_path)
    cache_revision(tmp_path, "org/m", "b", "first")
    collect_traces(experiment, traces_path)
    cache_revision(tmp_path, "org/m", "c", "second")
    with pytest.raises(InputError, match="mode 'a' has changed its weights"):
        collect_traces(experiment, traces_path)


def test_revision_that_the_engine_downloads_is_not_measured(tmp_path, traces_path):
    cache_revision(tmp_path, "org/m", "b", "second")
    cache_revision(tmp_path, "org/m", "a", "first")
    collect_traces(write_experiment(tmp_path), traces_path)
    script = ENGINE_SCRIPT.replace("PYTHONPATH", f"printf {'b' * 40} > hub/models--org--m/refs/main\nPYTHONPATH")
    with pytest.raises(InputError, match="mode 'a' has changed its weights"):
        collect_traces(write_experiment(tmp_path, request_count=5, script=script), traces_path)


def test_merge_refuses_shards_of_different_revisions(tmp_path):
    paths = [tmp_path / "1.csv", tmp_path / "2.csv"]
    for number, path in enumerate(paths, 1):
        cache_revision(tmp_path, "org/m", str(number), f"weights {number}")
        collect_traces(write_experiment(tmp_path), path, shard=Shard(number, 2))
    with pytest.raises(InputError, match="with other settings, weights or versions"):
        merge_traces(paths)


def test_draft_models_and_files_in_flags_are_fingerprinted(tmp_path):
    draft_config = {"model": "org/draft", "revision": "v1", "num_speculative_tokens": 3}
    experiment = write_experiment(tmp_path, ["--speculative-config", json.dumps(draft_config), "-md", "d.gguf"])
    digests = []
    for version in "12":
        cache_revision(tmp_path, "org/draft", version, version, reference="v1")
        (tmp_path / "d.gguf").write_text(version)
        digests.append(compute_launch_fingerprints(experiment, "a"))
    assert [name for name in digests[0] if digests[0][name] != digests[1][name]] == ["draft model", "file of --md"]
