"""Say what the collection of a run left undone, and how to finish it."""

from rrlab.collect.outcome import CollectionOutcome
from rrlab.report.formatting import format_additional_requests, join_names, join_sentences


def list_collection_alerts(outcome: CollectionOutcome) -> list[str]:
    """Return the sentences about a collection that stopped early, which go before a run's headline."""
    unfinished_parts = []
    if outcome.is_timing_incomplete:
        unfinished_parts.append("every request was timed")
    if outcome.interrupted_modes:
        unfinished_parts.append(f"the quality of {join_names(outcome.interrupted_modes)} was settled")
    alerts = []
    if unfinished_parts:
        alerts.append(
            f"Collection stopped on --budget before {' and before '.join(unfinished_parts)}, so this answer may "
            "change. Run again with a larger --budget, or none, to resume."
        )
    if outcome.evidence_error:
        alerts.append(f"Collecting quality evidence failed, so this answer may change: {outcome.evidence_error}")
    return alerts


def describe_exhausted_modes(outcome: CollectionOutcome) -> list[str]:
    """Return the remedy for each mode that the workload has too few requests to settle."""
    return [
        join_sentences(
            f"The workload ran out of requests before the quality of {exhausted.mode} was settled.",
            format_additional_requests(exhausted.more_scored_requests, exhausted.more_unscored_requests),
            "Add requests to the workload and run again; those beyond workload.limit are batched and not timed.",
        )
        for exhausted in outcome.exhausted_modes
    ]
