import asyncio

import pytest

from rrlab.deploy.rate_search import LatencyLimits, bracket_highest_rate
from rrlab.stats.latency import GenerationSummary


@pytest.mark.parametrize(
    ("capacity", "expected_bracket"),
    [(5, (4.76, 5.19)), (0.3, (0.297, 0.324)), (0.1, (None, 0.25)), (999, (64, None))],
)
def test_search_brackets_the_highest_rate(capacity, expected_bracket):
    async def meets_limits(rate):
        return rate <= capacity

    assert asyncio.run(bracket_highest_rate(meets_limits, initial_rate=1)) == expected_bracket


@pytest.mark.parametrize(
    ("failure_rate", "ttft_p95_ms", "expected"), [(0, 50, True), (0, 51, False), (0, None, False), (0.02, 50, False)]
)
def test_limits_need_a_measured_time_and_few_failures(failure_rate, ttft_p95_ms, expected):
    summary = GenerationSummary(failure_rate, latency_ms=100, p95_ms=100, ttft_p95_ms=ttft_p95_ms, tpot_p95_ms=None)
    assert LatencyLimits(ttft_p95_ms=50, tpot_p95_ms=None).is_met_by(summary) is expected
