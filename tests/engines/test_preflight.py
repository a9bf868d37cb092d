import json
import sys
import venv
from unittest.mock import Mock

import pytest
from huggingface_hub.errors import GatedRepoError

from rrlab.engines.preflight import run_preflight
from rrlab.errors import InputError
from tests.engines.support import AWQ_CONFIG, GPTQ_CONFIG, create_experiment, write_checkpoint, write_script

pytestmark = pytest.mark.usefixtures("offline_hub")

FP8_KV_ARGS = ["--kv-cache-dtype", "fp8"]


def check_mode(directory, **fields):
    mode = {"engine": "vllm", "executable": sys.executable} | fields
    return run_preflight(create_experiment(directory, {"a": mode}), "a")


def use_gpu(monkeypatch, compute_capability):
    gpu = Mock(get_compute_capability=lambda: compute_capability)
    monkeypatch.setattr("rrlab.hardware.gpu.list_visible_gpus", lambda _: [gpu])


def create_vllm_environment(directory, packages, tools):
    """Return the fields of a mode whose vllm is in a virtual environment with empty `packages` and `tools`."""
    venv.create(directory / "venv", symlinks=True)
    (site_packages,) = directory.glob("venv/lib/*/site-packages")
    for package in packages:
        (site_packages / f"{package}.py").touch()
    for tool in ("vllm", *tools):
        write_script(directory / "venv/bin" / tool, "")
    (directory / "venv/bin/vllm").write_text(f"#!{directory}/venv/bin/python\n")
    env = {"PATH": str(directory), "CUDA_HOME": str(directory / "venv")}
    return {"executable": "venv/bin/vllm", "env": env, "args": FP8_KV_ARGS}


@pytest.mark.parametrize(
    ("quantization_config", "args", "cause"),
    [
        (AWQ_CONFIG, ["--quantization", "fp8"], "fp8 does not match .* awq"),
        (GPTQ_CONFIG, ["-q", "awq"], "awq does not match .* gptq"),
        ({"quant_method": "mxfp4"}, ["--quantization=fp8_per_tensor"], "does not match"),
        (GPTQ_CONFIG | {"desc_act": True}, [], "desc_act=true"),
        (GPTQ_CONFIG | {"dynamic": {"+:.*mlp": {"desc_act": True}}}, [], "desc_act=true"),
        ({"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"actorder": "group"}}}}, [], "act"),
    ],
)
def test_incompatible_checkpoint_is_rejected(tmp_path, quantization_config, args, cause):
    write_checkpoint(tmp_path / "m", quantization_config)
    with pytest.raises(InputError, match=f"mode 'a': .*{cause}"):
        check_mode(tmp_path, args=args)


@pytest.mark.parametrize(
    ("quantization_config", "args"),
    [
        (None, ["--quantization", "fp8"]),
        (AWQ_CONFIG, ["--quantization", "awq_marlin"]),
        ({"quant_method": "fp8"}, ["--quantization", "fp8"]),
        (GPTQ_CONFIG | {"desc_act": True, "group_size": -1}, []),
    ],
)
def test_compatible_checkpoint_is_accepted(tmp_path, quantization_config, args):
    write_checkpoint(tmp_path / "m", quantization_config)
    assert check_mode(tmp_path, args=args) == []


def test_draft_checkpoint_is_checked(tmp_path):
    write_checkpoint(tmp_path / "draft", GPTQ_CONFIG | {"desc_act": True})
    with pytest.raises(InputError, match="'draft' is a GPTQ checkpoint"):
        check_mode(tmp_path, args=["--speculative-config", json.dumps({"model": "draft"})])


def test_unreadable_checkpoint_is_left_to_the_launch(tmp_path):
    (skipped_check,) = check_mode(tmp_path)
    assert "'m' is neither a path nor a model that downloads" in skipped_check


def test_gated_model_is_rejected_unless_the_mode_has_its_own_token(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=GatedRepoError("401", response=Mock())))
    assert check_mode(tmp_path, env={"HF_TOKEN": "fake"}) == ["the config.json of 'm' depends on HF_TOKEN"]
    with pytest.raises(InputError, match="gated"):
        check_mode(tmp_path)


@pytest.mark.parametrize(
    ("packages", "tools", "cause"),
    [
        ([], ["nvcc", "ninja"], "install flashinfer-python"),
        (["flashinfer"], ["ninja"], "without nvcc;"),
        (["flashinfer"], ["nvcc"], "without ninja;"),
    ],
)
def test_fp8_kv_cache_on_ampere_needs_flashinfer(tmp_path, monkeypatch, packages, tools, cause):
    use_gpu(monkeypatch, (8, 0))
    with pytest.raises(InputError, match=cause):
        check_mode(tmp_path, **create_vllm_environment(tmp_path, packages, tools))


@pytest.mark.parametrize(
    ("compute_capability", "packages", "tools"),
    [((8, 0), ["flashinfer"], ["nvcc", "ninja"]), ((8, 0), ["flashinfer", "flashinfer_cubin"], []), ((9, 0), [], [])],
)
def test_fp8_kv_cache_with_a_backend_is_accepted(tmp_path, monkeypatch, compute_capability, packages, tools):
    use_gpu(monkeypatch, compute_capability)
    write_checkpoint(tmp_path / "m")
    assert check_mode(tmp_path, **create_vllm_environment(tmp_path, packages, tools)) == []


def test_fp8_kv_cache_on_ampere_rejects_another_backend(tmp_path, monkeypatch):
    use_gpu(monkeypatch, (8, 0))
    with pytest.raises(InputError, match="--attention-backend is TRITON_ATTN"):
        check_mode(tmp_path, args=[*FP8_KV_ARGS, "--attention-backend", "triton_attn"])
