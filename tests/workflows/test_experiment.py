import pytest

from rrlab.engines.base import Engine, MemoryConfig
from rrlab.engines.launch import build_command
from rrlab.engines.registry import ENGINES
from rrlab.errors import InputError
from rrlab.workflows.experiment import load_experiment
from tests.engines.support import create_experiment
from tests.support import ROOT


class MinimalEngine(Engine):
    name = "minimal"
    executable = "minimal-server"

    def build_arguments(self, model, args):
        return ["--model-path", model, *args]

    def parse_memory_config(self, args, model_config):
        return MemoryConfig(pool_tokens=1024)

    def caches_prefixes(self, args):
        return False


@pytest.mark.parametrize(
    ("mode", "expected_error"),
    [
        ({"engine": "sglang"}, r"modes\.a: unknown engine 'sglang'; choose from .*llamacpp.*vllm"),
        ({"engine": "llamacpp", "preset": "prefix"}, r'modes\.a: presets go with `engine = "vllm"`'),
        ({"engine": "llamacpp", "switch": "sleep"}, r"modes\.a: `switch`: the engine 'llamacpp' cannot sleep"),
    ],
)
def test_mode_is_checked_against_its_engine(tmp_path, mode, expected_error):
    with pytest.raises(InputError, match=expected_error):
        create_experiment(tmp_path, {"a": mode})


def test_new_engine_needs_only_a_registry_entry(tmp_path, monkeypatch):
    monkeypatch.setitem(ENGINES, MinimalEngine.name, MinimalEngine())
    experiment = create_experiment(tmp_path, {"a": {"engine": "minimal"}})
    assert build_command(experiment, "a") == ["minimal-server", "--model-path", "m"]


def test_a100_experiment_baseline_has_vllm_defaults():
    experiment = load_experiment(ROOT / "experiments/a100.toml")
    expected_args = ["--enable-prefix-caching", "--max-model-len", "8192", "--enable-per-request-metrics"]
    assert experiment.modes[experiment.baseline].args == expected_args
    assert not any("--max-num-seqs" in mode.args for mode in experiment.modes.values())
