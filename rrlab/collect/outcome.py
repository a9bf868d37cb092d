"""Why the collection of a run ended with work left undone."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExhaustedMode:
    """An unsettled mode for which the workload has no more requests of a kind that it needs.

    The counts estimate how many more requests would settle it, and are None where there is no estimate.
    """

    mode: str
    more_scored_requests: int | None
    more_unscored_requests: int | None


@dataclass(frozen=True)
class CollectionOutcome:
    """What a run's collection left undone. The default is a complete collection, or none.

    Attributes:
        is_timing_incomplete: Whether the budget ended before every timed request was measured.
        interrupted_modes: The unsettled modes for which the budget ended before the requests did.
        exhausted_modes: The unsettled modes for which the requests ended.
        evidence_error: The message of the error that ended the collection of evidence.
    """

    is_timing_incomplete: bool = False
    interrupted_modes: tuple[str, ...] = ()
    exhausted_modes: tuple[ExhaustedMode, ...] = ()
    evidence_error: str | None = None
