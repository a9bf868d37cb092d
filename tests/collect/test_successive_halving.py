import json
from contextlib import nullcontext
from itertools import groupby

import numpy as np
import pandas as pd
import pytest

import rrlab
from rrlab.collect.collector import collect_traces
from rrlab.collect.journal_file import get_journal_path
from rrlab.collect.plan import plan_collection
from rrlab.collect.rounds import compute_sample_order, plan_rounds
from rrlab.collect.status import is_collection_incomplete
from rrlab.collect.successive_halving import decide_stops
from rrlab.errors import InputError
from rrlab.loadgen.patterns import Load
from rrlab.traces.metadata import read_metadata
from rrlab.workflows.experiment import load_experiment
from tests.collect.support import echo_prompt, list_measured_requests, write_experiment
from tests.fake_server import start_fake_server
from tests.support import compute_crossover_latency, make_traces, stratify_table

FAMILY_BY_MODE = dict.fromkeys(["base", "short", "long", "slow"]) | {"q8": 8, "q8+slow": 8, "q4": 4, "q2": 2}
UNUSED_URL = "http://127.0.0.1:1/v1"


def compute_latency(features):
    return compute_crossover_latency(features) | {"slow": 150.0, "q8": 30.0, "q8+slow": 45.0, "q4": 20.0, "q2": 110.0}


def decide_family_stops(table):
    return decide_stops(table, FAMILY_BY_MODE, "base", stratify_table(table))


def decide_lossless_stops(table, untimed_requests=(), **options):
    workload = pd.concat([table, pd.DataFrame(untimed_requests)])
    return decide_stops(table, dict.fromkeys(table["mode"]), "base", stratify_table(workload), **options)


def make_constant_traces(request_count, noise=0.02, **latency_ms):
    return make_traces(request_count, lambda _: {"base": 100.0, **latency_ms}, noise=noise)


def test_fastest_mode_of_each_class_and_family_is_kept():
    decision = decide_family_stops(make_traces(100, compute_latency))
    assert decision.dropped_modes == ["slow", "q2", "q8+slow"]


def test_nothing_stops_on_too_few_requests():
    decision = decide_family_stops(make_traces(18, compute_latency))
    assert (decision.dropped_modes, decision.settled_loads) == ([], [])


@pytest.mark.parametrize(
    ("fields", "is_stopped"),
    [({"task": "code"}, False), ({"task": "chat", "prompt_tokens": 20_000}, False), ({"task": "chat"}, True)],
)
def test_nothing_stops_before_rare_task_and_long_requests_are_timed(fields, is_stopped):
    untimed_requests = [{"request_id": f"untimed{index}", **fields} for index in range(2)]
    decision = decide_lossless_stops(make_constant_traces(98, slow=200.0), untimed_requests)
    assert (decision.dropped_modes, decision.settled_loads) == ((["slow"], ["1"]) if is_stopped else ([], []))


@pytest.mark.parametrize(("factor", "is_settled"), [(1, True), (40, False)])
def test_rare_task_needs_several_timings_if_it_is_slow(factor, is_settled):
    table = make_constant_traces(100, slow=200.0)
    is_rare = table.request_id.factorize()[0] < 2
    table = table.assign(task=table.task.mask(is_rare, "rare"), latency_ms=table.latency_ms * factor**is_rare)
    assert bool(decide_lossless_stops(table, [{"request_id": "untimed", "task": "rare"}]).settled_loads) == is_settled


def test_nothing_stops_before_large_groups_are_timed():
    turns = [{"request_id": f"turn{index}", "group": f"session{index // 50}", "task": "chat"} for index in range(200)]
    decision = decide_lossless_stops(make_constant_traces(98, slow=200.0).assign(task="chat"), turns)
    assert (decision.dropped_modes, decision.settled_loads) == ([], [])


@pytest.mark.parametrize(
    ("length", "untimed_share", "is_settled"), [(1000, 0.82, True), (1000, 0.95, False), (20, 0.95, True)]
)
def test_nothing_stops_while_prefix_cache_is_colder_than_in_whole_workload(length, untimed_share, is_settled):
    fields = {"task": "chat", "prompt_tokens": length}
    table = make_constant_traces(98, slow=200.0).assign(**fields, prefix_tokens=0.8 * length)
    untimed_requests = [
        {"request_id": f"untimed{index}", "prefix_tokens": untimed_share * length, **fields} for index in range(900)
    ]
    assert bool(decide_lossless_stops(table, untimed_requests).settled_loads) == is_settled


