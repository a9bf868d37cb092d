"""Read and edit the settings of speculative decoding in a mode's arguments and request fields."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rrlab.config.engine_args import get_flag, override_flags, parse_flag_groups, parse_flags, remove_flags

type SpeculativeConfig = dict[str, Any]  # the JSON object of vLLM's --speculative-config

VLLM_SPECULATION_FLAG_PATTERN = re.compile(r"(speculative-config|sc)(\..+)?|spec-(method|model|tokens)")
CONFIG_FLAG = "speculative-config"
METRICS_FLAG = "per-request-spec-decode-metrics"  # vLLM rejects it without speculation
LENGTH_KEY = "num_speculative_tokens"
SCHEDULE_KEY = "num_speculative_tokens_per_batch_size"

# The interface of engines/vllm_plugin/rrlab_scheduler.py, which cannot be imported without vLLM.
SCHEDULER_FLAG = "scheduler-cls"
PLUGIN_MODULE = "rrlab_scheduler"
PLUGIN_SCHEDULER = f"{PLUGIN_MODULE}.SpeculationScheduler"
XARGS_FIELD = "vllm_xargs"
DRAFT_LIMIT_KEY = "rrlab_draft_tokens"

# vLLM takes the method inside JSON, or as a dotted flag such as `-sc.rejection_sample_method fly`.
_LOSSY_METHOD_PATTERN = re.compile(
    r"(?:rejection.sample|acceptance).method\W+(fly|synthetic|typical_acceptance_sampler)\b", re.IGNORECASE
)
_SYNTHETIC_FLAG_PREFIX = "spec-synth"
_SYNTHETIC_VARIABLE_PREFIX = "LLAMA_ARG_SPEC_SYNTH"


def list_lossy_speculation(args: Sequence[str], variable_names: Iterable[str] = ()) -> list[str]:
    """Describe each setting of vLLM or llama.cpp that accepts tokens that the target model would not generate."""
    settings = [name for name in variable_names if name.startswith(_SYNTHETIC_VARIABLE_PREFIX)]
    for group in parse_flag_groups(args):
        method_match = _LOSSY_METHOD_PATTERN.search(" ".join(group.arguments))
        if method_match:
            settings.append(f"rejection_sample_method {method_match[1]}")
        elif group.name.startswith(_SYNTHETIC_FLAG_PREFIX):
            settings.append(f"--{group.name} {group.value}")
    return sorted(settings)


def parse_speculative_config(args: Sequence[str]) -> SpeculativeConfig | None:
    """Return the JSON object of vLLM's --speculative-config in `args`, or None if they do not speculate.

    Raises:
        ValueError: `args` configure speculation in another form, or the object lacks `num_speculative_tokens`.
    """
    flags = parse_flags(args)
    for name in flags:
        if name != CONFIG_FLAG and VLLM_SPECULATION_FLAG_PATTERN.fullmatch(name):
            raise ValueError(f"write the flag {name!r} as part of one JSON object after --{CONFIG_FLAG}")
    try:
        config = json.loads(flags.get(CONFIG_FLAG, "null"))
    except ValueError:
        raise ValueError(f"--{CONFIG_FLAG} must be literal JSON") from None  # The cause may quote a credential.
    match config:
        case None | {"num_speculative_tokens": int()}:
            return config
        case _:
            raise ValueError(f"--{CONFIG_FLAG} must be a JSON object with an integer `{LENGTH_KEY}`")


def list_draft_models(speculative_config: str | None) -> tuple[str, ...]:
    """Return the draft model in the JSON of --speculative-config. A value of `null` disables speculation."""
    match json.loads(speculative_config or "null"):
        case {"model": str(model)} if model and "ngram" not in model and model != "suffix":
            return (model,)
        case _:
            return ()


def set_speculative_config(args: Sequence[str], config: SpeculativeConfig | None) -> list[str]:
    """Return `args` with `config` as their --speculative-config, or without speculation if `config` is None."""
    if config is None:
        return remove_flags(args, [CONFIG_FLAG, METRICS_FLAG])
    return override_flags(args, [f"--{CONFIG_FLAG}", json.dumps(config)])


def uses_scheduler_plugin(args: Sequence[str]) -> bool:
    """Return whether `args` select a scheduler in rrlab's plug-in module."""
    return (get_flag(args, SCHEDULER_FLAG) or "").startswith(f"{PLUGIN_MODULE}.")


def get_draft_limit(request_fields: Mapping[str, Any]) -> int | None:
    """Return the draft length that `request_fields` ask of the plug-in, or None if they state no valid one."""
    match request_fields:
        case {"vllm_xargs": {"rrlab_draft_tokens": int(limit)}} if limit >= 0:
            return limit
        case _:
            return None


def remove_draft_limit(request_fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return `request_fields` without the plug-in's draft length, and without `vllm_xargs` if that leaves it empty."""
    fields = dict(request_fields)
    if get_draft_limit(fields) is not None:
        other_arguments = {name: value for name, value in fields.pop(XARGS_FIELD).items() if name != DRAFT_LIMIT_KEY}
        if other_arguments:
            fields[XARGS_FIELD] = other_arguments
    return fields
