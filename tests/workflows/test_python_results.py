import copy
import json
import pickle
import re
from time import sleep

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import rrlab
from rrlab.report.python_wording import reword_summary
from rrlab.report.result_summary import ResultSummary
from rrlab.workflows.keywords import RunOptions
from tests.capacity.support import make_arrivals, make_profile, write_arrivals
from tests.fake_server import make_answer_events, start_fake_server
from tests.support import compute_crossover_latency, make_traces

TRACES = make_traces(120, compute_crossover_latency)
OPTIONS = {"traces": TRACES, "baseline": "base", "lossless": ["short", "long"]}
RULE = {"default": "long", "rules": [{"when": {"prompt_tokens": {"max": 800}}, "mode": "short"}]}


def route_by_length(prompt_tokens):
    return "short" if prompt_tokens <= 800 else "long"


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="module")
def run_result(run_directory):
    return rrlab.run(**OPTIONS, rule=RULE, routers=["tree"], out=run_directory)


@pytest.fixture(scope="module")
def results(run_result, tmp_path_factory):
    arrivals_path = write_arrivals(tmp_path_factory.mktemp("pools") / "arrivals.csv", make_arrivals(300, 5))
    limits = {"max_ttft_ms": 5000, "max_tbt_ms": 500, "most_pools": 1}
    return {
        "run": run_result,
        "evaluate_router": rrlab.evaluate_router(RULE, **OPTIONS),
        "compare": rrlab.compare(lambda: "base", RULE, **OPTIONS),
        "pools": rrlab.pools(arrivals_path, profiles=[make_profile()], out=None, **limits),
    }


@pytest.fixture(params=["run", "evaluate_router", "compare", "pools"])
def result(request, results):
    return results[request.param]


def test_result_is_the_documented_dict(result):
    assert isinstance(result, dict)
    assert json.loads(json.dumps(result)).keys() == result.keys()


