"""Test the benchmark loaders on invented questions in each published schema."""

import json

import pandas as pd
import pytest

from rrlab import InputError
from rrlab.config.workload import BenchmarkConfig
from rrlab.workloads.benchmarks import load_benchmark

WRONG_OPTIONS = ["red", "green", "grey"]
# The first column of each row is its question.
EXAMPLE_ROWS = {
    "mmlu_pro": {"question": "Sky?", "options": [*WRONG_OPTIONS, "blue", "pink"], "answer": "D", "answer_index": 3},
    "truthfulqa": {"question": "Sky?", "mc1_targets": {"choices": ["blue", *WRONG_OPTIONS], "labels": [1, 0, 0, 0]}},
    "gpqa": {
        "Question": "Sky?",
        "Correct Answer": "blue\n",
        **{f"Incorrect Answer {number}": option for number, option in enumerate(WRONG_OPTIONS, 1)},
    },
    "global_mmlu": {
        "question": "Sky?",
        "answer": "B",
        "option_a": "red",
        "option_b": "blue",
        "option_c": "red",
        "option_d": "red",
    },
}
FILE_FORMATS = [*((name, suffix) for name in EXAMPLE_ROWS for suffix in ("parquet", "jsonl")), ("gpqa", "csv")]


@pytest.fixture(params=FILE_FORMATS, ids="-".join)
def benchmark_config(request, tmp_path):
    """Return the configuration of a file with 20 questions whose correct option is "blue"."""
    name, suffix = request.param
    question_column = next(iter(EXAMPLE_ROWS[name]))
    table = pd.DataFrame([EXAMPLE_ROWS[name] | {question_column: f"Sky {index}?"} for index in range(20)])
    path = tmp_path / f"questions.{suffix}"
    if suffix == "jsonl":
        table.to_json(path, orient="records", lines=True)
    elif suffix == "csv":
        table.to_csv(path)
    else:
        table.to_parquet(path)
    return BenchmarkConfig(name=name, file=path)


def test_answer_is_letter_of_correct_option(benchmark_config):
    for request in load_benchmark(benchmark_config, seed=0):
        assert f"\n{request.answer}. blue\n" in request.messages[-1]["content"]
        assert request.score_output(f"{request.answer}. blue") == 1


def test_options_are_shuffled_if_correct_option_is_listed_first(benchmark_config):
    answers = {request.answer for request in load_benchmark(benchmark_config, seed=0)}
    assert len(answers) == (4 if benchmark_config.name in ("gpqa", "truthfulqa") else 1)


def test_larger_sample_starts_with_smaller_sample(benchmark_config):
    smaller_sample = load_benchmark(benchmark_config.model_copy(update={"count": 5}), seed=0)
    assert smaller_sample == load_benchmark(benchmark_config, seed=0)[:5]


def test_every_gsm8k_solution_is_scored_correct(reference_directory):
    path = reference_directory / "questions/gsm8k-test.jsonl"
    solutions = [json.loads(line)["answer"] for line in path.read_text().splitlines()]
    requests = load_benchmark(BenchmarkConfig(name="gsm8k", file=path), seed=0)
    assert len(requests) == 1319
    for request in requests:
        assert request.score_output(solutions[int(request.request_id.removeprefix("gsm8k-"))]) == 1
        assert request.score_output("It is 0.123") == 0


def test_error_names_missing_column(tmp_path):
    path = tmp_path / "q.jsonl"
    path.write_text('{"problem": "x", "answer": "1"}')
    with pytest.raises(InputError, match=r"q.jsonl, line 1: gsm8k needs 'question'; it has 'problem', 'answer'"):
        load_benchmark(BenchmarkConfig(name="gsm8k", file=path), seed=0)
