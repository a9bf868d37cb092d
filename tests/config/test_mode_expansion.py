import pytest

from rrlab import InputError
from rrlab.config.experiment import read_experiment

GRID_TOML = """
[grid.weights]
f16 = {}
q8 = {model = "q"}
[grid.cache]
off = {}
prefix = {preset = "prefix"}
[grid.more]
off = {}
x = {args = ["--x"], lossless = true}
"""


def read_vllm_experiment(directory, baseline, text):
    """Read an experiment in which `text` continues a [shared] table that selects vLLM."""
    path = directory / "e.toml"
    path.write_text(f'model = "m"\nbaseline = "{baseline}"\n[shared]\nengine = "vllm"\n{text}')
    return read_experiment(path)


@pytest.fixture
def grid_experiment(tmp_path):
    return read_vllm_experiment(tmp_path, "f16", GRID_TOML)


def test_preset_overrides_shared_flag_and_its_negation(tmp_path):
    text = """
        args = ["--enforce_eager", "--max-num-seqs=1", "--seed", "-1"]
        [modes.a]
        preset = ["cuda_graphs", "batching"]
    """
    mode = read_vllm_experiment(tmp_path, "a", text).modes["a"]
    assert mode.args == ["--seed", "-1", "--no-enforce-eager", "--max-num-seqs", "64"]


@pytest.mark.parametrize(("baseline", "expected"), [("plain", ["prefix"]), ("other", []), ("fp8", ["fp8", "both"])])
def test_preset_is_lossless_only_if_baseline_has_same_weights(tmp_path, baseline, expected):
    text = """
        [modes]
        plain = {}
        other = {model = "big"}
        prefix = {preset = "prefix"}
        fp8 = {preset = "fp8"}
        both = {preset = ["fp8", "prefix"]}
    """
    assert read_vllm_experiment(tmp_path, baseline, text).lossless_modes == expected


def test_required_env_is_merged_across_layers(tmp_path):
    text = 'required_env = ["A", "B"]\n[modes.a]\nrequired_env = ["B", "C"]'
    assert read_vllm_experiment(tmp_path, "a", text).modes["a"].required_env == ["A", "B", "C"]


def test_running_server_does_not_inherit_launch_settings(tmp_path):
    text = 'required_env = "A"\n[modes.a]\nurl = "http://127.0.0.1:1/v1"'
    mode = read_vllm_experiment(tmp_path, "a", text).modes["a"]
    assert (mode.engine, mode.required_env) == (None, [])


def test_grid_has_every_combination_of_levels(grid_experiment):
    assert len(grid_experiment.modes) == 8


def test_grid_modes_with_baseline_weights_are_lossless(grid_experiment):
    assert grid_experiment.lossless_modes == ["f16", "f16+x", "f16+prefix", "f16+prefix+x"]


def test_grid_mode_merges_its_levels(grid_experiment):
    mode = grid_experiment.modes["q8+prefix+x"]
    assert mode.model == "q"
    assert mode.args == ["--enable-prefix-caching", "--x"]
    assert mode.lossy_parts == ["q8"]


def test_grid_is_detected(grid_experiment):
    assert grid_experiment.has_grid


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[modes.a]\npreset = 'fast'", "unknown preset 'fast'"),
        ("[modes.a]\npreset = 'awq'", "needs a model under `checkpoints.awq`"),
        ("[grid.weights]\na = {}\n[modes.a]", "defines the mode 'a' twice"),
        ("".join(f"[grid.axis{n}]\noff = {{}}\non{n}.model = 'm'\n" for n in range(9)), "more than 256 modes"),
    ],
)
def test_invalid_expansion_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_vllm_experiment(tmp_path, "a", text)
