"""llama.cpp's `llama-server`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rrlab.config.engine_args import get_flag
from rrlab.engines.base import Engine, MemoryConfig
from rrlab.engines.checkpoints import ModelConfig
from rrlab.errors import InputError

DEFAULT_KV_VALUE_BYTES = 2
# Quantized types store blocks of 32 values together with their scales.
KV_VALUE_BYTES = {"f32": 4, "q8_0": 34 / 32, "q5_1": 24 / 32, "q5_0": 22 / 32, "q4_1": 20 / 32, "q4_0": 18 / 32}
SPECULATION_FLAG_PATTERN = re.compile(r"spec-.+ | draft(-.+)? | .+-draft | md | td | ngld | ctkd | ctvd", re.VERBOSE)
# These methods draft from the text of earlier requests.
STATEFUL_SPECULATION_PATTERN = re.compile("ngram-(mod|cache|map)")
# --cache-reuse is absent, because it reuses KV entries that were computed in another context.
LOSSLESS_FLAG_PATTERN = re.compile(
    r"""
    cache-prompt | cache-ram | cram | cache-idle-slots | slot-prompt-similarity | sps
    | parallel | np | cont-batching | cb | nocb | batch-size | b | ubatch-size | ub | kv-unified | kvu | ctx-size | c
    | threads(-batch|-http)? | t | tb | cpu-(mask|range|strict)(-batch)? | prio | poll | numa | mlock | mmap | warmup
    | (n-)?gpu-layers | ngl | device | dev | main-gpu | mg | split-mode | sm | tensor-split | ts | flash-attn | fa
    | host | port | api-key(-file)? | hf-token | hft | ssl-.+ | alias | a | timeout | to
    | metrics | slots | webui | ui | perf | log-.+ | verbose | v | verbosity | lv
    """,
    re.VERBOSE,
)


class LlamaCppEngine(Engine):
    name = "llamacpp"
    executable = "llama-server"
    key_variables = {"api-key": "LLAMA_API_KEY", "hf-token": "HF_TOKEN", "hft": "HF_TOKEN"}
    lossless_flag_pattern = LOSSLESS_FLAG_PATTERN
    speculation_flag_pattern = SPECULATION_FLAG_PATTERN

    def build_arguments(self, model: str, args: list[str]) -> list[str]:
        arguments = ["--model", model]
        if not self.caches_prefixes(args):
            # The prompt cache is enabled by default, which would make every mode a prefix-caching mode.
            arguments += ["--no-cache-prompt", "--cache-ram", "0"]
        return [*arguments, *args]

    def parse_memory_config(self, args: list[str], model_config: ModelConfig | None) -> MemoryConfig:
        key_bytes = KV_VALUE_BYTES.get(get_flag(args, "cache-type-k", "ctk") or "", DEFAULT_KV_VALUE_BYTES)
        value_bytes = KV_VALUE_BYTES.get(get_flag(args, "cache-type-v", "ctv") or "", DEFAULT_KV_VALUE_BYTES)
        draft_model = get_flag(args, "model-draft", "spec-draft-model", "md")
        slot_count = int(get_flag(args, "parallel", "np") or 0)
        pool_tokens = int(get_flag(args, "ctx-size", "c") or 0)
        if not pool_tokens and model_config:
            if not model_config.max_position_embeddings:
                raise ValueError("--ctx-size is not set, and the model has no `max_position_embeddings`")
            pool_tokens = model_config.max_position_embeddings
        return MemoryConfig(
            kv_value_bytes=(key_bytes + value_bytes) / 2,
            frees_windows=get_flag(args, "swa-full") is None,
            draft_models=(draft_model,) if draft_model else (),
            pool_tokens=pool_tokens,
            max_in_flight=slot_count if slot_count > 0 else None,
        )

    def caches_prefixes(self, args: list[str]) -> bool:
        return "--cache-prompt" in args

    def uses_prefix_cache(self, args: list[str], request_fields: Mapping[str, Any]) -> bool:
        # The flag only sets the field's default.
        return bool(request_fields.get("cache_prompt", self.caches_prefixes(args)))

    def isolates_requests(self, args: list[str], request_fields: Mapping[str, Any]) -> bool:
        # Every request replaces the prompt in its slot, whatever its `cache_prompt`, and there is no salt.
        if self.uses_prefix_cache(args, request_fields):
            return False
        return not any(
            argument == "--spec-default" or STATEFUL_SPECULATION_PATTERN.search(argument) for argument in args
        )

    def check_model(self, model: str, base_directory: Path) -> None:
        if not (base_directory / model).is_file():
            raise InputError(f"the model file {base_directory / model} does not exist")

    def offloads_to_cpu(self, args: list[str], log_text: str) -> bool | None:
        if get_flag(args, "cpu-moe", "cmoe") or get_flag(args, "n-cpu-moe", "ncmoe") not in (None, "0"):
            return True
        if get_flag(args, "kv-offload") == "off" or get_flag(args, "nkvo"):
            return True
        layer_counts = re.findall(r"offloaded (\d+)/(\d+) layers to GPU", log_text)
        if layer_counts:  # The default verbosity omits these lines.
            return any(gpu_layers != total_layers for gpu_layers, total_layers in layer_counts)
        if get_flag(args, "gpu-layers", "n-gpu-layers", "ngl") == "all":
            return False
        return None
