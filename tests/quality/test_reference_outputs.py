"""The verdicts on real greedy outputs of Gemma 4 31B."""

from functools import cache

import pandas as pd
import pytest

from rrlab.quality.lossless import find_lossless_violations
from rrlab.workloads.defects import detect_output_defect
from rrlab.workloads.disagreement import compare_outputs
from rrlab.workloads.outputs import Output
from tests.quality.support import evaluate_mode, make_evaluator


@cache
def read_open_prompts(reference_directory):
    """Return the traces of the unscored prompts, with the columns that the collector would derive."""
    table = pd.read_json(reference_directory / "quality" / "gemma4-31b-outputs.jsonl", lines=True)
    table["output_tokens"] = table.output_tokens.astype(float)
    table = table[table.task == "agree"].set_index(["mode", "request_id"], drop=False)
    outputs = {row.Index: Output(row.output, row.output_tokens, row.finish_reason) for row in table.itertuples()}
    table["output_defect"] = [detect_output_defect(output) for output in outputs.values()]
    table[["compared_tokens", "disagreeing_tokens"]] = [
        (None, None) if mode == "bf16" else compare_outputs(output, outputs["bf16", request_id])
        for (mode, request_id), output in outputs.items()
    ]
    return table


@pytest.fixture
def evaluator(reference_directory):
    return make_evaluator(read_open_prompts(reference_directory), baseline="bf16")


def test_fp8_is_certified_on_open_prompts_alone(evaluator):
    result = evaluate_mode(evaluator, "fp8")
    assert result.is_certified
    assert result.disagreement == pytest.approx(0.015, abs=0.002)


def test_mxfp4_is_not_certified_without_scores(evaluator):
    result = evaluate_mode(evaluator, "mxfp4")
    assert not result.is_certified
    assert result.deciding_limit == "max_disagreement"


def test_repeat_of_baseline_counts_as_lossless(evaluator):
    assert find_lossless_violations(evaluator.matrix, ["bf16_repeat", "mxfp4"]) == ["mxfp4"]


@pytest.mark.parametrize(("mode", "kept_share"), [("fp8", 0.5), ("bf16_repeat", 0.6)])
def test_mode_that_stops_early_on_five_percent_of_prompts_is_not_certified(reference_directory, mode, kept_share):
    table = read_open_prompts(reference_directory).copy()
    shortened_rows = table.index[table["mode"] == mode][::20]
    table.loc[shortened_rows, "output_tokens"] *= kept_share
    table.loc[shortened_rows, "finish_reason"] = "stop"
    assert evaluate_mode(make_evaluator(table, baseline="bf16"), mode).failed_check == "too_short"
