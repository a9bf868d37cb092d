"""Import GuideLLM's benchmarks.json."""

import ast
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from rrlab.errors import InputError
from rrlab.features.extraction import JsonObject, get_max_tokens, get_prompt
from rrlab.importers.base import ImportedFile, ImportedRequest, TraceValues, build_load_columns

PAIRING_HINT = "GuideLLM's requests are identified by their prompts, so run every mode on the same data and seed"
SAMPLING_HINT = "run GuideLLM without sampling, so that it keeps every request"
STATUS_BY_REQUEST_LIST = {"successful": "ok", "errored": "error"}


class GuidellmImporter:
    """Read the completed requests of every benchmark in a GuideLLM report."""

    tool_name = "GuideLLM"
    file_description = "GuideLLM's benchmarks.json"

    def can_read(self, first_record: JsonObject) -> bool:
        return "benchmarks" in first_record

    def read_file(self, records: list[JsonObject], path: Path, metrics: Sequence[str]) -> ImportedFile:
        benchmarks = [benchmark for record in records for benchmark in record["benchmarks"]]
        all_requests = [request for benchmark in benchmarks for request in _parse_benchmark(benchmark)]
        requests = [request for request in all_requests if request.prompt]
        if not requests:
            if all_requests:
                reason = "its requests have no prompts"
            else:
                reason = "it has summaries only, and its request lists are empty"
            raise InputError(f"{path}: cannot be paired by request, since {reason}; {SAMPLING_HINT}")

        notes = []
        dropped_count = len(all_requests) - len(requests)
        if dropped_count:
            notes.append(f"{dropped_count:,} requests have no stored prompt, and are left out; {SAMPLING_HINT}")
        incomplete_count = sum(len(benchmark["requests"]["incomplete"]) for benchmark in benchmarks)
        if incomplete_count:
            notes.append(f"{incomplete_count:,} requests were incomplete at the end of the run, and are left out")
        return ImportedFile(requests, PAIRING_HINT, notes=notes)


def _parse_benchmark(benchmark: JsonObject) -> Iterator[ImportedRequest]:
    for list_name, status in STATUS_BY_REQUEST_LIST.items():
        for request in benchmark["requests"][list_name]:
            yield _parse_request(request, status, benchmark["config"]["strategy"])


def _parse_request(request: JsonObject, status: str, strategy: JsonObject) -> ImportedRequest:
    body = _parse_request_body(request.get("request_args") or "{}")
    timings = request["info"]["timings"]
    start_s = timings.get("request_start")
    end_s = timings.get("last_token_iteration") or timings.get("request_end")
    columns: TraceValues = {
        "status": status,
        "arrival_s": start_s,
        "latency_ms": 1000 * (end_s - start_s) if start_s and end_s else None,
        "max_tokens": get_max_tokens(body),
    }
    if status == "ok":
        columns["ttft_ms"] = request.get("time_to_first_token_ms")
        columns["prompt_tokens"] = request.get("prompt_tokens")
        columns["output_tokens"] = request.get("output_tokens")
    return ImportedRequest(
        columns | _parse_strategy(strategy), get_prompt(body), output=request.get("output"), body=body
    )


def _parse_request_body(request_args: str) -> JsonObject:
    # GuideLLM 0.6 writes the arguments as a Python literal, and later releases write JSON.
    arguments = ast.literal_eval(request_args) if request_args.startswith("{'") else json.loads(request_args)
    return arguments.get("body") or {}


def _parse_strategy(strategy: JsonObject) -> TraceValues:
    strategy_type = strategy["type_"]
    if strategy_type in ("synchronous", "concurrent"):
        return build_load_columns(concurrency=strategy.get("streams", 1), rate=None)
    if "rate" in strategy:
        return build_load_columns(concurrency=None, rate=strategy["rate"], arrival_pattern=strategy_type)
    return {"load": strategy_type}
