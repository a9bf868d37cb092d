"""Detect whether traffic differs from the traffic that a router or a pool plan was fitted on."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, TypedDict, TypeIs

import numpy as np
import pandas as pd
from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from rrlab.errors import InputError

DECILES = np.arange(1, 10) / 10
MAX_LABELS = 50
MIN_SHARE_CHANGE = 0.1
MIN_RATE_RATIO = 1.2
ALPHA = 0.001


def _validate_threshold(text: str) -> str:
    float(text)
    return text


class NumericShares(TypedDict):
    """The share of requests below the first decile, and up to each decile, whose key is its `repr`."""

    under_first: float
    up_to: Annotated[dict[Annotated[str, AfterValidator(_validate_threshold)], float], Field(min_length=1)]


LabelShares = TypedDict("LabelShares", {"is": dict[str, float]})  # the share of requests with each frequent label


class TrafficSketch(TypedDict):
    """A summary of traffic that is small enough to store: its request count, arrival rate and feature shares."""

    requests: Annotated[int, Field(ge=1)]
    rate: Annotated[float, Field(ge=0)] | None
    shares: dict[str, NumericShares | LabelShares]


class ValueCondition(Enum):
    """The feature values that a share counts."""

    AT_MOST = auto()
    BELOW = auto()
    EQUAL = auto()
    OTHER_LABELS = auto()


@dataclass(frozen=True)
class ShareChange:
    """A change in the share of requests whose `feature` meets `condition` on `value`, a threshold or a label."""

    feature: str
    condition: ValueCondition
    value: float | str | None
    reference_share: float
    current_share: float

    @property
    def magnitude(self) -> float:
        """The absolute difference of the two shares."""
        return abs(self.current_share - self.reference_share)


@dataclass(frozen=True)
class RateChange:
    """A change in the arrival rate, in requests per second."""

    reference_rate: float
    current_rate: float


type DriftChange = ShareChange | RateChange


def compute_arrival_rate(arrival_s: np.ndarray) -> float | None:
    """Return the mean requests per second, or None if the times in `arrival_s` span no interval."""
    if len(arrival_s) < 2:
        return None
    span_s = np.ptp(arrival_s)
    return float((len(arrival_s) - 1) / span_s) if span_s else None


def build_sketch(features: pd.DataFrame, rate: float | None = None) -> TrafficSketch:
    """Summarize `features`, which has one row per request, and the arrival `rate` in requests per second."""
    shares: dict[str, NumericShares | LabelShares] = {}
    for name, column in features.items():
        values = column.dropna()
        if values.empty:
            continue
        if pd.api.types.is_numeric_dtype(values):
            shares[str(name)] = _summarize_numbers(values)
        else:
            shares[str(name)] = _summarize_labels(values)
    return {"requests": len(features), "rate": rate, "shares": shares}


def _summarize_numbers(values: pd.Series) -> NumericShares:
    thresholds = np.unique(np.quantile(values, DECILES, method="lower")).tolist()
    return {
        "under_first": round(float((values < thresholds[0]).mean()), 3),
        "up_to": {repr(threshold): round(float((values <= threshold).mean()), 3) for threshold in thresholds},
    }


def _summarize_labels(values: pd.Series) -> LabelShares:
    shares = values.astype("str").value_counts(normalize=True).sort_index().nlargest(MAX_LABELS)
    return {"is": shares.round(3).to_dict()}


def validate_sketch(data: object, location: str) -> TrafficSketch:
    """Validate `data`, read from the file `location`, as a `TrafficSketch`.

    Raises:
        InputError: If `data` is missing or malformed.
    """
    try:
        return TypeAdapter(TrafficSketch).validate_python(data)
    except ValidationError as error:
        raise InputError(
            f"{location}: has no valid record of the traffic that it was fitted on; use a file that `rrlab run` wrote"
        ) from error


def detect_drift(sketch: TrafficSketch, features: pd.DataFrame, rate: float | None = None) -> list[DriftChange]:
    """Return the large and statistically significant differences of the current traffic from `sketch`.

    Args:
        sketch: The reference traffic.
        features: The current traffic, with one row per request.
        rate: The current arrival rate in requests per second, if it was measured.

    Returns:
        At most one change per feature, which is its largest, followed by any change in the arrival rate.
    """
    changes: list[DriftChange] = []
    for name, shares in sketch["shares"].items():
        if name not in features:
            continue
        values = features[name].dropna()
        if values.empty:
            continue
        change = _find_largest_change(name, shares, values)
        if change.magnitude >= compute_min_detectable_change(sketch, len(values)):
            changes.append(change)

    reference_rate = sketch["rate"]
    if rate and reference_rate:
        # The logarithm of an estimated Poisson rate has a variance of 1 / count.
        critical_value = math.sqrt(-2 * math.log(ALPHA / 2) * (1 / sketch["requests"] + 1 / len(features)))
        if abs(math.log(rate / reference_rate)) >= max(math.log(MIN_RATE_RATIO), critical_value):
            changes.append(RateChange(reference_rate, rate))
    return changes


def compute_min_detectable_change(sketch: TrafficSketch, request_count: int) -> float:
    """Return the smallest change in a share that counts as drift in `request_count` requests. It can exceed 1."""
    # The critical value of the two-sample Kolmogorov-Smirnov test.
    critical_value = math.sqrt(-math.log(ALPHA / 2) / 2 * (1 / sketch["requests"] + 1 / request_count))
    return max(MIN_SHARE_CHANGE, critical_value)


def _is_numeric(shares: NumericShares | LabelShares) -> TypeIs[NumericShares]:
    return "up_to" in shares


def _find_largest_change(feature: str, shares: NumericShares | LabelShares, values: pd.Series) -> ShareChange:
    if _is_numeric(shares):
        changes = _compare_numbers(feature, shares, values)
    else:
        changes = _compare_labels(feature, shares, values)
    return max(changes, key=lambda change: change.magnitude)


def _compare_numbers(feature: str, shares: NumericShares, values: pd.Series) -> list[ShareChange]:
    numbers = pd.to_numeric(values, errors="coerce")
    reference_shares = {float(threshold): share for threshold, share in shares["up_to"].items()}
    changes = []
    for threshold, reference_share in reference_shares.items():
        current_share = float((numbers <= threshold).mean())
        changes.append(ShareChange(feature, ValueCondition.AT_MOST, threshold, reference_share, current_share))
    min_threshold = min(reference_shares)
    current_share = float((numbers < min_threshold).mean())
    changes.append(ShareChange(feature, ValueCondition.BELOW, min_threshold, shares["under_first"], current_share))
    return changes


def _compare_labels(feature: str, shares: LabelShares, values: pd.Series) -> list[ShareChange]:
    reference_shares = shares["is"]
    current_shares = values.astype("str").value_counts(normalize=True)
    changes = [
        ShareChange(feature, ValueCondition.EQUAL, label, reference_share, float(current_shares.get(label, 0)))
        for label, reference_share in reference_shares.items()
    ]
    reference_remainder = max(1 - sum(reference_shares.values()), 0)
    current_remainder = float(current_shares.drop(list(reference_shares), errors="ignore").sum())
    changes.append(ShareChange(feature, ValueCondition.OTHER_LABELS, None, reference_remainder, current_remainder))
    return changes


def format_drift_change(change: DriftChange) -> str:
    """Describe `change` in one clause, such as "task 'chat' was 30% of requests, and is 70%"."""
    if isinstance(change, RateChange):
        return f"arrivals were {change.reference_rate:.3g} a second, and are {change.current_rate:.3g}"
    match change.condition:
        case ValueCondition.AT_MOST:
            condition = f"up to {change.value:,g}"
        case ValueCondition.BELOW:
            condition = f"under {change.value:,g}"
        case ValueCondition.EQUAL:
            condition = repr(change.value)
        case ValueCondition.OTHER_LABELS:
            condition = "of other values"
    shares = f"was {change.reference_share:.0%} of requests, and is {change.current_share:.0%}"
    return f"{change.feature} {condition} {shares}"
