"""Read a quality result back from the metadata of a router file."""

from enum import StrEnum

from rrlab.quality.budget import QualityLimit
from rrlab.quality.output_checks import OutputCheck
from rrlab.quality.result import QualityResult, QualityStatus
from rrlab.routers.metadata import RouterMetadata


def parse_stored_quality(metadata: RouterMetadata) -> QualityResult | None:
    """Return the result that `metadata` states, or None if it has no known status."""
    status = _parse_member(QualityStatus, metadata.quality)
    if status is None:
        return None
    scored_count = metadata.more_scored_requests
    unscored_count = metadata.more_unscored_requests
    if scored_count or unscored_count:  # A file omits a count of 0.
        scored_count = scored_count or 0
        unscored_count = unscored_count or 0
    return QualityResult(
        status,
        drop_bound_pp=metadata.drop_bound_pp,
        similarity_bound=metadata.similarity_bound,
        more_scored_requests=scored_count,
        more_unscored_requests=unscored_count,
        disagreement=metadata.disagreement,
        disagreement_bound=metadata.disagreement_bound,
        disagreement_limit=metadata.disagreement_limit,
        deciding_limit=_parse_member(QualityLimit, metadata.deciding_limit),
        failed_check=_parse_member(OutputCheck, metadata.failed_check),
    )


def _parse_member[Member: StrEnum](enum_type: type[Member], value: str | None) -> Member | None:
    return next((member for member in enum_type if member == value), None)
