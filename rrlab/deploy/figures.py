"""The figures of a deployment under one load, from measurements or from a simulation."""

from dataclasses import dataclass

from rrlab.evaluate.metrics import PolicyMetrics
from rrlab.learn.objective import Objective


@dataclass(frozen=True)
class LoadFigures:
    """Mean and 95th-percentile times, and the mean energy of a request. None means unknown."""

    latency_ms: float | None = None
    p95_ms: float | None = None
    ttft_p95_ms: float | None = None
    tpot_p95_ms: float | None = None
    energy_j: float | None = None
    simulated: bool = False

    @classmethod
    def from_metrics(cls, metrics: PolicyMetrics) -> LoadFigures:
        return cls(metrics.latency_ms, metrics.p95_ms, metrics.ttft_p95_ms, metrics.tpot_p95_ms, metrics.energy_j)

    def get_p95_ms(self, column: str) -> float | None:
        """Return the 95th percentile of `column`, which is a key of `Objective.limits_ms`."""
        return {"latency_ms": self.p95_ms, "ttft_ms": self.ttft_p95_ms, "tpot_ms": self.tpot_p95_ms}[column]

    def meets_limits(self, objective: Objective) -> bool:
        """Return whether every limit of `objective` is met. An unknown time misses its limit."""
        times_ms = [(self.get_p95_ms(column), limit_ms) for column, limit_ms in objective.limits_ms.items()]
        return all(time_ms is not None and time_ms <= limit_ms for time_ms, limit_ms in times_ms)

    def compute_speedup(self, reference: LoadFigures) -> float | None:
        """Return the mean latency of `reference` over this one."""
        return reference.latency_ms / self.latency_ms if reference.latency_ms and self.latency_ms else None

    def compute_gain(self, reference: LoadFigures, objective: Objective) -> float:
        """Return the cost of `reference` over this one under `objective`, or 0 if either is unknown."""
        terms = [
            (1 - objective.energy_weight, self.latency_ms, reference.latency_ms),
            (objective.energy_weight, self.energy_j, reference.energy_j),
        ]
        relative_cost = 0.0
        for weight, value, reference_value in terms:
            if not weight:
                continue
            if not value or not reference_value:
                return 0
            relative_cost += weight * value / reference_value
        return 1 / relative_cost
