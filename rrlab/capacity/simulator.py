"""Simulate one pool of replicas under some traffic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rrlab.capacity import kernel, records
from rrlab.capacity.profile import Profile
from rrlab.capacity.traffic import Traffic, count_kv_blocks
from rrlab.engines.memory import MIN_RESIDENCY_LOAD_RATIO

MAX_REPLICAS = 4096
UNLIMITED_VIOLATIONS = 2**62


@dataclass(frozen=True)
class Slo:
    """Limits on the time to first token (TTFT) and the time between tokens (TBT).

    They hold at `percentile`: of the requests for TTFT, and of all gaps between tokens for TBT. The field names are
    the keys of `limits` in pools.json.
    """

    ttft_ms: float = math.inf
    tbt_ms: float = math.inf
    percentile: float = 99
    ttft_ms_per_1k: float = 0  # added to `ttft_ms` for each 1,000 prompt tokens

    def count_allowed_violations(self, traffic: Traffic, rejected_count: int = 0) -> tuple[int, int]:
        """Return how many first tokens, and how many gaps, may exceed their limit."""
        request_count = len(traffic) + rejected_count
        gap_count = (traffic.output_tokens - 1).sum()
        tail_percent = 100 - self.percentile
        return int(request_count * tail_percent / 100), int(gap_count * tail_percent / 100)


NO_SLO = Slo()


@dataclass(frozen=True)
class Simulation:
    """The result of `simulate_pool`. If it stopped early, only `meets_slo` is meaningful."""

    requests: np.ndarray  # of records.REQUEST
    counters: np.void  # a records.COUNTERS
    gap_histogram: np.ndarray
    meets_slo: bool

    @cached_property
    def latency_ms(self) -> np.ndarray:
        return compute_elapsed_ms(self.requests, "last_token_s")

    @cached_property
    def ttft_ms(self) -> np.ndarray:
        return compute_elapsed_ms(self.requests, "first_token_s")

    @property
    def mean_decode_batch(self) -> float:
        return self._average_over_decode_steps("decoded_tokens")

    @property
    def mean_context_tokens(self) -> float:
        return self._average_over_decode_steps("context_sum")

    @property
    def context_tokens_std(self) -> float:
        variance = self._average_over_decode_steps("context_square_sum") - self.mean_context_tokens**2
        return math.sqrt(max(variance, 0))

    @property
    def maxima(self) -> dict[str, int]:
        """Return the largest values reached, by the names of the corresponding `Calibration` fields."""
        return {
            "prompt_tokens": int(self.requests["prompt_tokens"].max(initial=0)),
            "decoding_seqs": int(self.counters["max_decoding_seqs"]),
            "step_tokens": int(self.counters["max_step_tokens"]),
            "context_tokens": int(self.counters["max_context_tokens"]),
        }

    def compute_tbt_ms(self, percentile: float) -> float | None:
        """Return the time between tokens at `percentile` to within 1%, or None if every output has one token."""
        if not self.gap_histogram.any():
            return None
        bin_index = np.searchsorted(self.gap_histogram.cumsum(), percentile / 100 * self.gap_histogram.sum())
        return float(np.exp((bin_index + 0.5) / kernel.GAP_BINS_PER_LOG_UNIT) / 100)

    def _average_over_decode_steps(self, counter_name: str) -> float:
        return float(self.counters[counter_name] / max(self.counters["decode_steps"], 1))


def simulate_pool(
    traffic: Traffic,
    profiles: Sequence[Profile],
    replica_count: int = 1,
    *,
    mode_indices: np.ndarray | None = None,
    slo: Slo = NO_SLO,
    stop_early: bool = False,
    rejected_count: int = 0,
) -> Simulation:
    """Simulate `traffic` on `replica_count` replicas, each of which switches among the modes in `profiles`.

    Args:
        traffic: The requests to serve.
        profiles: One profile for each mode.
        replica_count: The size of the pool.
        mode_indices: Each request's index in `profiles`. The default is 0.
        slo: The limits that violations are counted against.
        stop_early: Stop as soon as `slo` can no longer be met.
        rejected_count: The number of further requests that were rejected. Each counts as a TTFT violation.

    Raises:
        ValueError: If a request does not fit its mode's KV cache.
    """
    requests = _build_requests(traffic, profiles, mode_indices, slo)
    for mode_index, profile in enumerate(profiles):
        if not traffic.compute_fit_mask(profile)[requests["mode_index"] == mode_index].all():
            raise ValueError(f"a request exceeds kv_tokens={profile.kv_tokens} of {profile.mode!r}, and cannot finish")
    modes = build_modes(profiles)
    initial_mode_index = requests["mode_index"][0] if len(requests) else 0
    replicas = build_replicas(modes, np.full(replica_count, initial_mode_index))
    running = np.zeros((replica_count, modes["max_seqs"].max()), np.int64)
    queues = build_queues(replica_count, len(modes))
    counters = np.zeros(1, records.COUNTERS)[0]
    counters["max_tbt_s"] = slo.tbt_ms / 1000
    counters["ttft_violations"] = rejected_count
    gap_histogram = np.zeros(kernel.GAP_BIN_COUNT, np.int64)

    allowed_ttft, allowed_tbt = slo.count_allowed_violations(traffic, rejected_count)
    stop_counts = (allowed_ttft, allowed_tbt) if stop_early else (UNLIMITED_VIOLATIONS, UNLIMITED_VIOLATIONS)
    kernel.run_requests(requests, modes, replicas, running, queues, counters, gap_histogram, *stop_counts)
    meets_slo = counters["ttft_violations"] <= allowed_ttft and counters["tbt_violations"] <= allowed_tbt
    return Simulation(requests, counters, gap_histogram, bool(meets_slo))


def compute_elapsed_ms(requests: np.ndarray, field_name: str) -> np.ndarray:
    """Return the time from each request's arrival until its client sees the event in `field_name`."""
    return 1000 * (requests[field_name] - requests["arrival_s"] + requests["overhead_s"])


