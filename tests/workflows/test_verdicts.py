"""Check the verdict, the export and the answer of `rrlab run` on traces that could mislead the quality gate."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest

import rrlab
from rrlab.deploy.demand import DeploymentOptions
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.report.figures import render_svg
from rrlab.report.tradeoff_figure import build_tradeoff_figure
from rrlab.workflows.run import analyze_inputs
from tests.fake_server import make_answer_events, make_delta_event, start_fake_server
from tests.support import (
    add_disagreement,
    build_inputs,
    compute_twice_as_fast_latency,
    make_score_function,
    make_traces,
    write_rule_table,
)

OPTIONS = {"baseline": "base", "routers": ["tree"]}
CONTEXT_LIMIT = 1600


def summarize_traces(traces, **options):
    """Return the evaluation of `traces`, and its answer as one string."""
    inputs = build_inputs(traces, routers=["tree"], **options)
    result = analyze_inputs(inputs, DeploymentOptions())
    return result.evaluation, " ".join(result.summary.answer)


def score_fast_mode(traces, **options):
    """Return the metrics of always using `fast`, and the warnings as one string. Nothing is trained."""
    inputs = build_inputs(traces, **options)
    scorer = PolicyScorer(inputs.matrix, inputs.config)
    policy = scorer.static_policies.get_policy(inputs.matrix.modes.index("fast"))
    return scorer.score_policy(policy), " ".join(inputs.warnings)


def fail_rows(traces, row_mask, status="error"):
    """Make the rows in `row_mask` fail after 4 ms."""
    return traces.assign(status=np.where(row_mask, status, "ok"), latency_ms=traces.latency_ms.mask(row_mask, 4))


def fail_long_prompts(traces, mode):
    return fail_rows(traces, (traces["mode"] == mode) & (traces.prompt_tokens > CONTEXT_LIMIT))


def write_experiment(directory, requests, **server_by_mode):
    """Write `requests` and an experiment whose baseline is `base`, and return the experiment's path."""
    (directory / "requests.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))
    text = 'model = "m"\nbaseline = "base"\n[workload]\nfile = "requests.jsonl"\nmax_tokens = 16\n'
    text += "".join(f'[modes.{mode}]\nurl = "{server.url}"\n' for mode, server in server_by_mode.items())
    (directory / "experiment.toml").write_text(text)
    return directory / "experiment.toml"


def test_scores_at_floor_certify_nothing():
    traces = make_traces(600, compute_twice_as_fast_latency, score=lambda features, rng: {"base": 0.0, "fast": 0.0})
    metrics, warnings = score_fast_mode(traces)
    assert not metrics.quality.is_certified
    assert "at the floor" in warnings


def test_scores_at_chance_certify_nothing():
    def sample_scores(features, rng):
        scores = (rng.random(len(features)) < 0.25).astype(float)
        return {"base": scores, "fast": scores}

    traces = make_traces(1000, compute_twice_as_fast_latency, score=sample_scores).assign(chance_score=0.25)
    metrics, warnings = score_fast_mode(traces)
    assert not metrics.quality.is_certified
    assert "chance is 0.25" in warnings


def test_repeated_prompts_certify_nothing():
    traces = make_traces(600, compute_twice_as_fast_latency, score=make_score_function())
    traces["prompt"] = [f"Question {index % 10}" for index in traces.request_id.factorize()[0]]
    metrics, warnings = score_fast_mode(traces)
    assert not metrics.quality.is_certified
    assert "repeat a prompt" in warnings


def test_baseline_failures_do_not_flatter_worse_mode():
    traces = make_traces(2000, compute_twice_as_fast_latency, score=make_score_function(chat=0.05, math=0.05))
    failed_mask = (traces["mode"] == "base") & (traces.request_id.factorize()[0] % 10 == 0)
    metrics, warnings = score_fast_mode(
        fail_rows(traces, failed_mask, "rejected").assign(score=traces.score.mask(failed_mask, 0))
    )
    assert metrics.score_delta_pp == pytest.approx(-5, abs=1)
    assert metrics.quality.quality == "violated"
    assert "The baseline failed on 200 requests" in warnings


def test_dissimilar_outputs_contradict_lossless_claim():
    traces = make_traces(100, compute_twice_as_fast_latency, similarity=lambda *_: {"base": np.nan, "fast": 0.02})
    metrics, warnings = score_fast_mode(traces, lossless=["fast"])
    assert metrics.quality.quality == "violated"
    assert "fast is declared lossless but has a similarity of 0.02" in warnings


@pytest.mark.parametrize("scoring_fields", [{}, {"answer": "A", "scorer": "letter"}], ids=["unscored", "scored"])
def test_reasoning_without_answer_certifies_nothing(tmp_path, scoring_fields):
    def make_script(reasoning):
        usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 16}}
        return lambda body: [make_delta_event(reasoning_content=reasoning), make_delta_event("length"), usage]

    requests = [{"request_id": f"q{index}", "prompt": f"Plan trip {index}", **scoring_fields} for index in range(12)]
    with start_fake_server(make_script("List the stops")) as base, start_fake_server(make_script("!!!!")) as broken:
        experiment_path = write_experiment(tmp_path, requests, base=base, broken=broken)
        results = rrlab.run(experiment_path, max_drop=90, max_disagreement=0.9, out=None)
    assert results["policies"]["static:broken"]["quality"] in ("unmeasured", "violated")
    assert "raise max_tokens" in " ".join(results["answer"])


