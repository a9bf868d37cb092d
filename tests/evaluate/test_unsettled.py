"""Check which lossy distributions are worth more quality evidence."""

import numpy as np
import pytest

from rrlab.evaluate.unsettled import find_unsettled_distributions
from tests.support import build_inputs, compute_twice_as_fast_latency, make_score_function, make_traces


def find_unsettled(traces, **options):
    inputs = build_inputs(traces, **options)
    return find_unsettled_distributions(inputs.matrix, inputs.config)


def test_faster_unproven_mode_is_unsettled():
    (unsettled,) = find_unsettled(make_traces(100, compute_twice_as_fast_latency, score=make_score_function()))
    assert unsettled.mode == "fast"
    assert unsettled.gain == pytest.approx(2, rel=0.05)
    assert unsettled.more_scored_requests > 0


def test_mode_that_harms_every_kind_of_request_is_settled():
    score = make_score_function(chat=0.3, math=0.3)
    assert find_unsettled(make_traces(1000, compute_twice_as_fast_latency, score=score)) == []


@pytest.mark.parametrize("regression_rate", [0, 0.3], ids=["certified", "violated on one task"])
def test_usable_mode_with_verdict_needs_no_more_than_full_grid(regression_rate):
    score = make_score_function(math=regression_rate)
    (unsettled,) = find_unsettled(make_traces(1000, compute_twice_as_fast_latency, score=score))
    assert unsettled.has_verdict
    assert (unsettled.more_scored_requests, unsettled.more_unscored_requests) == (0, 0)


def test_mode_slower_than_lossless_mode_needs_no_evidence():
    traces = make_traces(100, lambda features: {"base": 100.0, "fast": 50.0, "spec": 40.0})
    assert [unsettled.mode for unsettled in find_unsettled(traces, lossless=["spec"])] == ["spec"]


def test_only_lossless_modes_that_export_may_use_need_evidence():
    traces = make_traces(100, lambda features: {"base": 100.0, "second": 50.0, "best": 40.0, "slow": 150.0})
    (unsettled,) = find_unsettled(traces, lossless=["second", "best", "slow"])
    assert (unsettled.mode, unsettled.has_verdict) == ("best", True)


def test_mode_faster_only_on_short_prompts_is_unsettled():
    traces = make_traces(100, lambda features: {"base": 100.0, "fast": np.where(features.prompt_tokens < 800, 50, 200)})
    assert [unsettled.mode for unsettled in find_unsettled(traces)] == ["fast"]


def test_cheapest_mode_represents_its_distribution():
    traces = make_traces(100, lambda features: {"base": 100.0, "q8": 60.0, "q8-cached": 40.0})
    traces["distribution"] = traces["mode"].map({"q8": "q8", "q8-cached": "q8"})
    (unsettled,) = find_unsettled(traces)
    assert (unsettled.mode, unsettled.modes) == ("q8-cached", ("q8-cached", "q8"))


def test_scores_at_floor_need_no_more_requests():
    traces = make_traces(300, compute_twice_as_fast_latency, score=lambda features, rng: {"base": 0.0, "fast": 0.0})
    assert find_unsettled(traces) == []


def test_task_with_only_untimed_requests_is_tolerated():
    traces = make_traces(100, compute_twice_as_fast_latency, score=make_score_function())
    untimed_mask = traces.request_id == traces.request_id.max()
    traces = traces.assign(task=traces.task.mask(untimed_mask, "pool"), latency_ms=traces.latency_ms.mask(untimed_mask))
    assert [unsettled.mode for unsettled in find_unsettled(traces)] == ["fast"]
