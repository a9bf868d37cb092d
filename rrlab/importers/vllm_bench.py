"""Import the result of `vllm bench serve --save-result --save-detailed`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from rrlab.errors import InputError
from rrlab.features.extraction import JsonObject
from rrlab.importers.base import ImportedFile, ImportedRequest, TraceValues, build_load_columns

PAIRING_HINT = (
    "vllm bench serve stores no prompts, so its requests are identified by their order and lengths, and only in its "
    "own files; run every mode with the same dataset, --seed and --num-prompts"
)


class VllmBenchImporter:
    """Read benchmark runs. Each record is one run, with one array per measurement."""

    tool_name = "vllm bench serve"
    file_description = "the result of vllm bench serve --save-detailed"

    def can_read(self, first_record: JsonObject) -> bool:
        return "completed" in first_record and "num_prompts" in first_record

    def read_file(self, records: list[JsonObject], path: Path, metrics: Sequence[str]) -> ImportedFile:
        if not all("ttfts" in run for run in records):
            raise InputError(f"{path}: cannot be paired by request, since it has summaries only; add --save-detailed")
        return ImportedFile([request for run in records for request in parse_run(run)], PAIRING_HINT)


def parse_run(run: JsonObject) -> Iterator[ImportedRequest]:
    """Yield the requests of one run, in the order in which they were sent."""
    load_columns = _parse_load(run)
    request_count = len(run["input_lens"])
    for key in ("ttfts", "itls", "latencies", "start_times", "output_lens", "generated_texts", "errors"):
        if key in run and len(run[key]) != request_count:
            raise ValueError(f"`{key}` has {len(run[key])} entries, and `input_lens` has {request_count}")
    for index in range(request_count):
        yield ImportedRequest(
            _extract_measurements(run, index) | load_columns,
            label=f"{index + 1}-of-{request_count}",
            output=run["generated_texts"][index],
        )


def _parse_load(run: JsonObject) -> TraceValues:
    if run.get("ramp_up_strategy"):  # `request_rate` is then infinite, but is not used
        ramp_name = f"{run['ramp_up_strategy']}-ramp-{run['ramp_up_start_rps']:g}-to"
        return build_load_columns(run.get("max_concurrency"), run["ramp_up_end_rps"], ramp_name)
    if run["request_rate"] == "trace":  # SGLang replayed the timestamps of its dataset
        return {"load": "recorded"}
    rate = None if run["request_rate"] in ("inf", math.inf) else run["request_rate"]
    burstiness = run.get("burstiness", 1)
    arrival_pattern = "poisson" if burstiness == 1 else f"gamma{burstiness:g}"
    return build_load_columns(run.get("max_concurrency"), rate, arrival_pattern)


def _extract_measurements(run: JsonObject, index: int) -> TraceValues:
    """Return the columns of the request at `index`. vLLM writes 0 for a time that it did not measure."""
    ttft_s = run["ttfts"][index]
    latency_s = run["latencies"][index] if "latencies" in run else ttft_s + sum(run["itls"][index])
    columns: TraceValues = {"latency_ms": 1000 * latency_s or None}
    if "start_times" in run:
        columns["arrival_s"] = run["start_times"][index] or None
    # Both tools write an output length of 0 for every failure, even one whose error message is empty.
    if run["errors"][index] or not latency_s or not run["output_lens"][index]:
        # A failure's prompt length is omitted: it is the client's count, which excludes the chat template.
        return columns | {"status": "error"}
    return columns | {
        "status": "ok",
        "ttft_ms": 1000 * ttft_s or None,
        "prompt_tokens": run["input_lens"][index],
        "output_tokens": run["output_lens"][index],
    }
