"""Describe one policy's quality verdict: what it certifies, or the limit or check that decided against it."""

from rrlab.evaluate.metrics import PolicyMetrics
from rrlab.quality.budget import (
    CERTIFIED_ACCURACY_MAX_DISAGREEMENT,
    DEFAULT_MAX_DISAGREEMENT,
    QualityBudget,
    QualityLimit,
)
from rrlab.quality.output_checks import OutputCheck
from rrlab.quality.result import QualityResult, QualityStatus
from rrlab.report.formatting import format_additional_requests, format_points, format_share, join_sentences

SAFE_MODES_STATEMENT = "Quality is certified: only the baseline or lossless modes are used."
UNTESTED_STATEMENT = "It was selected on these same requests, so they cannot test it."
# Each is followed by "than the baseline".
OUTPUT_CHECK_PHRASES = {
    OutputCheck.FAILED: "more failed requests",
    OutputCheck.EMPTY: "more empty outputs",
    OutputCheck.CUT_OFF: "more outputs cut off at max_tokens",
    OutputCheck.LOOPING: "more looping outputs",
    OutputCheck.INVALID_JSON: "more invalid JSON outputs",
    OutputCheck.INVALID_TOOL_CALL: "more invalid tool calls",
    OutputCheck.TOO_SHORT: "shorter outputs",
    OutputCheck.TOO_LONG: "longer outputs",
    OutputCheck.EARLY_DIVERGENCE: "more unrelated outputs",
    OutputCheck.OWN_OUTPUTS: "worse results, without the other modes of its distribution,",
    OutputCheck.TIMED_REQUESTS: "worse results on the timed requests",
}


def describe_output_check(check: OutputCheck | None) -> str:
    """Return the phrase for a failed `check`, to be followed by "than the baseline"."""
    return "more degenerate outputs" if check is None else OUTPUT_CHECK_PHRASES[check]


def describe_verdict(metrics: PolicyMetrics, budget: QualityBudget) -> str:
    """State the policy's verdict with the guarantee behind it, or with the reason that it has none."""
    result = metrics.quality
    if not result.is_certified:
        return join_sentences(f"Quality is {result.quality}.", describe_shortfall(metrics, budget))
    if not metrics.uses_lossy_mode:
        return SAFE_MODES_STATEMENT
    return describe_certificate(result, budget)


def describe_certificate(result: QualityResult, budget: QualityBudget) -> str:
    """State what is certified, accuracy or fidelity to the baseline's output, and at which limits."""
    guarantees = []
    if result.drop_bound_pp is not None:
        evidence = f"upper bound {max(result.drop_bound_pp, 0):.2f}"
        if result.tested_drop_pp is not None:
            evidence += f"; {_describe_tested_change(result.tested_drop_pp)}"
        guarantees.append(f"accuracy falls by at most {budget.max_drop_pp:g} points ({evidence})")
    fidelity_limits = []
    if result.disagreement_bound is not None:
        limit = format_share(result.disagreement_limit)
        fidelity_limits.append(
            f"token disagreement is at most {limit} (upper bound {format_share(result.disagreement_bound)})"
        )
    if result.similarity_bound is not None:
        fidelity_limits.append(
            f"similarity is at least {budget.min_similarity:g} (lower bound {result.similarity_bound:.2f})"
        )
    caveat = ""
    if fidelity_limits:
        scope = "On those requests this" if guarantees else "This"
        caveat = f"{scope} certifies fidelity to the baseline's output, not accuracy."
        guarantees.append(f"where a lossy mode serves requests without a right answer, {' and '.join(fidelity_limits)}")
    if not guarantees:
        return "Quality is certified: lossy modes serve only requests that the baseline fails."
    scope = " on every task" if budget.per_task else ""
    first_guarantee, *other_guarantees = guarantees
    statement = f"Quality is certified with {100 * budget.confidence:g}% confidence{scope}: {first_guarantee}."
    return join_sentences(statement, *(f"Also, {guarantee}." for guarantee in other_guarantees), caveat)


def describe_shortfall(metrics: PolicyMetrics, budget: QualityBudget) -> str:
    """Name the limit or check that an uncertified policy did not pass, and the evidence that would settle it."""
    result = metrics.quality
    if result.quality is not QualityStatus.UNPROVEN:
        return _describe_deciding_limit(metrics, budget)
    remedy = format_additional_requests(result.more_scored_requests, result.more_unscored_requests)
    if result.deciding_limit and None in (result.more_scored_requests, result.more_unscored_requests):
        remedy = "More requests are unlikely to certify it, unless they show a smaller loss."
    reason = UNTESTED_STATEMENT if result.is_untested else _describe_deciding_limit(metrics, budget)
    return join_sentences(reason, remedy)


def _describe_tested_change(drop_pp: float) -> str:
    if round(drop_pp, 2) == 0:
        return "on the tested requests it did not change"
    return f"on the tested requests it {'fell' if drop_pp > 0 else 'rose'} by {abs(drop_pp):.2f}"


def _format_disagreement_limit(result: QualityResult, budget: QualityBudget) -> str:
    """Name the limit. An unproven result holds the limit that it can attain, which may not apply to it yet."""
    is_conditional = budget.max_disagreement is None and result.quality is QualityStatus.UNPROVEN
    if is_conditional and result.disagreement_limit == CERTIFIED_ACCURACY_MAX_DISAGREEMENT:
        return (
            f"--max-disagreement, which is {format_share(DEFAULT_MAX_DISAGREEMENT)} until the mode's accuracy is "
            f"certified, and only then {format_share(CERTIFIED_ACCURACY_MAX_DISAGREEMENT)}"
        )
    return f"--max-disagreement {result.disagreement_limit:g}"


def _describe_deciding_limit(metrics: PolicyMetrics, budget: QualityBudget) -> str:
    result = metrics.quality
    if result.failed_check:
        return f"It fails an output check: {describe_output_check(result.failed_check)} than the baseline."
    match result.deciding_limit:
        case None | QualityLimit.DEGENERATE_OUTPUT:
            return ""
        case QualityLimit.DROP:
            limit = f"--max-drop {budget.max_drop_pp:g}"
            subject = "the change in accuracy, in points,"
            observed = format_points(metrics.score_delta_pp)
            if result.tested_drop_pp is not None:
                subject = "the change in accuracy on the tested requests, in points,"
                observed = format_points(-result.tested_drop_pp)
            bound = "" if result.drop_bound_pp is None else format_points(-result.drop_bound_pp)
        case QualityLimit.DISAGREEMENT:
            limit = _format_disagreement_limit(result, budget)
            subject = "token disagreement"
            observed = format_share(metrics.disagreement)
            bound = format_share(result.disagreement_bound)
        case QualityLimit.SIMILARITY:
            limit = f"--min-similarity {budget.min_similarity:g}"
            subject = "similarity"
            observed = "" if metrics.similarity is None else f"{metrics.similarity:.2f}"
            bound = "" if result.similarity_bound is None else f"{result.similarity_bound:.2f}"
    measurement = f"{subject} is {observed or 'unmeasured'}"
    if bound and result.quality is QualityStatus.UNPROVEN:
        measurement += f", with a confidence bound of {bound}"
    if budget.per_task:
        return f"The deciding limit is {limit} on each task; over all tasks, {measurement}."
    return f"The deciding limit is {limit}: {measurement}."
