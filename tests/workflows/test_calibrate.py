import numpy as np
import pytest

import rrlab
from rrlab.capacity.profile import read_profile
from tests.capacity.support import (
    BATCH_LIMITS,
    COEFFICIENTS,
    make_arrivals,
    make_profile,
    make_traces,
    write_arrivals,
    write_profile,
)
from tests.support import write_rule_table


def simulate_arrivals(directory, arrivals, profile_path):
    return rrlab.simulate(write_arrivals(directory / "arrivals.csv", arrivals), profiles=[profile_path])


@pytest.fixture(scope="module", params=[{"kv_tokens": 8000}, {}], ids=["kv_tokens given", "kv_tokens fitted"])
def calibration_directory(request, tmp_path_factory):
    """Return a directory with true.json, and with fitted.json, which is calibrated on a log of that profile."""
    directory = tmp_path_factory.mktemp("calibration")
    true_path = write_profile(directory / "true.json", kv_tokens=8000)
    log, _ = simulate_arrivals(directory, make_arrivals(300, 4), true_path)
    rrlab.write_traces(log, directory / "log.csv")
    rrlab.calibrate(directory / "log.csv", out=directory / "fitted.json", **BATCH_LIMITS, **request.param)
    return directory


@pytest.fixture
def short_log(tmp_path):
    log, _ = simulate_arrivals(tmp_path, make_arrivals(42, 2), write_profile(tmp_path / "true.json"))
    return log


def calibrate_table(directory, log, **options):
    rrlab.write_traces(log, directory / "log.csv")
    return rrlab.calibrate(directory / "log.csv", **BATCH_LIMITS, **options)


def test_calibration_recovers_known_coefficients(calibration_directory):
    profile = read_profile(calibration_directory / "fitted.json")
    assert profile.model_dump(include=set(COEFFICIENTS)) == pytest.approx(COEFFICIENTS, rel=0.25)


def test_fitted_profile_predicts_other_arrivals(calibration_directory, tmp_path):
    arrivals = make_arrivals(300, 3, seed=1)
    expected, _ = simulate_arrivals(tmp_path, arrivals, calibration_directory / "true.json")
    predicted, _ = simulate_arrivals(tmp_path, arrivals, calibration_directory / "fitted.json")
    assert predicted.latency_ms.mean() == pytest.approx(expected.latency_ms.mean(), rel=0.03)


def test_load_beyond_calibrated_range_is_flagged(calibration_directory, tmp_path):
    arrivals = make_arrivals(300, 50, long_share=0)
    table, notes = simulate_arrivals(tmp_path, arrivals, calibration_directory / "fitted.json")
    assert table.outside_range.all()
    assert "decoding seqs, and was calibrated up to" in notes[0]


def test_profile_from_simulated_log_is_flagged(calibration_directory, tmp_path):
    _, notes = simulate_arrivals(tmp_path, make_arrivals(42, 2), calibration_directory / "fitted.json")
    assert "simulated log" in notes[-1]


def test_unstreamed_log_without_mode_is_calibrated(short_log, tmp_path):
    profile = calibrate_table(tmp_path, short_log.assign(mode=None, ttft_ms=short_log.latency_ms))
    assert profile.mode == "default"
    assert profile.step_ms == pytest.approx(10, rel=0.25)


@pytest.mark.parametrize("compute_ttft_ms", [lambda log: log.latency_ms + 1, np.inf, -1])
def test_invalid_ttft_is_refused(short_log, tmp_path, compute_ttft_ms):
    with pytest.raises(rrlab.InputError, match="line 2: ttft_ms"):
        calibrate_table(tmp_path, short_log.assign(ttft_ms=compute_ttft_ms))


@pytest.mark.parametrize("write_file", [write_profile, lambda path: write_rule_table(path, "m")])
def test_calibrate_refuses_handwritten_output_before_reading_log(tmp_path, write_file):
    output_path = write_file(tmp_path / "mine.json")
    with pytest.raises(rrlab.InputError, match=r"mine\.json: already exists"):
        rrlab.calibrate(tmp_path / "missing.csv", out=output_path, **BATCH_LIMITS)


def test_force_replaces_handwritten_profile(short_log, tmp_path):
    profile = calibrate_table(tmp_path, short_log, out=tmp_path / "true.json", force=True)
    assert read_profile(tmp_path / "true.json") == profile


