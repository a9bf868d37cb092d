"""Import the requests.jsonl that LLMServingSim's benchmark records from vLLM."""

from collections.abc import Sequence
from pathlib import Path

from rrlab.errors import InputError
from rrlab.features.extraction import JsonObject
from rrlab.importers.base import ImportedFile, ImportedRequest, TraceValues

PAIRING_HINT = "LLMServingSim's requests are identified by their ids and lengths, so run every mode on the same dataset"
END_TIMESTAMP_BY_COLUMN = {"queue_ms": "scheduled_ts", "ttft_ms": "first_token_ts", "latency_ms": "last_token_ts"}


class LlmServingSimImporter:
    """Measure durations from entry into the engine's queue, because `arrival_time` is on another clock."""

    tool_name = "LLMServingSim"
    file_description = "LLMServingSim's requests.jsonl"

    def can_read(self, first_record: JsonObject) -> bool:
        return "queued_ts" in first_record

    def read_file(self, records: list[JsonObject], path: Path, metrics: Sequence[str]) -> ImportedFile:
        if any(record["request_id"] is None for record in records):
            raise InputError(f"{path}: cannot be paired by request, since a request_id is null")
        return ImportedFile([_parse_request(record) for record in records], PAIRING_HINT)


def _parse_request(record: JsonObject) -> ImportedRequest:
    queued_s = record["queued_ts"]
    columns: TraceValues = {
        "status": "ok",
        "arrival_s": queued_s,
        "load": "recorded",
        "prompt_tokens": record["input_toks"],
        "output_tokens": record["output_toks"],
    }
    for column, timestamp_key in END_TIMESTAMP_BY_COLUMN.items():
        columns[column] = round(1000 * (record[timestamp_key] - queued_s), 3)
    return ImportedRequest(columns, label=str(record["request_id"]))
