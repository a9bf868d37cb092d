"""The result of a verification, and its stored form."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from rrlab.deploy.prediction import Prediction
from rrlab.deploy.rate_search import LatencyLimits, RateSearchResult
from rrlab.evaluate.ratios import Ratio
from rrlab.serve.log_summary import PathSummary
from rrlab.stats.latency import GenerationSummary

VERIFICATION_FORMAT_VERSION = 1


class Side(StrEnum):
    """A deployment in the comparison: the router behind the gateway, or the best single mode without a gateway."""

    ROUTED = "routed"
    SINGLE = "single"


@dataclass(frozen=True)
class SideResult:
    """The measurements of one side. `rate_search` is None if no latency limit was given."""

    summary: GenerationSummary
    rate_search: RateSearchResult | None

    def to_dict(self) -> dict[str, object]:
        record = asdict(self.summary)
        if self.rate_search:
            record |= self.rate_search.to_dict()
        return record


@dataclass(frozen=True)
class VerificationResult:
    """A router's measured gain over the best single mode, with the prediction that it tests.

    Attributes:
        load_name: The load that the requests were replayed under.
        request_count: The number of requests that each side served.
        prediction: The gain that the traces predicted.
        measured_gain: The single side's total latency over the routed side's.
        limits: The limits of the rate search.
        sides: The measurements of each side.
        non_resident_modes: The modes that the gateway did not load at startup.
        has_other_running_servers: Whether `url` servers of other modes were running during the single side.
        gateway_log: The gateway's view of the routed side, including warm-up requests and rate trials.
        note: The experiment's note.
    """

    load_name: str
    request_count: int
    prediction: Prediction
    measured_gain: Ratio
    limits: LatencyLimits
    sides: dict[Side, SideResult]
    non_resident_modes: list[str]
    has_other_running_servers: bool
    gateway_log: list[PathSummary]
    note: str | None

    @property
    def prediction_error(self) -> float | None:
        """The relative error of the predicted gain, which is positive if it was too high."""
        if not self.prediction.gain.value or not self.measured_gain.value:
            return None
        return self.prediction.gain.value / self.measured_gain.value - 1

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of verify.json."""
        return {
            "format": VERIFICATION_FORMAT_VERSION,
            "load": self.load_name,
            "requests": self.request_count,
            "best_static": self.prediction.best_static_mode,
            "predicted": self.prediction.gain.value,
            "predicted_ci": self.prediction.gain.interval_list,
            "predicted_at": self.prediction.load_name,
            "predicted_by_simulation": self.prediction.is_simulated,
            "predicted_latency_ms": {
                Side.ROUTED.value: self.prediction.routed_latency_ms,
                Side.SINGLE.value: self.prediction.single_latency_ms,
            },
            "realised": self.measured_gain.value,
            "realised_ci": self.measured_gain.interval_list,
            "prediction_error": self.prediction_error,
            "limits": asdict(self.limits),
            "sides": {side.value: side_result.to_dict() for side, side_result in self.sides.items()},
            "not_resident": self.non_resident_modes,
            "shared_with_running_servers": self.has_other_running_servers,
            "gateway_log": [summary.to_dict() for summary in self.gateway_log],
            "note": self.note,
        }
