"""The built-in engines' parsing of arguments, logs and metrics."""

import pytest

from rrlab.engines.registry import detect_engine, get_engine

VLLM_METRICS = b"""# HELP vllm:kv_cache_usage_perc KV-cache usage. 1 means 100 percent usage.
# TYPE vllm:kv_cache_usage_perc gauge
vllm:kv_cache_usage_perc{engine="0",model_name="a b"} 0.25
vllm:kv_cache_usage_perc{engine="1",model_name="a b"} 0.5
vllm:kv_cache_usage_perc_created{engine="0"} 1.7e9
vllm:cache_config_info{block_size="16",enable_prefix_caching="False",engine="0"} 1.0
"""


@pytest.mark.parametrize(
    ("engine_name", "args", "log_text", "expected"),
    [
        ("llamacpp", [], "load_tensors: offloaded 20/33 layers to GPU", True),
        ("llamacpp", [], "load_tensors: offloaded 33/33 layers to GPU", False),
        ("llamacpp", [], "", None),
        ("llamacpp", ["-ngl", "all"], "", False),
        ("llamacpp", ["-ngl", "all", "-nkvo"], "", True),
        ("vllm", [], "", False),
        ("vllm", ["--cpu-offload-gb", "4"], "", True),
    ],
)
def test_cpu_offload_is_detected(engine_name, args, log_text, expected):
    assert get_engine(engine_name).offloads_to_cpu(args, log_text) is expected


def test_vllm_gpu_count_is_the_product_of_its_parallelism():
    assert get_engine("vllm").count_gpus(["-tp", "2", "--pipeline-parallel-size=3"]) == 6


def test_vllm_accepts_a_null_speculative_config():
    assert get_engine("vllm").parse_memory_config(["--speculative-config", "null"], None).draft_models == ()


def test_vllm_exit_cause_skips_lines_that_refer_elsewhere():
    log_lines = ["ValueError: not enough memory", "shutting down", "RuntimeError: failed. See root cause above."]
    assert get_engine("vllm").find_exit_cause(log_lines) == "ValueError: not enough memory"


def test_engine_is_detected_from_its_metrics():
    assert detect_engine(VLLM_METRICS) is get_engine("vllm")
    assert detect_engine(b"llamacpp:requests_processing 0\n") is None


def test_memory_pressure_is_that_of_the_fullest_cache():
    assert get_engine("vllm").parse_memory_pressure(VLLM_METRICS) == 0.5


@pytest.mark.parametrize("page", [b"", b"vllm:kv_cache_usage_perc full\n", b"vllm:kv_cache_usage_perc{\xff\n"])
def test_malformed_metrics_give_no_memory_pressure(page):
    assert get_engine("vllm").parse_memory_pressure(page) is None
