"""Check a candidate's measurements against the gate's limits."""

from collections.abc import Iterable

from rrlab.config.gate import GateCandidate, GateConfig
from rrlab.gate.records import CandidateMeasurements, CheckName, CheckStatus, LimitCheck

ROUNDING_TOLERANCE = 1e-12  # 1 - 19 / 20 is slightly above 0.05 in floating point


def check_limits(
    config: GateConfig, candidate: GateCandidate, measurements: CandidateMeasurements
) -> dict[CheckName, LimitCheck]:
    """Return the result of every check that applies to `candidate`. Its own limits override those of `config`."""
    warm = measurements.warm
    p95_ms = warm.p95_ms if warm else None
    error_rate = warm.error_rate if warm else None
    if measurements.error:
        error_rate = 1
    checks: dict[CheckName, LimitCheck] = {
        "p95_ms": _check_limit(p95_ms, _resolve_limit(candidate.max_p95_ms, config.max_p95_ms)),
        "error_rate": _check_limit(error_rate, _resolve_limit(candidate.max_error_rate, config.max_error_rate)),
    }
    if candidate.device == "gpu":
        checks["vram_overflow"] = _check_limit(measurements.overflowed, limit=False)
        checks["cpu_spill"] = _check_limit(measurements.spilled, limit=False)
    if candidate.preload is None:
        max_cold_switch_s = _resolve_limit(candidate.max_cold_switch_s, config.max_cold_switch_s)
        checks["cold_switch_s"] = _check_limit(measurements.cold_switch_s, max_cold_switch_s)
    else:
        # A preloaded candidate is never switched in, so it must instead fit together with every preloaded mode.
        has_shortfall = None if measurements.all_resident is None else not measurements.all_resident
        checks["preload_shortfall"] = _check_limit(has_shortfall, limit=False)
    return checks


def combine_checks(checks: Iterable[LimitCheck]) -> CheckStatus:
    """Return "fail" if any check fails, else "unevaluated" if any is unevaluated, else "pass"."""
    verdicts = {check.verdict for check in checks}
    if "fail" in verdicts:
        return "fail"
    if "unevaluated" in verdicts:
        return "unevaluated"
    return "pass"


def _resolve_limit(candidate_limit: float | None, default_limit: float | None) -> float | None:
    return default_limit if candidate_limit is None else candidate_limit


def _check_limit(value: float | None, limit: float | None) -> LimitCheck:
    if value is None or limit is None:
        return LimitCheck(value, limit, "unevaluated")
    return LimitCheck(value, limit, "pass" if value <= limit + ROUNDING_TOLERANCE else "fail")
