"""Evidence that could not have shown harm certifies nothing, and its cause is named."""

import numpy as np
import pytest

from rrlab.quality.gaps import find_evidence_gaps
from tests.quality.support import evaluate_mode, make_evaluator, make_periodic_mask, make_rows, sample_token_counts

REQUEST_COUNT = 1000
EMPTY_OUTPUT = {"output_defect": "empty", "similarity": 1}


def make_equal_rows(request_count=REQUEST_COUNT, id_prefix="q", **columns):
    return [make_rows(mode, request_count, id_prefix, **columns) for mode in ("base", "fast")]


@pytest.mark.parametrize(
    ("columns", "expected_status", "expected_cause"),
    [
        (EMPTY_OUTPUT, "unmeasured", "empty_outputs"),
        ({"output_tokens": 0, "similarity": 1}, "unmeasured", "empty_outputs"),
        ({"compared_tokens": 0, "disagreeing_tokens": 0}, "unmeasured", "empty_outputs"),
        (EMPTY_OUTPUT | {"finish_reason": "length"}, "unmeasured", "empty_at_max_tokens"),
        ({"score": 0}, "unmeasured", "scores_at_floor"),
        ({"score": make_periodic_mask(REQUEST_COUNT, 100)}, "unmeasured", "scores_at_floor"),
        ({"score": make_periodic_mask(REQUEST_COUNT, 4), "chance_score": 0.25}, "unmeasured", "scores_at_chance"),
        ({"score": 1, "prompt": np.arange(REQUEST_COUNT) % 10}, "unproven", "repeated_prompts"),
    ],
)
def test_uninformative_evidence_is_not_certified(columns, expected_status, expected_cause):
    evaluator = make_evaluator(*make_equal_rows(**columns))
    assert evaluate_mode(evaluator).quality == expected_status
    assert [gap.cause for gap in find_evidence_gaps(evaluator.matrix)] == [expected_cause]


def test_low_scores_above_chance_are_evidence():
    evaluator = make_evaluator(*make_equal_rows(score=make_periodic_mask(REQUEST_COUNT, 4)))
    assert evaluate_mode(evaluator).is_certified
    assert find_evidence_gaps(evaluator.matrix) == []


@pytest.mark.parametrize(("request_count", "expected_tasks"), [(100, [("hard",)]), (5, [])])
def test_task_is_at_floor_only_with_enough_requests(request_count, expected_tasks):
    hard_rows = make_equal_rows(request_count, "h", task="hard", score=0)
    evaluator = make_evaluator(*make_equal_rows(task="easy", score=1), *hard_rows)
    assert [gap.tasks for gap in find_evidence_gaps(evaluator.matrix)] == expected_tasks


@pytest.mark.parametrize(("disagreement", "expected_status"), [(0.005, "certified"), (0.5, "violated")])
def test_scores_at_floor_fall_back_to_output_comparison(disagreement, expected_status):
    base, fast = make_equal_rows(score=0)
    result = evaluate_mode(make_evaluator(base, fast.assign(**sample_token_counts(REQUEST_COUNT, disagreement))))
    assert (result.quality, result.deciding_limit) == (expected_status, "max_disagreement")


def test_empty_pairs_do_not_dilute_other_requests():
    base, fast = make_equal_rows(50, "a")
    evaluator = make_evaluator(base, fast.assign(similarity=0.1), *make_equal_rows(**EMPTY_OUTPUT))
    assert evaluate_mode(evaluator).quality == "violated"


def test_failed_baseline_does_not_make_worse_mode_look_better():
    is_rejected = make_periodic_mask(REQUEST_COUNT, 9)
    evaluator = make_evaluator(
        make_rows("base", REQUEST_COUNT, score=~is_rejected, status=np.where(is_rejected, "rejected", "ok")),
        make_rows("fast", REQUEST_COUNT, score=~make_periodic_mask(REQUEST_COUNT, 20)),
    )
    assert evaluate_mode(evaluator).quality == "violated"
    assert [gap.cause for gap in find_evidence_gaps(evaluator.matrix)] == ["failed_baseline"]


def test_baseline_that_always_fails_certifies_nothing():
    base, fast = make_equal_rows(score=1)
    assert evaluate_mode(make_evaluator(base.assign(status="error"), fast)).quality == "unmeasured"