def test_sampled_requests_are_compared_under_greedy_decoding(tmp_path):
    sample_numbers = itertools.count()

    def answer(body):
        text = f"{next(sample_numbers)} is a sampled answer" if body.get("temperature") else "the greedy answer"
        return make_answer_events(text, completion_tokens=5)

    requests = [
        {"messages": [{"role": "user", "content": f"Plan trip {index}"}], "temperature": 0.7} for index in range(12)
    ]
    with start_fake_server(answer) as base, start_fake_server(answer) as fast:
        results = rrlab.run(write_experiment(tmp_path, requests, base=base, fast=fast), out=None)
        assert any(body.get("temperature") for body in fast.request_bodies)
    assert results["policies"]["static:fast"]["disagreement"] == 0


def test_second_run_measures_rate_limited_requests_again(tmp_path):
    rate_limited_prompts = {"Plan trip 7"}

    def answer(body):
        return 429 if body["messages"][-1]["content"] in rate_limited_prompts else make_answer_events("an answer")

    requests = [{"prompt": f"Plan trip {index}"} for index in range(12)]
    with start_fake_server(answer) as base, start_fake_server(lambda body: make_answer_events("an answer")) as fast:
        experiment_path = write_experiment(tmp_path, requests, base=base, fast=fast)
        first_results = rrlab.run(experiment_path, out=tmp_path / "out")
        rate_limited_prompts.clear()
        second_results = rrlab.run(experiment_path, out=tmp_path / "out")
    assert first_results["policies"]["static:base"]["failure_rate"] > 0
    assert second_results["policies"]["static:base"]["failure_rate"] == 0


@pytest.mark.parametrize(("failing_mode", "answering_mode"), [("fast", "base"), ("base", "fast")])
@pytest.mark.parametrize("fast_latency_ms", [50.0, 99.0, 150.0])
def test_export_avoids_mode_that_fails_long_prompts(failing_mode, answering_mode, fast_latency_ms):
    traces = make_traces(100, lambda features: {"base": 100.0, "fast": fast_latency_ms}).drop(columns="task")
    evaluation, _ = summarize_traces(fail_long_prompts(traces, failing_mode), lossless=["fast"])
    long_prompts = traces[traces.prompt_tokens > CONTEXT_LIMIT]
    assert set(evaluation.exported_table.route_batch(long_prompts)) == {answering_mode}
    assert evaluation.exported_metrics.quality.is_certified


def test_answer_says_why_failing_mode_is_avoided():
    traces = fail_long_prompts(make_traces(100, compute_twice_as_fast_latency), "fast")
    _, answer = summarize_traces(traces, lossless=["fast"])
    assert answer.startswith("Deploy the rule table")
    assert "fast failed on many of the requests where prompt_tokens >= 1" in answer
    assert "The export sends them to base" in answer


def test_export_avoids_failures_without_trained_table():
    traces = fail_long_prompts(make_traces(150, compute_twice_as_fast_latency), "fast")
    evaluation, _ = summarize_traces(traces.assign(group=traces.request_id.factorize()[0] % 10), lossless=["fast"])
    assert evaluation.exported_name == "failover"
    assert [evaluation.exported_table.route(prompt_tokens=count) for count in (100, 1900)] == ["fast", "base"]
    assert evaluation.exported_metrics.failure_rate == 0


def test_export_uses_uncertified_mode_only_where_baseline_fails():
    traces = fail_long_prompts(make_traces(100, compute_twice_as_fast_latency), "base").drop(columns="task")
    evaluation, _ = summarize_traces(traces)
    assert [evaluation.exported_table.route(prompt_tokens=count) for count in (100, 1900)] == ["base", "fast"]


@pytest.fixture(scope="module")
def unscored_traces():
    """Return traces in which `fast` disagrees at 0.5% of tokens, although its similarity is only 0.6."""
    traces = make_traces(300, compute_twice_as_fast_latency, similarity=lambda *_: {"base": np.nan, "fast": 0.6})
    return add_disagreement(traces, fast=0.005)


@pytest.mark.parametrize(
    ("options", "expected_quality", "expected_limit"),
    [
        ({}, "certified", "max_disagreement"),
        ({"max_disagreement": 0.001}, "violated", "max_disagreement"),
        ({"min_similarity": 0.8}, "violated", "min_similarity"),
    ],
)
def test_options_select_limit_on_unscored_requests(unscored_traces, options, expected_quality, expected_limit):
    record = score_fast_mode(unscored_traces, **options)[0].to_dict()
    assert (record["quality"], record["deciding_limit"]) == (expected_quality, expected_limit)


