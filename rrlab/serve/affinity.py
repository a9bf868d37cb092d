"""Conversation affinity: keep a conversation on the worker that caches its prefix, unless moving is faster."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rrlab.engines.client import GenerationResult
from rrlab.features.extraction import get_message_text

MAX_CONVERSATIONS = 20_000
EWMA_DECAY = 0.95  # the weight that earlier samples keep at each new sample
CACHE_MISS_THRESHOLD = 3


@dataclass
class TokenLatencyEwma:
    """An exponentially weighted moving average of milliseconds per token."""

    total_ms: float = 0.0
    total_tokens: float = 0.0

    def add_sample(self, duration_ms: float, token_count: float) -> None:
        self.total_ms = EWMA_DECAY * self.total_ms + duration_ms
        self.total_tokens = EWMA_DECAY * self.total_tokens + token_count

    def estimate_duration_ms(self, token_count: int) -> float:
        return token_count * self.total_ms / self.total_tokens


@dataclass
class PrefixCacheState:
    """A worker's observed caching and speed. A restart replaces the instance, so identity implies an intact cache."""

    mode: str
    caches_prefixes: bool
    prefill: TokenLatencyEwma = field(default_factory=TokenLatencyEwma)
    decode: TokenLatencyEwma = field(default_factory=TokenLatencyEwma)
    consecutive_misses: int = 0  # on conversations whose previous turn this worker served

    def record_generation(self, result: GenerationResult, served_previous_turn: bool) -> None:
        """Update the miss count and the speed estimates with a successful `result`."""
        if served_previous_turn and result.cached_tokens is not None:
            self.consecutive_misses = 0 if result.cached_tokens else self.consecutive_misses + 1
        has_unreported_hit = served_previous_turn and result.cached_tokens is None
        if result.prefill_ms and result.prompt_tokens and not has_unreported_hit:
            self.prefill.add_sample(result.prefill_ms, result.prompt_tokens - (result.cached_tokens or 0))
        if result.decode_ms and result.output_tokens:
            self.decode.add_sample(result.decode_ms, result.output_tokens)


@dataclass(frozen=True, slots=True)
class ConversationTurn:
    """A completed turn, and the cache that holds the `context_tokens` of its prompt and output."""

    conversation_id: str
    cache: PrefixCacheState
    context_tokens: int
    output_tokens: int

    def should_keep_affinity(self, alternative: PrefixCacheState) -> bool:
        """Return whether the next turn is faster on this turn's worker than on the worker of `alternative`.

        Moving repeats the prefill of the context, and may decode faster. It is not tried until both speeds are known.
        """
        current = self.cache
        if not current.caches_prefixes or current.consecutive_misses >= CACHE_MISS_THRESHOLD:
            return False
        if not (current.decode.total_tokens and alternative.decode.total_tokens and alternative.prefill.total_tokens):
            return True
        current_decode_ms = current.decode.estimate_duration_ms(self.output_tokens)
        alternative_decode_ms = alternative.decode.estimate_duration_ms(self.output_tokens)
        alternative_prefill_ms = alternative.prefill.estimate_duration_ms(self.context_tokens)
        return current_decode_ms - alternative_decode_ms <= alternative_prefill_ms


class ConversationIndex:
    """An LRU map from a hash of a chat's messages to the turn that answered them. It stores no message text."""

    def __init__(self) -> None:
        self._turns: OrderedDict[int, ConversationTurn] = OrderedDict()

    def find_previous_turn(self, messages: Sequence[dict[str, Any]]) -> tuple[int, ConversationTurn | None]:
        """Return the key of `messages`, and the turn that answered those before the last assistant message."""
        texts = tuple(map(get_message_text, messages))
        for index in range(len(messages) - 1, 0, -1):
            if messages[index].get("role") == "assistant":
                return hash(texts), self._turns.get(hash(texts[:index]))
        return hash(texts), None

    def add_turn(self, key: int, turn: ConversationTurn) -> None:
        """Store `turn` under `key`, evicting the oldest turn beyond MAX_CONVERSATIONS."""
        self._turns[key] = turn
        self._turns.move_to_end(key)
        if len(self._turns) > MAX_CONVERSATIONS:
            self._turns.popitem(last=False)
