import json
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pynvml
import pytest
from hypothesis import example, given, settings, strategies

from rrlab.collect.collector import collect_traces
from rrlab.hardware import energy, gpu
from rrlab.hardware.energy import compute_energy_shares
from rrlab.traces.metadata import read_metadata
from rrlab.traces.metadata_checks import list_metadata_warnings
from tests.collect.support import echo_prompt, write_experiment
from tests.fake_server import start_fake_server
from tests.hardware.support import BUSY_W, IDLE_W, SimulatedGpu, shorten_meter_intervals

POWER_BY_MODEL_W = {"a": BUSY_W, "b": 150}


@contextmanager
def run_on_virtual_clock(**gpu_settings):
    """Yield a meter of a `SimulatedGpu` with its real intervals, on a clock that only `energy.sleep` advances."""
    meter = None
    now_s = 1000.0

    def advance_clock(duration_s):
        nonlocal now_s
        end_s = now_s + duration_s
        while now_s < end_s:
            now_s = min(now_s + energy.POLL_INTERVAL_S, end_s)
            meter.poll_power()

    with patch.object(energy, "perf_counter", lambda: now_s), patch.object(energy, "sleep", advance_clock):
        device = SimulatedGpu(**gpu_settings)
        meter = energy.EnergyMeter(device, energy.detect_energy_source(device))
        meter.measure_idle_power()
        yield meter


def measure_window(meter, busy_s, run_load=None):
    first = meter.take_checkpoint()
    (run_load or meter.gpu.run_load)(busy_s)
    return meter.compute_energy(first, meter.take_checkpoint(), busy_s)


def collect_on_gpu(directory, monkeypatch, simulated_gpu, collect_toml=""):
    """Collect traces.csv from a fake server whose requests load `simulated_gpu`."""
    shorten_meter_intervals(monkeypatch)
    monkeypatch.setattr(gpu, "list_gpus", lambda: [simulated_gpu])
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "0")

    def handle_request(body):
        simulated_gpu.run_load(0.05, POWER_BY_MODEL_W[body["model"]])
        return echo_prompt(body)

    with start_fake_server(handle_request) as server:
        extra_toml = f'[shared]\ngpus = "{simulated_gpu.uuid}"\n[collect]\n{collect_toml}'
        return collect_traces(write_experiment(directory, server.url, 24, extra_toml), directory / "traces.csv")


@pytest.mark.parametrize(
    "gpu_settings",
    [
        {},
        {"lost_s_per_read": 0.01},
        {"has_counter": False},
        {"averaging_share": 0.01},
        {"averaging_share": 0.5},
        {"failed_poll_interval": 60},
    ],
)
@settings(max_examples=15)
@example([1.098])  # where the lag correction is worst for a shorter average
@given(strategies.lists(strategies.floats(1.01, 8), min_size=1, max_size=3))
def test_window_energy_is_within_five_percent(gpu_settings, lengths_s):
    with run_on_virtual_clock(**gpu_settings) as meter:
        for length_s in lengths_s:
            assert measure_window(meter, length_s).energy_j == pytest.approx(BUSY_W * length_s, rel=0.05)


def test_short_window_has_no_energy():
    with run_on_virtual_clock() as meter:
        assert measure_window(meter, 0.5) == energy.WindowEnergy(None)


@pytest.mark.parametrize("failed_poll_interval", [10**6, 60], ids=["reliable", "flaky"])
@pytest.mark.parametrize("polling_hz", [10, 100])
def test_counter_that_another_program_polls_gives_no_energy(polling_hz, failed_poll_interval):
    with run_on_virtual_clock(lost_s_per_read=0.01, failed_poll_interval=failed_poll_interval) as meter:
        run_load = partial(meter.gpu.run_load, counter_read_count=5 * polling_hz)
        readings = [measure_window(meter, 5, run_load) for _ in range(3)]
    assert [reading.energy_j for reading in readings] == [None] * 3
    assert readings[0].mismatch_ratio < 0.95


def test_counter_is_not_trusted_while_power_reads_fail():
    with run_on_virtual_clock() as meter, patch.object(meter.gpu, "read_power_w", lambda: None):
        assert measure_window(meter, 5).energy_j is None


def test_reset_counter_gives_no_energy():
    with run_on_virtual_clock() as meter:
        first = meter.take_checkpoint()
        meter.gpu.run_load(5)
        assert meter.compute_energy(first, meter.take_checkpoint()._replace(counter_j=0), 5).energy_j is None


def test_each_instant_is_divided_equally_among_requests_in_flight():
    assert compute_energy_shares([(0, 4), (2, 4), (9, 10)]).tolist() == pytest.approx([0.6, 0.2, 0.2])


def test_collection_attributes_energy_to_short_requests_by_mode(tmp_path, monkeypatch):
    traces = collect_on_gpu(tmp_path, monkeypatch, SimulatedGpu(), "concurrency = [1, 4]").dropna(subset="energy_j")
    totals = traces.groupby(["load", "mode"])[["energy_j", "latency_ms"]].sum()
    power_w = 1000 * totals.energy_j / totals.latency_ms
    assert len(traces) >= 90
    assert power_w["1"].to_dict() == pytest.approx(POWER_BY_MODEL_W, rel=0.25)
    assert (4 * power_w["4"]).to_dict() == pytest.approx(POWER_BY_MODEL_W, rel=0.25)
    [idle_record] = json.loads((tmp_path / "traces.csv.meta.json").read_text())["idles"]
    assert idle_record["source"] == "counter"
    assert idle_record["idle_w"] == pytest.approx(IDLE_W, rel=0.25)


def test_collection_says_why_energy_is_blank_when_sources_disagree(tmp_path, monkeypatch):
    assert "energy_j" not in collect_on_gpu(tmp_path, monkeypatch, SimulatedGpu(power_reading_scale=3))
    [warning] = list_metadata_warnings(read_metadata(tmp_path / "traces.csv"), "a")
    assert warning.startswith("Energy is blank")


def test_collection_on_a_partitioned_gpu_has_no_energy(tmp_path, monkeypatch):
    assert "energy_j" not in collect_on_gpu(tmp_path, monkeypatch, SimulatedGpu(is_partitioned=True))
