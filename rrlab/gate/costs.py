"""The cost of serving one hour of traffic with a candidate."""

import math

from rrlab.config.gate import GateCandidate, GateConfig
from rrlab.gate.records import CandidateCosts, CandidateMeasurements

SECONDS_PER_HOUR = 3600


def compute_costs(config: GateConfig, candidate: GateCandidate, measurements: CandidateMeasurements) -> CandidateCosts:
    """Return the candidate's hourly costs, scaled to the number of workers that the traffic needs.

    Without `config.requests_per_hour`, the traffic is the throughput of one worker in the warm pass. If that pass had
    no success, the configured costs are returned unscaled and without a total.
    """
    unit_costs = candidate.costs
    warm = measurements.warm
    if not (warm and warm.ok and measurements.warm_s):
        return CandidateCosts(**unit_costs.model_dump())

    worker_requests_per_hour = SECONDS_PER_HOUR * warm.requests / measurements.warm_s
    requests_per_hour = config.requests_per_hour or worker_requests_per_hour
    worker_count = math.ceil(requests_per_hour / worker_requests_per_hour)
    line_items = {
        "hardware": _scale_cost(unit_costs.hardware, worker_count),
        "power": _scale_cost(unit_costs.power, worker_count),
        "host_and_storage": _scale_cost(unit_costs.host_and_storage, worker_count),
        "software": unit_costs.software,
        "labour": unit_costs.labour,
        "failed_requests": _compute_failure_cost(config.cost_per_failure, warm.error_rate, requests_per_hour),
    }
    total = None
    per_success = None
    if None not in line_items.values():
        total = sum(cost for cost in line_items.values() if cost)
        per_success = total / (requests_per_hour * (1 - warm.error_rate))
    return CandidateCosts(
        **line_items, workers=worker_count, requests_per_hour=requests_per_hour, total=total, per_success=per_success
    )


def _scale_cost(cost_per_worker: float | None, worker_count: int) -> float | None:
    return None if cost_per_worker is None else cost_per_worker * worker_count


def _compute_failure_cost(cost_per_failure: float | None, error_rate: float, requests_per_hour: float) -> float | None:
    """Return the hourly cost of failures. `cost_per_failure` is required only if there are failures."""
    if not error_rate:
        return 0
    if cost_per_failure is None:
        return None
    return cost_per_failure * error_rate * requests_per_hour
