"""Latency summaries of trace rows and of replayed requests. Times cover successful requests only."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

SUMMARY_COLUMNS = ["status", "admission", "latency_ms", "ttft_ms", "queue_ms", "reload_ms", "prefill_ms", "decode_ms"]


class TimedGeneration(Protocol):
    """The fields of a generation result that a summary reads."""

    status: str
    latency_ms: float
    ttft_ms: float | None
    output_tokens: int | None


@dataclass(frozen=True)
class RequestSummary:
    """Request counts by outcome, and times of the successful requests. The field names are stored keys.

    `failed` counts errors and timeouts; a rejection is not a failed generation. `deferred` and `fallback` count
    admission outcomes, whatever the status. A time without `p95` in its name is a mean. None means unmeasured.
    """

    requests: int
    ok: int
    failed: int
    rejected: int
    cancelled: int
    deferred: int
    fallback: int
    latency_ms: float | None
    p95_ms: float | None
    ttft_p95_ms: float | None
    queue_ms: float | None
    reload_ms: float | None
    prefill_ms: float | None
    decode_ms: float | None

    @property
    def error_rate(self) -> float:
        """Return the fraction of requests without a successful response, rejections included."""
        return 1 - self.ok / self.requests


@dataclass(frozen=True)
class GenerationSummary:
    """The client's view of a replay. The field names are stored keys; `latency_ms` is the mean."""

    failure_rate: float
    latency_ms: float | None
    p95_ms: float | None
    ttft_p95_ms: float | None
    tpot_p95_ms: float | None


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of `values`, ignoring None and NaN, or None if no value remains."""
    samples = np.array(list(values), dtype=float)
    if np.isnan(samples).all():
        return None
    return float(np.nanmean(samples))


def compute_p95(values: Iterable[float | None]) -> float | None:
    """Return the 95th percentile of `values`, ignoring None and NaN, or None if no value remains."""
    samples = np.array(list(values), dtype=float)
    if np.isnan(samples).all():
        return None
    return float(np.nanpercentile(samples, 95))


def summarize_requests(rows: pd.DataFrame) -> RequestSummary:
    """Summarize the trace table `rows`. A missing column is unmeasured, and a missing status counts as "ok"."""
    rows = rows.reindex(columns=SUMMARY_COLUMNS)
    status = rows.status.astype("str").fillna("ok")
    successes = rows[status == "ok"].drop(columns=["status", "admission"]).astype(float)
    return RequestSummary(
        requests=len(rows),
        ok=len(successes),
        failed=int(status.isin(["error", "timeout"]).sum()),
        rejected=int((status == "rejected").sum()),
        cancelled=int((status == "cancelled").sum()),
        deferred=int((rows.admission == "deferred").sum()),
        fallback=int((rows.admission == "fallback").sum()),
        latency_ms=compute_mean(successes.latency_ms),
        p95_ms=compute_p95(successes.latency_ms),
        ttft_p95_ms=compute_p95(successes.ttft_ms),
        queue_ms=compute_mean(successes.queue_ms),
        reload_ms=compute_mean(successes.reload_ms),
        prefill_ms=compute_mean(successes.prefill_ms),
        decode_ms=compute_mean(successes.decode_ms),
    )


def summarize_generations(results: Sequence[TimedGeneration]) -> GenerationSummary:
    """Summarize the `results` of a replay, which must not be empty."""
    successes = [result for result in results if result.status == "ok"]
    latencies_ms = [result.latency_ms for result in successes]
    return GenerationSummary(
        failure_rate=1 - len(successes) / len(results),
        latency_ms=compute_mean(latencies_ms),
        p95_ms=compute_p95(latencies_ms),
        ttft_p95_ms=compute_p95(result.ttft_ms for result in successes),
        tpot_p95_ms=compute_p95(_compute_tpot_ms(result) for result in successes),
    )


def _compute_tpot_ms(result: TimedGeneration) -> float | None:
    """Return the mean time per output token after the first, or None if `result` does not determine it."""
    token_count = result.output_tokens or 0
    if not result.ttft_ms or token_count <= 1:
        return None
    return (result.latency_ms - result.ttft_ms) / (token_count - 1)
