"""Import the result of SGLang's `bench_serving --output-details`, which derives from vLLM's benchmark."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from rrlab.errors import InputError
from rrlab.features.extraction import JsonObject
from rrlab.importers.base import ImportedFile, ImportedRequest
from rrlab.importers.vllm_bench import parse_run

PAIRING_HINT = (
    "SGLang's bench_serving stores no prompts, so its requests are identified by their order and lengths, and only "
    "in its own files; run every mode with the same dataset, --seed and --num-prompts, and its own --output-file"
)
MAX_LATENCY_MISMATCH = 0.05


class SglangBenchImporter:
    """Read benchmark runs, one on each line. A latency is the sum of the first-token and inter-token times."""

    tool_name = "SGLang's bench_serving"
    file_description = "the result of SGLang's bench_serving --output-details"

    def can_read(self, first_record: JsonObject) -> bool:
        return "total_output_tokens_retokenized" in first_record

    def read_file(self, records: list[JsonObject], path: Path, metrics: Sequence[str]) -> ImportedFile:
        if not all("ttfts" in run for run in records):
            raise InputError(
                f"{path}: cannot be paired by request, since a run has summaries only; add --output-details"
            )
        requests = []
        notes = []
        run_counts: Counter[object] = Counter()
        for run in records:
            run_requests = _parse_requests(run)
            requests += run_requests
            notes += _check_mean_latency(run, run_requests)
            run_counts.update((request.label, request.columns["load"]) for request in run_requests[:1])
        repeat_count = max(run_counts.values(), default=0)
        if repeat_count > 1:
            notes.append(
                f"{repeat_count} runs have the same load, and count as repeats of this mode. SGLang appends to an "
                "existing file, so delete the lines of any other mode"
            )
        return ImportedFile(requests, PAIRING_HINT, notes=notes)


def _parse_requests(run: JsonObject) -> list[ImportedRequest]:
    requests = list(parse_run(run))
    is_streamed = any(run["itls"]) or max(run["output_lens"], default=0) <= 1
    if is_streamed:
        return requests
    # Under --disable-stream, `ttfts` holds the time to the whole response.
    return [replace(request, columns=request.columns | {"ttft_ms": None}) for request in requests]


def _check_mean_latency(run: JsonObject, requests: list[ImportedRequest]) -> list[str]:
    """Return a note if the latencies of `requests` do not average to the mean that `run` states."""
    stated_mean_ms = run.get("mean_e2e_latency_ms")
    latencies_ms = [request.columns["latency_ms"] for request in requests if request.columns["status"] == "ok"]
    if not stated_mean_ms or not latencies_ms:
        return []
    mean_ms = fmean(float(latency_ms or 0) for latency_ms in latencies_ms)
    if abs(mean_ms / stated_mean_ms - 1) <= MAX_LATENCY_MISMATCH:
        return []
    return [
        f"the time to the last chunk with text averages {mean_ms:,.0f} ms, and SGLang's mean_e2e_latency_ms is "
        f"{stated_mean_ms:,.0f}. latency_ms holds the former, since the file has no request's end time"
    ]
