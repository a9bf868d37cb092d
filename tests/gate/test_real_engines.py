"""The gate on llama.cpp."""

import pytest

import rrlab
from rrlab.gate.history import read_records
from rrlab.hardware import gpu, machine
from rrlab.workflows.gate import run_gate
from tests.engines.support import MODEL
from tests.serve.support import write_engine_experiment


def write_gate_experiment(directory, request_count=20, primary_device="cpu", **engine_settings):
    extra_toml = f"""
[workload]
shapes = [{{ task = "a", count = 10, prompt = 8, output = 3 }}, {{ task = "b", count = 10, prompt = 9, output = 3 }}]
[gate]
requests = {request_count}
max_p95_ms = 120000
max_error_rate = 0
max_cold_switch_s = 60
primary = {{ mode = "b", device = "{primary_device}" }}
fallback = {{ mode = "a", device = "cpu", preload = [] }}
"""
    return write_engine_experiment(directory, extra_toml, **engine_settings)


class ReplayedGpu:
    """A GPU whose used memory steps through `readings_mb`, and then stays at the last."""

    uuid = "GPU-0"
    name = "X"

    def __init__(self, readings_mb):
        self._readings_mb = list(readings_mb)

    def get_used_mb(self):
        return self._readings_mb.pop(0) if len(self._readings_mb) > 1 else self._readings_mb[0]

    def get_total_bytes(self):
        return 2**34

    def get_free_bytes(self):
        return 2**33


def test_recorded_decision_becomes_stale_after_change(llamacpp, tmp_path, run_cli):
    experiment_path = write_gate_experiment(tmp_path)
    output_directory = tmp_path / "out"
    history_path = output_directory / "decisions.jsonl"

    process = run_cli("gate", experiment_path, "--out", output_directory)
    assert process.returncode == 0
    assert process.stdout.splitlines()[0] == "Use b, which passes."
    [record] = read_records(history_path)
    measurements = record.candidates.primary.readings
    assert measurements.warm.ok == 20
    assert measurements.warm.deferred == 19
    assert measurements.warm.reload_ms == 0
    assert measurements.cold.reload_ms > 0
    assert measurements.peak_mb > 100
    assert len(rrlab.read_traces(output_directory / record.logs / "primary/gateway.jsonl")) == 40

    history_text = history_path.read_text()
    assert run_cli("gate", experiment_path, "--out", output_directory, "--status").returncode == 0
    changed_toml = experiment_path.read_text().replace("120000", "110000").replace("prompt = 9", "prompt = 7")
    experiment_path.write_text(changed_toml)
    process = run_cli("gate", experiment_path, "--out", output_directory, "--status")
    assert process.returncode == 1
    assert "Changed since: prompts and limits." in " ".join(process.stdout.split())
    assert "stale: prompts, limits" in (output_directory / "worksheet.html").read_text()
    assert history_path.read_text() == history_text


@pytest.mark.parametrize(
    ("readings_mb", "overflow_verdict", "spill_verdict", "expected_choice", "expected_peak_mb"),
    [
        (None, "unevaluated", "unevaluated", "a", None),
        ([500, 500], "unevaluated", "fail", "a", None),
        ([500, 9000, 9500, 9200], "pass", "pass", "b", 9500),
    ],
)
def test_gpu_checks_follow_memory_readings(
    llamacpp, tmp_path, monkeypatch, readings_mb, overflow_verdict, spill_verdict, expected_choice, expected_peak_mb
):
    devices = [ReplayedGpu(readings_mb)] if readings_mb else []
    monkeypatch.setattr(gpu, "list_gpus", lambda: devices)
    monkeypatch.setattr(machine, "describe_machine", dict)
    experiment_path = write_gate_experiment(tmp_path, request_count=2, primary_device="gpu", b_args=["-ngl", "all"])

    record = run_gate(experiment_path, out=tmp_path / "out").record

    primary = record.candidates.primary
    assert primary.checks["vram_overflow"].verdict == overflow_verdict
    assert primary.checks["cpu_spill"].verdict == spill_verdict
    assert primary.readings.peak_mb == expected_peak_mb
    assert record.decision.choice == expected_choice


def test_candidate_gets_no_credit_for_its_fallback(llamacpp, tmp_path):
    experiment_path = write_gate_experiment(tmp_path, request_count=2, b_args=["--no-such-flag"])
    experiment_path.write_text(experiment_path.read_text().replace("lossless = true", 'fallback = "a"'))
    record = run_gate(experiment_path, out=tmp_path / "out").record
    assert record.candidates.primary.checks["error_rate"].value == 1
    assert record.decision.choice == "a"


def test_configuration_error_is_not_recorded_as_decision(llamacpp, tmp_path):
    experiment_path = write_gate_experiment(tmp_path)
    experiment_path.write_text(experiment_path.read_text().replace(MODEL, "."))
    with pytest.raises(rrlab.InputError, match="tokenizer"):
        run_gate(experiment_path, out=tmp_path / "out")
    assert not (tmp_path / "out/decisions.jsonl").exists()
