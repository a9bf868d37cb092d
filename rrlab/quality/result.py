"""The result of a quality test."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self, TypedDict

from rrlab.quality.budget import QualityLimit, QualityMetric
from rrlab.quality.output_checks import OutputCheck


class QualityStatus(StrEnum):
    """What the evidence shows about a policy. The values are stored in results.json and in router files."""

    CERTIFIED = "certified"  # the test passed, or only safe modes are used
    UNPROVEN = "unproven"  # shown to be neither within the budget nor over it
    VIOLATED = "violated"  # shown to be over the budget
    UNMEASURED = "unmeasured"  # a lossy mode serves requests for which there is no evidence


class QualityResultDict(TypedDict):
    """The stored form of `QualityResult`."""

    quality: str
    drop_bound_pp: float | None
    similarity_bound: float | None
    more_scored_requests: int | None
    more_unscored_requests: int | None
    disagreement: float | None
    disagreement_bound: float | None
    disagreement_limit: float | None
    deciding_limit: str | None
    failed_check: str | None


@dataclass(frozen=True)
class QualityResult:
    """A policy's quality status, with the confidence bounds behind it.

    Attributes:
        quality: The status.
        drop_bound_pp: Upper confidence bound on the mean score drop, in percentage points.
        similarity_bound: Lower confidence bound on the mean similarity.
        more_scored_requests: For an unproven policy, the additional scored requests that certification would need;
            None if no number is likely to suffice.
        more_unscored_requests: The same for unscored requests.
        disagreement: Observed token disagreement, from 0 to 1, of the lossy distribution that is worst against its
            limit, on the unscored test requests that it serves.
        disagreement_bound: Upper confidence bound on that disagreement.
        disagreement_limit: The limit on it.
        deciding_limit: The limit that is violated, else one that is not passed, else the one nearest to its bound.
        failed_check: The check that failed, if `deciding_limit` is `DEGENERATE_OUTPUT`.
        tested_drop_pp: The observed drop behind `drop_bound_pp`. It is on the test requests and pooled over a
            distribution's modes, so it can differ from the policy's own change in accuracy. It is not stored.
    """

    quality: QualityStatus
    drop_bound_pp: float | None = None
    similarity_bound: float | None = None
    more_scored_requests: int | None = None
    more_unscored_requests: int | None = None
    disagreement: float | None = None
    disagreement_bound: float | None = None
    disagreement_limit: float | None = None
    deciding_limit: QualityLimit | None = None
    failed_check: OutputCheck | None = None
    tested_drop_pp: float | None = None

    @property
    def is_certified(self) -> bool:
        return self.quality == QualityStatus.CERTIFIED

    @property
    def is_untested(self) -> bool:
        """Return whether the policy is unproven with no bound, because it was selected on the only evidence."""
        has_bound = (self.drop_bound_pp, self.similarity_bound, self.disagreement_bound) != (None, None, None)
        return self.quality == QualityStatus.UNPROVEN and not has_bound and self.failed_check is None

    def replace_additional_requests(self, request_counts: Mapping[QualityMetric, int | None]) -> Self:
        """Return a copy that states `request_counts`, from `QualityEvaluator.estimate_additional_requests`."""
        return replace(
            self,
            more_scored_requests=request_counts[QualityMetric.SCORE],
            more_unscored_requests=request_counts[QualityMetric.OUTPUT],
        )

    def to_dict(self) -> QualityResultDict:
        return QualityResultDict(
            quality=str(self.quality),
            drop_bound_pp=self.drop_bound_pp,
            similarity_bound=self.similarity_bound,
            more_scored_requests=self.more_scored_requests,
            more_unscored_requests=self.more_unscored_requests,
            disagreement=self.disagreement,
            disagreement_bound=self.disagreement_bound,
            disagreement_limit=self.disagreement_limit,
            deciding_limit=None if self.deciding_limit is None else str(self.deciding_limit),
            failed_check=None if self.failed_check is None else str(self.failed_check),
        )
