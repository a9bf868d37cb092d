import pandas as pd
import pytest

from rrlab.engines.client import GenerationResult
from rrlab.stats.latency import summarize_generations, summarize_requests


def test_request_summary_separates_failures_from_rejections():
    statuses = ["ok", None, "error", "timeout", "rejected", "cancelled"]
    summary = summarize_requests(pd.DataFrame({"status": statuses, "latency_ms": 1.0}))
    assert [summary.ok, summary.failed, summary.rejected, summary.cancelled] == [2, 2, 1, 1]
    assert summary.error_rate == pytest.approx(4 / 6)


def test_request_summary_times_only_successes():
    summary = summarize_requests(pd.DataFrame({"status": ["ok", "ok", "error"], "latency_ms": [100, 200, 9000]}))
    assert summary.latency_ms == 150
    assert summary.p95_ms == pytest.approx(195)
    assert summary.ttft_p95_ms is None


def test_generation_summary_computes_tpot_from_multi_token_successes():
    summary = summarize_generations(
        [
            GenerationResult(latency_ms=110, ttft_ms=10, output_tokens=11),
            GenerationResult(latency_ms=10, ttft_ms=10, output_tokens=1),
            GenerationResult("error", latency_ms=9000, ttft_ms=10, output_tokens=2),
        ]
    )
    assert summary.tpot_p95_ms == 10
    assert summary.latency_ms == 60
    assert summary.failure_rate == pytest.approx(1 / 3)


def test_generation_summary_has_no_times_without_success():
    summary = summarize_generations([GenerationResult("timeout", latency_ms=5)])
    assert summary.latency_ms is None
    assert summary.p95_ms is None
