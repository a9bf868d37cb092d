import pytest

from rrlab.engines.memory_plan import DeviceMemory, estimate_memory_shares, measure_device_memory, plan_memory
from rrlab.errors import InputError
from rrlab.hardware import gpu
from rrlab.hardware.gpu import MB
from tests.engines.support import create_experiment

GPU_MB = 40960
DEVICE = DeviceMemory(GPU_MB * MB, GPU_MB * MB)
# `true` stands for the engine, which these tests never launch.
VLLM_MODE = {"engine": "vllm", "executable": "true", "config": "config.json", "weights_mb": 8192}
LLAMACPP_MODE = VLLM_MODE | {"engine": "llamacpp", "model": "config.json", "args": ["--ctx-size", "8192"]}


class IdleGpu:
    def get_free_bytes(self):
        return GPU_MB * MB

    def get_total_bytes(self):
        return GPU_MB * MB


@pytest.fixture(autouse=True)
def idle_gpu(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpu, "list_gpus", lambda: [IdleGpu()])


def estimate_share(directory, mode):
    return estimate_memory_shares(create_experiment(directory, {"a": mode, "b": mode}), ["a", "b"])["a"]


def test_footprint_is_weights_workspace_and_kv_pool(tmp_path):
    footprint = plan_memory(create_experiment(tmp_path, {"a": LLAMACPP_MODE}), ["a"], DEVICE)["a"].footprint
    assert footprint.kv_pool_bytes == 1024 * MB
    assert footprint.fixed_bytes == (8192 + 1024 + 1024) * MB


@pytest.mark.parametrize("mode", [LLAMACPP_MODE, VLLM_MODE | {"args": ["--gpu-memory-utilization", "0.4"]}])
def test_collector_and_gateway_use_the_same_estimate(tmp_path, mode):
    experiment = create_experiment(tmp_path, {"a": mode})
    footprint = plan_memory(experiment, ["a"], measure_device_memory(experiment))["a"].footprint
    assert estimate_share(tmp_path, mode) == pytest.approx(footprint.fixed_bytes / DEVICE.limit_bytes)


def test_share_covers_the_free_memory_that_vllm_requires_at_launch(tmp_path):
    mode = VLLM_MODE | {"args": ["--kv-cache-memory-bytes", "1G"]}
    assert estimate_share(tmp_path, mode) == pytest.approx(0.92)


@pytest.mark.parametrize(
    ("mode", "expected_share"),
    [
        (VLLM_MODE | {"args": ["--gpu-memory-utilization", "0.3"]}, 0.3),
        (VLLM_MODE | {"args": ["--gpu-memory-utilization", "invalid"]}, 1),
        (LLAMACPP_MODE, 1),
    ],
)
def test_unreadable_model_config_gives_a_conservative_share(tmp_path, mode, expected_share):
    (tmp_path / "empty.json").write_text("{}")
    assert estimate_share(tmp_path, mode | {"config": "empty.json"}) == pytest.approx(expected_share)


def test_url_mode_has_no_share(tmp_path):
    assert estimate_share(tmp_path, {"url": "http://127.0.0.1:8000/v1"}) == 0


def test_plan_rejects_an_unreadable_model_config(tmp_path):
    (tmp_path / "empty.json").write_text("{}")
    experiment = create_experiment(tmp_path, {"a": VLLM_MODE | {"config": "empty.json"}})
    with pytest.raises(InputError, match=r"mode 'a': cannot estimate its memory: .*num_hidden_layers"):
        plan_memory(experiment, ["a"], DEVICE)


def test_plan_rejects_a_mode_over_the_limit(tmp_path):
    experiment = create_experiment(tmp_path, {"a": LLAMACPP_MODE | {"weights_mb": GPU_MB}})
    with pytest.raises(InputError, match="needs 43,008 MB, and the limit is 40,960 MB"):
        plan_memory(experiment, ["a"], DEVICE)


def test_plan_enables_sleep(tmp_path):
    mode = plan_memory(create_experiment(tmp_path, {"a": VLLM_MODE | {"switch": "sleep"}}), ["a"], DEVICE)["a"].mode
    assert "--enable-sleep-mode" in mode.args
    assert mode.env == {"VLLM_SERVER_DEV_MODE": "1"}


def test_fixed_pools_get_shares_that_are_free_at_launch(tmp_path):
    mode = VLLM_MODE | {"args": ["--kv-cache-memory-bytes", "1G"]}
    plans = plan_memory(create_experiment(tmp_path, {"a": mode, "b": mode}), ["a", "b"], DEVICE)
    assert plans["b"].mode.args[-2:] == ["--gpu-memory-utilization", "0.25"]
