"""Propose modes that each change one optimization of a baseline, and that its engine can launch."""

import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from rrlab.config.engine_args import get_flag, override_flags, parse_flags
from rrlab.config.presets import ModeFields, apply_speculation_presets, resolve_preset
from rrlab.config.speculation import CONFIG_FLAG, list_lossy_speculation, parse_speculative_config
from rrlab.engines.base import LaunchSettings
from rrlab.engines.commands.baseline import Baseline
from rrlab.engines.launch import build_environment
from rrlab.engines.llamacpp import SPECULATION_FLAG_PATTERN
from rrlab.engines.vllm import VllmEngine
from rrlab.engines.vllm_preflight import check_kv_cache_dtype, read_quantization
from rrlab.errors import InputError

COMPILATION_FLAGS = ("compilation-config", "optimization-level")
QUANTIZED_NAME_PATTERN = re.compile(r"awq|gptq|gguf|bnb|fp[48]|int[48]|w[48]a\d|[48]-?bit|quantized", re.IGNORECASE)


@dataclass
class Proposal:
    """Modes by name, and a sentence for each that was left out or that rests on an assumption."""

    modes: dict[str, ModeFields] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)


def propose_modes(baseline: Baseline) -> Proposal:
    """Return the modes to compare with `baseline` that need no other checkpoint."""
    if baseline.engine != VllmEngine.name:
        return Proposal(_propose_llamacpp_modes(baseline.args))
    flags = parse_flags(baseline.args)
    proposal = Proposal(_propose_speculation(baseline.args))
    if flags["enable-prefix-caching"] == "off":
        proposal.modes["prefix"] = {"preset": "prefix"}
    if flags.get("enforce-eager") == "on":
        proposal.modes["cuda_graphs"] = {"preset": "cuda_graphs"}
    settings = _build_launch_settings(baseline)
    if flags.get("kv-cache-dtype", "auto") == "auto":
        _propose_kv_compression(proposal, flags, settings)
    if "quantization" not in flags and "quantization-config" not in flags:
        _propose_fp8(proposal, flags, settings)
    return proposal


def _build_launch_settings(baseline: Baseline) -> LaunchSettings:
    env = {"PATH": os.defpath} | os.environ | baseline.env
    executable_path = shutil.which(baseline.executable or VllmEngine.executable, path=env["PATH"])
    if executable_path is None:
        return LaunchSettings(baseline.model, baseline.args, env, None, Path.cwd())
    env = build_environment(executable_path, env)
    return LaunchSettings(baseline.model, baseline.args, env, Path(executable_path), Path.cwd())


def _propose_kv_compression(proposal: Proposal, flags: dict[str, str], settings: LaunchSettings) -> None:
    try:
        check_kv_cache_dtype(flags | parse_flags(resolve_preset("kv_compressed", {})["args"]), settings)
    except InputError as error:
        proposal.assumptions.append(f"There is no mode kv_compressed: {error}.")
    else:
        proposal.modes["kv_compressed"] = {"preset": "kv_compressed"}


def _propose_fp8(proposal: Proposal, flags: dict[str, str], settings: LaunchSettings) -> None:
    """Add online FP8 quantisation to `proposal`, unless the checkpoint is quantised already."""
    try:
        is_quantized = read_quantization(settings.model, flags, settings) is not None
    except InputError as error:
        is_quantized = bool(QUANTIZED_NAME_PATTERN.search(settings.model))
        guess = "quantised, so there is no mode fp8" if is_quantized else "not quantised, which the mode fp8 needs"
        proposal.assumptions.append(f"By its name, the checkpoint is {guess}. Its config.json was not read: {error}")
    if not is_quantized:
        proposal.modes["fp8"] = {"preset": "fp8"}


def _propose_speculation(args: list[str]) -> dict[str, ModeFields]:
    flags = parse_flags(args)
    modes: dict[str, ModeFields] = {}
    if CONFIG_FLAG not in flags:
        modes["ngram"] = {"preset": "ngram"}
        if _accepts_preset(override_flags(args, resolve_preset("ngram", {})["args"]), "batch_schedule"):
            modes["ngram_schedule"] = {"preset": ["ngram", "batch_schedule"]}
        return modes
    modes["no_speculation"] = {"preset": "no_speculation"}
    if _accepts_preset(args, "batch_schedule"):
        modes["batch_schedule"] = {"preset": "batch_schedule"}
    if _has_variable_length_graphs(flags) and _accepts_preset(args, "adaptive_verification"):
        modes["adaptive_verification"] = {"preset": "adaptive_verification"}
    return modes


def _accepts_preset(args: list[str], preset_name: str) -> bool:
    """Return whether a preset that modifies speculation is valid for `args`, changes them, and is lossless there."""
    try:
        edited_args = apply_speculation_presets({"args": args, "preset": [preset_name]})["args"]
    except ValueError:
        return False
    return parse_speculative_config(edited_args) != parse_speculative_config(args) and not list_lossy_speculation(args)


def _has_variable_length_graphs(flags: dict[str, str]) -> bool:
    """Return whether the launch has the CUDA graphs that adaptive verification needs, whichever GPU it runs on.

    The default attention backend has them from FlashAttention 3 on, and compilation settings can disable them.
    """
    has_compilation_settings = any(name in flags for name in COMPILATION_FLAGS)
    return flags.get("attention-backend", "").upper() == "TRITON_ATTN" and not has_compilation_settings


def _propose_llamacpp_modes(args: list[str]) -> dict[str, ModeFields]:
    modes: dict[str, ModeFields] = {}
    if not any(map(SPECULATION_FLAG_PATTERN.fullmatch, parse_flags(args))):
        modes["ngram"] = {"args": ["--spec-type", "ngram-simple"], "claims": ["spec-type"], "lossless": True}
    if get_flag(args, "cache-prompt") == "off":
        modes["prefix"] = {"args": ["--cache-prompt"], "claims": ["cache-prompt", "cache-ram"], "lossless": True}
    if not get_flag(args, "cache-type-k", "ctk"):
        # Only the keys, because quantised values need flash attention.
        modes["kv_compressed"] = {"args": ["--cache-type-k", "q8_0"], "claims": ["cache-type-k"]}
    return modes