def test_mode_is_not_dropped_for_noise_that_its_windows_share():
    table = make_constant_traces(320, twin=100.0)
    request_indices = table.request_id.factorize()[0]
    factors = np.resize([1.3, 0.8], 10)[request_indices // 32] ** (table["mode"] == "twin")
    table = table.assign(latency_ms=table.latency_ms * factors)
    assert decide_lossless_stops(table).dropped_modes == ["twin"]
    assert decide_lossless_stops(table.assign(arrival_s=request_indices)).dropped_modes == []


def test_mode_that_wins_only_on_longest_prompts_is_kept():
    def compute_length_latency(features):
        return {"base": 100.0, "long": np.where(features.prompt_tokens > 1700, 40, 150)}

    decision = decide_lossless_stops(make_traces(64, compute_length_latency))
    assert (decision.dropped_modes, decision.settled_loads) == ([], [])


def test_lossless_mode_eliminates_no_other():
    assert decide_lossless_stops(make_constant_traces(64, fast=10.0, second=50.0)).dropped_modes == []


def test_load_is_not_settled_on_gain_too_uncertain_to_export():
    table = make_constant_traces(64, noise=0.0, fast=96.0)
    table.loc[table["mode"] == "fast", "latency_ms"] *= np.resize([0.88, 1.12], 64)
    assert decide_lossless_stops(table).settled_loads == []


def test_best_single_mode_is_kept_although_it_wins_on_no_class():
    def compute_task_latency(features):
        is_chat = features.task == "chat"
        return {"base": 100.0, "chat": np.where(is_chat, 20, 90), "math": np.where(is_chat, 90, 20), "all": 30.0}

    assert decide_lossless_stops(make_traces(100, compute_task_latency)).dropped_modes == []


def test_best_single_mode_over_all_loads_is_kept_although_it_wins_under_none():
    def compute_load_latency(features):
        is_light = features.index < 50
        return {"base": 100.0, "a": np.where(is_light, 20, 90), "b": np.where(is_light, 90, 20), "all": 30.0}

    table = make_traces(100, compute_load_latency)
    table["load"] = np.where(table.request_id.factorize()[0] < 50, "1", "4")
    assert decide_lossless_stops(table).dropped_modes == []


def test_slower_mode_that_uses_less_energy_is_kept():
    table = make_constant_traces(64, slow=200.0)
    table["energy_j"] = np.where(table["mode"] == "slow", 1.0, 2.0)
    assert decide_lossless_stops(table).dropped_modes == []


def test_slower_mode_is_kept_if_faster_one_fails_more():
    table = make_constant_traces(64, slow=200.0)
    table["status"] = "ok"
    table.loc[table.index[table["mode"] == "base"][0], "status"] = "error"
    assert decide_lossless_stops(table).dropped_modes == []


def test_one_round_of_time_slices_drops_only_modes_beyond_drift():
    decision = decide_lossless_stops(make_constant_traces(64, 0.01, near=106.0, far=150.0), may_have_drift=True)
    assert (decision.dropped_modes, decision.settled_loads) == (["far"], [])


@pytest.mark.parametrize(
    ("noise", "other_ms", "is_settled"), [(0.01, 100.0, True), (0.3, 100.0, False), (0.3, 30.0, True)]
)
def test_load_is_settled_by_precise_or_large_difference(noise, other_ms, is_settled):
    decision = decide_lossless_stops(make_constant_traces(64, noise, other=other_ms))
    assert decision.settled_loads == (["1"] if is_settled else [])


@pytest.mark.parametrize(("request_count", "is_settled"), [(128, False), (256, True)])
def test_routing_gain_needs_enough_requests_to_train_on(request_count, is_settled):
    def compute_task_latency(features):
        return {"base": 100.0, "chat": np.where(features.task == "chat", 20, 120)}

    assert bool(decide_lossless_stops(make_traces(request_count, compute_task_latency)).settled_loads) == is_settled


def test_first_part_of_sample_order_is_stratified_random_sample_of_sorted_workload():
    order = compute_sample_order([str(index) for index in range(1000)], ["a"] * 900 + ["b"] * 100)
    assert sorted(order) == list(range(1000))
    assert sum(index >= 900 for index in order[:100]) == 10
    assert np.mean(order[:100]) == pytest.approx(500, abs=75)


def test_sample_order_keeps_each_group_together_and_in_order():
    order = compute_sample_order(["a", "b", "a", "b"], [None] * 4)
    assert order in ([0, 2, 1, 3], [1, 3, 0, 2])


def test_large_groups_are_spread_over_sample_order():
    groups = [f"session{index // 100}" for index in range(400)] + [str(index) for index in range(400)]
    order = compute_sample_order(groups, [None] * 800)
    session_starts = sorted(order.index(index) for index in range(0, 400, 100))
    assert np.diff(session_starts).tolist() == [200] * 3


def test_first_round_fills_window_of_heavy_load():
    rounds = plan_rounds(2000, [Load("1", 1), Load("16", 16)], is_time_sliced=True, halving=True)
    assert [rounds.count_requests(name, rounds.ends[0]) for name in ("1", "16")] == [32, 128]


@pytest.mark.parametrize(
    ("request_count", "settings", "uses_halving"),
    [
        (500, "", True),
        (499, "", False),
        (500, "halving = false", False),
        (500, "repeats = 2", False),
        (500, "rates = [1]", False),
        (8, "halving = true", True),
    ],
)
def test_halving_is_default_for_large_closed_loop_workload(tmp_path, request_count, settings, uses_halving):
    experiment = write_experiment(tmp_path, UNUSED_URL, request_count, f"[collect]\n{settings}")
    assert plan_collection(experiment).uses_halving == uses_halving


def test_open_loop_load_keeps_workload_order(tmp_path):
    plan = plan_collection(write_experiment(tmp_path, UNUSED_URL, 40, "[collect]\nhalving = true\nrates = [1]"))
    assert [request.request_id for request in plan.requests] == [f"r{index}" for index in range(40)]


def start_server_with_slow_model(slow_model):
    return start_fake_server(lambda body: [0.03 if body["model"] == slow_model else 0.0, *echo_prompt(body)])


def write_halving_experiment(directory, server, extra_toml="", request_count=100):
    return write_experiment(
        directory, server.url, request_count, f"{extra_toml}\n[collect]\nhalving = true", group=None
    )


def test_dominated_mode_is_neither_timed_further_nor_asked_for_answers(tmp_path, traces_path):
    with start_server_with_slow_model("b") as server:
        experiment = write_halving_experiment(tmp_path, server)
        table = collect_traces(experiment, traces_path)
    assert (table["mode"] == "b").sum() in (32, 64)
    assert table.latency_ms.notna().all()
    assert [drop.mode for drop in read_metadata(traces_path).drops] == ["b"]
    # The collection is complete, so it needs no server, and no journal.
    assert len(collect_traces(experiment, traces_path)) == len(table)
    get_journal_path(traces_path).unlink()
    assert len(collect_traces(experiment, traces_path)) == len(table)


def test_requests_after_settled_load_are_answered_untimed(tmp_path, traces_path):
    with start_server_with_slow_model("a") as server:
        experiment = write_halving_experiment(tmp_path, server)
        table = collect_traces(experiment, traces_path)
    (record,) = read_metadata(traces_path).settled_loads
    assert table.groupby("mode").latency_ms.count().to_dict() == dict.fromkeys("ab", record.request_count)
    assert len(table) == len(list_measured_requests(server)) == 200
    assert not is_collection_incomplete(experiment, traces_path)


def test_time_sliced_load_ends_after_two_reversed_rounds_and_answers_take_one_turn_each(tmp_path, traces_path):
    with start_server_with_slow_model("a") as server:
        settings = "[collect]\nhalving = true\ntogether = false"
        collect_traces(write_experiment(tmp_path, server.url, 76, settings, group=None), traces_path)
    modes = [mode for _, mode in list_measured_requests(server)]
    time_slices = [(mode, len(list(requests))) for mode, requests in groupby(modes)]
    assert time_slices == [("a", 32), ("b", 64), ("a", 32 + 12), ("b", 12)]


def test_run_asks_for_no_answers_from_mode_violated_everywhere(tmp_path):
    with start_server_with_slow_model("a") as server:
        results = rrlab.run(write_halving_experiment(tmp_path, server).path, routers=["table"], out=tmp_path / "out")
    assert results["policies"]["static:b"]["quality"] == "violated"
    assert len(list_measured_requests(server)) < 200
    assert any("collect.halving = false" in note for note in results["notes"])


def test_decision_that_was_interrupted_is_made_on_resume(tmp_path, traces_path):
    with start_server_with_slow_model("a") as server:
        experiment = write_halving_experiment(tmp_path, server, "lossless = true")
        table = collect_traces(experiment, traces_path)
        journal_path = get_journal_path(traces_path)
        lines = journal_path.read_text().splitlines(keepends=True)
        journal_path.write_text("".join(line for line in lines if json.loads(line)["kind"] != "settled_load"))
        assert collect_traces(experiment, traces_path).latency_ms.count() == table.latency_ms.count() < 200


def test_added_mode_is_timed_on_requests_of_settled_load(tmp_path, traces_path):
    with start_server_with_slow_model("a") as server:
        collect_traces(write_halving_experiment(tmp_path, server, "lossless = true"), traces_path)
        added_toml = f'lossless = true\n[modes.c]\nmodel = "c"\nurl = "{server.url}"\nlossless = true'
        table = collect_traces(write_halving_experiment(tmp_path, server, added_toml), traces_path)
    timed_ids = table.dropna(subset="latency_ms").groupby("mode").request_id.agg(set)
    assert timed_ids["c"] == timed_ids["a"]


def test_turning_halving_off_completes_grid(tmp_path, traces_path):
    with start_server_with_slow_model("a") as server:
        collect_traces(write_halving_experiment(tmp_path, server, "lossless = true"), traces_path)
        table = collect_traces(write_experiment(tmp_path, server.url, 100, "lossless = true", group=None), traces_path)
    assert table.latency_ms.count() == 200
    assert not read_metadata(traces_path).settled_loads


def test_dropped_mode_is_timed_under_added_load(tmp_path, traces_path):
    with start_server_with_slow_model("b") as server:
        path = write_halving_experiment(tmp_path, server).path
        collect_traces(load_experiment(path), traces_path)
        path.write_text(path.read_text() + "\nconcurrency = [1, 4]")
        table = collect_traces(load_experiment(path), traces_path)
    assert ((table["mode"] == "b") & (table.concurrency == 4)).sum() >= 32


def test_dropped_mode_is_timed_on_added_requests(tmp_path, traces_path):
    with start_server_with_slow_model("b") as server:
        first_table = collect_traces(write_halving_experiment(tmp_path, server), traces_path)
        table = collect_traces(write_halving_experiment(tmp_path, server, request_count=200), traces_path)
    assert not set(table.request_id[table["mode"] == "b"]) <= set(first_table.request_id)


def test_fastest_lossless_mode_answers_untimed_requests(tmp_path):
    with start_server_with_slow_model("a") as server:
        path = write_halving_experiment(tmp_path, server, "lossless = true").path
        table = collect_traces(load_experiment(path), tmp_path / "t.csv")
    assert table.latency_ms.count() < 200
    assert table["mode"].value_counts().to_dict() == {"a": 100, "b": 100}


@pytest.mark.parametrize("options", [{"max_p95_ms": 1000}, {"objective": "energy"}, {"energy_weight": 0.5}])
def test_goal_other_than_mean_latency_turns_default_halving_off(tmp_path, monkeypatch, options):
    monkeypatch.setattr("rrlab.collect.plan.MIN_DEFAULT_HALVING_REQUESTS", 40)
    with start_server_with_slow_model("a") as server:
        path = write_experiment(tmp_path, server.url, 40, group=None).path
        # The server has no energy meter.
        with nullcontext() if "max_p95_ms" in options else pytest.raises(InputError, match="has no energy_j"):
            rrlab.run(path, routers=["table"], out=tmp_path / "out", **options)
    assert rrlab.read_traces(tmp_path / "out/traces.csv").latency_ms.count() == 80


def test_loads_count_equally_after_one_ended_early(tmp_path, traces_path):
    with start_server_with_slow_model("a") as server:
        path = write_halving_experiment(tmp_path, server, "lossless = true").path
        path.write_text(path.read_text() + "\nconcurrency = [1, 16]")
        table = collect_traces(load_experiment(path), traces_path)
    timed_counts = table.groupby("concurrency").latency_ms.count()
    assert timed_counts[1] < timed_counts[16]
    record = rrlab.run(traces=traces_path, baseline="a", routers=["table"], out=None)["policies"]["static:b"]
    means_ms = table.groupby(["mode", "concurrency"]).latency_ms.mean().groupby("mode").mean()
    assert record["latency_ms"] == pytest.approx(means_ms["b"])
    assert record["speedup"] == pytest.approx(means_ms["a"] / means_ms["b"])


@pytest.mark.parametrize(("settings", "uses_halving"), [({}, True), ({"rates": [1]}, False)])
def test_halving_is_default_for_grid_without_open_loop_load(settings, uses_halving):
    experiment = load_experiment(
        {
            "model": "m",
            "baseline": "a",
            "workload": {"generate": 8},
            "collect": settings,
            "grid": {"server": {name: {"url": UNUSED_URL, "model": name} for name in "ab"}},
        }
    )
    assert plan_collection(experiment).uses_halving == uses_halving
