import pytest

from rrlab.hardware import gpu


@pytest.mark.parametrize(
    ("env", "gpu_names", "expected_indices"),
    [
        ({}, "AAA", [0, 1, 2]),
        ({"CUDA_VISIBLE_DEVICES": ""}, "AAA", []),
        ({"CUDA_VISIBLE_DEVICES": "2"}, "AAA", [2]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-1, GPU-0"}, "ABA", [0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "2"}, "ABA", [0, 1, 2]),
        ({"CUDA_VISIBLE_DEVICES": "2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "ABA", [2]),
    ],
)
def test_visible_gpus_follow_the_cuda_environment(monkeypatch, env, gpu_names, expected_indices):
    gpus = [gpu.Gpu(f"GPU-{index}abc", name, handle=None) for index, name in enumerate(gpu_names)]
    monkeypatch.setattr(gpu, "list_gpus", lambda: gpus)
    assert gpu.list_visible_gpus(env) == [gpus[index] for index in expected_indices]
