"""Check `rrlab run` on traces with missing measurements, and on routers that were fitted on the same traces."""

from dataclasses import replace

import numpy as np
import pytest

import rrlab
from tests.support import compute_twice_as_fast_latency, make_score_function, make_traces, write_rule_table

OPTIONS = {"baseline": "base", "routers": ["tree"]}


@pytest.fixture(scope="module")
def scored_traces():
    return make_traces(3000, compute_twice_as_fast_latency, score=make_score_function())


def remove_scores(traces, row_mask, modes):
    return traces.assign(score=traces.score.mask(row_mask & traces["mode"].isin(modes)))


@pytest.mark.parametrize("modes", [["fast"], ["fast", "base"]])
def test_scores_missing_at_random_still_certify_mode(scored_traces, modes):
    is_even_request = scored_traces.request_id.factorize()[0] % 2 == 0
    results = rrlab.run(traces=remove_scores(scored_traces, is_even_request, modes), **OPTIONS, out=None)
    assert results["policies"]["static:fast"]["quality"] == "certified"


@pytest.mark.parametrize("modes", [["fast"], ["fast", "base"]])
def test_scores_of_short_prompts_do_not_certify_long_prompts(scored_traces, tmp_path, modes):
    prompt_tokens = scored_traces.prompt_tokens
    traces = remove_scores(scored_traces, prompt_tokens > prompt_tokens.median(), modes)
    results = rrlab.run(traces=traces, **OPTIONS, out=tmp_path)
    router = rrlab.load(tmp_path / "rules.json")
    assert results["policies"]["static:fast"]["quality"] == "unmeasured"
    assert router.route(task="chat", prompt_tokens=prompt_tokens.quantile(0.1)) == "fast"
    assert router.route(task="chat", prompt_tokens=prompt_tokens.quantile(0.9)) == "base"


def test_mode_unmeasured_on_one_task_is_not_exported():
    traces = make_traces(300, compute_twice_as_fast_latency).query("mode == 'base' or task == 'chat'")
    results = rrlab.run(traces=traces, **OPTIONS, lossless=["fast"], features=[], out=None)
    assert results["exported"] == "static:base"


def test_single_modes_are_ranked_on_shared_requests():
    def compute_latency(features):
        is_cheap = np.arange(len(features)) % 2 == 0
        return {
            "base": np.where(is_cheap, 1000, 9000),
            "complete": np.where(is_cheap, 200, 8000),
            "partial": np.where(is_cheap, 300, np.nan),
        }

    traces = make_traces(200, compute_latency).dropna(subset="latency_ms")
    results = rrlab.run(traces=traces, **OPTIONS, lossless=["complete", "partial"], out=None)
    assert results["exported"] == "static:complete"


def test_tuning_does_not_certify_unmatched_lossy_rule(tmp_path):
    rule_path = write_rule_table(tmp_path / "rule.json", "base", ({"concurrency": {"min": 4}}, "fast"))
    traces = make_traces(100, compute_twice_as_fast_latency)
    rrlab.tune(traces=traces, baseline="base", rule=rule_path, trials=2, out=tmp_path)
    assert rrlab.load(tmp_path / "tuned.json").about["quality"] == "unmeasured"


def test_uncertified_table_is_not_certified_on_its_training_traces(tmp_path):
    traces = make_traces(600, compute_twice_as_fast_latency, score=make_score_function(math=0.5))
    rrlab.run(traces=traces, **OPTIONS, max_drop=0.2, out=tmp_path)
    table_path = tmp_path / "routers/table-unproven.json"
    results = rrlab.run(traces=traces, **OPTIONS, rule=table_path, out=None)
    hand_written_table = replace(rrlab.load(table_path), about={})
    assert rrlab.evaluate_router(hand_written_table, traces=traces, baseline="base")["quality"] == "certified"
    assert results["policies"]["rule"]["quality"] == "unproven"
    assert "fitted on these very traces" in results["answer"][1]


def test_answer_reports_failures():
    traces = make_traces(100, compute_twice_as_fast_latency)
    request_indices = traces.request_id.factorize()[0]
    failed_mask = np.where(traces["mode"] == "base", request_indices < 10, request_indices >= 86)
    traces = traces.assign(status=np.where(failed_mask, "error", "ok"), latency_ms=traces.latency_ms.mask(failed_mask))
    answer = " ".join(rrlab.run(traces=traces, **OPTIONS, lossless=["fast"], out=None)["answer"])
    assert "10 of the baseline's 100 rows are failures without a time" in answer
    assert "14% of its requests fail, and 10% of the baseline's" in answer


def test_numeric_task_matches_as_number_or_text(tmp_path):
    traces = make_traces(300, lambda features: {"base": 100, "fast": np.where(features.task == "chat", 50, 200)})
    traces["task"] = np.where(traces.task == "chat", 1, 2)
    rrlab.run(traces=traces, baseline="base", lossless=["fast"], out=tmp_path)
    for name in ("table", "gbm", "mlp"):
        router = rrlab.load(tmp_path / f"routers/{name}.json")
        modes = [router.route(task=task, prompt_tokens=500) for task in (1, "1", 2, "2")]
        assert modes == ["fast", "fast", "base", "base"]
        assert list(router.route_batch({"task": [1, 2], "prompt_tokens": [500, 500]})) == ["fast", "base"]
