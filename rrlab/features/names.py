"""Name the features of a request, which are the values available before generation."""

from collections.abc import Collection
from typing import NamedTuple

from rrlab.errors import format_names

TASK = "task"
CONCURRENCY = "concurrency"
LOAD_FEATURES = (CONCURRENCY, "memory_pressure")
TOKEN_LENGTHS = ("prompt_tokens", "prefix_tokens")
TEXT_LENGTHS = (*TOKEN_LENGTHS, "prompt_chars", "prefix_chars")
CHAT_FEATURES = (TASK, "max_tokens", *LOAD_FEATURES)  # the arguments of `route_chat` that follow the messages
FEATURES = (
    TASK,
    "prompt_tokens",
    "max_tokens",
    "prefix_tokens",
    *LOAD_FEATURES,
    "prompt_chars",
    "prefix_chars",
)


class UnavailableFeatures(NamedTuple):
    """Features that a router reads and that cannot be computed from a live request.

    Attributes:
        names: The feature names.
        needs_tokenizer: Whether a tokenizer would make them available. Otherwise they are custom features.
    """

    names: tuple[str, ...]
    needs_tokenizer: bool

    def describe(self) -> str:
        """Return the cause and the remedy, as a clause to follow the router's name."""
        names = format_names(self.names)
        if self.needs_tokenizer:
            return f"reads {names}, which needs the experiment's `tokenizer`"
        return f"reads {names}, which a request does not show; train it without that, or use routers/table.json"


def find_unavailable_features(features: Collection[str], has_tokenizer: bool) -> UnavailableFeatures | None:
    """Return those of `features` that cannot be computed from a live request, or None if all can."""
    custom_names = tuple(name for name in features if name not in FEATURES)
    if custom_names:
        return UnavailableFeatures(custom_names, needs_tokenizer=False)
    token_names = tuple(name for name in features if name in TOKEN_LENGTHS)
    if token_names and not has_tokenizer:
        return UnavailableFeatures(token_names, needs_tokenizer=True)
    return None
