"""Define the experiment file's [gate] table. docs/gate.md describes each key."""

from typing import Literal

from pydantic import Field

from rrlab.config.base import NonNegativeNumber, PositiveNumber, Settings


class HourlyCosts(Settings):
    """Costs per hour, all in one currency. `hardware`, `power` and `host_and_storage` are per worker."""

    hardware: NonNegativeNumber | None = None
    power: NonNegativeNumber | None = None
    host_and_storage: NonNegativeNumber | None = None
    software: NonNegativeNumber | None = None
    labour: NonNegativeNumber | None = None


class GateLimits(Settings):
    """The thresholds that a candidate must meet."""

    max_p95_ms: PositiveNumber | None = None
    max_error_rate: float | None = Field(default=None, ge=0, le=1)
    max_cold_switch_s: PositiveNumber | None = None


class GateCandidate(GateLimits):
    """A deployment that the gate measures. Its limits override those of `GateConfig`."""

    mode: str
    device: Literal["gpu", "cpu"]
    preload: list[str] | None = None
    costs: HourlyCosts = HourlyCosts()


class GateConfig(GateLimits):
    """The gate's two candidates, its request count and its default limits."""

    primary: GateCandidate
    fallback: GateCandidate
    requests: int = Field(default=20, ge=1, le=4096)
    requests_per_hour: PositiveNumber | None = None
    cost_per_failure: NonNegativeNumber | None = None
