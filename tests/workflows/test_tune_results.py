"""Check the constraints of `tune`, its study, and what it reports before and after."""

import numpy as np
import pytest

import rrlab
from rrlab.report.figures import render_svg
from tests.support import compute_crossover_latency, compute_twice_as_fast_latency, make_score_function, make_traces

THRESHOLD_NAME = "rule2.prompt_tokens.max"
RULE = {
    "format": 1,
    "kind": "rules",
    "default": "long",
    "rules": [
        {"when": {"task": ["poetry"]}, "mode": "base", "note": "no request has this task"},
        {"when": {"prompt_tokens": {"max": 200}}, "mode": "short", "note": "up to 200 tokens"},
    ],
}


@pytest.fixture(scope="module")
def traces():
    """Return traces where `short` is fastest up to 800 tokens, saves energy up to 400, and starts slowly."""
    return make_traces(
        400,
        compute_crossover_latency,
        ttft_ms=lambda features, rng: {"base": 10.0, "short": 10 + features.prompt_tokens / 100, "long": 10.0},
        energy_j=lambda features, rng: {"base": 9.0, "short": np.where(features.prompt_tokens <= 400, 2, 8), "long": 5},
    )


def tune(traces, **options):
    defaults = {"baseline": "base", "lossless": ["short", "long"], "rule": RULE, "trials": 12, "out": None}
    return rrlab.tune(traces=traces, **defaults | options)


def format_summary(result):
    return " ".join(repr(result).split())


def get_threshold(result):
    (threshold,) = result["tuned"]["rule"]["sensitivity"]
    return threshold


@pytest.fixture(scope="module")
def result(traces):
    return tune(traces)


def test_study_holds_threshold_values_under_original_rule_numbers(result):
    study = result.studies["rule"]
    assert study.trials[0].params == {"rule2.mode": "short", "default.mode": "long", THRESHOLD_NAME: 200}
    assert study.best_params[THRESHOLD_NAME] == pytest.approx(800, abs=40)


def test_crossover_explains_threshold(result):
    threshold = get_threshold(result)
    assert threshold["crossover"] == pytest.approx(800, abs=40)
    assert threshold["reason"] == "crossover"


def test_regression_is_not_called_a_clear_gain(result):
    summary = format_summary(result)
    assert "a trade-off. Worse after tuning: p95 first-token time from" in summary
    assert "a clear gain" not in summary


def test_gain_without_interval_is_not_called_noise():
    summary = format_summary(tune(make_traces(40, compute_crossover_latency)))
    assert "not tested, since an interval needs 20 independent groups" in summary


def test_ratio_over_part_of_requests_is_qualified(traces, result):
    is_untimed = (traces["mode"] == "long") & traces.prompt_tokens.between(300, 500)
    assert "That ratio covers only" in format_summary(tune(traces[~is_untimed]))
    assert "That ratio covers only" not in format_summary(result)


def test_notes_name_only_mode_and_threshold_without_effect(traces, result):
    notes = " ".join(tune(traces, bounds={"rule2.mode": ["long"], "default.mode": ["long"]})["notes"])
    assert "Every held-out request goes to long" in notes
    assert f"No request's mode depends on {THRESHOLD_NAME}" in notes
    assert "request goes to" not in " ".join(result["notes"])


def test_note_explains_uncertified_result():
    traces = make_traces(80, compute_crossover_latency, score=lambda features, rng: {"base": 1, "short": 1, "long": 1})
    rule = RULE | {"rules": RULE["rules"][1:]}
    notes = " ".join(tune(traces, lossless=["long"], rule=rule, freeze=["rule1"])["notes"])
    assert "export and serve need --allow-unproven. The deciding limit is --max-drop" in notes


def test_frame_marks_regressions(result):
    frame = result.to_frame().loc["rule", "all"]
    assert frame.index[frame.is_regression].tolist() == ["ttft_p95_ms", "energy_j"]
    assert frame.after["latency_ms"] == result["tuned"]["rule"]["after"]["latency_ms"]


def test_plot_marks_old_value_and_crossover(result):
    svg = render_svg(result.plot())
    assert "old: 200" in svg
    assert f"crossover: {get_threshold(result)['crossover']}" in svg


