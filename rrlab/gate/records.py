"""The typed contents of decisions.jsonl. Field names and their order are the file format."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from pydantic import JsonValue

from rrlab.stats.latency import RequestSummary

FORMAT_VERSION = 1

type CandidateRole = Literal["primary", "fallback"]
type CheckStatus = Literal["pass", "fail", "unevaluated"]
type CheckName = Literal["p95_ms", "error_rate", "vram_overflow", "cpu_spill", "cold_switch_s", "preload_shortfall"]
type DecisionReason = Literal["primary_not_passing", "only_primary_passes", "costs_blank", "cost_tie", "cheaper"]


@dataclass(frozen=True)
class CandidateMeasurements:
    """The measurements of one candidate. None means unmeasured."""

    warm: RequestSummary | None = None
    cold: RequestSummary | None = None
    warm_s: float | None = None  # from the first arrival to the last token of the warm pass
    cold_switch_s: float | None = None
    peak_mb: float | None = None
    total_mb: float | None = None
    overflowed: bool | None = None
    spilled: bool | None = None
    all_resident: bool | None = None
    error: str | None = None  # the reason why it served no request

    @property
    def headroom_mb(self) -> float | None:
        """Return the memory that was unused at the peak."""
        if self.total_mb is None or self.peak_mb is None:
            return None
        return self.total_mb - self.peak_mb


@dataclass(frozen=True)
class LimitCheck:
    """A measured value and its upper limit. A condition that must not occur has the limit False."""

    value: bool | float | None
    limit: bool | float | None
    verdict: CheckStatus


@dataclass(frozen=True)
class CandidateCosts:
    """The costs of one hour of traffic, in the user's currency. None means not stated or not computable."""

    hardware: float | None
    power: float | None
    host_and_storage: float | None
    software: float | None
    labour: float | None
    failed_requests: float | None = None
    workers: int | None = None
    requests_per_hour: float | None = None
    total: float | None = None
    per_success: float | None = None


@dataclass(frozen=True)
class CandidateResult:
    """A candidate's measurements, with the checks and costs derived from them."""

    mode: str
    device: Literal["gpu", "cpu"]
    verdict: CheckStatus
    checks: dict[CheckName, LimitCheck]
    costs: CandidateCosts
    readings: CandidateMeasurements


@dataclass(frozen=True)
class GateCandidates:
    """The results of both candidates."""

    primary: CandidateResult
    fallback: CandidateResult

    @property
    def by_role(self) -> dict[CandidateRole, CandidateResult]:
        """Return both results keyed by role, the primary first."""
        return {"primary": self.primary, "fallback": self.fallback}


@dataclass(frozen=True)
class GateDecision:
    """The chosen candidate. `choice` is its mode, and `fallback` is the mode to fall back on, if there is one."""

    role: CandidateRole
    choice: str
    passing: bool
    reason: DecisionReason
    fallback: str | None
    fallback_passing: bool | None


@dataclass(frozen=True)
class ModeSnapshot:
    """The settings of a mode that affect a decision. `env` maps names to digests, or to None for possible secrets."""

    engine: str | None
    model: str
    args: list[str]
    request: dict[str, JsonValue]
    env: dict[str, str | None]
    url: str | None
    fallback: str | None
    max_in_flight: int | None
    switch: str | None
    config: str | None
    weights_mb: float | None
    workspace_mb: float
    version: str | None


@dataclass(frozen=True)
class RuntimeSnapshot:
    """The gateway and engine settings that affect a decision."""

    candidates: list[JsonValue]
    serve: JsonValue
    timeouts: JsonValue
    modes: dict[str, ModeSnapshot]


@dataclass(frozen=True)
class GateSnapshot:
    """Every input of a decision. A change is reported by the name of the field that holds it."""

    model: dict[str, list[str | None]]  # mode name -> [model, fingerprint of its weights]
    prompts: str
    limits: list[JsonValue]
    load: JsonValue
    runtime: RuntimeSnapshot
    hardware: JsonValue
    costs: list[JsonValue]


@dataclass(frozen=True)
class GateRecord:
    """One line of decisions.jsonl. `logs` is the run's log directory, relative to the output directory."""

    format: int
    time: str
    decision: GateDecision
    candidates: GateCandidates
    logs: str
    configuration: GateSnapshot

    def to_dict(self) -> dict[str, Any]:
        """Return the record as it is stored."""
        return asdict(self)


@dataclass(frozen=True)
class GateStatus:
    """A record, and the fields of its configuration that have changed since it was written."""

    record: GateRecord
    stale_parts: list[str]

    @property
    def is_passing(self) -> bool:
        """Return whether the chosen candidate passed and the decision is not stale."""
        return self.record.decision.passing and not self.stale_parts

    def to_dict(self) -> dict[str, Any]:
        """Return the stored record, with `stale_parts` under the key "stale"."""
        return self.record.to_dict() | {"stale": self.stale_parts}
