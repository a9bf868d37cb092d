"""The kinds of request that a mode fails, as opposed to transient failures."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.quality.support import choose_mode, evaluate_mode, make_evaluator, make_rows

REQUEST_COUNT = 1000
PROMPT_TOKENS = np.arange(REQUEST_COUNT) * 3
IS_LONG = PROMPT_TOKENS > 2400


def make_failing_evaluator(fast_score=1, **failed_masks):
    """Make the evaluator of two modes. Each keyword names a mode, and gives the mask of the requests that it fails."""
    tables = []
    for mode, score in (("base", 1), ("fast", fast_score)):
        status = np.where(failed_masks.get(mode, np.zeros(REQUEST_COUNT, bool)), "error", "ok")
        tables.append(make_rows(mode, REQUEST_COUNT, prompt_tokens=PROMPT_TOKENS, score=score, status=status))
    return make_evaluator(*tables)


@pytest.mark.parametrize("mode", ["base", "fast"])
def test_mode_is_failing_on_the_kind_that_it_fails(mode):
    evaluator = make_failing_evaluator(**{mode: IS_LONG})
    assert_array_equal(evaluator.failing_mask, np.outer(IS_LONG, np.array(evaluator.matrix.modes) == mode))


def test_transient_failures_are_no_kind():
    is_rejected = np.random.default_rng(0).random(REQUEST_COUNT) < 0.1
    assert not make_failing_evaluator(base=is_rejected).failing_mask.any()


def test_kind_that_every_mode_fails_has_no_failing_mode():
    assert not make_failing_evaluator(base=IS_LONG, fast=IS_LONG).failing_mask.any()


@pytest.mark.parametrize(("fast_score", "expected_status"), [(1, "certified"), (0, "unmeasured")])
def test_only_sound_lossy_mode_may_serve_kind_that_baseline_fails(fast_score, expected_status):
    evaluator = make_failing_evaluator(fast_score, base=IS_LONG)
    assert evaluator.compute_verdict(choose_mode(evaluator, request_mask=IS_LONG)).quality == expected_status


def test_kind_that_baseline_fails_does_not_block_single_mode():
    assert evaluate_mode(make_failing_evaluator(base=IS_LONG)).is_certified