def build_modes(profiles: Sequence[Profile]) -> np.ndarray:
    """Return a records.MODE for each profile."""
    return np.array([_build_mode_record(profile) for profile in profiles], records.MODE)


def build_replicas(modes: np.ndarray, mode_indices: np.ndarray) -> np.ndarray:
    """Return one idle replica for each of `mode_indices`, which loaded that mode infinitely long ago."""
    replicas = np.zeros(len(mode_indices), records.REPLICA)
    replicas["mode_index"] = mode_indices
    replicas["free_blocks"] = modes["block_count"][mode_indices]
    for field_name in ("clock_s", "switch_start_s", "switch_end_s"):
        replicas[field_name] = -np.inf
    return replicas


def build_queues(*shape: int) -> np.ndarray:
    """Return an array of empty queues."""
    return np.full(shape, kernel.NO_REQUEST, records.QUEUE)


def _build_requests(
    traffic: Traffic, profiles: Sequence[Profile], mode_indices: np.ndarray | None, slo: Slo
) -> np.ndarray:
    requests = np.zeros(len(traffic), records.REQUEST)
    requests["arrival_s"] = traffic.arrival_s
    requests["prompt_tokens"] = traffic.prompt_tokens
    requests["output_tokens"] = traffic.output_tokens
    requests["max_ttft_s"] = (slo.ttft_ms + slo.ttft_ms_per_1k * traffic.prompt_tokens / 1000) / 1000
    if mode_indices is not None:
        requests["mode_index"] = mode_indices
    for mode_index, profile in enumerate(profiles):
        mode_mask = requests["mode_index"] == mode_index
        requests["cached_tokens"][mode_mask] = traffic.compute_cached_tokens(profile)[mode_mask]
        requests["tokens_per_step"][mode_mask] = profile.tokens_per_step
        requests["overhead_s"][mode_mask] = profile.overhead_ms / 1000
    requests["prefill_scale"] = 1
    requests["decode_scale"] = 1
    return requests


def _build_mode_record(profile: Profile) -> tuple[float, ...]:
    """Return the fields of `records.MODE` in order."""
    reload_s = profile.reload_s or 0
    return (
        profile.max_seqs,
        profile.max_batch_tokens,
        count_kv_blocks(profile),
        profile.draft_tokens,
        profile.step_ms / 1000,
        profile.prefill_token_ms / 1000,
        profile.speculative_seq_ms / 1000,
        profile.context_token_ms / 1000,
        profile.prefill_depth_ms / 1000,
        profile.context_skew_ms / 1000,
        profile.batch_slowdown,
        profile.request_ms / 1000,
        profile.lookahead_steps,
        reload_s,
        MIN_RESIDENCY_LOAD_RATIO * reload_s,
    )
