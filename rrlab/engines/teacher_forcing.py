"""Teacher forcing: compare a mode's top token with the baseline's at every position of the baseline's output."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

# With one of these request fields, the generated token need not be the model's top token.
DECODING_CONSTRAINT_FIELDS = (
    "allowed_token_ids",
    "bad_words",
    "documents",
    "echo",
    "frequency_penalty",
    "functions",
    "grammar",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "ignore_eos",
    "json_schema",
    "logit_bias",
    "min_tokens",
    "presence_penalty",
    "structured_outputs",
    "thinking_token_budget",
    "tools",
    "truncate_prompt_tokens",
    "use_beam_search",
)

# Posts a JSON body to a path of the server's root, and returns the JSON response.
type JsonPoster = Callable[[str, dict[str, Any]], Awaitable[Any]]


@dataclass(frozen=True)
class TokenComparison:
    """The number of forced positions, and of those at which the mode's top token is not the baseline's token."""

    compared_tokens: int
    disagreeing_tokens: int


@dataclass(frozen=True)
class ForcedOutput:
    """The baseline's greedy output.

    Attributes:
        text: The generated text.
        token_count: The number of generated tokens that the baseline reported, including hidden reasoning.
        ends_with_eos: Whether the baseline generated an end-of-sequence token after `text`.
    """

    text: str
    token_count: int
    ends_with_eos: bool


def is_forceable(body: Mapping[str, Any]) -> bool:
    """Return whether the chat request `body` has a text-only prompt, and greedy decoding of it takes the top token."""
    if any(body.get(name) for name in DECODING_CONSTRAINT_FIELDS):
        return False
    if body.get("repetition_penalty") not in (None, 1):
        return False
    if body.get("response_format") not in (None, {"type": "text"}):
        return False
    for message in body["messages"]:
        content = message.get("content")
        if isinstance(content, list) and any(part.get("type") != "text" for part in content):
            return False
    return True
