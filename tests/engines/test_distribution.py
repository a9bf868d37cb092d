import pytest
import tomli_w

from rrlab.config.experiment import get_bundled_experiment_path, read_experiment
from rrlab.engines.distribution import label_distributions
from rrlab.errors import InputError
from tests.engines.support import create_experiment

LOSSY_SPECULATION = [
    ("vllm", ["--speculative-config", '{"method": "ngram", "rejection_sample_method": "fly"}']),
    ("vllm", ['--speculative_config={"rejection_sample_method":"synthetic"}']),
    ("vllm", ["-sc", '{"rejection_sample_method": "fly"}']),
    ("vllm", ["-sc.rejection_sample_method=fly"]),
    ("vllm", ["--speculative-config.rejection-sample-method", "synthetic"]),
    ("llamacpp", ["--spec-type", "ngram-simple", "--spec-synth-len", "3"]),
]


def read_url_grid(directory):
    servers = {
        "fp16": {"url": "http://127.0.0.1:1/v1"},
        "spec": {"url": "http://127.0.0.1:2/v1", "lossless": True},
        "int8": {"url": "http://127.0.0.1:3/v1"},
    }
    caches = {"off": {}, "cached": {"request": {"cache_prompt": True}, "lossless": True}}
    path = directory / "experiment.toml"
    path.write_text(tomli_w.dumps({"model": "m", "baseline": "fp16", "grid": {"server": servers, "cache": caches}}))
    return read_experiment(path)


def test_bundled_modes_are_labelled_by_their_weights():
    labels = label_distributions(read_experiment(get_bundled_experiment_path()))
    assert labels == {name: name.partition("_")[0] for name in labels}


@pytest.mark.parametrize(
    ("settings", "expected_label"),
    [
        ({"preset": ["prefix", "ngram", "batching", "chunked_prefill", "cuda_graphs"]}, "a"),
        ({"args": ["-sc", '{"rejection_sample_method": "block"}'], "env": {"OMP_NUM_THREADS": "2"}}, "a"),
        ({"args": ["-sc", "${SPECULATION}"]}, "b"),
        ({"args": ["--unknown-flag"]}, "b"),
        ({"preset": "kv_compressed"}, "b"),
        ({"model": "other"}, "b"),
        ({"executable": "other"}, "b"),
        ({"request": {"max_tokens": 8}}, "b"),
    ],
)
def test_only_lossless_settings_share_a_label(tmp_path, settings, expected_label):
    experiment = create_experiment(tmp_path, {"a": {"engine": "vllm"}, "b": {"engine": "vllm", **settings}})
    assert label_distributions(experiment)["b"] == expected_label


def test_url_modes_have_their_own_labels(tmp_path):
    experiment = create_experiment(tmp_path, {name: {"url": "http://127.0.0.1:1/v1"} for name in "ab"})
    assert label_distributions(experiment) == {"a": "a", "b": "b"}


def test_grid_gives_url_modes_one_label(tmp_path):
    labels = label_distributions(read_url_grid(tmp_path))
    assert [name for name, label in labels.items() if label == "int8"] == ["int8", "int8+cached"]


def test_grid_level_with_another_url_is_not_lossless(tmp_path):
    assert read_url_grid(tmp_path).lossless_modes == ["fp16", "fp16+cached", "spec", "spec+cached"]


@pytest.mark.parametrize(("engine", "args"), LOSSY_SPECULATION)
def test_lossy_speculation_has_its_own_label(tmp_path, engine, args):
    experiment = create_experiment(tmp_path, {"a": {"engine": engine}, "b": {"engine": engine, "args": args}})
    assert label_distributions(experiment)["b"] == "b"


@pytest.mark.parametrize(("engine", "args"), LOSSY_SPECULATION)
def test_lossy_speculation_cannot_be_declared_lossless(tmp_path, engine, args):
    with pytest.raises(InputError, match=r"modes\.b: is declared lossless"):
        create_experiment(tmp_path, {"a": {"engine": engine}, "b": {"engine": engine, "args": args, "lossless": True}})


def test_lossless_preset_does_not_cover_lossy_speculation(tmp_path):
    _, args = LOSSY_SPECULATION[0]
    modes = {"a": {"engine": "vllm"}, "b": {"engine": "vllm", "preset": "ngram", "args": args}}
    assert create_experiment(tmp_path, modes).lossless_modes == []