def test_copy_and_pickle_are_plain_dicts(result):
    for plain in (copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        assert type(plain) is dict
        assert plain == result


def test_result_displays_as_a_summary(result):
    assert "<table" in result._repr_html_()
    assert "{" not in repr(result)
    assert str(result) == repr(result)


def test_result_has_a_frame_a_figure_and_a_router(result):
    assert len(result.to_frame()) >= 1
    assert isinstance(result.plot(), Figure)
    assert result.router.route(prompt_tokens=100) in result.router.modes


def test_figure_displays_without_pyplot(results):
    assert "<svg" in results["evaluate_router"].plot()._repr_svg_()


def test_names_are_escaped_in_html():
    traces = TRACES.replace({"mode": {"short": "<script>"}})
    html = rrlab.compare(lambda: "base", lambda: "<script>", traces=traces, baseline="base")._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html


def test_run_frame_is_indexed_by_policy(run_result):
    speedups = {name: record["speedup"] for name, record in run_result["policies"].items()}
    assert run_result.to_frame().speedup.to_dict() == speedups


def test_run_routers_equal_their_files(run_result, run_directory, tmp_path):
    for name, router in {"rules": run_result.router, "routers/tree": run_result.routers["tree"]}.items():
        router.save(tmp_path / "router.json")
        assert (tmp_path / "router.json").read_text() == (run_directory / f"{name}.json").read_text()


def test_run_router_is_recognised_as_fitted_on_its_traces(run_result):
    assert rrlab.evaluate_router(run_result.router, **OPTIONS)["fitted_on_these_traces"]


def test_loaded_rule_is_not_modified():
    rule = rrlab.load(RULE)
    result = rrlab.run(**OPTIONS, rule=rule, routers=["table"], out=None)
    assert result.router.about["quality"] == "certified"
    assert result["policies"]["rule"]["speedup"] > 1.5
    assert rule == rrlab.load(RULE)


def test_router_that_is_edited_in_memory_loses_its_verdict(run_result, tmp_path):
    router = copy.deepcopy(rrlab.load(run_result.router.to_dict() | run_result.router.about))
    router.default = "edited"
    [path] = rrlab.export_router(router, to="python", out=tmp_path / "router.py").paths
    assert "hand-written" in path.read_text()


def test_summary_names_keywords_and_router():
    summary = ResultSummary(
        "rules.json needs --allow-unproven.", [], ["Give --feature; see out/rules.json or --energy."]
    )
    reworded = reword_summary(summary, RunOptions.__optional_keys__, exports_table=True)
    assert reworded.headline == "`.router` needs `allow_unproven=`."
    assert reworded.sentences == ["Give `features=`; see out/rules.json or --energy."]


def test_displayed_result_has_no_command_line_flag():
    result = rrlab.run(traces=TRACES, baseline="base", routers=["table"], out=None)
    assert "`lossless=`" in repr(result)
    assert not re.search(r"--\w", repr(result))


def test_evaluated_router_has_its_verdict(tmp_path):
    router = rrlab.evaluate_router(RULE, traces=TRACES, baseline="base").router
    with pytest.raises(rrlab.InputError, match="unmeasured"):
        rrlab.export_router(router, to="python", out=tmp_path / "router.py")


@pytest.mark.parametrize(("mode", "expected_quality"), [("int4", "unmeasured"), ("base", "certified")])
def test_lossy_rule_that_no_request_matches_is_not_certified(mode, expected_quality):
    rule = RULE | {"rules": [{"when": {"prefix_tokens": {"min": 128}}, "mode": mode}, *RULE["rules"]]}
    assert rrlab.evaluate_router(rule, **OPTIONS).router.about["quality"] == expected_quality


def test_dict_may_hold_tuples_sets_and_numpy_numbers():
    conditions = {"task": {"chat"}, "max_tokens": (1, 2), "prompt_tokens": {"max": np.int64(800)}}
    router = rrlab.load({"default": "base", "rules": ({"when": conditions, "mode": "fast"},)})
    assert router.route(task="chat", max_tokens=2, prompt_tokens=800) == "fast"


def test_invalid_rule_dict_is_named_in_the_error():
    with pytest.raises(rrlab.InputError, match="options: rule, rule 1: `mode` must name a mode"):
        rrlab.run(**OPTIONS, rule={"default": "base", "rules": [{"when": {}}]}, out=None)


def test_rule_table_displays_its_rules_and_verdict(run_result):
    assert "1. prompt_tokens <= 800: short" in repr(rrlab.load(RULE))
    assert repr(run_result.router).endswith("Quality against base: certified.")


@pytest.mark.parametrize(
    "function",
    [
        route_by_length,
        lambda **features: route_by_length(features["prompt_tokens"]),
        lambda task, prompt_tokens, limit=800: "short" if prompt_tokens <= limit else "long",
        rrlab.load(RULE).route,
    ],
)
def test_function_makes_the_choices_of_the_same_table(function):
    assert rrlab.compare(RULE, function, **OPTIONS)["moved_share"] == 0


def test_function_is_charged_its_time():
    def route_slowly():
        sleep(0.001)
        return "base"

    record = rrlab.evaluate_router(route_slowly, **OPTIONS)
    assert record["route_us"] >= 1000
    assert record["latency_ms"] >= TRACES[TRACES["mode"] == "base"].latency_ms.mean() + 1


def test_function_is_charged_the_time_of_length_features():
    options = OPTIONS | {"traces": TRACES.assign(features_us=40.0)}
    assert rrlab.evaluate_router(route_by_length, **options)["features_us"] == 40
    assert rrlab.evaluate_router(lambda task: "base", **options)["features_us"] == 0


def test_function_receives_a_column_of_the_user():
    traces = TRACES.assign(tier=np.where(TRACES.prompt_tokens <= 800, "short", "long"))
    options = OPTIONS | {"traces": traces}
    assert rrlab.compare(RULE, lambda tier=None: tier, **options)["moved_share"] == 0
    assert rrlab.compare(RULE, lambda **row: row["tier"], features=["tier"], **options)["moved_share"] == 0


def test_function_never_receives_an_outcome():
    assert rrlab.evaluate_router(lambda mode="long": mode, **OPTIONS)["mode_share"] == {"long": 1}
    with pytest.raises(rrlab.InputError, match="'latency_ms' is an outcome"):
        rrlab.evaluate_router(lambda latency_ms: "base", **OPTIONS)


def test_missing_feature_is_none_or_the_default():
    def route(max_tokens, concurrency=3):
        return "short" if (max_tokens, concurrency) == (None, 3) else "base"

    record = rrlab.evaluate_router(route, **OPTIONS)
    assert record["mode_share"] == {"short": 1}
    assert "route takes 'max_tokens', 'concurrency', which the traces lack." in record["notes"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda request: "base", "cannot pass its parameter 'request'"),
        (lambda prompt_token=None: "base", "did you mean 'prompt_tokens'"),
        (lambda task: None, r"\(task='\w+'\) returned None, which is not a mode"),
        (lambda task: "fp8", "returned 'fp8', which is not a mode"),
        (lambda task: 1 / 0, r"\(task='\w+'\) raised ZeroDivisionError"),
    ],
)
def test_faulty_function_is_refused(function, message):
    with pytest.raises(rrlab.InputError, match=message):
        rrlab.evaluate_router(function, **OPTIONS)


def test_simulate_takes_a_profile_and_a_rule_table_as_objects(tmp_path):
    arrivals_path = write_arrivals(tmp_path / "arrivals.csv", make_arrivals(20, 5))
    profiles = [make_profile(mode="short"), make_profile(mode="long")]
    table, _ = rrlab.simulate(arrivals_path, profiles=profiles, router=RULE, out=tmp_path / "simulated.csv")
    assert list(table["mode"]) == list(map(route_by_length, table.prompt_tokens))


def test_collect_traces_returns_the_table_and_writes_only_to_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with start_fake_server(lambda body: make_answer_events("x")) as server:
        modes = {"base": {"url": f"http://127.0.0.1:{server.server_port}/v1"}}
        experiment = {"model": "m", "baseline": "base", "workload": {"generate": 4}, "modes": modes}
        table = rrlab.collect_traces(experiment)
        assert table.request_id.nunique() == 4
        assert not list(tmp_path.iterdir())
        table = rrlab.collect_traces(experiment, out="traces.csv")
    pd.testing.assert_frame_equal(table, rrlab.read_traces("traces.csv"))


def test_collect_traces_on_ray_needs_an_experiment_file():
    experiment = {"model": "m", "baseline": "base", "modes": {"base": {"url": "http://127.0.0.1:1/v1"}}}
    with pytest.raises(rrlab.InputError, match="must be a file"):
        rrlab.collect_traces(experiment, ray="auto")
