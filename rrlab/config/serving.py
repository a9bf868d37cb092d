"""Define the experiment file's [serve] table. docs/serving.md describes each key."""

from pydantic import Field

from rrlab.config.base import NonNegativeNumber, PositiveNumber, Settings


class ServingConfig(Settings):
    """The gateway's settings."""

    api_key_env: str | None = None
    max_body_mb: PositiveNumber = 8
    memory_mb: PositiveNumber | None = None
    assumed_output_tokens: int = Field(default=1024, ge=1)
    queue: int = Field(default=256, ge=0, le=100_000)
    queue_timeout_s: PositiveNumber = 60
    least_stay_s: NonNegativeNumber | None = None
    timeout_s: PositiveNumber = 600
    drain_s: NonNegativeNumber = 30
    pinnable_modes: list[str] = []
