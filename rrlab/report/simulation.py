"""Format the caveats of a simulation."""

from collections.abc import Sequence

from rrlab.capacity.extrapolation import Extrapolation, ExtrapolationKind
from rrlab.capacity.simulated_traces import SimulatedTraces


def format_extrapolation(extrapolation: Extrapolation) -> str:
    """Return `extrapolation` as a clause without a full stop."""
    mode = extrapolation.mode
    amount = f"{extrapolation.value:,.0f} {extrapolation.quantity.replace('_', ' ')}"
    match extrapolation.kind:
        case ExtrapolationKind.UNCALIBRATED:
            return f"{mode} has an assumed profile, which no log has calibrated"
        case ExtrapolationKind.ABOVE_RANGE:
            return f"{mode} reaches {amount}, and was calibrated up to {extrapolation.calibrated_bound:,}"
        case ExtrapolationKind.BELOW_RANGE:
            return f"{mode} averages {amount}, and was calibrated down to {extrapolation.calibrated_bound:,}"
        case ExtrapolationKind.SIMULATED_LOG:
            return f"{mode} was calibrated on a simulated log, and on no measured one"


def format_failed_requests(failed_count: int) -> str:
    return f"{failed_count:,} failed requests have no lengths and are left out, so the demand is understated."


def format_simulation_notes(traces: SimulatedTraces, missing_features: Sequence[str], failed_count: int) -> list[str]:
    """Return one sentence for each caveat of `traces`.

    Args:
        traces: The simulation's result.
        missing_features: The features that the router reads and the arrivals lack.
        failed_count: The number of failed requests that were left out of the arrivals.
    """
    notes = []
    if missing_features:
        notes.append(f"The arrivals have no {', '.join(missing_features)}, so no condition on that matches.")
    for extrapolation in traces.extrapolations:
        notes.append(f"Outside the calibrated range: {format_extrapolation(extrapolation)}.")
    if traces.rejected_count:
        notes.append(f"{traces.rejected_count:,} requests are larger than their mode's KV cache, and are rejected.")
    if failed_count:
        notes.append(format_failed_requests(failed_count))
    return notes
