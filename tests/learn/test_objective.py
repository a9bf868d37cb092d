"""The effect of the objective and of latency limits on the exported router."""

import numpy as np
import pytest

import rrlab
from tests.support import build_inputs, compute_twice_as_fast_latency, make_traces


def export_lossless_table(traces, output_directory, **options):
    """Run with every mode lossless, and return the exported policy's metrics and its route function."""
    modes = list(traces["mode"].unique())
    results = rrlab.run(
        traces=traces, baseline="base", lossless=modes, routers=["table"], out=output_directory, **options
    )
    return results["policies"][results["exported"]], rrlab.load(output_directory / "rules.json").route


def compute_heavy_tail_latency(features):
    """Return latencies for which `fast` has the lower mean on both tasks, but a high 95th percentile on math."""
    is_outlier = (features.task == "math") & (features.index % 4 == 0)
    return {"base": 100.0, "fast": np.where(is_outlier, 200, 30)}


@pytest.mark.parametrize(
    ("options", "expected_mode", "expected_energy_ratio"),
    [
        ({}, "low_latency", 0.95),
        ({"objective": "energy"}, "low_energy", 0.4),
        ({"energy_weight": 0.5}, "balanced", 0.5),
    ],
)
def test_objective_weighs_latency_against_energy(tmp_path, options, expected_mode, expected_energy_ratio):
    traces = make_traces(
        200,
        lambda features: {"base": 100.0, "low_latency": 40.0, "low_energy": 95.0, "balanced": 50.0},
        energy_j=lambda features, rng: {"base": 10.0, "low_latency": 9.5, "low_energy": 4.0, "balanced": 5.0},
    )
    metrics, route = export_lossless_table(traces, tmp_path, **options)
    assert route(task="chat") == expected_mode
    assert metrics["energy_ratio"] == pytest.approx(expected_energy_ratio)


def test_lowest_mean_is_chosen_without_p95_limit(tmp_path):
    _, route = export_lossless_table(make_traces(800, compute_heavy_tail_latency), tmp_path)
    assert route(task="math") == "fast"


def test_p95_limit_takes_precedence_over_mean(tmp_path):
    metrics, route = export_lossless_table(make_traces(800, compute_heavy_tail_latency), tmp_path, max_p95_ms=150)
    assert route(task="chat") == "fast"
    assert route(task="math") == "base"
    assert metrics["p95_ms"] <= 150
    assert metrics["meets_limits"]


def test_ttft_limit_excludes_mode_with_slow_first_token(tmp_path):
    traces = make_traces(200, compute_twice_as_fast_latency, ttft_ms=lambda features, rng: {"base": 10.0, "fast": 40.0})
    _, route = export_lossless_table(traces, tmp_path, max_ttft_ms=20)
    assert route(task="chat") == "base"


@pytest.mark.parametrize(
    ("options", "expected_message"), [({"objective": "energy"}, "no energy_j"), ({"max_ttft_ms": 5}, "needs ttft_ms")]
)
def test_objective_rejects_traces_without_its_column(options, expected_message):
    with pytest.raises(rrlab.InputError, match=expected_message):
        build_inputs(make_traces(30, compute_twice_as_fast_latency), **options)
