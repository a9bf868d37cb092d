"""Describe why some traces are no evidence on quality, and how a mode contradicts its lossless claim."""

from rrlab.quality.budget import QualityLimit
from rrlab.quality.gaps import EvidenceGap, GapCause
from rrlab.quality.lossless import LosslessViolation
from rrlab.report.formatting import format_count, format_share, join_names
from rrlab.report.verdicts import describe_output_check


def describe_evidence_gap(gap: EvidenceGap) -> str:
    """Name the cause of `gap`, the requests that it covers, and the remedy."""
    requests = format_count(gap.request_count, "request")
    tasks = [task for task in gap.tasks if task]
    if tasks:
        requests += f" ({join_names(tasks)})"
    match gap.cause:
        case GapCause.EMPTY_AT_MAX_TOKENS:
            return (
                f"On {requests} the baseline's output is empty and cut off at max_tokens, which is no evidence on "
                "quality. A reasoning model does this when it runs out of tokens before it answers: raise max_tokens."
            )
        case GapCause.EMPTY_OUTPUTS:
            return (
                f"On {requests} the baseline's output is empty, which is no evidence on quality. Check the chat "
                "template and the stop sequences."
            )
        case GapCause.SCORES_AT_FLOOR:
            return (
                f"On {requests} the baseline scores {gap.baseline_score or 0:.2g}, at the floor, so the scores are no "
                "evidence on quality: no mode could do worse. Check the scorer, the answers and max_tokens, or use "
                "requests that the model can answer."
            )
        case GapCause.SCORES_AT_CHANCE:
            return (
                f"On {requests} the baseline scores {gap.baseline_score or 0:.2f}, and chance is "
                f"{gap.chance_score or 0:.2f}. A mode that guesses would score the same, so the scores are no evidence "
                "on quality. Use requests that the model can answer."
            )
        case GapCause.FAILED_BASELINE:
            return (
                f"The baseline failed on {requests}, so no mode's quality is compared with it there. If the failures "
                "were transient, such as HTTP 429, collect again to measure them."
            )
        case GapCause.REPEATED_PROMPTS:
            return (
                f"The traces repeat a prompt under another request_id in {requests}. Repeats of one prompt are not "
                "independent evidence, so they count as one group. Add distinct prompts for more evidence."
            )


def describe_lossless_violation(violation: LosslessViolation) -> str:
    """Say which measurement contradicts the claim that `violation.mode` is lossless."""
    scope = f" on {violation.task}" if violation.task else ""
    measurement = _describe_measurement(violation)
    return f"{violation.mode} is declared lossless but {measurement}{scope}. Check its settings."


def _describe_measurement(violation: LosslessViolation) -> str:
    repeat = violation.baseline_repeat
    match violation.limit:
        case QualityLimit.DROP:
            return f"scores significantly below the baseline, by {100 * violation.observed:.1f} points"
        case QualityLimit.DISAGREEMENT:
            reference = "" if repeat is None else f" (the baseline's own repeat: {format_share(repeat)})"
            return f"disagrees with the baseline at {format_share(violation.observed)} of tokens{reference}"
        case QualityLimit.SIMILARITY:
            reference = "" if repeat is None else f" (the baseline's own repeat: {repeat:.2f})"
            return f"has a similarity of {violation.observed:.2f} to the baseline's output{reference}"
        case QualityLimit.DEGENERATE_OUTPUT:
            return f"has {describe_output_check(violation.check)} than the baseline"
