import numpy as np
import pandas as pd
import pytest

from rrlab.capacity.deployment_simulator import EngineSpec, simulate_deployment
from rrlab.capacity.measured_loads import extract_measurements
from rrlab.capacity.trace_calibration import calibrate_from_traces
from rrlab.traces.io import read_traces
from tests.capacity.support import make_arrivals, make_profile, make_traces, make_work, simulate_single_engine

REQUESTS = make_arrivals(200, 1)
REQUEST_IDS = REQUESTS.index.astype(str).to_numpy()
GPU_PROFILE = make_profile(
    prefill_token_ms=0.03, decode_seq_ms=0.2, context_token_ms=2e-4, overhead_ms=8, max_batch_tokens=2048
)
PROFILES = {
    "gpu": GPU_PROFILE,
    "cpu": GPU_PROFILE.model_copy(update={"step_ms": 1, "decode_seq_ms": 9, "request_ms": 50}),
    "slow batches": GPU_PROFILE.model_copy(update={"step_ms": 0.1, "decode_seq_ms": 7, "batch_slowdown": 0.25}),
    "serial": GPU_PROFILE.model_copy(update={"max_seqs": 1}),
    "speculative": GPU_PROFILE.model_copy(update={"tokens_per_step": 3, "draft_tokens": 4, "draft_token_ms": 0.2}),
}


def calibrate_work(table):
    calibration = calibrate_from_traces(table, ["m"])
    assert not calibration.failures
    return calibration.select_work(REQUEST_IDS, ["m"])


def assert_predicts_load(table, profile, tolerance, **load):
    predicted_ms = simulate_single_engine(calibrate_work(table), **load).latency_ms.mean()
    expected_ms = simulate_single_engine(make_work(REQUESTS, profile), **load).latency_ms.mean()
    assert predicted_ms == pytest.approx(expected_ms, rel=tolerance)


@pytest.mark.parametrize("name", PROFILES)
def test_closed_loops_predict_open_loop(name):
    table = make_traces(PROFILES[name], REQUESTS, concurrencies=(1, 4))
    assert_predicts_load(table, PROFILES[name], 0.03, arrival_s=REQUESTS.arrival_s.to_numpy())


@pytest.mark.parametrize(
    ("name", "rate", "tolerance"),
    [("gpu", 4, 0.05), ("speculative", 4, 0.05), ("cpu", 1, 0.05), ("serial", 1, 0.05), ("slow batches", 1, 0.1)],
)
def test_open_loop_predicts_closed_loop(name, rate, tolerance):
    assert_predicts_load(make_traces(PROFILES[name], REQUESTS, rates=(rate,)), PROFILES[name], tolerance, concurrency=4)


def test_calibrates_without_idle_load():
    assert_predicts_load(make_traces(GPU_PROFILE, REQUESTS, concurrencies=(4, 16)), GPU_PROFILE, 0.05, concurrency=1)


def test_calibrates_without_prompt_tokens():
    table = make_traces(GPU_PROFILE, REQUESTS, concurrencies=(1, 8)).drop(columns="prompt_tokens")
    assert_predicts_load(table, GPU_PROFILE, 0.05, concurrency=4)


def test_separately_measured_modes_predict_colocated_engines():
    profiles = [PROFILES[name].model_copy(update={"mode": name}) for name in ("gpu", "speculative")]
    table = pd.concat([make_traces(profile, REQUESTS, concurrencies=(1, 8)) for profile in profiles])
    work = calibrate_from_traces(table, ["gpu", "speculative"]).select_work(REQUEST_IDS, ["gpu", "speculative"])
    indices = np.arange(len(REQUESTS))
    deployment = ([EngineSpec((0,), 0), EngineSpec((1,), 0)], indices[:, np.newaxis] % 2, indices)
    predicted = simulate_deployment(work, *deployment, concurrency=8)
    expected = simulate_deployment(make_work(REQUESTS, *profiles), *deployment, concurrency=8)
    assert predicted.latency_ms.mean() == pytest.approx(expected.latency_ms.mean(), rel=0.03)


