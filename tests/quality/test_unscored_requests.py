"""The limits on requests without a right answer: disagreement, degenerate output and similarity."""

import numpy as np
import pytest

from tests.quality.support import (
    choose_mode,
    evaluate_mode,
    make_evaluator,
    make_periodic_mask,
    make_rows,
    sample_token_counts,
)

REQUEST_COUNT = 600


def make_open_rows(disagreement=0.005, **fast_columns):
    """Make unscored rows of the baseline and of a mode with that true disagreement."""
    columns = {"task": "chat", "output_tokens": 100, "finish_reason": "stop"}
    counts = sample_token_counts(REQUEST_COUNT, disagreement)
    return make_rows("base", REQUEST_COUNT, **columns), make_rows(
        "fast", REQUEST_COUNT, **columns | counts | fast_columns
    )


def make_scored_rows(request_count):
    return [make_rows(mode, request_count, "s", task="math", score=1) for mode in ("base", "fast")]


@pytest.mark.parametrize(("disagreement", "expected_status"), [(0.01, "certified"), (0.035, "violated")])
def test_default_limit_is_two_percent(disagreement, expected_status):
    result = evaluate_mode(make_evaluator(*make_open_rows(disagreement)))
    assert (result.quality, result.deciding_limit) == (expected_status, "max_disagreement")
    assert result.disagreement == pytest.approx(disagreement, rel=0.15)
    assert result.disagreement_bound > disagreement
    assert result.disagreement_limit == 0.02


def test_certified_accuracy_raises_limit_to_five_percent():
    result = evaluate_mode(make_evaluator(*make_open_rows(0.035), *make_scored_rows(1000)))
    assert result.quality == "certified"
    assert result.disagreement_limit == 0.05


def test_mode_is_not_refuted_while_more_scores_could_raise_its_limit():
    result = evaluate_mode(make_evaluator(*make_open_rows(0.035), *make_scored_rows(50)))
    assert result.quality == "unproven"
    assert result.more_scored_requests > 0
    assert result.more_unscored_requests == 0


def test_unproven_accuracy_does_not_raise_limit_of_table():
    evaluator = make_evaluator(*make_open_rows(0.035), *make_scored_rows(50))
    assert not evaluator.is_certified(choose_mode(evaluator, request_mask=evaluator.matrix.features.task == "chat"))


def test_given_limit_is_not_raised_by_certified_accuracy():
    evaluator = make_evaluator(*make_open_rows(0.035), *make_scored_rows(1000), max_disagreement=0.02)
    assert evaluate_mode(evaluator).quality == "violated"


def test_subset_keeps_limits_of_whole_matrix():
    evaluator = make_evaluator(*make_open_rows(0.035), *make_scored_rows(1000))
    subset = evaluator.select_requests(make_periodic_mask(len(evaluator.matrix), 10))
    assert subset.disagreement_limits[1] == 0.05


@pytest.mark.parametrize(("disagreement", "expected_status"), [(0.01, "certified"), (0.03, "violated")])
def test_teacher_forced_counts_are_tested(disagreement, expected_status):
    disagreeing_tokens = np.random.default_rng(0).binomial(100, disagreement, REQUEST_COUNT)
    evaluator = make_evaluator(*make_open_rows(compared_tokens=100, disagreeing_tokens=disagreeing_tokens))
    assert evaluate_mode(evaluator).quality == expected_status


@pytest.mark.parametrize(
    "fast_columns", [sample_token_counts(REQUEST_COUNT, 0.1), {"similarity": 0.5}], ids=["disagreement", "similarity"]
)
def test_safe_modes_do_not_dilute_lossy_mode(fast_columns):
    evaluator = make_evaluator(make_rows("base", REQUEST_COUNT), make_rows("fast", REQUEST_COUNT, **fast_columns))
    choices = choose_mode(evaluator, request_mask=make_periodic_mask(REQUEST_COUNT, 10))
    assert evaluator.compute_verdict(choices).quality == "violated"


@pytest.mark.parametrize(("is_given", "expected_status"), [(False, "certified"), (True, "violated")])
def test_similarity_applies_beside_disagreement_only_if_given(is_given, expected_status):
    evaluator = make_evaluator(*make_open_rows(similarity=0.6), min_similarity_given=is_given)
    assert evaluate_mode(evaluator).quality == expected_status


