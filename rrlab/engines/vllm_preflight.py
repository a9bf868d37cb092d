"""The causes for which vLLM 0.36.0 refuses a launch, as far as they show without importing it."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, Field

from rrlab.config.base import validate_model
from rrlab.config.engine_args import parse_flags
from rrlab.config.speculation import list_draft_models
from rrlab.engines.base import LaunchSettings
from rrlab.engines.vllm_flags import parse_vllm_arguments
from rrlab.errors import InputError
from rrlab.hardware import gpu
from rrlab.storage.huggingface import download_files
from rrlab.storage.readers import read_json

# The values of --quantization that load a checkpoint of each method. vLLM alone decides for other methods.
COMPATIBLE_METHODS = {
    "gptq": ("gptq", "gptq_marlin", "auto_gptq", "marlin", "moe_wna16", "humming"),
    "awq": ("awq", "awq_marlin", "auto_awq", "marlin", "moe_wna16", "humming"),
    "compressed-tensors": ("compressed-tensors", "humming"),
    "bitsandbytes": ("bitsandbytes",),
}
ONLINE_FP8_METHODS = ("fp8", "fp8_per_tensor", "fp8_per_block", "fp8_per_channel")
# With one of these, vLLM reads another configuration, or reaches the hub in another way, than this process.
CONFIG_SOURCE_FLAGS = ("revision", "hf-config-path", "hf-overrides", "hf-token", "download-dir", "config-format")
HUB_VARIABLE_PATTERN = re.compile(r"HF_\w+|HUGGING_?FACE_\w+")
FLASHINFER_MIN_CAPABILITY = (8, 0)
TRITON_FP8_MIN_CAPABILITY = (8, 9)
DEFAULT_CUDA_HOME = "/usr/local/cuda"
FIND_PACKAGES_SCRIPT = "import importlib.util, sys; print(*filter(importlib.util.find_spec, sys.argv[1:]))"


class Quantization(BaseModel):
    """The keys of a checkpoint's `quantization_config` that decide whether vLLM loads it."""

    quant_method: str = ""
    desc_act: bool | None = None
    group_size: Any = None
    dynamic: Any = None
    config_groups: Any = None


class _CheckpointConfig(BaseModel):
    quantization: Quantization | None = Field(
        default=None,
        validation_alias=AliasChoices(
            "quantization_config", AliasPath("text_config", "quantization_config"), "compression_config"
        ),
    )


class UnreadableCheckpointError(InputError):
    """A checkpoint's config.json cannot be read here, although vLLM may be able to load the checkpoint."""


def check_vllm_launch(settings: LaunchSettings) -> list[str]:
    """Implement `Engine.check_launch`."""
    try:
        flags = parse_flags(parse_vllm_arguments([settings.model, *settings.args], settings.directory.joinpath).args)
    except InputError as error:
        return [f"vLLM 0.36.0 would reject the arguments: {error}"]  # Another version may accept them.
    check_kv_cache_dtype(flags, settings)
    try:
        draft_models = list_draft_models(flags.get("speculative-config"))
    except ValueError:
        raise InputError("--speculative-config is not valid JSON") from None
    skipped_checks = []
    for model in (settings.model, *draft_models):
        requested_method = flags.get("quantization") if model == settings.model else None
        try:
            quantization = read_quantization(model, flags, settings)
        except UnreadableCheckpointError as error:
            skipped_checks.append(str(error))
        else:
            _check_quantization(model, quantization, requested_method)
    return skipped_checks


def read_quantization(model: str, flags: Mapping[str, str], settings: LaunchSettings) -> Quantization | None:
    """Return the quantisation of the checkpoint `model`, or None if its config.json states none.

    Raises:
        UnreadableCheckpointError: The config.json that vLLM would read is not available to this process.
        InputError: `model` is gated, and this environment has no access to it.
    """
    from huggingface_hub.errors import GatedRepoError

    directory = settings.directory / model
    sources = [f"--{name}" for name in CONFIG_SOURCE_FLAGS if name in flags]
    if not directory.exists():
        hub_variables = filter(HUB_VARIABLE_PATTERN.fullmatch, settings.env)
        sources += [name for name in hub_variables if settings.env[name] != os.environ.get(name)]
    if sources:
        raise UnreadableCheckpointError(f"the config.json of {model!r} depends on {sources[0]}")
    try:
        if not directory.exists():
            directory = download_files(model, "config.json")
        path = directory / "config.json"
        return validate_model(_CheckpointConfig, read_json(path), str(path)).quantization
    except InputError as error:
        hub_error = error.__cause__
        if hub_error and any(isinstance(cause, GatedRepoError) for cause in (hub_error, hub_error.__cause__)):
            raise
        raise UnreadableCheckpointError(str(error)) from error


