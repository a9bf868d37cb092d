"""Test the comparison of two greedy outputs."""

import json

import pytest

from rrlab.workloads.disagreement import compare_outputs
from rrlab.workloads.outputs import Output
from rrlab.workloads.similarity import compute_similarity


@pytest.mark.parametrize("tokenize", [None, str.split], ids=["characters", "tokenizer"])
@pytest.mark.parametrize(
    ("output", "baseline_output", "expected_counts"),
    [
        (Output("aa bb cc ", 3), Output("aa bb cc ", 3), (3, 0)),
        (Output("aa bx cc ", 3), Output("aa bb cc ", 3), (2, 1)),
        (Output("!!!!", 4), Output("aa bb cc ", 3), (1, 1)),
        (Output("aa bb ", 2, "stop"), Output("aa bb cc ", 3, "length"), (3, 1)),
        (Output("aa bb cc ", 3, "stop"), Output("aa bb ", 2, "stop"), (3, 1)),
        (Output("aa bb ", 3, "length"), Output("aa bb cc ", 3, "length"), (2, 0)),
        (Output(""), Output("aa bb cc ", 3), (1, 1)),
        (Output(" ", 9, "length", reasoning="aa"), Output("", 9, "length", reasoning="aa"), (0, 0)),
        (Output("cc ", 3, reasoning="aa bx "), Output("cc ", 3, reasoning="aa bb "), (2, 1)),
    ],
    ids=["equal", "second", "first", "stops", "continues", "both-cut", "one-empty", "both-empty", "reasoning"],
)
def test_tokens_are_counted_to_first_difference(output, baseline_output, expected_counts, tokenize):
    assert compare_outputs(output, baseline_output, tokenize) == expected_counts


def test_tokenizer_count_includes_end_of_sequence():
    output = Output("aa bb", 3, "stop")
    assert compare_outputs(output, output, str.split) == (3, 0)


def test_unrecorded_reasoning_is_not_counted():
    assert compare_outputs(Output("7", 500), Output("7", 500)) == (1, 0)


def test_empty_outputs_have_no_similarity():
    assert compute_similarity("", "\n") is None


@pytest.mark.parametrize(("mode", "expected_share"), [("bf16_repeat", 0.002), ("fp8", 0.015), ("mxfp4", 0.033)])
def test_disagreement_of_gemma_outputs(reference_directory, mode, expected_share):
    lines = (reference_directory / "quality/gemma4-31b-outputs.jsonl").read_text().splitlines()
    outputs = {
        (row["request_id"], row["mode"]): Output(row["output"], row["output_tokens"], row["finish_reason"])
        for row in map(json.loads, lines)
        if row["task"] == "agree"
    }
    counts = [compare_outputs(outputs[key], outputs[key[0], "bf16"]) for key in outputs if key[1] == mode]
    compared_tokens, disagreeing_tokens = map(sum, zip(*counts, strict=True))
    assert disagreeing_tokens / compared_tokens == pytest.approx(expected_share, abs=0.0005)
