"""Thresholds on load in `rrlab tune`, and the prediction of `rrlab verify`."""

import pytest

import rrlab
from rrlab.deploy.demand import Demand
from rrlab.deploy.placement import Hardware
from rrlab.deploy.prediction import GainPredictor
from rrlab.evaluate.scoring import PolicyScorer
from tests.deploy.support import PLAIN, SPECULATIVE, create_options, make_load_traces
from tests.support import build_inputs, write_rule_table

TRACES = make_load_traces({"plain": PLAIN, "spec": SPECULATIVE})


def test_tune_chooses_threshold_at_which_shared_engines_still_win(tmp_path):
    # Timed alone, speculation wins on code at both loads, so the timings favour the highest threshold.
    rule = write_rule_table(tmp_path / "rule.json", "plain", ({"task": ["code"], "concurrency": {"max": 4}}, "spec"))
    results = rrlab.tune(**create_options(TRACES, routers=None), rule=rule, trials=10, out=tmp_path / "out")
    router = rrlab.load(tmp_path / "out/tuned.json")
    assert [router.route(task="code", concurrency=count) for count in (1, 2)] == ["spec", "plain"]
    assert [gain["gain_vs_static"] for gain in results["deployed"]] == pytest.approx([1.28, 1], abs=0.02)


def test_simulation_keeps_threshold_within_its_bound(tmp_path):
    rule = write_rule_table(tmp_path / "rule.json", "plain", ({"task": ["code"], "concurrency": {"max": 4}}, "spec"))
    bounds = {"rule1.concurrency.max": (2, None)}
    results = rrlab.tune(**create_options(TRACES, routers=None), rule=rule, bounds=bounds, trials=2, out=None)
    assert results.router.route(task="code", concurrency=2) == "spec"


def test_prediction_under_load_charges_time_slicing(tmp_path):
    router = rrlab.load(write_rule_table(tmp_path / "rule.json", "plain", ({"task": ["code"]}, "spec")))
    inputs = build_inputs(TRACES, "plain", lossless=["spec"])
    predictor = GainPredictor(PolicyScorer(inputs.matrix, inputs.config), inputs.resolved.table, Hardware())
    idle = predictor.predict_gain(router, "the router", "1", Demand(concurrency=1))
    busy = predictor.predict_gain(router, "the router", "8", Demand(concurrency=8))
    assert (idle.is_simulated, busy.is_simulated) == (False, True)
    assert idle.gain.value > 1.2
    assert busy.gain.value < 0.85
