"""Check the KV pool that is recorded for a launched engine."""

import pytest

from rrlab.engines.kv_pool import complete_kv_pool
from rrlab.engines.registry import get_engine
from rrlab.hardware import gpu
from rrlab.traces.kv_pool import KvPool
from tests.engines.support import create_experiment
from tests.engines.test_memory_plan import GPU_MB, LLAMACPP_MODE, VLLM_MODE, IdleGpu

# The formats are those of vLLM 0.36.0.
PROFILING_LINE = "INFO [gpu_worker.py:905] Available KV cache memory: 20.5 GiB\n"
WARM_UP_LINE = (
    "INFO Memory after warmup: 21 GiB free, [...]; 2560 KV cache blocks (20.0 GiB) fit within the requested\n"
)
CPU_LINE = "INFO [cpu_worker.py:255] Auto set (1.5/15.6) GiB for KV cache on node 0, with 3.12 GiB requested memory\n"
CAPACITY_LINE = "INFO GPU KV cache size: 163,840 tokens, Maximum concurrency for 8,192 tokens per request: 20.00x\n"


@pytest.mark.parametrize(
    ("size_lines", "expected_mb"), [(PROFILING_LINE, 20992), (PROFILING_LINE + WARM_UP_LINE, 20480), (CPU_LINE, 1536)]
)
def test_vllm_pool_is_the_last_one_in_its_log(size_lines, expected_mb):
    assert get_engine("vllm").parse_kv_pool(size_lines + CAPACITY_LINE, b"") == KvPool(expected_mb, 163840, 8192)


@pytest.mark.parametrize(("labels", "expected_tokens"), [(',kv_cache_size_tokens="900"', 900), ("", 960)])
def test_vllm_capacity_is_read_from_metrics_without_a_log(labels, expected_tokens):
    metrics_page = f'vllm:cache_config_info{{block_size="16",num_gpu_blocks="60"{labels}}} 1.0\n'.encode()
    assert get_engine("vllm").parse_kv_pool("", metrics_page) == KvPool(tokens=expected_tokens)


@pytest.mark.parametrize(
    ("mode", "reported", "expected"),
    [
        (VLLM_MODE | {"args": ["-tp", "2"]}, KvPool(100, 1600, 512), KvPool(200, 1600, 512)),
        (VLLM_MODE | {"args": ["--max-model-len", "512"]}, KvPool(tokens=800), KvPool(100, 800, 512)),
        (
            VLLM_MODE | {"args": ["--max-model-len", "512", "--gpu-memory-utilization", "0.5"]},
            KvPool(),
            KvPool(GPU_MB / 2 - 9216, 8 * (GPU_MB // 2 - 9216), 512),
        ),
        (VLLM_MODE | {"args": ["--kv-cache-memory-bytes", "1G"]}, KvPool(None, 8000, 512), KvPool(tokens=8000)),
        (LLAMACPP_MODE, KvPool(), KvPool(tokens=8192)),
    ],
)
def test_pool_is_completed_by_the_estimate_and_sized_only_if_resizable(tmp_path, monkeypatch, mode, reported, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpu, "list_gpus", lambda: [IdleGpu()])
    assert complete_kv_pool(create_experiment(tmp_path, {"a": mode}), "a", reported) == expected
