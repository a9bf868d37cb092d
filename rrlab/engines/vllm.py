"""vLLM's `vllm serve`."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rrlab.config.draft_control import PARALLELISM_FLAGS
from rrlab.config.engine_args import get_flag, override_flags, parse_flags
from rrlab.config.modes import Mode
from rrlab.config.speculation import VLLM_SPECULATION_FLAG_PATTERN, list_draft_models, list_lossy_speculation
from rrlab.engines import vllm_forcing
from rrlab.engines.base import Engine, LaunchSettings, MemoryConfig, SleepApi
from rrlab.engines.checkpoints import ModelConfig
from rrlab.engines.metrics import parse_samples
from rrlab.engines.teacher_forcing import ForcedOutput, JsonPoster, TokenComparison
from rrlab.engines.vllm_flags import parse_quantity
from rrlab.engines.vllm_preflight import check_vllm_launch
from rrlab.traces.kv_pool import KvPool

DEFAULT_DEVICE_SHARE = 0.92
OFFLOAD_FLAGS = ("cpu-offload-gb", "offload-group-size")
# The log of a failed launch ends with one of these lines, which refer to the cause without stating it.
CAUSE_REFERENCE_PATTERN = re.compile("See root cause above|For further information visit")
ERROR_PATTERN = re.compile("Error: |error, ")
KV_CAPACITY_PATTERN = re.compile(r"KV cache size: ([\d,]+) tokens, Maximum concurrency for ([\d,]+) tokens")
# The size in GiB after profiling, its correction after warm-up if the cache is extensible, and the size on a CPU.
KV_SIZE_PATTERN = re.compile(r"(?:Available KV cache memory: |KV cache blocks \(|Auto set \()(\d+(?:\.\d+)?)")
SUFFIX_DECODING_PATTERN = re.compile(r"\bsuffix\b")
LOSSLESS_FLAG_PATTERN = re.compile(
    r"""
    enable-prefix-caching | prefix-caching-hash-algo | block-size
    | max-num-seqs | max-num-batched-tokens | enable-chunked-prefill | long-prefill-token-threshold
    | async-scheduling | scheduling-policy | stream-interval
    | enforce-eager | cudagraph-capture-sizes | max-cudagraph-capture-size
    | (tensor|pipeline|data)-parallel-size | tp | pp | dp | distributed-executor-backend | api-server-count
    | gpu-memory-utilization | kv-cache-memory-bytes | max-model-len | swap-space | cpu-offload-gb | enable-sleep-mode
    | host | port | api-key | hf-token | ssl-.+ | served-model-name | download-dir | trust-remote-code
    | (enable|disable)-log-.+ | uvicorn-log-level | disable-uvicorn-access-log
    | enable-prompt-tokens-details | enable-per-request-metrics | per-request-spec-decode-metrics
    """,
    re.VERBOSE,
)


class VllmEngine(Engine):
    name = "vllm"
    executable = "vllm"
    key_variables = {"api-key": "VLLM_API_KEY", "hf-token": "HF_TOKEN"}
    reports_memory_pressure = True
    cache_salt_field = "cache_salt"
    sleep_api = SleepApi("/sleep", "/wake_up", requirement="VLLM_SERVER_DEV_MODE=1")
    max_device_share = DEFAULT_DEVICE_SHARE
    lossless_flag_pattern = LOSSLESS_FLAG_PATTERN
    speculation_flag_pattern = VLLM_SPECULATION_FLAG_PATTERN

    def build_arguments(self, model: str, args: list[str]) -> list[str]:
        arguments = ["serve", model, "--enable-prompt-tokens-details"]
        if get_flag(args, "enable-prefix-caching") is None:
            # Prefix caching is enabled by default, which would make every mode a prefix-caching mode.
            arguments.append("--no-enable-prefix-caching")
        return [*arguments, *args]

    def parse_memory_config(self, args: list[str], model_config: ModelConfig | None) -> MemoryConfig:
        flags = parse_flags(args)
        loaded_value_bytes = 4 if flags.get("dtype") in ("float32", "float") else 2
        stored_value_bytes = 4 if model_config and model_config.is_float32 else 2
        has_fp8_cache = flags.get("kv-cache-dtype", "").startswith("fp8")
        context_tokens = parse_quantity(flags.get("max-model-len"))
        if not context_tokens and model_config:
            context_tokens = model_config.max_position_embeddings or 0
        tensor_parallel_size = parse_quantity(get_flag(args, "tensor-parallel-size", "tp")) or 1
        context_parallel_size = parse_quantity(get_flag(args, "decode-context-parallel-size", "dcp")) or 1
        return MemoryConfig(
            kv_value_bytes=1 if has_fp8_cache else loaded_value_bytes,
            activation_bytes=loaded_value_bytes,
            kv_shard_count=max(tensor_parallel_size // context_parallel_size, 1),
            frees_windows=flags.get("disable-hybrid-kv-cache-manager") != "on",
            weight_scale=loaded_value_bytes / stored_value_bytes,
            draft_models=list_draft_models(flags.get("speculative-config")),
            pool_bytes=parse_quantity(flags.get("kv-cache-memory-bytes")),
            device_share=float(flags.get("gpu-memory-utilization", DEFAULT_DEVICE_SHARE)),
            context_tokens=context_tokens,
            max_in_flight=parse_quantity(flags.get("max-num-seqs")) or None,
        )

    def caches_prefixes(self, args: list[str]) -> bool:
        return get_flag(args, "enable-prefix-caching") == "on"

    def isolates_requests(self, args: list[str], request_fields: Mapping[str, Any]) -> bool:
        # Suffix decoding drafts from the outputs of earlier requests, whatever their salt.
        return not any(SUFFIX_DECODING_PATTERN.search(argument) for argument in args)

    def supports_teacher_forcing(self, args: list[str]) -> bool:
        # Forcing is one prefill, which does not speculate and need not read the KV cache.
        return get_flag(args, "kv-cache-dtype") in (None, "auto") and not list_lossy_speculation(args)

    async def force_output(
        self, post_json: JsonPoster, body: Mapping[str, Any], output: ForcedOutput
    ) -> TokenComparison | None:
        return await vllm_forcing.force_output(post_json, body, output)

    def check_launch(self, settings: LaunchSettings) -> list[str]:
        return check_vllm_launch(settings)

    def count_gpus(self, args: list[str]) -> int:
        return math.prod(parse_quantity(get_flag(args, *names)) or 1 for names in PARALLELISM_FLAGS)

    def set_device_share(self, args: list[str], share: float) -> list[str]:
        return override_flags(args, ["--gpu-memory-utilization", f"{share:g}"])

    def enable_sleep(self, mode: Mode, has_gpu: bool) -> Mode:
        args = mode.args
        if has_gpu:  # The CPU build rejects the flag, and answers /sleep without releasing memory.
            args = override_flags(args, ["--enable-sleep-mode"])
        return mode.model_copy(update={"args": args, "env": mode.env | {"VLLM_SERVER_DEV_MODE": "1"}})

    def offloads_to_cpu(self, args: list[str], log_text: str) -> bool | None:
        # Without one of these flags, vLLM fails when the model does not fit.
        return any(float(get_flag(args, name) or 0) for name in OFFLOAD_FLAGS)

    def find_exit_cause(self, log_lines: Sequence[str]) -> str:
        if CAUSE_REFERENCE_PATTERN.search(log_lines[-1]):
            for line in reversed(log_lines):
                if ERROR_PATTERN.search(line) and not CAUSE_REFERENCE_PATTERN.search(line):
                    return line
        return log_lines[-1]

    def matches_metrics(self, metrics_page: bytes) -> bool:
        return metrics_page.startswith(b"vllm:") or b"\nvllm:" in metrics_page

    def parse_memory_pressure(self, metrics_page: bytes) -> float | None:
        samples = parse_samples(metrics_page, "vllm:kv_cache_usage_perc")
        return max((float(sample.value) for sample in samples), default=None)

    def parse_kv_pool(self, log_text: str, metrics_page: bytes) -> KvPool:
        sizes_gib = KV_SIZE_PATTERN.findall(log_text)
        size_mb = 1024 * float(sizes_gib[-1]) if sizes_gib else None
        capacities = KV_CAPACITY_PATTERN.findall(log_text)
        if not capacities:
            return KvPool(size_mb, _parse_kv_capacity(metrics_page))
        tokens, context_tokens = (int(number.replace(",", "")) for number in capacities[-1])
        return KvPool(size_mb, tokens, context_tokens)

    def parse_prefix_caching(self, metrics_page: bytes) -> bool | None:
        samples = parse_samples(metrics_page, "vllm:cache_config_info")
        if not samples:
            return None
        return all(sample.labels.get("enable_prefix_caching") != "False" for sample in samples)


def _parse_kv_capacity(metrics_page: bytes) -> int | None:
    """Return the capacity of the KV cache in tokens. An older vLLM reports only its blocks."""
    samples = parse_samples(metrics_page, "vllm:cache_config_info")
    if not samples:
        return None
    labels = samples[0].labels
    block_tokens = parse_quantity(labels.get("num_gpu_blocks")) * parse_quantity(labels.get("block_size"))
    return parse_quantity(labels.get("kv_cache_size_tokens")) or block_tokens or None
