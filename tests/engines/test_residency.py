"""Check that the prediction of residency agrees with the gateway's memory plan."""

import pandas as pd
import pytest

from rrlab import read_traces
from rrlab.engines.memory_plan import DeviceMemory, plan_memory, sum_fixed_bytes
from rrlab.engines.residency import find_device_memory_mb, plan_residency
from rrlab.hardware.gpu import MB
from rrlab.traces.matrix_builder import build_matrix
from rrlab.traces.metadata import CollectionMetadata, HardwareRecord, StartRecord
from tests.engines.support import create_experiment

GPU_MB = 40000
TOKENS_PER_MB = 8  # of the model that `create_experiment` describes
VLLM_MODE = {"engine": "vllm", "config": "config.json", "weights_mb": 8000, "args": ["--max-model-len", "8000"]}
OTHER_MODE = VLLM_MODE | {"args": ["--max-model-len", "8000", "--enforce-eager"]}


def build_measured_matrix(pool_mb=None, **columns):
    table = pd.DataFrame({"request_id": "1", "mode": ["a", "b"], "latency_ms": 1, "memory_mb": 36800} | columns)
    if pool_mb:
        table = table.assign(kv_pool_mb=pool_mb, kv_pool_tokens=pool_mb * TOKENS_PER_MB, context_tokens=8000)
    return build_matrix(read_traces(table), "a")


@pytest.fixture
def experiment(tmp_path):
    return create_experiment(tmp_path, {"a": VLLM_MODE, "b": OTHER_MODE})


@pytest.mark.parametrize("limit_mb", [21700, 21800, GPU_MB])
def test_residency_agrees_with_the_memory_plan(experiment, limit_mb):
    plans = plan_memory(experiment, ["a", "b"], DeviceMemory(limit_mb * MB, limit_mb * MB))
    residency = plan_residency(build_measured_matrix(), ["a", "b"], limit_mb, experiment)
    assert residency.fits == (sum_fixed_bytes(plans) <= limit_mb * MB) == (limit_mb >= 21800)
    if residency.fits:
        assert residency.kv_tokens["a"] == plans["a"].footprint.kv_pool_bytes * TOKENS_PER_MB // MB


@pytest.mark.parametrize("has_experiment", [True, False])
def test_measured_overhead_reduces_the_shared_caches(experiment, has_experiment):
    matrix = build_measured_matrix(pool_mb=24800)
    residency = plan_residency(matrix, ["a", "b"], GPU_MB, experiment if has_experiment else None)
    assert (residency.fits, residency.required_mb) == (True, pytest.approx(2 * 13000))
    assert residency.kv_tokens["b"] == pytest.approx((18400 - 12000) * TOKENS_PER_MB, abs=1)


def test_cache_below_the_longest_request_does_not_fit(experiment):
    assert plan_residency(build_measured_matrix(pool_mb=18800), ["a", "b"], GPU_MB, experiment).fits is False


def test_shared_server_fits_with_an_unchanged_cache(tmp_path):
    experiment = create_experiment(tmp_path, {"a": VLLM_MODE, "b": VLLM_MODE | {"request": {"top_k": 1}}})
    residency = plan_residency(build_measured_matrix(pool_mb=18800, memory_mb=37200), ["a", "b"], GPU_MB, experiment)
    assert (residency.fits, residency.kv_tokens) == (True, {"a": None, "b": None})


def test_memory_outside_the_device_share_is_not_taken_from_the_cache(tmp_path):
    mode = VLLM_MODE | {"args": [*VLLM_MODE["args"], "--gpu-memory-utilization", "0.3"]}
    experiment = create_experiment(tmp_path, {"a": mode, "b": mode})
    matrix = build_measured_matrix(pool_mb=1500, memory_mb=0.3 * GPU_MB + 2000)
    residency = plan_residency(matrix, ["a", "b"], GPU_MB, experiment, total_mb=GPU_MB)
    assert (residency.fits, residency.kv_tokens) == (True, {"a": None, "b": None})


def test_fallback_mode_takes_a_part_of_the_device(tmp_path):
    experiment = create_experiment(tmp_path, {"a": VLLM_MODE | {"fallback": "b"}, "b": OTHER_MODE})
    assert plan_residency(build_measured_matrix(), ["a"], GPU_MB, experiment).kv_tokens["a"] is not None


def test_memory_without_a_recorded_pool_is_summed():
    assert plan_residency(build_measured_matrix(), ["a", "b"], GPU_MB, None).fits is False


@pytest.mark.parametrize(("memory_mb", "limit_mb"), [(None, GPU_MB), (100, None)])
def test_unknown_memory_or_limit_gives_no_answer(memory_mb, limit_mb):
    assert plan_residency(build_measured_matrix(memory_mb=memory_mb), ["a", "b"], limit_mb, None).fits is None


def test_device_memory_is_the_configured_size_or_else_the_recorded_one(experiment):
    hardware = HardwareRecord.model_construct(gpus=["A100"])
    start = StartRecord.model_construct(device_memory_mb=GPU_MB, hardware=hardware)
    metadata = CollectionMetadata.model_construct(starts=[start])
    limited_experiment = experiment.model_copy(update={"serve": experiment.serve.model_copy(update={"memory_mb": 9})})
    assert find_device_memory_mb(metadata, experiment) == GPU_MB
    assert find_device_memory_mb(metadata, limited_experiment) == 9
    assert find_device_memory_mb(CollectionMetadata(), experiment) is None
