"""Import the scores that lm-evaluation-harness writes with --log_samples."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rrlab.errors import InputError, format_names
from rrlab.features.extraction import JsonObject
from rrlab.importers.base import ImportedFile, ImportedRequest, TraceValues
from rrlab.storage.readers import strip_compression_suffix

PAIRING_HINT = (
    "lm-evaluation-harness's samples are identified by their prompts, so use the same task, shots and template"
)
DOCUMENT_HASH_LENGTH = 16
_FILE_STEM_PATTERN = re.compile(r"^samples_(?P<task>.+)_\d{4}-\d\d-\d\dT.*")


class _FilteredMetric(NamedTuple):
    name: str
    filter_name: str

    @property
    def qualified_name(self) -> str:
        return f"{self.name},{self.filter_name}"


class LmEvalImporter:
    """Read one metric from a samples file, which has one line for each combination of document and filter."""

    tool_name = "lm-evaluation-harness"
    file_description = "lm-evaluation-harness's samples_*.jsonl"

    def can_read(self, first_record: JsonObject) -> bool:
        return "doc_id" in first_record

    def read_file(self, records: list[JsonObject], path: Path, metrics: Sequence[str]) -> ImportedFile:
        metric = _select_metric(records, path, metrics)
        task = _FILE_STEM_PATTERN.sub(r"\g<task>", strip_compression_suffix(path).stem)
        requests = [
            _parse_sample(record, task, metric.name) for record in records if record["filter"] == metric.filter_name
        ]
        return ImportedFile(requests, PAIRING_HINT, has_timings=False, notes=[f"the score is {metric.qualified_name}"])


def _select_metric(records: list[JsonObject], path: Path, requested_names: Sequence[str]) -> _FilteredMetric:
    """Return the score that the first unambiguous entry of `requested_names` selects, or the file's only score."""
    all_metrics = dict.fromkeys(
        _FilteredMetric(name, record["filter"]) for record in records for name in record["metrics"]
    )
    score_metrics = [metric for metric in all_metrics if _is_score(metric, records)]
    if not score_metrics:
        metric_names = format_names(metric.name for metric in all_metrics)
        raise InputError(f"{path}: none of its metrics {metric_names} is a score from 0 to 1")
    for requested_name in requested_names:
        matches = [metric for metric in score_metrics if requested_name in (metric.name, metric.qualified_name)]
        if len(matches) == 1:
            return matches[0]
    if len(score_metrics) > 1 or requested_names:
        qualified_names = format_names(metric.qualified_name for metric in score_metrics)
        raise InputError(f"{path}: choose its score with --metric from {qualified_names}")
    return score_metrics[0]


def _is_score(metric: _FilteredMetric, records: list[JsonObject]) -> bool:
    values = (record[metric.name] for record in records if record["filter"] == metric.filter_name)
    return all(isinstance(value, int | float) and 0 <= value <= 1 for value in values)


def _parse_sample(record: JsonObject, task: str, metric_name: str) -> ImportedRequest:
    arguments = record["arguments"]["gen_args_0"]
    prompt = arguments["arg_0"]
    if isinstance(prompt, list):  # a chat for an API model is stored as a JSON string in a one-element list
        prompt = json.loads(prompt[0])
    generation_settings = arguments["arg_1"]
    max_tokens = generation_settings.get("max_gen_toks") if isinstance(generation_settings, dict) else None
    columns: TraceValues = {"task": task, "score": float(record[metric_name]), "max_tokens": max_tokens}
    label = record["doc_hash"][:DOCUMENT_HASH_LENGTH]
    if isinstance(generation_settings, dict):
        return ImportedRequest(columns, prompt, label, _get_generated_text(record), generation_settings)
    # A multiple-choice task has one log-likelihood request for each option.
    choice_count = len(record["arguments"])
    if choice_count > 1:
        columns["chance_score"] = 1 / choice_count
    return ImportedRequest(columns, prompt, label)


def _get_generated_text(record: JsonObject) -> str | None:
    match record.get("resps"):
        case [[str(text), *_], *_]:
            return text
    return None