def test_idle_simulation_reproduces_mean_of_successful_repeats():
    table = make_traces(GPU_PROFILE, REQUESTS, concurrencies=(1, 4))
    idle_rows = table[table.load == "1"]
    factors = np.random.default_rng(0).uniform(0.3, 1.7, len(idle_rows))
    repeat = idle_rows.assign(repeat=1, latency_ms=factors * idle_rows.latency_ms, ttft_ms=factors * idle_rows.ttft_ms)
    failed = idle_rows.assign(repeat=2, status="timeout", latency_ms=1e6)
    untimed = idle_rows.assign(repeat=3, latency_ms=np.nan)
    simulation = simulate_single_engine(calibrate_work(pd.concat([table, repeat, failed, untimed])), concurrency=1)
    assert simulation.latency_ms == pytest.approx((idle_rows.latency_ms + repeat.latency_ms) / 2, rel=1e-3)


def test_shards_on_different_devices_do_not_overlap():
    shards = []
    for device, requests in (("a", REQUESTS[:100]), ("b", REQUESTS[100:])):
        restarted = requests.assign(arrival_s=requests.arrival_s - requests.arrival_s.min())
        shards.append(make_traces(GPU_PROFILE, restarted, rates=(4,)).assign(device=device))
    assert_predicts_load(pd.concat(shards), GPU_PROFILE, 0.05, concurrency=4)


def test_closed_loop_windows_are_found_from_arrival_times():
    # Eight requests of 1 s, two at a time, and then again after another mode's turn.
    arrival_s = np.add.outer([0, 100], np.arange(8) / 2).ravel()
    loaded = pd.DataFrame({"request_id": range(16), "load": "2", "arrival_s": arrival_s})
    table = pd.concat([loaded, loaded.assign(load="1")]).assign(latency_ms=1000, ttft_ms=100, output_tokens=10)
    order = extract_measurements(table).loads[-1].sending_order
    assert order.rows[order.window_start_mask].tolist() == [0, 8]
    assert order.rows[order.measured_mask].tolist() == list(range(16))


def test_unmeasured_request_has_unknown_work():
    calibration = calibrate_from_traces(make_traces(GPU_PROFILE, REQUESTS, concurrencies=(1, 4)), ["m"])
    assert calibration.select_work(np.array(["0", "other"]), ["m"]).known_mask.tolist() == [[True], [False]]


@pytest.mark.parametrize(
    ("transform", "expected_reason"),
    [
        (lambda table: table[table.load == "4"], "one load only"),
        (lambda table: table.drop(columns="ttft_ms"), "no ttft_ms"),
        (lambda table: table.assign(status="error"), "no successful rows"),
        (lambda table: table.assign(load="poisson-1"), "usable arrival times"),
        (lambda table: table[::100], "fewer than 10"),
        (lambda table: table.assign(load=table.load.map({"1": "4", "4": "1"})), "is off by"),
    ],
)
def test_unusable_traces_give_reason(transform, expected_reason):
    table = make_traces(PROFILES["cpu"], REQUESTS, concurrencies=(1, 4))
    calibration = calibrate_from_traces(transform(table), ["m"])
    assert not calibration.models
    assert expected_reason in calibration.failures["m"]


@pytest.mark.parametrize(
    ("file_name", "mode", "concurrency"),
    [("rtx5080-w4.csv", "w4", 4), ("l4-speculation-fp8.csv", "fp8+dflash", 16), ("l20-speculation.csv", "nospec", 16)],
)
def test_predicts_held_out_load_of_real_gpu(reference_directory, file_name, mode, concurrency):
    table = read_traces(reference_directory / "traces" / file_name)
    held_out = table[(table["mode"] == mode) & (table.concurrency == concurrency)]
    calibration = calibrate_from_traces(table.drop(held_out.index), [mode])
    work = make_work(held_out.assign(arrival_s=0.0), calibration.models[mode].profile)
    predicted_ms = simulate_single_engine(work, concurrency=concurrency).latency_ms.mean()
    assert predicted_ms == pytest.approx(held_out.latency_ms.mean(), rel=0.1)