@pytest.mark.parametrize(
    ("column", "usual_value", "degenerate_value", "expected_check"),
    [
        ("output_defect", None, "looping", "looping"),
        ("output_defect", None, "empty", "empty"),
        ("output_defect", None, "invalid_json", "invalid_json"),
        ("output_defect", None, "invalid_tool_call", "invalid_tool_call"),
        ("finish_reason", "stop", "length", "cut_off"),
        ("output_tokens", 100, 50, "too_short"),
        ("output_tokens", 100, 400, "too_long"),
        ("status", "ok", "error", "failed"),
    ],
)
def test_degenerate_output_on_three_percent_of_requests_is_not_certified(
    column, usual_value, degenerate_value, expected_check
):
    values = np.where(make_periodic_mask(REQUEST_COUNT, 33), degenerate_value, usual_value)
    result = evaluate_mode(make_evaluator(*make_open_rows(**{column: values})))
    assert not result.is_certified
    assert (result.deciding_limit, result.failed_check) == ("degenerate_output", expected_check)


def test_mode_that_always_stops_slightly_early_is_violated():
    assert evaluate_mode(make_evaluator(*make_open_rows(output_tokens=80))).quality == "violated"


def test_defects_as_frequent_as_in_baseline_are_certified():
    rng = np.random.default_rng(0)
    tables = make_open_rows()
    for table in tables:
        table["output_defect"] = np.where(rng.random(REQUEST_COUNT) < 0.2, "looping", None)
        table["output_tokens"] = rng.integers(20, 200, REQUEST_COUNT)
    assert evaluate_mode(make_evaluator(*tables)).is_certified


def test_rows_without_latency_are_evidence():
    tables = make_open_rows()
    for table in tables:
        table.loc[20:, "latency_ms"] = np.nan
    assert evaluate_mode(make_evaluator(*tables)).is_certified


def test_task_over_disagreement_limit_is_a_violation_of_that_mode():
    code_rows = [
        make_rows("base", 100, "c", task="code"),
        make_rows("fast", 100, "c", task="code", **sample_token_counts(100, 0.2)),
    ]
    evaluator = make_evaluator(*make_open_rows(), *code_rows)
    assert np.argwhere(evaluator.task_violation_mask).tolist() == [[evaluator.matrix.task_names.index("code"), 1]]


def test_labels_of_one_mode_leave_verdict_of_another_unchanged():
    base, fast = make_open_rows()
    other = fast.assign(mode="other")
    expected_result = evaluate_mode(make_evaluator(base, fast, other))
    labels = np.where(make_periodic_mask(REQUEST_COUNT, 3), 1, np.nan)
    assert evaluate_mode(make_evaluator(base.assign(score=labels), fast, other.assign(score=labels))) == expected_result


def select_first_requests(tables, request_count):
    return [table.head(request_count) for table in tables]


def test_few_equal_outputs_certify_nothing():
    tables = make_open_rows(compared_tokens=100, disagreeing_tokens=0)
    result = evaluate_mode(make_evaluator(*select_first_requests(tables, 20)))
    assert result.quality == "unproven"
    assert result.more_unscored_requests == 30


def test_defects_too_few_to_be_clear_withhold_certificate():
    defects = np.where(make_periodic_mask(REQUEST_COUNT, 20), "looping", None)
    tables = make_open_rows(compared_tokens=100, disagreeing_tokens=0, output_defect=defects)
    result = evaluate_mode(make_evaluator(*select_first_requests(tables, 60)))
    assert (result.quality, result.failed_check) == ("unproven", "looping")
    assert result.more_unscored_requests > 0


def test_equal_outputs_do_not_hide_unrelated_ones():
    is_unrelated = make_periodic_mask(REQUEST_COUNT, 10)
    tables = make_open_rows(compared_tokens=np.where(is_unrelated, 1, 100), disagreeing_tokens=is_unrelated.astype(int))
    result = evaluate_mode(make_evaluator(*tables))
    assert not result.is_certified
    assert result.failed_check == "early_divergence"
