"""The quality loss that a policy may have relative to the baseline."""

from dataclasses import dataclass
from enum import IntEnum, StrEnum

DEFAULT_MAX_DISAGREEMENT = 0.02
CERTIFIED_ACCURACY_MAX_DISAGREEMENT = 0.05  # for a distribution whose accuracy is certified on scored requests


class QualityMetric(IntEnum):
    """The measure of a request's quality. Members are integers, so that arrays can hold one per request."""

    SCORE = 0  # the request has a right answer
    OUTPUT = 1  # it has none, so its output is compared with the baseline's


class QualityLimit(StrEnum):
    """A limit that can decide a verdict. The values are stored in results.json."""

    DROP = "max_drop"
    DISAGREEMENT = "max_disagreement"
    SIMILARITY = "min_similarity"
    DEGENERATE_OUTPUT = "degenerate_output"


@dataclass(frozen=True)
class QualityBudget:
    """Limits on the mean quality loss. The field names are keys in results.json and in router files.

    Attributes:
        max_drop_pp: Largest mean score drop on scored requests, in percentage points.
        min_similarity: Smallest mean similarity to the baseline's output on the unscored requests that a lossy
            distribution serves. It applies if it was given, or where the traces have no token counts.
        confidence: One minus the probability of certifying a policy that exceeds a limit.
        per_task: Whether the limits apply to each task, rather than to all traffic together.
        max_disagreement: Largest token disagreement on the unscored requests that a lossy distribution serves, from 0
            to 1. None selects the defaults of `get_disagreement_limit`.
        min_similarity_given: Whether the user set `min_similarity`, so that it applies beside the disagreement.
    """

    max_drop_pp: float = 1.5
    min_similarity: float = 0.8
    confidence: float = 0.95
    per_task: bool = False
    max_disagreement: float | None = None
    min_similarity_given: bool = False

    @property
    def alpha(self) -> float:
        """Return the significance level of the quality test."""
        return 1 - self.confidence

    def get_loss_limit(self, metric: QualityMetric) -> float:
        """Return the largest mean loss, from 0 to 1, allowed in score or in similarity."""
        if metric == QualityMetric.SCORE:
            return self.max_drop_pp / 100
        return 1 - self.min_similarity

    def get_disagreement_limit(self, is_accuracy_certified: bool) -> float:
        """Return the largest token disagreement allowed for one distribution."""
        if self.max_disagreement is not None:
            return self.max_disagreement
        return CERTIFIED_ACCURACY_MAX_DISAGREEMENT if is_accuracy_certified else DEFAULT_MAX_DISAGREEMENT
