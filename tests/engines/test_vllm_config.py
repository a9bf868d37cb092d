"""Check launches with vLLM's own parser and configuration classes, in one process and without weights."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from rrlab.engines.launch import build_command
from rrlab.engines.vllm_flags import OPTIONS_PATH, parse_vllm_arguments
from rrlab.workflows.experiment import load_experiment
from rrlab.workflows.init import create_experiment
from tests.engines.support import AWQ_CONFIG, GPTQ_CONFIG, write_checkpoint
from tests.support import ROOT

MODEL = "meta-llama/Llama-3.1-8B-Instruct"
DRAFT_MODEL = "meta-llama/Llama-3.2-1B-Instruct"
AWQ_MODEL = "hugging-quants/Meta-Llama-3.1-8B-Instruct-AWQ-INT4"
INT8_MODEL = "RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w8a8"
INT8_SCHEME = {
    "targets": ["Linear"],
    "weights": {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"},
    "input_activations": {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "token", "dynamic": True},
}
INT8_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "config_groups": {"group_0": INT8_SCHEME},
    "ignore": ["lm_head"],
}
DRAFT_FLAGS = f"--spec-method draft_model --spec-model {DRAFT_MODEL} --spec-tokens 3"
INIT_ARGS = {
    "defaults": MODEL,
    "eager": f"{MODEL} --enforce-eager --disable-prefix-caching --async-scheduling --max-model-len 4K",
    "awq": AWQ_MODEL,
    "int8": INT8_MODEL,
    "lora": f"{MODEL} --enable-lora --max-num-seqs 4",
    "draft": f"{MODEL} {DRAFT_FLAGS} --per-request-spec-decode-metrics summary",
    "triton": f"{MODEL} {DRAFT_FLAGS} --attention-backend TRITON_ATTN",
    "parallel": f"{MODEL} -tp 2 -pp 2 --distributed-executor-backend mp",
}
REJECTED_LAUNCHES = {
    "does not match": [AWQ_MODEL, "--quantization", "fp8"],
    "desc_act": ["gptq-desc-act"],
    "actorder": ["group-actorder"],
}
SPELLINGS = [
    "m -tp=2 -q awq --max_model_len=4k --gpu-memory-util 0.5 --enforce -O1 -ep",
    "--disable-prefix-caching --no-disable-sliding-window --port 8001 m --device-memory-utilization 0.5",
    "--model m --served-model-name a b --max-model-len -1 --seed 1 --seed 2",
    "m -sc.method ngram -sc.num_speculative_tokens=3 -cc.cudagraph_capture_sizes+ 1,2 -cc.cudagraph_capture_sizes+=4",
    """m --hf-overrides '{"a": 1}' --hf_overrides.rope.factor 4.0 --additional-config.size 8k""",
    "m --spec-method ngram --spec-tokens 3",
    "--config serve.yaml --max-num-seqs 8",
    "other --enforce-eager --config serve.yaml",
]
CONFIG_YAML = """
model: m
max_num_seqs: 4
enforce-eager: false
enable_prefix_caching: false
trust-remote-code: true
served-model-name: [a, b]
speculative-config: {method: ngram, num_speculative_tokens: 3}
"""


def write_checkpoints(directory):
    """Write the experiments' checkpoints under their hub ids, which vLLM then takes for relative paths."""
    write_checkpoint(directory / MODEL)
    write_checkpoint(directory / DRAFT_MODEL, num_hidden_layers=16, hidden_size=2048, intermediate_size=8192)
    write_checkpoint(directory / AWQ_MODEL, AWQ_CONFIG, torch_dtype="float16")
    write_checkpoint(directory / INT8_MODEL, INT8_CONFIG)
    write_checkpoint(directory / "gptq-desc-act", GPTQ_CONFIG | {"desc_act": True})
    group_scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128, "actorder": "group"}}
    write_checkpoint(directory / "group-actorder", INT8_CONFIG | {"config_groups": {"group_0": group_scheme}})


def list_launches(directory):
    """Return the arguments of every launch of the A100 experiments and of those that `init` writes, by name."""
    experiment_paths = {name: ROOT / f"experiments/{name}.toml" for name in ("a100", "study")}
    log_path = directory / "log.jsonl"
    log_path.write_text('{"prompt": "Hello"}')
    for name, args in INIT_ARGS.items():
        result = create_experiment(f"vllm serve {args}", log_path, directory / name)
        experiment_paths[f"init-{name}"] = result.experiment_path
    launches = {}
    for name, path in experiment_paths.items():
        experiment = load_experiment(path)
        for mode_name in experiment.modes:
            launches[f"{name}/{mode_name}"] = build_command(experiment, mode_name)[2:]
    return launches


@pytest.fixture(scope="module")
def vllm_result(vllm, tmp_path_factory):
    """Return the output of vllm_config_check.py. Its settings alternate between `SPELLINGS` and rrlab's form."""
    directory = tmp_path_factory.mktemp("vllm")
    write_checkpoints(directory)
    (directory / "serve.yaml").write_text(CONFIG_YAML)
    spellings = []
    for args in map(shlex.split, SPELLINGS):
        arguments = parse_vllm_arguments(args, directory.joinpath)
        spellings += [args, [arguments.model, *arguments.args]]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        request = {"spellings": spellings, "launches": list_launches(directory) | REJECTED_LAUNCHES}

    command = [Path(shutil.which("vllm")).with_name("vllm-python"), Path(__file__).with_name("vllm_config_check.py")]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)}
    process = subprocess.run(command, input=json.dumps(request), cwd=directory, env=env, capture_output=True, text=True)
    (directory / "vllm.log").write_text(process.stdout + process.stderr)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def test_option_table_is_that_of_vllm(vllm_result):
    assert OPTIONS_PATH.read_text().splitlines() == vllm_result["options"]


def test_canonical_arguments_have_the_original_settings(vllm_result):
    assert vllm_result["settings"][1::2] == vllm_result["settings"][::2]


def test_every_launch_passes_the_configuration_checks(vllm_result):
    errors = {name: error for name, error in vllm_result["errors"].items() if error and name not in REJECTED_LAUNCHES}
    # The CPU build turns CUDA graphs off.
    assert "requires full CUDA graphs" in errors.pop("init-triton/adaptive_verification")
    assert errors == {}


@pytest.mark.parametrize("cause", REJECTED_LAUNCHES)
def test_vllm_rejects_what_the_preflight_rejects(vllm_result, cause):
    assert cause in vllm_result["errors"][cause]
