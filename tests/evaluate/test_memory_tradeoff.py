"""Check runs under a memory limit."""

import json

import numpy as np
import pytest

import rrlab
from rrlab.evaluate.memory_tradeoff import compute_memory_tradeoff, simulate_mode_loads
from rrlab.learn.config import TrainingConfig
from rrlab.traces.matrix_builder import build_matrix
from tests.support import compute_crossover_latency, make_traces

SIZES_MB = {"base": 100, "short": 60, "long": 50}
EXPECTED_MODES_BY_LIMIT_MB = {100: {"long"}, 110: {"short", "long"}}


@pytest.fixture(scope="module")
def traces():
    """Make traces in which every mode takes one second to load."""
    table = make_traces(400, compute_crossover_latency).reset_index(drop=True)
    reload_ms = np.where(table.request_id == table.request_id[0], 1000, 0)
    return table.assign(memory_mb=table["mode"].map(SIZES_MB), reload_ms=reload_ms)


@pytest.fixture(scope="module")
def run_directories(traces, tmp_path_factory):
    """Run once for each memory limit, and return the output directories by limit."""
    directories = {limit_mb: tmp_path_factory.mktemp("memory") for limit_mb in EXPECTED_MODES_BY_LIMIT_MB}
    for limit_mb, directory in directories.items():
        rrlab.run(traces=traces, baseline="base", lossless=["short", "long"], memory_mb=limit_mb, out=directory)
    return directories


def read_tradeoff(directory):
    return json.loads((directory / "results.json").read_text())["memory"]


def test_every_router_uses_best_modes_that_fit(traces, run_directories):
    for limit_mb, directory in run_directories.items():
        expected_modes = EXPECTED_MODES_BY_LIMIT_MB[limit_mb]
        assert set(rrlab.load(directory / "rules.json").modes) == expected_modes
        for path in (directory / "rules.json", *(directory / "routers").iterdir()):
            router = rrlab.load(path)
            assert set(router.route_batch(traces)) == set(router.used_modes) <= expected_modes, path


def test_curve_shows_speedup_from_more_memory(run_directories):
    for directory in run_directories.values():
        smallest, *_, unlimited = read_tradeoff(directory)["curve"]
        assert smallest["used_mb"] == 50
        assert unlimited["used_mb"] == 110
        assert unlimited["speedup"] > 1.3 * smallest["speedup"]


def test_switching_estimate_matches_known_costs(run_directories):
    switching = read_tradeoff(run_directories[100])["switching"]
    assert switching["switch_share"] == pytest.approx(0.48, abs=0.06)
    assert switching["speedup"] < 0.3
    assert switching["break_even_load_s"] == pytest.approx(0.028 / 0.48, rel=0.25)


def test_report_has_memory_section(run_directories):
    for directory in run_directories.values():
        assert "Speed-up against memory" in (directory / "report.html").read_text()


def test_memory_limit_must_fit_baseline(traces):
    with pytest.raises(rrlab.InputError, match="needs 100 MB"):
        rrlab.run(traces=traces, baseline="base", memory_mb=90, out=None)


def test_memory_limit_requires_mode_sizes(traces):
    with pytest.raises(rrlab.InputError, match="'base', 'long', 'short' lack it"):
        rrlab.run(traces=traces.drop(columns="memory_mb"), baseline="base", memory_mb=900, out=None)


def test_simulation_evicts_least_recently_used_mode(traces):
    matrix = build_matrix(rrlab.read_traces(traces.assign(memory_mb=1)), "base")
    load_mask = simulate_mode_loads(np.array([0, 1, 0, 2, 0, 1]), matrix, budget_mb=2)
    assert load_mask.tolist() == [False, False, False, True, False, True]


def test_modes_of_one_server_need_its_memory_once(traces):
    shared_traces = traces.assign(memory_mb=100, shared_engine=np.where(traces["mode"] == "base", None, "short"))
    matrix = build_matrix(rrlab.read_traces(shared_traces), "base")
    tradeoff = compute_memory_tradeoff(
        matrix, TrainingConfig(features=tuple(matrix.features), lossless=("short", "long")), 100, {}
    )
    assert (tradeoff.curve[0].modes, tradeoff.curve[0].used_mb) == (["long", "short"], 100)
    assert tradeoff.switching.switch_share == 0
