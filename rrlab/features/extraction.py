"""Extract features from a request body.

Exports inline this module, so it uses Python 3.10 and no rrlab import. The Python export imports nothing, so the
functions that it takes, which are all but those for headers, use only built-in names.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any
from urllib.parse import quote, unquote

JsonObject = dict[str, Any]
Prompt = str | Sequence[JsonObject]  # a completion's text, or a chat's messages
# Takes a prompt and its request body. Returns one character per unit of length, which is a character or a token.
Encoder = Callable[[Prompt, JsonObject | None], str]

RECENT_REQUEST_COUNT = 256
MAX_PREFIX_LENGTH = 2**18  # bounds the memory that the recent prompts use
NO_CHARACTER_LIMIT = 2**63
_HEADER_SAFE_CHARACTERS = "".join(map(chr, range(32, 127))).replace("%", "")


def get_prompt(body: JsonObject) -> Prompt | None:
    """Return the messages or the text prompt of `body`, or None for token ids or a batch of prompts."""
    messages = body.get("messages")
    if messages:
        return messages
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1:
        prompt = prompt[0]
    return prompt if isinstance(prompt, str) else None


def get_max_tokens(body: JsonObject) -> int | None:
    """Return the output token limit of `body`, or None if it is absent or invalid."""
    max_tokens = body.get("max_completion_tokens") or body.get("max_tokens")
    if type(max_tokens) is int:  # the usual case, which needs no conversion
        return max_tokens if 0 < max_tokens < 2**31 else None
    if isinstance(max_tokens, (int, float)) and 0 < max_tokens < 2**31:
        return int(max_tokens)
    return None


def list_message_texts(message: JsonObject) -> list[str]:
    """Return the text parts of a chat message, without any images or other parts."""
    content = message.get("content")
    texts = []
    for part in content if isinstance(content, list) else [content]:
        text = part.get("text", part.get("refusal")) if isinstance(part, dict) else part
        if isinstance(text, str):
            texts.append(text)
    return texts


def get_message_text(message: JsonObject) -> str:
    """Return the concatenated text of a chat message."""
    content = message.get("content")
    return content if isinstance(content, str) else "".join(list_message_texts(message))


def encode_characters(prompt: Prompt, body: JsonObject | None = None) -> str:
    """Return the text of `prompt`. This is the `Encoder` for lengths in characters, and it ignores `body`."""
    if isinstance(prompt, str):
        return prompt
    return "".join(map(get_message_text, prompt))


def count_prompt_characters(prompt: Prompt) -> int:
    """Return the length of `encode_characters(prompt)`, without copying the text."""
    if isinstance(prompt, str):
        return len(prompt)
    return add_message_characters(prompt, 0, NO_CHARACTER_LIMIT)


def add_message_characters(messages: Iterable[JsonObject], character_count: int, limit: int) -> int:
    """Return `character_count` plus the text lengths of `messages`, stopping as soon as that exceeds `limit`."""
    for message in messages:
        content = message.get("content")
        if type(content) is not str:
            content = get_message_text(message)
        character_count += len(content)
        if character_count > limit:
            break
    return character_count


class LengthMeter:
    """Measures each prompt's length and the longest prefix that it shares with a recent prompt.

    Pass the requests in arrival order. Lengths are in tokens if `token_encoder` is given, else in characters.
    """

    def __init__(self, token_encoder: Encoder | None = None) -> None:
        self.encode = token_encoder or encode_characters
        self._prompt_feature = "prompt_tokens" if token_encoder else "prompt_chars"
        self._prefix_feature = "prefix_tokens" if token_encoder else "prefix_chars"
        # The recent prompts by arrival, and sorted. The pair is replaced and never mutated, so that threads that race
        # can lose an entry but cannot corrupt it.
        self._history: tuple[list[str], list[str]] = ([], [])

    def measure_prompt(self, prompt: Prompt, body: JsonObject | None = None) -> dict[str, int]:
        """Return the prompt and prefix lengths of `prompt` by feature name, and record it as recent."""
        return self.measure_encoded(self.encode(prompt, body))

    def measure_encoded(self, encoded: str) -> dict[str, int]:
        """Measure and record a result of `encode`, which a caller may have run in another thread."""
        key = encoded[:MAX_PREFIX_LENGTH]
        recent_prompts, sorted_prompts = self._history
        index = _find_sorted_index(sorted_prompts, key)
        prefix_length = 0
        # In sorted order, no prompt shares a longer prefix than one of the two neighbours does.
        for neighbour in sorted_prompts[max(index - 1, 0) : index + 1]:
            prefix_length = _find_common_prefix_length(key, neighbour, prefix_length)

        sorted_prompts = sorted_prompts.copy()
        sorted_prompts.insert(index, key)
        recent_prompts = [*recent_prompts, key]
        if len(recent_prompts) > RECENT_REQUEST_COUNT:
            del sorted_prompts[_find_sorted_index(sorted_prompts, recent_prompts.pop(0))]
        self._history = (recent_prompts, sorted_prompts)
        return {self._prompt_feature: len(encoded), self._prefix_feature: prefix_length}


def _find_sorted_index(values: list[str], key: str) -> int:
    """Return the index of the first of the sorted `values` that is not less than `key`, as `bisect_left` does."""
    low = 0
    high = len(values)
    while low < high:
        middle = (low + high) // 2
        if values[middle] < key:
            low = middle + 1
        else:
            high = middle
    return low


def _find_common_prefix_length(first: str, second: str, min_length: int) -> int:
    """Return the length of the common prefix of `first` and `second`, or `min_length` if that is greater."""
    if not first.startswith(second[:min_length]):
        return min_length
    if first.startswith(second):  # as a conversation starts with its previous turn
        return max(len(second), min_length)
    low = min_length
    high = min(len(first), len(second))
    step = 1
    while low < high:  # a galloping search, because most prompts diverge early
        middle = min(low + step, (low + high + 1) // 2)
        if first.startswith(second[low:middle], low):
            low = middle
            step *= 4
        else:
            high = middle - 1
    return low


def encode_header_value(name: str) -> str:
    """Percent-encode the characters of `name` that an HTTP header cannot carry."""
    return quote(name, _HEADER_SAFE_CHARACTERS)


def parse_task_header(header: str | None) -> str | None:
    """Return the task label in an x-rrlab-task header, where non-ASCII is percent-encoded; None if it is blank."""
    label = unquote(header or "").encode(errors="replace").decode()  # replaces surrogates, which cannot be logged
    return label.strip() or None
