"""Define the presets, which are named changes to a vLLM launch, and merge layers of mode settings."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rrlab.config.draft_control import (
    add_batch_schedule,
    disable_speculation,
    enable_adaptive_verification,
    enable_scheduler_plugin,
)
from rrlab.config.engine_args import override_flags, parse_flags, remove_flags
from rrlab.config.speculation import (
    DRAFT_LIMIT_KEY,
    LENGTH_KEY,
    XARGS_FIELD,
    list_lossy_speculation,
    remove_draft_limit,
)
from rrlab.errors import format_names

type ModeFields = dict[str, Any]  # the keys that one layer sets in a mode's TOML table

PRESET_ENGINE = "vllm"
_DRAFT_CHECKPOINT = "draft"
_CONCATENATED_KEYS = ("claims", "preset", "required_env")


@dataclass(frozen=True)
class Preset:
    """A named change to a launch.

    Attributes:
        args: The engine arguments that it adds.
        checkpoint: The key of its model in the experiment's [checkpoints]. vLLM reads the quantisation from the
            model's files.
        lossless: Whether it preserves the output distribution.
        edit_args: Edits the merged arguments, for a preset that modifies the speculation that other settings enable.
        draft_limit: The draft length that each request asks of the scheduler plug-in.
    """

    args: tuple[str, ...] = ()
    checkpoint: str | None = None
    lossless: bool = False
    edit_args: Callable[[Sequence[str]], list[str]] | None = None
    draft_limit: int | None = None


def _build_speculative_args(**config: str | int) -> tuple[str, ...]:
    return "--speculative-config", json.dumps(config | {LENGTH_KEY: 5})


# RequestRouter's ten techniques, then two that need no separate checkpoint, then those that modify speculation.
PRESETS = {
    "fp16": Preset(args=("--dtype", "float16")),
    "int8": Preset(checkpoint="int8"),
    "awq": Preset(checkpoint="awq"),
    "gptq": Preset(checkpoint="gptq"),
    "speculative": Preset(checkpoint=_DRAFT_CHECKPOINT, lossless=True),
    "kv_compressed": Preset(args=("--kv-cache-dtype", "fp8")),
    "prefix": Preset(args=("--enable-prefix-caching",), lossless=True),
    "chunked_prefill": Preset(args=("--enable-chunked-prefill", "--max-num-batched-tokens", "512"), lossless=True),
    "batching": Preset(args=("--max-num-seqs", "64"), lossless=True),
    "cuda_graphs": Preset(args=("--no-enforce-eager",), lossless=True),
    "ngram": Preset(args=_build_speculative_args(method="ngram", prompt_lookup_max=4), lossless=True),
    "fp8": Preset(args=("--quantization", "fp8")),
    "no_speculation": Preset(edit_args=disable_speculation, lossless=True),
    "batch_schedule": Preset(edit_args=add_batch_schedule, lossless=True),
    "adaptive_verification": Preset(edit_args=enable_adaptive_verification, lossless=True),
    "drafts_on": Preset(edit_args=enable_scheduler_plugin, lossless=True),
    "drafts_off": Preset(edit_args=enable_scheduler_plugin, draft_limit=0, lossless=True),
}
_LOSSLESS_FLAGS = frozenset(name for preset in PRESETS.values() if preset.lossless for name in parse_flags(preset.args))


def resolve_preset(name: str, checkpoints: dict[str, str]) -> ModeFields:
    """Return the mode fields that the preset `name` sets, with its model taken from `checkpoints`.

    Raises:
        ValueError: If the preset is unknown or its checkpoint is missing.
    """
    if name not in PRESETS:
        raise ValueError(f"unknown preset {name!r}; choose from {format_names(PRESETS)}")
    preset = PRESETS[name]
    if preset.checkpoint and preset.checkpoint not in checkpoints:
        raise ValueError(f"the preset {name!r} needs a model under `checkpoints.{preset.checkpoint}`")

    fields: ModeFields = {"lossless": preset.lossless}
    if preset.checkpoint == _DRAFT_CHECKPOINT:
        fields["args"] = list(_build_speculative_args(method="draft_model", model=checkpoints[_DRAFT_CHECKPOINT]))
    elif preset.checkpoint:
        fields["model"] = checkpoints[preset.checkpoint]
    else:
        fields["args"] = list(preset.args)
    fields["claims"] = list(parse_flags(fields.get("args", [])))
    return fields


def apply_speculation_presets(mode_fields: ModeFields) -> ModeFields:
    """Return the merged `mode_fields` after the edits of those of their presets that modify speculation.

    Raises:
        ValueError: If the mode does not speculate, or has a setting that a preset cannot be combined with.
    """
    for name in mode_fields.get("preset", []):
        preset = PRESETS[name]
        if preset.edit_args is None:
            continue
        args = mode_fields.get("args", [])
        try:
            edited_args = preset.edit_args(args)
        except ValueError as error:
            raise ValueError(f"preset {name!r}: {error}") from error
        flags = parse_flags(args)
        edited_flags = parse_flags(edited_args)
        claims = [flag for flag in edited_flags | flags if flags.get(flag) != edited_flags.get(flag)]
        mode_fields = merge_layers(mode_fields, {"claims": claims}) | {"args": edited_args}
        if preset.draft_limit is not None:
            other_arguments = mode_fields.get("request", {}).get(XARGS_FIELD, {})
            if not isinstance(other_arguments, dict):
                raise ValueError(f"preset {name!r}: request.{XARGS_FIELD} must be a TOML table")
            request_fields = {XARGS_FIELD: other_arguments | {DRAFT_LIMIT_KEY: preset.draft_limit}}
            mode_fields = merge_layers(mode_fields, {"request": request_fields})
    return mode_fields


def get_output_signature(mode_fields: ModeFields, default_model: str) -> tuple[object, ...]:
    """Return the settings that determine a mode's output distribution, to compare with those of another mode.

    The flags that lossless presets set are excluded, except for lossy speculation. `default_model` applies if
    `mode_fields` has no "model" key.
    """
    output_flags = parse_flags(remove_flags(mode_fields.get("args", []), _LOSSLESS_FLAGS))
    other_settings = [mode_fields.get(key) for key in ("engine", "executable", "env")]
    other_settings.append(remove_draft_limit(mode_fields.get("request", {})))
    lossy_speculation = list_lossy_speculation(mode_fields.get("args", []))
    return mode_fields.get("model", default_model), output_flags, lossy_speculation, *other_settings


def merge_layers(*layers: ModeFields) -> ModeFields:
    """Merge `layers` so that a later one takes precedence: flag by flag in `args`, and key by key in a table."""
    merged: ModeFields = {}
    for layer in layers:
        for key, value in layer.items():
            if key not in merged:
                merged[key] = value
            elif key == "args":
                merged[key] = override_flags(merged[key], value)
            elif key in _CONCATENATED_KEYS:
                merged[key] = merged[key] + value
            elif isinstance(value, dict):
                merged[key] = merged[key] | value
            else:
                merged[key] = value
    return merged
