"""Test loads, time slices and time budgets."""

from itertools import groupby
from types import SimpleNamespace

import pytest

import rrlab
from rrlab.collect.collector import collect_traces
from rrlab.collect.schedule import compute_min_round_size, pack_colocated_modes
from rrlab.config.experiment import CollectionConfig
from rrlab.loadgen.patterns import build_loads
from tests.collect.support import VLLM_METRICS, echo_prompt, get_prompt, list_measured_requests, write_experiment
from tests.fake_server import start_fake_server


@pytest.fixture(scope="module")
def multi_load_collection(tmp_path_factory):
    directory = tmp_path_factory.mktemp("loads")
    (directory / "burst.csv").write_text("arrival_s\n" + "7\n" * 4 + "7.6\n" * 4)
    loads_toml = '[collect]\nconcurrency = [1, 3]\nrates = [50]\nreplay = [{file = "burst.csv", speed = 2}]'
    with start_fake_server(lambda body: [0.02, *echo_prompt(body)], lambda: VLLM_METRICS) as server:
        table = collect_traces(write_experiment(directory, server.url, extra_toml=loads_toml), directory / "t.csv")
    return SimpleNamespace(directory=directory, server=server, table=table)


def test_each_load_has_its_own_rows(multi_load_collection):
    row_counts = multi_load_collection.table.groupby("load").size().to_dict()
    assert row_counts == dict.fromkeys(["1", "3", "poisson-50", "burst-x2"], 16)


def test_rows_record_load_conditions(multi_load_collection):
    table = multi_load_collection.table
    assert set(table.memory_pressure) == {0.25}
    assert set(table[table["load"] == "3"].concurrency) == {3}


def test_replay_follows_scheduled_arrivals(multi_load_collection):
    table = multi_load_collection.table
    rows = table[(table["load"] == "burst-x2") & (table["mode"] == "a")]
    assert (rows.planned_s - rows.planned_s.min()).tolist() == pytest.approx([0] * 4 + [0.3] * 4, abs=1e-3)
    assert (rows.arrival_s >= rows.planned_s - 0.002).all()
    assert rows.concurrency.tolist()[:4] == [1, 2, 3, 4]


def test_each_mode_and_load_has_its_own_cache_salt(multi_load_collection):
    bodies = multi_load_collection.server.request_bodies
    assert len({body["cache_salt"] for body in bodies if get_prompt(body) == "question 7"}) == 8


def test_run_counts_request_once_for_each_load(multi_load_collection):
    directory = multi_load_collection.directory
    assert rrlab.run(directory / "e.toml", traces=directory / "t.csv", out=None)["requests"] == 32


def test_modes_are_packed_first_fit():
    process_names = {"a": "a", "b": "b", "c": "c"}
    assert pack_colocated_modes({"a": 0.6, "b": 0.6, "c": 0.4}, process_names, None) == [["a", "c"], ["b"]]


@pytest.mark.parametrize("together", [None, False])
def test_modes_of_one_process_are_in_one_set(together):
    process_names = {"a": "a", "b": "b", "c": "a"}
    assert pack_colocated_modes(dict.fromkeys("abc", 0.9), process_names, together) == [["a", "c"], ["b"]]


@pytest.fixture(scope="module")
def time_sliced_collection(tmp_path_factory):
    directory = tmp_path_factory.mktemp("time_slices")

    def slow_down_later_probes(body):
        is_late_probe = "Warm-up" in get_prompt(body) and len(server.request_bodies) > 200
        return [0.03 if is_late_probe else 0.0, *echo_prompt(body)]

    with start_fake_server(slow_down_later_probes) as server:
        collect_traces(write_experiment(directory, server.url, 200, "[collect]\ntogether = false"), directory / "t.csv")
    return SimpleNamespace(traces_path=directory / "t.csv", server=server)


def test_order_of_time_slices_reverses_each_round(time_sliced_collection):
    modes = [mode for _, mode in list_measured_requests(time_sliced_collection.server)]
    time_slices = [(mode, len(list(requests))) for mode, requests in groupby(modes)]
    assert time_slices == [("a", 50), ("b", 100), ("a", 100), ("b", 100), ("a", 50)]


def test_drift_between_time_slices_is_reported(time_sliced_collection):
    results = rrlab.run(traces=time_sliced_collection.traces_path, baseline="a", routers=["tree"], out=None)
    assert "drift" in results["answer"][1]


@pytest.mark.parametrize("settings", ["", "together = false", "concurrency = [1, 2]"])
def test_budget_ends_with_balanced_table_that_resumes(tmp_path, traces_path, settings):
    delays_s = [0.01]
    with start_fake_server(lambda body: [*delays_s, *echo_prompt(body)]) as server:
        experiment = write_experiment(tmp_path, server.url, 300, f"[collect]\n{settings}")
        partial_table = collect_traces(experiment, traces_path, budget_s=3)
        rows_per_request = partial_table.groupby("request_id").size()
        assert 8 <= len(rows_per_request) < 300
        assert partial_table.groupby("mode").size().nunique() == 1
        assert len(collect_traces(experiment, traces_path, budget_s=0)) == len(partial_table)
        delays_s.clear()
        assert len(collect_traces(experiment, traces_path)) == 300 * rows_per_request.max()


def test_budget_never_removes_rows_from_table(tmp_path, traces_path, echo_server):
    collect_traces(write_experiment(tmp_path, echo_server.url), traces_path)
    experiment = write_experiment(tmp_path, echo_server.url, extra_toml=f'[modes.c]\nurl = "{echo_server.url}"')
    assert len(collect_traces(experiment, traces_path, budget_s=0)) == 16


def test_closed_loop_round_has_no_minimum_size():
    loads = build_loads(CollectionConfig(concurrency=[1]), 500)
    assert compute_min_round_size(loads, list(range(500))) == 1


def test_open_loop_round_spans_one_window():
    loads = build_loads(CollectionConfig(concurrency=[1], rates=[2]), 500)
    round_size = compute_min_round_size(loads, list(range(500)))
    assert loads[1].times_s[round_size - 1] == pytest.approx(60, abs=3)
    assert compute_min_round_size(loads, list(range(30))) == 30
