"""Find the highest arrival rate at which a deployment meets its latency limits."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from typing import NamedTuple

from rrlab.stats.latency import GenerationSummary

MAX_DOUBLINGS = 6
MAX_HALVINGS = 2
BISECTION_COUNT = 3
MAX_FAILURE_RATE = 0.01


@dataclass(frozen=True)
class LatencyLimits:
    """Upper limits on the p95 times of a replay. None is no limit. The field names are stored keys."""

    ttft_p95_ms: float | None
    tpot_p95_ms: float | None

    @property
    def has_limit(self) -> bool:
        return bool(self.ttft_p95_ms or self.tpot_p95_ms)

    def is_met_by(self, summary: GenerationSummary) -> bool:
        """Return whether `summary` is within each limit and MAX_FAILURE_RATE. An unmeasured time misses its limit."""
        checks = [(summary.ttft_p95_ms, self.ttft_p95_ms), (summary.tpot_p95_ms, self.tpot_p95_ms)]
        for time_ms, limit_ms in checks:
            if limit_ms and (time_ms is None or time_ms > limit_ms):
                return False
        return summary.failure_rate <= MAX_FAILURE_RATE


@dataclass(frozen=True)
class RateTrial:
    """One replay at `rate` requests a second."""

    rate: float
    meets_limits: bool
    summary: GenerationSummary

    def to_dict(self) -> dict[str, object]:
        return {"rate": self.rate, "meets_limits": self.meets_limits, **asdict(self.summary)}


class RateBracket(NamedTuple):
    """The highest rate tried that met the limits, and the lowest that missed them. None means that no trial did."""

    passing_rate: float | None
    failing_rate: float | None


@dataclass(frozen=True)
class RateSearchResult:
    bracket: RateBracket
    trials: list[RateTrial]

    def to_dict(self) -> dict[str, object]:
        return {
            "highest_rate": self.bracket.passing_rate,
            "higher_failed": self.bracket.failing_rate is not None,
            "trials": [trial.to_dict() for trial in self.trials],
        }


async def bracket_highest_rate(meets_limits: Callable[[float], Awaitable[bool]], initial_rate: float) -> RateBracket:
    """Double or halve `initial_rate` until the result of `meets_limits(rate)` changes, then bisect geometrically."""

    async def try_rate(bracket: RateBracket, rate: float) -> RateBracket:
        if await meets_limits(rate):
            return bracket._replace(passing_rate=rate)
        return bracket._replace(failing_rate=rate)

    bracket = await try_rate(RateBracket(None, None), initial_rate)
    factor = 2 if bracket.passing_rate else 0.5
    rate = initial_rate
    for _ in range(MAX_DOUBLINGS if bracket.passing_rate else MAX_HALVINGS):
        rate *= factor
        bracket = await try_rate(bracket, rate)
        if bracket.passing_rate and bracket.failing_rate:
            break
    for _ in range(BISECTION_COUNT):
        if bracket.passing_rate and bracket.failing_rate:
            geometric_mean = (bracket.passing_rate * bracket.failing_rate) ** 0.5
            bracket = await try_rate(bracket, float(f"{geometric_mean:.3g}"))
    return bracket
