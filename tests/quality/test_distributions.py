"""Shared evidence within a distribution, and the one verdict of each policy."""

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

REQUEST_COUNT = 1000
BASELINE_ROWS = make_rows("base", REQUEST_COUNT, score=1)


def make_member_rows(mode, request_count=REQUEST_COUNT, **columns):
    return make_rows(mode, request_count, distribution="q8", **columns)


@pytest.fixture(scope="module")
def shared_evaluator():
    return make_evaluator(BASELINE_ROWS, make_member_rows("fast", score=1), make_member_rows("fast+cache", 20, score=1))


def test_members_share_one_verdict(shared_evaluator):
    assert evaluate_mode(shared_evaluator, "fast+cache") == evaluate_mode(shared_evaluator, "fast")
    assert evaluate_mode(shared_evaluator).is_certified


def test_few_clean_requests_of_one_member_do_not_split_distribution():
    lossy_rows = make_member_rows("fast", score=1 - (np.arange(REQUEST_COUNT) >= 990))
    evaluator = make_evaluator(BASELINE_ROWS, lossy_rows, make_member_rows("fast+cache", 20, score=1))
    assert evaluator.split_modes == []
    assert evaluate_mode(evaluator, "fast+cache").tested_drop_pp == pytest.approx(1)


def test_member_with_lower_disagreement_is_not_split_off_for_early_divergence():
    def make_disagreeing_rows(mode, period):
        return make_member_rows(mode, 300, compared_tokens=2, disagreeing_tokens=1.0 * make_periodic_mask(300, period))

    evaluator = make_evaluator(
        make_rows("base", 300), make_disagreeing_rows("fast", 15), make_disagreeing_rows("b", 12)
    )
    assert evaluator.split_modes == []


def test_members_share_one_alpha(shared_evaluator):
    assert shared_evaluator.distribution_alpha + shared_evaluator.table_alpha == pytest.approx(0.05)


def test_members_on_same_requests_are_not_independent_evidence():
    members = [make_member_rows(f"fast{index}", score=1) for index in range(3)]
    expected_result = evaluate_mode(make_evaluator(BASELINE_ROWS, members[0]), "fast0")
    assert evaluate_mode(make_evaluator(BASELINE_ROWS, *members), "fast0") == expected_result


def test_policy_within_one_distribution_gets_its_single_test(shared_evaluator):
    choices = 1 + np.arange(REQUEST_COUNT) % 2
    test_mask = make_periodic_mask(REQUEST_COUNT, 10)
    assert shared_evaluator.compute_verdict(choices, test_mask) == evaluate_mode(shared_evaluator)


def test_other_policy_is_tested_on_test_requests_only(shared_evaluator):
    choices = choose_mode(shared_evaluator, request_mask=np.arange(REQUEST_COUNT) > 0)
    assert shared_evaluator.is_certified(choices)
    assert not shared_evaluator.is_certified(choices, make_periodic_mask(REQUEST_COUNT, 10))


@pytest.mark.parametrize(
    ("baseline_columns", "sound_columns", "broken_columns"),
    [
        ({"score": 1}, {"score": 1}, {"score": np.arange(40) % 2}),
        ({}, sample_token_counts(REQUEST_COUNT, 0.005), sample_token_counts(40, 0.1)),
        ({}, {"similarity": 0.95}, {"similarity": 0.3}),
        ({}, {"similarity": 0.95}, {"similarity": 0.95, "output_defect": "looping"}),
    ],
    ids=["score", "disagreement", "similarity", "looping"],
)
def test_member_that_contradicts_its_distribution_is_split_off(baseline_columns, sound_columns, broken_columns):
    evaluator = make_evaluator(
        make_rows("base", REQUEST_COUNT, **baseline_columns),
        make_member_rows("fast", **sound_columns),
        make_member_rows("fast+cache", **sound_columns),
        make_member_rows("broken", 40, **broken_columns),
    )
    assert evaluator.split_modes == ["broken"]
    assert evaluate_mode(evaluator, "broken").quality == "violated"
    assert evaluate_mode(evaluator).is_certified


def test_failures_count_against_their_own_mode_only():
    status = np.where(make_periodic_mask(REQUEST_COUNT, 10), "error", "ok")
    evaluator = make_evaluator(
        BASELINE_ROWS, make_member_rows("fast", score=1), make_member_rows("flaky", score=1, status=status)
    )
    assert evaluate_mode(evaluator, "flaky").quality == "violated"
    assert evaluate_mode(evaluator).is_certified


def test_only_the_worse_of_two_members_is_reported_as_split():
    broken_rows = make_member_rows("broken", 40, score=np.arange(40) % 2)
    assert make_evaluator(BASELINE_ROWS, make_member_rows("fast", score=1), broken_rows).split_modes == ["broken"]


def test_distribution_does_not_certify_member_whose_own_scores_are_over_budget():
    baseline_rows = make_rows("base", 5000, score=1, group=np.arange(5000) // 2)
    harmed_rows = make_member_rows("harmed", 50, score=(np.arange(50) >= 7).astype(int))
    evaluator = make_evaluator(baseline_rows, make_member_rows("fast", 5000, score=1), harmed_rows)
    assert not evaluate_mode(evaluator, "harmed").is_certified
    assert evaluate_mode(evaluator).is_certified


def test_untimed_requests_do_not_hide_loss_on_timed_ones():
    is_timed = np.arange(5000) < 300
    latency_ms = np.where(is_timed, 100.0, np.nan)
    is_wrong = is_timed & make_periodic_mask(5000, 12)
    evaluator = make_evaluator(
        make_rows("base", 5000, score=1, latency_ms=latency_ms),
        make_rows("fast", 5000, score=1 - is_wrong, latency_ms=latency_ms),
    )
    result = evaluate_mode(evaluator)
    assert not result.is_certified
    assert result.failed_check == "timed_requests"


def test_timing_some_requests_under_more_loads_does_not_change_the_bound():
    scores = 1.0 - make_periodic_mask(3000, 200)
    tables = [make_rows("base", 3000, score=1.0, concurrency=1), make_rows("fast", 3000, score=scores, concurrency=1)]
    loaded_tables = [table[:200].assign(concurrency=count) for table in tables for count in (4, 16, 64)]
    expected = evaluate_mode(make_evaluator(*tables))
    result = evaluate_mode(make_evaluator(*tables, *loaded_tables))
    assert result.is_certified
    assert result.drop_bound_pp == pytest.approx(expected.drop_bound_pp, abs=0.001)