def test_similarity_applies_to_traces_without_disagreement(unscored_traces):
    metrics, _ = score_fast_mode(unscored_traces.drop(columns=["compared_tokens", "disagreeing_tokens"]))
    assert (metrics.quality.quality, metrics.quality.deciding_limit) == ("violated", "min_similarity")


def test_baseline_requests_do_not_dilute_disagreement(tmp_path):
    traces = add_disagreement(make_traces(400, compute_twice_as_fast_latency), fast=0.1)
    router_path = write_rule_table(tmp_path / "router.json", "base", ({"prompt_tokens": {"max": 250}}, "fast"))
    record = rrlab.evaluate_router(router_path, traces=traces, baseline="base")
    assert record["disagreement"] == pytest.approx(0.1, abs=0.03)
    assert record["quality"] == "violated"


@pytest.fixture(scope="module")
def unscored_run_directory(unscored_traces, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("unscored")
    rrlab.run(traces=unscored_traces, **OPTIONS, max_disagreement=0.03, out=output_directory)
    return output_directory


def test_answer_says_that_fidelity_is_not_accuracy(unscored_run_directory):
    answer = " ".join(json.loads((unscored_run_directory / "results.json").read_text())["answer"])
    assert "token disagreement is at most 3%" in answer
    assert "fidelity to the baseline's output, not accuracy" in answer


def test_outputs_record_disagreement_limit(unscored_run_directory):
    results = json.loads((unscored_run_directory / "results.json").read_text())
    metadata = rrlab.load(unscored_run_directory / "rules.json").metadata
    assert results["settings"]["max_disagreement"] == metadata.max_disagreement == 0.03
    assert metadata.disagreement_bound == results["policies"][results["exported"]]["disagreement_bound"]


def test_answer_names_failed_output_check(unscored_traces):
    is_looping = (unscored_traces["mode"] == "fast") & (unscored_traces.prompt_tokens % 3 == 0)
    _, answer = summarize_traces(
        unscored_traces.assign(output_defect=pd.Series("looping", unscored_traces.index).where(is_looping))
    )
    assert "more looping outputs than the baseline" in answer


@pytest.mark.parametrize(("options", "has_similarity_panel"), [({}, False), ({"min_similarity": 0.8}, True)])
def test_figure_has_one_panel_per_tested_limit(unscored_traces, options, has_similarity_panel):
    metrics, _ = score_fast_mode(unscored_traces, **options)
    svg = render_svg(build_tradeoff_figure({"static:fast": metrics}, "base"))
    assert "token disagreement" in svg
    assert ("similarity to" in svg) == has_similarity_panel
    assert "accuracy" not in svg


def test_compare_accepts_max_disagreement(run_cli, unscored_traces, tmp_path):
    rrlab.write_traces(unscored_traces, tmp_path / "traces.csv")
    paths = [write_rule_table(tmp_path / f"{mode}.json", mode) for mode in ("base", "fast")]
    options = ["--traces", tmp_path / "traces.csv", "--baseline", "base", "--max-disagreement", "0.001"]
    assert (
        "New: Quality is violated. The deciding limit is --max-disagreement 0.001"
        in run_cli("compare", *paths, *options).stdout
    )


@pytest.fixture(scope="module")
def mixed_traces():
    """Return traces in which `fast` is harmless on chat and harmful on math."""
    return make_traces(2000, compute_twice_as_fast_latency, score=make_score_function(math=0.3))


@pytest.fixture(scope="module")
def mixed_table_path(mixed_traces, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("mixed")
    rrlab.run(traces=mixed_traces, **OPTIONS, out=output_directory)
    return output_directory / "rules.json"


def test_trained_table_shows_stored_verdict_on_its_traces(mixed_traces, mixed_table_path):
    record = rrlab.evaluate_router(mixed_table_path, traces=mixed_traces, baseline="base")
    assert record["quality"] == "certified"
    assert record["drop_bound_pp"] == rrlab.load(mixed_table_path).metadata.drop_bound_pp > 0


def test_trained_rule_shows_stored_verdict_in_run(mixed_traces, mixed_table_path):
    record = rrlab.run(traces=mixed_traces, **OPTIONS, rule=mixed_table_path, out=None)["policies"]["rule"]
    assert record["drop_bound_pp"] == rrlab.load(mixed_table_path).metadata.drop_bound_pp


def test_edited_table_is_not_certified_on_its_traces(mixed_traces, mixed_table_path, tmp_path):
    document = json.loads(mixed_table_path.read_text())
    document["rules"].insert(0, {"when": {"prompt_tokens": {"max": 100}}, "mode": "base"})
    (tmp_path / "edited.json").write_text(json.dumps(document))
    record = rrlab.evaluate_router(tmp_path / "edited.json", traces=mixed_traces, baseline="base")
    assert record["quality"] == "unproven"
    assert "hand-written" in " ".join(record["notes"])