def test_only_changed_rule_loses_its_note(result):
    assert [rule.note for rule in result.router.rules] == ["no request has this task", None]


def test_rule_tuned_router_of_run_loses_stale_note(traces, tmp_path):
    rrlab.run(
        traces=traces, baseline="base", lossless=["short", "long"], rule=RULE, routers=["rule-tuned"], out=tmp_path
    )
    assert "up to 200 tokens" not in (tmp_path / "routers/rule-tuned.json").read_text()


def test_energy_objective_is_reported_in_joules(traces):
    result = tune(traces, objective="energy")
    headline = " ".join(repr(result).split()).partition("Before / after")[0]
    assert "mean energy goes from" in headline
    assert " ms" not in headline
    assert get_threshold(result)["crossover"] == pytest.approx(400, abs=40)


def test_bound_holds_in_every_trial_and_front_table(traces, tmp_path):
    result = tune(traces, bounds={THRESHOLD_NAME: (250, 555), "*.mode": ["short", "base"]}, front=True, out=tmp_path)
    tables = [rrlab.load(path) for path in [tmp_path / "tuned.json", *tmp_path.glob("front/*.json")]]
    values = [table.rules[1].when["prompt_tokens"].max for table in tables]
    values += [trial.params[THRESHOLD_NAME] for study in result.studies.values() for trial in study.trials]
    assert 250 <= min(values) <= max(values) <= 555
    assert not any("long" in table.modes for table in tables)
    assert get_threshold(result)["reason"] == "bound"


def test_frozen_rule_is_unchanged(traces):
    result = tune(traces, freeze="rule2", rule=RULE | {"default": "base"})
    assert result.router.to_dict()["rules"] == RULE["rules"]
    assert result.router.default == "long"
    assert THRESHOLD_NAME not in result.studies["rule"].best_params


def test_other_constraints_start_another_study(traces, result):
    assert tune(traces, freeze="default").studies["rule"].study_name != result.studies["rule"].study_name


@pytest.mark.parametrize(("task", "is_certified"), [("chat", True), ("math", False)])
def test_frozen_lossy_mode_is_certified_only_if_it_passes(task, is_certified):
    traces = make_traces(3000, compute_twice_as_fast_latency, score=make_score_function(math=0.2))
    rule = RULE | {"default": "base", "rules": [{"when": {"task": [task]}, "mode": "fast"}]}
    router = tune(traces, lossless=[], rule=rule, freeze="rule1", trials=2).router
    assert router.route(task=task) == "fast"
    assert router.metadata.is_certified == is_certified


def test_fractional_threshold_is_tuned_from_loaded_router(traces):
    rule = RULE | {"rules": [{"when": {"memory_pressure": {"max": 0.1}}, "mode": "short"}]}
    result = tune(traces.assign(memory_pressure=traces.prompt_tokens / 2000), rule=rrlab.load(rule))
    assert result.router.rules[0].when["memory_pressure"].max == pytest.approx(0.4, abs=0.02)


def test_learner_result_has_router_and_plot(traces):
    result = tune(traces, routers=["tree"], trials=1)
    assert result.router.route(task="chat", prompt_tokens=100) == "short"
    assert "tree: mean latency" in render_svg(result.plot())


def test_constraints_without_rule_table_are_refused(traces):
    with pytest.raises(rrlab.InputError, match="apply to a rule table"):
        tune(traces, routers=["tree"], freeze="default")


def test_tune_without_output_directory_writes_nothing(traces, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tune(traces, trials=1)
    assert not list(tmp_path.iterdir())


def test_certified_table_is_kept_if_search_certifies_only_slower_ones():
    # All of the requests certify the table, and the search's test, which has a part of them, does not.
    traces = make_traces(500, compute_twice_as_fast_latency, score=make_score_function(math=0.5))
    rule = {"default": "base", "rules": [{"when": {"task": ["chat"]}, "mode": "fast"}]}
    result = rrlab.tune(traces=traces, baseline="base", rule=rule, trials=4, out=None)
    assert result.router.to_dict()["rules"] == rule["rules"]
    assert result.router.about["quality"] == "certified"
    assert "is kept" in " ".join(result["notes"])
