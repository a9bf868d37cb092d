"""The presets that vary the draft length."""

import json

import pytest

from rrlab.config.engine_args import parse_flags
from rrlab.config.servers import group_modes_by_server
from rrlab.config.speculation import parse_speculative_config
from rrlab.engines.distribution import label_distributions
from rrlab.engines.plugin_environment import PLUGIN_PATH, add_plugin_environment
from rrlab.errors import InputError
from tests.engines.support import create_experiment

EAGLE_CONFIG = {"method": "eagle3", "model": "head", "num_speculative_tokens": 3}
EAGLE_ARGS = ["--speculative-config", json.dumps(EAGLE_CONFIG)]
REQUEST_MODES = {"on": {"preset": ["ngram", "drafts_on"]}, "off": {"preset": ["ngram", "drafts_off"]}}


def create_vllm_experiment(directory, modes, **shared):
    all_modes = {"plain": {}} | modes
    return create_experiment(directory, all_modes, shared={"engine": "vllm"} | shared, checkpoints={"draft": "d"})


@pytest.mark.parametrize(
    ("preset", "expected_options"),
    [
        ("batch_schedule", {"num_speculative_tokens_per_batch_size": [[1, 4, 3], [5, 256, 0]]}),
        ("adaptive_verification", {"enable_adaptive_verification": True}),
    ],
)
def test_preset_extends_the_shared_speculation(tmp_path, preset, expected_options):
    mode = create_vllm_experiment(tmp_path, {"a": {"preset": preset}}, args=EAGLE_ARGS).modes["a"]
    assert parse_speculative_config(mode.args) == EAGLE_CONFIG | expected_options
    assert mode.claims == ["speculative-config"]


@pytest.mark.parametrize("preset", ["batch_schedule", "adaptive_verification", "drafts_on", "drafts_off"])
def test_preset_is_lossless(tmp_path, preset):
    experiment = create_vllm_experiment(tmp_path, {"a": {"preset": [preset, "speculative"]}})
    assert experiment.modes["a"].lossless
    assert label_distributions(experiment)["a"] == "plain"


@pytest.mark.parametrize(
    "settings",
    [
        {"request": {"vllm_xargs": {"other": 1}}},
        {
            "args": [
                "--speculative-config",
                '{"method": "ngram", "num_speculative_tokens": 2, "acceptance_method": "fly"}',
            ]
        },
    ],
)
def test_preset_does_not_cover_lossy_settings(tmp_path, settings):
    experiment = create_vllm_experiment(tmp_path, {"a": REQUEST_MODES["off"] | settings})
    assert not experiment.modes["a"].lossless
    assert label_distributions(experiment)["a"] == "a"


def test_other_scheduler_is_not_lossless(tmp_path):
    experiment = create_vllm_experiment(tmp_path, {"a": {"args": ["--scheduler-cls", "other.Scheduler"]}})
    assert label_distributions(experiment)["a"] == "a"


def test_request_presets_share_one_server(tmp_path):
    experiment = create_vllm_experiment(tmp_path, REQUEST_MODES, request={"vllm_xargs": {"other": 1}})
    assert group_modes_by_server(experiment)["on"] == ["on", "off"]
    assert experiment.modes["off"].request == {"vllm_xargs": {"other": 1, "rrlab_draft_tokens": 0}}
    assert parse_flags(experiment.modes["off"].args)["async-scheduling"] == "off"


@pytest.mark.parametrize(
    ("presets", "args", "cause"),
    [
        (["batch_schedule"], [], "does not speculate"),
        (["batch_schedule"], ["-sc.method", "ngram"], "one JSON object"),
        (["ngram", "batch_schedule"], ["--max-num-seqs", "4"], "never reaches"),
        (["ngram", "batch_schedule"], ["-dp", "2"], "data-parallel-size"),
        (["ngram", "adaptive_verification"], [], "no acceptance estimates"),
        (["speculative", "adaptive_verification"], ["--enforce-eager"], "needs CUDA graphs"),
        (["speculative", "adaptive_verification"], ["--enable-lora"], "enable-lora"),
        (["drafts_on"], EAGLE_ARGS, "got 'eagle3'"),
        (["ngram", "drafts_on"], ["-tp", "2"], "tensor-parallel-size"),
        (["ngram", "drafts_on"], ["--scheduler-cls", "other.Scheduler"], "would replace"),
        (["ngram", "batch_schedule", "drafts_on"], [], "not tested with `num_speculative_tokens_per_batch_size`"),
        (["ngram", "drafts_on", "batch_schedule"], [], "not tested with `num_speculative_tokens_per_batch_size`"),
    ],
)
def test_preset_rejects_a_launch_that_would_fail(tmp_path, presets, args, cause):
    with pytest.raises(InputError, match=f"mode 'a': preset '{presets[-1]}': .*{cause}"):
        create_vllm_experiment(tmp_path, {"a": {"preset": presets, "args": args}})


def test_plugin_directory_precedes_the_users_search_path(tmp_path):
    args = create_vllm_experiment(tmp_path, REQUEST_MODES).modes["on"].args
    assert add_plugin_environment(args, {"PYTHONPATH": "own"})["PYTHONPATH"] == f"{PLUGIN_PATH.parent}:own"


def test_launch_without_the_plugin_keeps_its_environment():
    assert add_plugin_environment(EAGLE_ARGS, {"A": "b"}) == {"A": "b"}
