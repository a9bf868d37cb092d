"""Check plans as dicts, varied options of `run`, and repeats over seeds."""

import pandas as pd
import pytest

import rrlab
from rrlab.workflows.ablation_plan import read_plan
from tests.deploy.support import PLAIN, create_options, make_load_traces
from tests.support import compute_crossover_latency, make_traces

RULE = {
    "format": 1,
    "kind": "rules",
    "default": "base",
    "rules": [{"when": {"prompt_tokens": {"max": 400}}, "mode": "short"}],
}
TRACES = make_traces(40, compute_crossover_latency)
OPTIONS = {"traces": TRACES, "baseline": "base", "lossless": ["short", "long"], "rule": RULE, "routers": ["table"]}


@pytest.fixture(scope="module")
def result():
    vary = {"baseline": ["base", "long"], "drop_mode": ["short"], "seeds": [0, 1]}
    return rrlab.ablate({**OPTIONS, "repeats": 2, "vary": vary}, out=None)


@pytest.fixture(scope="module")
def rows(result):
    return result.to_frame().set_index(["ablation", "setting", "policy"]).sort_index()


def test_setting_has_rule_and_best_single_mode(rows):
    assert set(rows.loc["drop_mode", "none"].index) == {"best single mode", "rule", "table"}


def test_rule_that_uses_dropped_mode_has_no_row(rows):
    assert "rule" not in rows.loc["drop_mode", "short"].index


def test_varied_baseline_is_named_in_each_row(rows):
    assert set(rows.loc["baseline", "long"].baseline) == {"long"}
    assert rows.speedup["baseline", "long", "table"] < rows.speedup["baseline", "base", "table"]


def test_repeats_aggregate_the_same_trainings_as_seeds(rows):
    seed_speedups = [rows.speedup["seeds", seed, "table"] for seed in ("0", "1")]
    for key in (("seeds", "all", "table"), ("drop_mode", "none", "table")):
        row = rows.loc[key]
        assert row.seed_count == 2
        # The tolerance covers the decision time, which each training measures anew.
        assert [row.speedup_min, row.speedup_max] == pytest.approx(sorted(seed_speedups), rel=1e-3)


def test_result_has_figures_and_router(result):
    assert len(result.plot().axes) == 3
    assert len(result.plot_ablation("seeds").axes) == 1
    assert result.router.route(prompt_tokens=10) == "short"


def test_varied_load_reports_that_load_and_its_deployment():
    busy_traces = TRACES.assign(latency_ms=TRACES["mode"].map({"base": 100, "short": 300, "long": 400}), concurrency=8)
    traces = pd.concat([TRACES.assign(concurrency=1), busy_traces])
    table = rrlab.ablate({**OPTIONS, "traces": traces, "vary": {"load": [8]}}, out=None).set_index("policy")
    assert table.latency_ms["best single mode"] == pytest.approx(100)
    assert table.modes["deployment"] == "base"


@pytest.mark.parametrize(
    ("vary", "expected_settings"),
    [
        ({"per_task": [False, True]}, ["false", "true"]),
        ({"features": [["task", "prompt_tokens"], []]}, ["task, prompt_tokens", "none"]),
        ({"params": [{"tree": {"depth": 2}}]}, ["tree.depth=2"]),
        ({"memory_mb": [None, 100]}, ["default", 100]),
        ({"rule": [RULE]}, ["rule 1"]),
        ({"rule": {"mine": RULE}}, ["mine"]),
    ],
)
def test_settings_are_named_after_values(vary, expected_settings):
    (settings,) = read_plan({**OPTIONS, "vary": vary}).varied_options.values()
    assert list(settings) == expected_settings


def test_varied_paths_are_relative_to_plan_file(tmp_path):
    (tmp_path / "plan.toml").write_text('[vary]\ntraces = ["a.csv", "b.csv"]')
    plan = read_plan(tmp_path / "plan.toml")
    assert plan.options.traces == tmp_path / "a.csv"
    assert plan.varied_options["traces"]["b.csv"].traces == tmp_path / "b.csv"


def test_varied_rate_reports_simulated_deployment():
    traces = make_load_traces({"plain": PLAIN}, request_count=40)
    plan = create_options(traces, routers=["table"], vary={"rate": [1, 8]})
    table = rrlab.ablate(plan, out=None).set_index("setting")
    assert table.simulated.all()
    assert table.latency_ms[1] < table.latency_ms[8]