def _check_quantization(model: str, quantization: Quantization | None, requested_method: str | None) -> None:
    if requested_method in ("None", ""):  # vLLM's spellings of an unset option
        requested_method = None
    if quantization is None:
        return
    method = quantization.quant_method.lower()
    if method == "gptq" and _has_desc_act(quantization):
        raise InputError(
            f"{model!r} is a GPTQ checkpoint with desc_act=true, which vLLM refuses; use one with desc_act=false"
        )
    if method == "compressed-tensors" and _has_group_actorder(quantization):
        raise InputError(f"{model!r} has actorder=group, which vLLM refuses; use a checkpoint with actorder=weight")
    if requested_method is None or requested_method == method:
        return
    if method in COMPATIBLE_METHODS:
        is_conflict = requested_method not in COMPATIBLE_METHODS[method]
    else:
        # vLLM renames the methods of some FP8 checkpoints, and those that state none.
        is_conflict = requested_method in ONLINE_FP8_METHODS and method != ""
    if is_conflict:
        raise InputError(
            f"--quantization {requested_method} does not match {model!r}, which is already quantised with {method}; "
            "remove the flag"
        )


def _has_desc_act(quantization: Quantization) -> bool:
    """Return whether any layer has activation ordering. It has no effect with one group a channel, group_size=-1."""
    defaults = {"desc_act": quantization.desc_act, "group_size": quantization.group_size}
    layer_settings = [defaults]
    if isinstance(quantization.dynamic, dict):
        for pattern, overrides in quantization.dynamic.items():
            if isinstance(overrides, dict) and not pattern.startswith("-:"):
                layer_settings.append(defaults | overrides)
    return any(layer["desc_act"] and layer["group_size"] != -1 for layer in layer_settings)


def _has_group_actorder(quantization: Quantization) -> bool:
    groups = quantization.config_groups if isinstance(quantization.config_groups, dict) else {}
    for group in groups.values():
        match group:
            case {"weights": {"actorder": True | "group" | "dynamic"}}:
                return True
    return False


def check_kv_cache_dtype(flags: Mapping[str, str], settings: LaunchSettings) -> None:
    """Raise an InputError if `flags` ask for an FP8 KV cache, and no attention backend has one on the visible GPU."""
    dtype = flags.get("kv-cache-dtype", "auto")
    gpus = gpu.list_visible_gpus(settings.env) if dtype.startswith("fp8") else []
    capability = gpus[0].get_compute_capability() if gpus else None
    if capability is None or capability >= TRITON_FP8_MIN_CAPABILITY:
        return
    requirement = f"--kv-cache-dtype {dtype} on the {gpus[0].name} needs FlashInfer"
    backend = flags.get("attention-backend", "auto").upper()
    if capability < FLASHINFER_MIN_CAPABILITY:
        raise InputError(f"{requirement}, which needs compute capability 8.0")
    if backend in ("FLASH_ATTN", "TRITON_ATTN", "FLEX_ATTENTION"):
        raise InputError(f"{requirement}, but --attention-backend is {backend}")
    packages = _find_packages(settings, "flashinfer", "flashinfer_cubin")
    if packages is None:
        return
    if "flashinfer" not in packages:
        raise InputError(f"{requirement}; install flashinfer-python in vLLM's environment")
    has_cubin = "flashinfer_cubin" in packages or settings.env.get("VLLM_HAS_FLASHINFER_CUBIN") == "1"
    missing_tools = _list_missing_build_tools(settings.env)
    if missing_tools and not has_cubin:
        raise InputError(
            f"{requirement}, which cannot build its kernels without {' and '.join(missing_tools)}; set CUDA_HOME and "
            "PATH in the mode's `env`, or run `vllm download-kernels`"
        )


def _list_missing_build_tools(env: Mapping[str, str]) -> list[str]:
    """Return those of nvcc and ninja that FlashInfer's JIT would not find in the environment `env`."""
    cuda_home = env.get("CUDA_HOME") or env.get("CUDA_PATH")
    nvcc_path = f"{cuda_home}/bin" if cuda_home else f"{env['PATH']}{os.pathsep}{DEFAULT_CUDA_HOME}/bin"
    search_paths = {"nvcc": nvcc_path, "ninja": env["PATH"]}
    return [tool for tool, path in search_paths.items() if not shutil.which(tool, path=path)]


def _find_packages(settings: LaunchSettings, *names: str) -> list[str] | None:
    """Return those of the packages `names` that vLLM's Python has, or None if the executable is a wrapper."""
    if settings.executable_path is None:
        return None
    with settings.executable_path.open("rb") as file:
        shebang_match = re.fullmatch(rb"#!(\S+/python[\d.]*)\s*", file.readline(4096))
    if not shebang_match or not Path(os.fsdecode(shebang_match[1])).exists():
        return None
    command = [os.fsdecode(shebang_match[1]), "-c", FIND_PACKAGES_SCRIPT, *names]
    process = subprocess.run(command, env=settings.env, capture_output=True, text=True, check=False)
    return process.stdout.split() if process.returncode == 0 else None
