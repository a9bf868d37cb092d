"""What each request costs in each mode when it has the engine to itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rrlab.capacity import records
from rrlab.capacity.profile import Profile
from rrlab.capacity.traffic import Traffic

# One request in one mode. The times are NaN where its work is unknown.
IDLE_COST = np.dtype(
    [
        ("prompt_tokens", np.int64),
        ("output_tokens", np.int64),
        ("cached_tokens", np.int64),
        ("ttft_ms", np.float64),
        ("decode_ms", np.float64),  # from the first token to the last
        ("step_ms", np.float64),  # of one decode step, which emits several tokens under speculation
    ]
)
UNKNOWN_COST = np.array((1, 1, 0, np.nan, np.nan, np.nan), IDLE_COST)


class TimeRatios(NamedTuple):
    """Each request's times on an idle engine, relative to those that its mode's profile predicts."""

    ttft: np.ndarray | float = 1.0
    decode: np.ndarray | float = 1.0
    step: float = 1.0

    def select_requests(self, indices: np.ndarray) -> TimeRatios:
        """Return the ratios at `indices`."""
        ttft, decode = (np.take(ratios, indices) if np.ndim(ratios) else ratios for ratios in (self.ttft, self.decode))
        return TimeRatios(ttft, decode, self.step)


@dataclass(frozen=True)
class RequestWork:
    """The work of some requests in some modes. `costs` has an IDLE_COST for each request and each of `profiles`."""

    profiles: Sequence[Profile]
    costs: np.ndarray

    @property
    def known_mask(self) -> np.ndarray:
        return ~np.isnan(self.costs["ttft_ms"])


def estimate_idle_costs(traffic: Traffic, profile: Profile, ratios: TimeRatios | None = None) -> np.ndarray:
    """Return an IDLE_COST for each request of `traffic`: the times that `profile` predicts, multiplied by `ratios`."""
    ratios = ratios or TimeRatios()
    step_count = (traffic.output_tokens - 1) / profile.tokens_per_step
    step_ms = _compute_mean_step_ms(profile, traffic.prompt_tokens, traffic.output_tokens, profile.tokens_per_step)
    costs = np.empty(len(traffic), IDLE_COST)
    costs["prompt_tokens"] = traffic.prompt_tokens
    costs["output_tokens"] = traffic.output_tokens
    costs["cached_tokens"] = traffic.compute_cached_tokens(profile)
    costs["ttft_ms"] = ratios.ttft * profile.compute_idle_ttft_ms(traffic.prompt_tokens, costs["cached_tokens"])
    costs["decode_ms"] = ratios.decode * step_count * step_ms
    costs["step_ms"] = ratios.step * step_ms
    return costs


def build_kernel_work(costs: np.ndarray, profile: Profile, step_ms: np.ndarray) -> np.ndarray:
    """Return the records.WORK with which the kernel reproduces `costs`, in decode steps of about `step_ms`."""
    prompt_tokens = costs["prompt_tokens"]
    decoded_tokens = np.maximum(costs["output_tokens"] - 1, 1)
    step_count = np.minimum(np.maximum(np.rint(costs["decode_ms"] / step_ms), 1), decoded_tokens)
    tokens_per_step = decoded_tokens / step_count
    profile_step_ms = _compute_mean_step_ms(profile, prompt_tokens, costs["output_tokens"], tokens_per_step)
    work = np.empty(len(costs), records.WORK)
    for field_name in ("prompt_tokens", "output_tokens", "cached_tokens"):
        work[field_name] = costs[field_name]
    work["tokens_per_step"] = tokens_per_step
    work["prefill_scale"] = costs["ttft_ms"] / profile.compute_idle_ttft_ms(prompt_tokens, costs["cached_tokens"])
    work["decode_scale"] = costs["decode_ms"] / (step_count * profile_step_ms)
    work["overhead_s"] = work["prefill_scale"] * profile.overhead_ms / 1000
    return work


def _compute_mean_step_ms(
    profile: Profile, prompt_tokens: np.ndarray, output_tokens: np.ndarray, tokens_per_step: np.ndarray | float
) -> np.ndarray:
    mean_generated_tokens = np.maximum(output_tokens - 1 - tokens_per_step, 0) / 2
    return profile.compute_idle_step_ms(prompt_tokens + mean_generated_tokens)
