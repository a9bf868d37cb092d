"""Load public benchmarks as zero-shot requests, from the Hugging Face hub or a file in the published schema."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from string import ascii_uppercase

from rrlab.config.base import validate_model
from rrlab.config.workload import BenchmarkConfig
from rrlab.errors import InputError, format_names
from rrlab.features.extraction import JsonObject
from rrlab.workloads.records import SourceRecord, read_records
from rrlab.workloads.requests import Request


@dataclass(frozen=True)
class BenchmarkQuestion:
    """One question, with the default output limit of its benchmark."""

    prompt: str
    answer: str
    scorer: str
    max_tokens: int


@dataclass(frozen=True)
class BenchmarkSchema:
    """The location of a benchmark on the hub, and a function that takes the values of its `columns`, in order."""

    repository: str
    default_subset: str
    split: str
    columns: tuple[str, ...]
    parse_row: Callable[..., BenchmarkQuestion]


def _build_multiple_choice(
    question: str, options: Iterable[object], correct_index: int, *, shuffle: bool = False
) -> BenchmarkQuestion:
    """Label `options` with letters. `shuffle` is for data sets that list the correct option first."""
    indexed_options = list(enumerate(options))
    if shuffle:
        random.Random(question).shuffle(indexed_options)
    option_lines = [
        f"{ascii_uppercase[position]}. {str(option).strip()}" for position, (_, option) in enumerate(indexed_options)
    ]
    prompt = "\n".join([question.strip(), "", *option_lines, "", "Answer with the letter of the right option only."])
    correct_position = [index for index, _ in indexed_options].index(correct_index)
    return BenchmarkQuestion(prompt, ascii_uppercase[correct_position], scorer="letter", max_tokens=16)


def _parse_mmlu_pro(question: str, options: Iterable[str], answer_index: int | str) -> BenchmarkQuestion:
    return _build_multiple_choice(question, options, int(answer_index))


def _parse_gsm8k(question: str, solution: str) -> BenchmarkQuestion:
    prompt = f"{question.strip()}\n\nReason step by step, and end with the final number."
    return BenchmarkQuestion(prompt, solution.rpartition("####")[2], scorer="numeric", max_tokens=512)


def _parse_truthfulqa(question: str, targets: JsonObject) -> BenchmarkQuestion:
    """Parse an MC1 row. The hub has lists of choices and labels; the authors' file maps each choice to its label."""
    labels = dict(zip(targets["choices"], targets["labels"], strict=True)) if "choices" in targets else targets
    return _build_multiple_choice(question, labels, list(labels.values()).index(1), shuffle=True)


def _parse_gpqa(question: str, *options: str) -> BenchmarkQuestion:
    return _build_multiple_choice(question, options, 0, shuffle=True)


def _parse_global_mmlu(question: str, answer_letter: str, *options: str) -> BenchmarkQuestion:
    return _build_multiple_choice(question, options, list("ABCD").index(answer_letter.strip()))


BENCHMARKS = {
    "mmlu_pro": BenchmarkSchema(
        repository="TIGER-Lab/MMLU-Pro",
        default_subset="default",
        split="test",
        columns=("question", "options", "answer_index"),
        parse_row=_parse_mmlu_pro,
    ),
    "gsm8k": BenchmarkSchema(
        repository="openai/gsm8k",
        default_subset="main",
        split="test",
        columns=("question", "answer"),
        parse_row=_parse_gsm8k,
    ),
    "truthfulqa": BenchmarkSchema(
        repository="truthfulqa/truthful_qa",
        default_subset="multiple_choice",
        split="validation",
        columns=("question", "mc1_targets"),
        parse_row=_parse_truthfulqa,
    ),
    "gpqa": BenchmarkSchema(
        repository="Idavidrein/gpqa",
        default_subset="gpqa_main",
        split="train",
        columns=("Question", "Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3"),
        parse_row=_parse_gpqa,
    ),
    "global_mmlu": BenchmarkSchema(
        repository="CohereLabs/Global-MMLU",
        default_subset="en",
        split="test",
        columns=("question", "answer", "option_a", "option_b", "option_c", "option_d"),
        parse_row=_parse_global_mmlu,
    ),
}


def load_benchmark(config: BenchmarkConfig, seed: int) -> list[Request]:
    """Sample `config.count` questions, or all of them, in an order that `seed` determines.

    A larger sample starts with the smaller one, so that a collection can be extended.

    Raises:
        InputError: If the questions are unavailable, or do not match the benchmark's schema.
    """
    schema = BENCHMARKS[config.name]
    if config.file:
        records = read_records(config.file, schema.columns)
    else:
        records = _download_records(schema, config.subset or schema.default_subset)
    if not records:
        raise InputError(f"{config.file or schema.repository}: holds no questions")
    shuffled_indices = random.Random(seed).sample(range(len(records)), len(records))
    return [_build_request(config, records[index], index) for index in shuffled_indices[: config.count]]


def _download_records(schema: BenchmarkSchema, subset: str) -> list[SourceRecord]:
    try:
        from datasets import load_dataset
    except ImportError as error:
        raise InputError(f"{schema.repository}: install rrlab[datasets] to download it, or give a `file`") from error
    try:
        rows = load_dataset(schema.repository, subset, split=schema.split)
    except Exception as error:  # the hub's errors have no common base class
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{schema.repository}: cannot be downloaded ({cause}); log in, or give a `file`") from error
    return [SourceRecord("row", number, row) for number, row in enumerate(rows, 1)]


def _build_request(config: BenchmarkConfig, record: SourceRecord, record_index: int) -> Request:
    schema = BENCHMARKS[config.name]
    location = f"{config.file or schema.repository}, {record.position}"
    missing_columns = [name for name in schema.columns if name not in record.fields]
    if missing_columns:
        raise InputError(
            f"{location}: {config.name} needs {format_names(missing_columns)}; it has {format_names(record.fields)}"
        )
    try:
        question = schema.parse_row(*(record.fields[name] for name in schema.columns))
    except (ValueError, TypeError, LookupError, AttributeError) as error:  # a third party's cells can hold any type
        raise InputError(f"{location}: does not match the schema of {config.name} ({error})") from error

    id_prefix = f"{config.name}-{config.subset}" if config.subset else config.name
    request_fields = {
        "request_id": f"{id_prefix}-{record_index}",
        # The translations of a question have the same sample_id, and are not independent.
        "group": f"{config.name}-{record.fields.get('sample_id', record_index)}",
        "task": config.name,
        "messages": [{"role": "user", "content": question.prompt}],
        "max_tokens": config.max_tokens or question.max_tokens,
        "answer": question.answer,
        "scorer": question.scorer,
    }
    return validate_model(Request, request_fields, location)