@pytest.mark.parametrize(("fitted_count", "first_tested_index", "tolerance"), [(None, 0, 0.01), (150, 150, 0.03)])
def test_real_vllm_run_is_reproduced(
    tmp_path, run_cli, reference_directory, fitted_count, first_tested_index, tolerance
):
    source = reference_directory / "serving/rtx4090-llama-3.1-8b/requests.jsonl"
    log_path = tmp_path / "log.csv"
    assert run_cli("import", f"bf16={source}", "--out", log_path).returncode == 0
    log = rrlab.read_traces(log_path)
    rrlab.write_traces(log[:fitted_count], tmp_path / "fitted.csv")
    limits = ["--max-seqs", 256, "--max-batch-tokens", 2048, "--kv-tokens", 41408]
    assert run_cli("calibrate", tmp_path / "fitted.csv", *limits, "--out", tmp_path / "p.json").returncode == 0

    process = run_cli("simulate", log_path, "--profile", tmp_path / "p.json", "--out", tmp_path / "simulated.csv")
    assert "These figures are simulated" in process.stdout
    real_ms = log.latency_ms[first_tested_index:]
    simulated_ms = rrlab.read_traces(tmp_path / "simulated.csv").latency_ms[first_tested_index:]
    assert simulated_ms.mean() == pytest.approx(real_ms.mean(), rel=tolerance)
    assert simulated_ms.quantile(0.95) == pytest.approx(real_ms.quantile(0.95), rel=tolerance)


@pytest.mark.parametrize("arrival_s", [np.nan, 1.0], ids=["without arrivals", "with arrivals"])
def test_closed_loop_collection_recovers_known_coefficients(tmp_path, arrival_s):
    table = make_traces(make_profile(), make_arrivals(200, 1), concurrencies=(1, 8))
    profile = calibrate_table(tmp_path, table.assign(arrival_s=arrival_s))
    assert profile.model_dump(include=set(COEFFICIENTS)) == pytest.approx(COEFFICIENTS, rel=0.1)
    assert abs(profile.calibration.mean_error) < 0.02


def test_single_closed_loop_without_arrivals_is_refused(tmp_path):
    with pytest.raises(rrlab.InputError, match="one load only"):
        calibrate_table(tmp_path, make_traces(make_profile(), make_arrivals(20, 1), concurrencies=(8,)))


def test_calibration_recovers_prefill_depth_and_overhead(tmp_path):
    terms = {"prefill_depth_ms": 2e-5, "overhead_ms": 30}
    log, _ = simulate_arrivals(tmp_path, make_arrivals(300, 2), write_profile(tmp_path / "true.json", **terms))
    assert calibrate_table(tmp_path, log).model_dump(include=set(terms)) == pytest.approx(terms, rel=0.25)


def test_prefix_hits_mark_profile_as_caching(short_log, tmp_path):
    assert calibrate_table(tmp_path, short_log.assign(cached_tokens=16)).prefix_caching


def compute_relative_errors(directory, log, profile):
    """Return the errors of mean latency, p95 latency and mean TTFT when `profile` simulates `log`."""
    profile.save(directory / "profile.json")
    simulated, _ = simulate_arrivals(directory, log, directory / "profile.json")
    simulated_summary, measured_summary = (
        np.array([table.latency_ms.mean(), table.latency_ms.quantile(0.95), table.ttft_ms.mean()])
        for table in (simulated, log)
    )
    return np.abs(simulated_summary / measured_summary - 1)


def test_a100_run_predicts_other_token_budgets_and_traces(tmp_path, reference_directory):
    def read_run(name):
        return rrlab.read_traces(reference_directory / f"serving/a100-qwen3-4b/{name}.csv").query("task != 'agent'")

    rrlab.write_traces(read_run("mixed-b2048"), tmp_path / "log.csv")
    profile = rrlab.calibrate(tmp_path / "log.csv", max_seqs=256, max_batch_tokens=2048, kv_tokens=450_000)
    for name, budget in (("mixed-b512", 512), ("mixed-b4096", 4096), ("azure-code-x0.5", 2048)):
        limited_profile = profile.model_copy(update={"max_batch_tokens": budget})
        assert (compute_relative_errors(tmp_path, read_run(name), limited_profile) < [0.02, 0.02, 0.1]).all()
