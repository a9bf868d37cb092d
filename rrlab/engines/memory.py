"""The memory that a resident mode occupies."""

from dataclasses import dataclass

# A loaded mode stays resident for this multiple of its load time, so that switching takes at most a fifth of the time.
MIN_RESIDENCY_LOAD_RATIO = 4

# vLLM keeps a prefill's tokens beyond a sliding window: two batches in flight, of 8,192 tokens each on an H100.
MAX_PREFILL_TOKENS = 16_384


@dataclass(frozen=True)
class SlidingWindow:
    """The layers that keep only the last `token_count` tokens of a request, at `bytes_per_token` together."""

    token_count: int
    bytes_per_token: int


@dataclass(frozen=True)
class MemoryFootprint:
    """The device memory of a resident mode.

    Attributes:
        fixed_bytes: Weights and workspace, plus the KV pool if there is one.
        kv_bytes_per_token: The KV cache size of one token, in all attention layers.
        kv_pool_bytes: The KV cache allocated at launch. If None, each request's KV cache comes from the device.
        max_in_flight: The maximum number of concurrent requests, or None for no limit.
        windows: The parts of `kv_bytes_per_token` that are freed when a token leaves a sliding window.
        state_bytes: The size of one request's state in the recurrent layers.
    """

    fixed_bytes: int = 0
    kv_bytes_per_token: int = 0
    kv_pool_bytes: int | None = None
    max_in_flight: int | None = None
    windows: tuple[SlidingWindow, ...] = ()
    state_bytes: int = 0

    def compute_cache_bytes(self, token_count: int, request_count: int = 1, prefill_tokens: int = 0) -> int:
        """Return the KV cache of `request_count` requests that have `token_count` tokens in total.

        `prefill_tokens` of those are being processed, and are kept even outside a sliding window.
        """
        cache_bytes = token_count * self.kv_bytes_per_token + request_count * self.state_bytes
        for window in self.windows:
            freed_tokens = max(token_count - request_count * window.token_count - prefill_tokens, 0)
            cache_bytes -= freed_tokens * window.bytes_per_token
        return cache_bytes

    def count_pool_tokens(self, context_tokens: int) -> int:
        """Return the capacity of the KV pool as vLLM defines it: filled with requests of `context_tokens` tokens."""
        if not context_tokens:
            return (self.kv_pool_bytes or 0) // self.kv_bytes_per_token
        request_bytes = self.compute_cache_bytes(context_tokens, prefill_tokens=MAX_PREFILL_TOKENS)
        return (self.kv_pool_bytes or 0) * context_tokens // request_bytes

    def get_kv_bytes(self, token_count: int) -> int:
        """Return the KV cache to reserve for a request of `token_count` tokens.

        The result is capped at the pool's size. A larger request then runs alone, and the engine decides whether it is
        too long.
        """
        kv_bytes = self.compute_cache_bytes(token_count)
        if self.kv_pool_bytes is None:
            return kv_bytes
        return min(kv_bytes, self.kv_pool_bytes)
