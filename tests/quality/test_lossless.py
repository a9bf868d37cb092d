"""The check of a `lossless` claim against the outputs."""

from pathlib import Path

import numpy as np
import pytest

from rrlab import read_traces
from rrlab.quality.lossless import check_lossless_claims
from rrlab.traces.matrix_builder import build_matrix
from tests.quality.support import make_matrix, make_periodic_mask, make_rows, sample_token_counts

REQUEST_COUNT = 200
DATA_DIRECTORY = Path(__file__).parents[2] / "data"


def find_violated_limits(mode_columns, repeat_columns=None, **shared_columns):
    tables = [
        make_rows("base", REQUEST_COUNT, **shared_columns),
        make_rows("spec", REQUEST_COUNT, **shared_columns | mode_columns),
    ]
    if repeat_columns:
        tables.append(make_rows("base", REQUEST_COUNT, repeat=1, **repeat_columns))
    return [violation.limit for violation in check_lossless_claims(make_matrix(*tables), ["spec"])]


@pytest.mark.parametrize(
    ("mode_columns", "expected_limits"),
    [
        ({"similarity": 0.02}, ["min_similarity"]),
        ({"similarity": 0.7}, []),
        (sample_token_counts(REQUEST_COUNT, 0.1), ["max_disagreement"]),
        (sample_token_counts(REQUEST_COUNT, 0.01) | {"similarity": 0.3}, []),
        ({"output_defect": np.where(make_periodic_mask(REQUEST_COUNT, 8), "looping", None)}, ["degenerate_output"]),
    ],
)
def test_claim_is_checked_against_outputs(mode_columns, expected_limits):
    assert find_violated_limits(mode_columns) == expected_limits


@pytest.mark.parametrize("columns", [{"similarity": 0.26}, sample_token_counts(REQUEST_COUNT, 0.3)])
def test_mode_as_different_as_baseline_repeat_keeps_claim(columns):
    assert find_violated_limits(columns, repeat_columns=columns) == []


def test_random_failures_contradict_claim():
    status = np.where(make_periodic_mask(REQUEST_COUNT, 3), "error", "ok")
    assert find_violated_limits({"status": status, "similarity": 1}, score=1) == ["degenerate_output"]


def test_failures_that_routing_can_avoid_do_not_contradict_claim():
    prompt_tokens = np.arange(REQUEST_COUNT)
    status = np.where(prompt_tokens > REQUEST_COUNT * 0.7, "error", "ok")
    assert find_violated_limits({"status": status, "similarity": 1}, score=1, prompt_tokens=prompt_tokens) == []


def assert_claims_hold(path, baseline, lossy_substrings):
    matrix = build_matrix(read_traces(path), baseline)
    modes = [mode for mode in matrix.modes if mode != baseline and not any(part in mode for part in lossy_substrings)]
    assert modes
    assert check_lossless_claims(matrix, modes) == []


@pytest.mark.parametrize(("name", "baseline"), [("smollm2-llamacpp.csv", "f16"), ("smollm2-vllm.csv", "plain")])
def test_lossless_modes_of_bundled_traces_keep_claim(name, baseline):
    assert_claims_hold(DATA_DIRECTORY / name, baseline, ["q8", "q4"])


@pytest.mark.parametrize(("name", "baseline"), [("l20-speculation.csv", "nospec"), ("l4-speculation-fp8.csv", "bf16")])
def test_lossless_modes_of_reference_traces_keep_claim(reference_directory, name, baseline):
    assert_claims_hold(reference_directory / "traces" / name, baseline, ["fp8"])
