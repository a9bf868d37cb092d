"""Define the record behind the columns `kv_pool_mb`, `kv_pool_tokens` and `context_tokens`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KvPool:
    """Hold the KV cache that a mode's server allocated at launch. A value that was not recorded is None.

    Attributes:
        size_mb: The part of `memory_mb` that the pool occupies, if the gateway can resize it.
        tokens: Its capacity.
        context_tokens: The longest request that the server must accept.
    """

    size_mb: float | None = None
    tokens: int | None = None
    context_tokens: int | None = None

    @property
    def releasable_mb(self) -> float:
        """Return the memory that is freed if the pool is reduced to one request of `context_tokens`."""
        if not (self.size_mb and self.tokens and self.context_tokens):
            return 0
        return self.size_mb * max(1 - self.context_tokens / self.tokens, 0)
