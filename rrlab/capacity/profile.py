"""A mode's profile: its step time and batch limits, and the range that they were calibrated on."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from rrlab.config.base import Settings, validate_model
from rrlab.errors import InputError, format_names
from rrlab.storage.atomic import write_json
from rrlab.storage.readers import PathLike, read_json

MAX_SEQS = 4096
MAX_LOOKAHEAD_STEPS = 2
STEP_COEFFICIENTS = ("step_ms", "prefill_token_ms", "decode_seq_ms", "context_token_ms")
OPTIONAL_COEFFICIENTS = (
    "prefill_depth_ms",
    "context_skew_ms",
    "batch_slowdown",
    "request_ms",
    "overhead_ms",
    "lookahead_steps",
)


class Calibration(Settings):
    """The range of a serving log, and the relative errors of the profile that was fitted to it."""

    requests: int
    # The next four are maxima: of one prompt, and of one step.
    prompt_tokens: int
    decoding_seqs: int
    step_tokens: int
    context_tokens: int
    least_context_tokens: int  # two standard deviations below the mean context of a step
    mean_error: float
    p95_error: float
    request_error: float  # the median absolute error of a request's latency
    simulated: bool = False  # whether the log was itself simulated


class Profile(Settings):
    """The cost model of one mode.

    A step takes `step_ms`, plus `prefill_token_ms` for each prefill token, `decode_seq_ms` for each decoding sequence,
    and `context_token_ms` for each token of their contexts.
    The optional terms that follow those four default to no effect.
    """

    format: Literal[1] = 1
    kind: Literal["profile"] = "profile"
    mode: str = Field(min_length=1)
    step_ms: float = Field(gt=0)
    prefill_token_ms: float = Field(ge=0)
    decode_seq_ms: float = Field(ge=0)
    context_token_ms: float = Field(ge=0)
    prefill_depth_ms: float = Field(default=0, ge=0)  # for each prefill token and each token before it
    context_skew_ms: float = Field(default=0, ge=0)  # for each token by which contexts fall short of the longest
    batch_slowdown: float = Field(default=0, ge=0)  # a step of n requests takes 1 + this x (1 - 1 / n) times as long
    request_ms: float = Field(default=0, ge=0)  # added to a request's first step
    overhead_ms: float = Field(default=0, ge=0)  # for each request, outside the steps
    lookahead_steps: float = Field(default=0, ge=0, le=MAX_LOOKAHEAD_STEPS)  # how early a batch is fixed
    tokens_per_step: float = Field(default=1, ge=1, le=1000)  # the mean output of a sequence in a decode step
    draft_tokens: int = Field(default=0, ge=0, le=1000)  # for each decoding sequence and step
    draft_token_ms: float = Field(default=0, ge=0)
    prefix_caching: bool = False  # whether a request without `cached_tokens` skips its `prefix_tokens`
    max_seqs: int = Field(ge=1, le=MAX_SEQS)
    max_batch_tokens: int = Field(ge=1, le=10**7)
    kv_tokens: int | None = Field(default=None, ge=16, le=10**12)  # None is unlimited
    reload_s: float | None = Field(default=None, ge=0)
    gpus: int = Field(default=1, ge=1)  # for one replica
    calibration: Calibration | None = None  # None if the coefficients are assumptions
    note: str | None = None

    @property
    def speculative_seq_ms(self) -> float:
        """The time for each decoding sequence, with its draft tokens."""
        return self.decode_seq_ms + self.draft_tokens * self.draft_token_ms

    def compute_idle_ttft_ms(self, prompt_tokens: np.ndarray, cached_tokens: np.ndarray) -> np.ndarray:
        """Return the TTFT of requests that each have the engine to themselves."""
        prefill_tokens = np.maximum(prompt_tokens - cached_tokens, 1)
        step_count = np.ceil(prefill_tokens / self.max_batch_tokens)
        token_ms = self.prefill_token_ms + self.prefill_depth_ms * (prompt_tokens - prefill_tokens / 2)
        return self.overhead_ms + self.request_ms + step_count * self.step_ms + prefill_tokens * token_ms

    def compute_idle_step_ms(self, context_tokens: np.ndarray) -> np.ndarray:
        """Return the time of decode steps that each have one sequence."""
        return self.step_ms + self.speculative_seq_ms + self.context_token_ms * context_tokens

    def save(self, path: PathLike) -> None:
        """Write the profile to `path` as JSON."""
        write_json(path, self.model_dump())


def read_profile(path: PathLike) -> Profile:
    """Read the profile at `path`, raising InputError if it is invalid."""
    return validate_model(Profile, read_json(path), str(path))


def read_profiles(sources: Sequence[PathLike | Profile]) -> list[Profile]:
    """Read one profile for each mode, raising InputError if `sources` is empty or two have the same `mode`."""
    if not sources:
        raise InputError("profiles: at least one profile is required (--profile)")
    profiles = [source if isinstance(source, Profile) else read_profile(source) for source in sources]
    mode_names = [profile.mode for profile in profiles]
    if len(set(mode_names)) < len(mode_names):
        raise InputError(f"profiles: each must have a different `mode`, got {format_names(mode_names)}")
    return profiles
