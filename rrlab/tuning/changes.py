"""Compare each metric of a router before and after tuning, and find the regressions."""

from dataclasses import dataclass
from typing import NamedTuple

from rrlab.evaluate.metrics import PolicyMetrics


class MetricDefinition(NamedTuple):
    """How to compare one field of `PolicyMetrics`."""

    tolerance: float  # a change up to this size is no regression
    is_relative: bool = False  # the change and `tolerance` are shares of the value before
    is_higher_better: bool = False
    lossless_value: float | None = None  # stands for None where no lossy mode serves a request that has this metric


_COST = MetricDefinition(tolerance=0.01, is_relative=True)
METRIC_DEFINITIONS = {
    "latency_ms": _COST,
    "p95_ms": _COST,
    "ttft_p95_ms": _COST,
    "tpot_p95_ms": _COST,
    "energy_j": _COST,
    "score_delta_pp": MetricDefinition(tolerance=0.05, is_higher_better=True),
    "disagreement": MetricDefinition(tolerance=0.0005, lossless_value=0),
    "similarity": MetricDefinition(tolerance=0.005, is_higher_better=True, lossless_value=1),
    "failure_rate": MetricDefinition(tolerance=0),
    "coverage": MetricDefinition(tolerance=0, is_higher_better=True),
}
# A metric that has this value both before and after is not listed.
UNINFORMATIVE_VALUES = {"failure_rate": 0, "coverage": 1}


@dataclass(frozen=True)
class MetricChange:
    """One metric before and after tuning. The field names are keys in tune.json; None means unmeasured."""

    metric: str  # a key of METRIC_DEFINITIONS
    load: str | None  # None for all loads together
    before: float | None
    after: float | None
    change: float | None  # after / before - 1 for a time or energy, else after - before
    is_regression: bool


def list_metric_changes(before: PolicyMetrics, after: PolicyMetrics, load_metric: str) -> list[MetricChange]:
    """Compare every measured metric over all requests, and `load_metric` under each load if there are several."""
    changes = [_compare_metric(metric, None, before, after) for metric in METRIC_DEFINITIONS]
    if len(after.by_load) > 1:
        changes += [
            _compare_metric(load_metric, load, before.by_load[load], metrics) for load, metrics in after.by_load.items()
        ]
    return [change for change in changes if {change.before, change.after} - {None, _get_uninformative_value(change)}]


def _get_uninformative_value(change: MetricChange) -> float | None:
    return UNINFORMATIVE_VALUES.get(change.metric)


def _compare_metric(metric: str, load: str | None, before: PolicyMetrics, after: PolicyMetrics) -> MetricChange:
    definition = METRIC_DEFINITIONS[metric]
    values = (getattr(before, metric), getattr(after, metric))
    old_value, new_value = (definition.lossless_value if value is None else value for value in values)
    if old_value is None or new_value is None or (definition.is_relative and not old_value):
        return MetricChange(metric, load, *values, change=None, is_regression=False)
    change = new_value / old_value - 1 if definition.is_relative else new_value - old_value
    deterioration = -change if definition.is_higher_better else change
    return MetricChange(metric, load, *values, change=change, is_regression=deterioration > definition.tolerance)
