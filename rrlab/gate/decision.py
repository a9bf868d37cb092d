"""Choose between the primary and the fallback candidate. docs/gate.md states the rules."""

import math

from rrlab.config.gate import GateCandidate, GateConfig
from rrlab.gate.checks import check_limits, combine_checks
from rrlab.gate.costs import compute_costs
from rrlab.gate.records import (
    CandidateMeasurements,
    CandidateResult,
    CandidateRole,
    DecisionReason,
    GateCandidates,
    GateDecision,
)

COST_TIE_TOLERANCE = 0.01  # relative; within it the lower p95 latency decides


def evaluate_candidate(
    config: GateConfig, candidate: GateCandidate, measurements: CandidateMeasurements
) -> CandidateResult:
    """Return the checks, verdict and costs that follow from the `measurements` of `candidate`."""
    checks = check_limits(config, candidate, measurements)
    return CandidateResult(
        mode=candidate.mode,
        device=candidate.device,
        verdict=combine_checks(checks.values()),
        checks=checks,
        costs=compute_costs(config, candidate, measurements),
        readings=measurements,
    )


def choose_candidate(candidates: GateCandidates) -> GateDecision:
    """Return the decision. The primary is chosen only if it passes; otherwise the fallback is, even if it fails."""
    role, reason = _choose_role(candidates.primary, candidates.fallback)
    chosen = candidates.by_role[role]
    standby: CandidateResult | None = candidates.fallback
    if role == "fallback":
        standby = candidates.primary if candidates.primary.verdict == "pass" else None
    return GateDecision(
        role=role,
        choice=chosen.mode,
        passing=chosen.verdict == "pass",
        reason=reason,
        fallback=standby.mode if standby else None,
        fallback_passing=standby.verdict == "pass" if standby else None,
    )


def _choose_role(primary: CandidateResult, fallback: CandidateResult) -> tuple[CandidateRole, DecisionReason]:
    if primary.verdict != "pass":
        return "fallback", "primary_not_passing"
    if fallback.verdict != "pass":
        return "primary", "only_primary_passes"
    primary_cost = primary.costs.per_success
    fallback_cost = fallback.costs.per_success
    if primary_cost is None or fallback_cost is None:
        return "primary", "costs_blank"
    if math.isclose(primary_cost, fallback_cost, rel_tol=COST_TIE_TOLERANCE):
        return "fallback" if _get_p95_ms(fallback) < _get_p95_ms(primary) else "primary", "cost_tie"
    return "fallback" if fallback_cost < primary_cost else "primary", "cheaper"


def _get_p95_ms(passing_candidate: CandidateResult) -> float:
    p95_ms = passing_candidate.checks["p95_ms"].value
    assert p95_ms is not None  # an unmeasured value never passes
    return p95_ms
