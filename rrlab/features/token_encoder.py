"""Count a request's tokens, reusing the work on earlier turns. Exported hooks inline this module: use Python 3.10."""

import sys
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from rrlab.features.bounded_cache import ENTRY_BYTES, BoundedCache
from rrlab.features.chat_template import ChatTemplate, ChatTemplateError, build_template_variables
from rrlab.features.extraction import Encoder, JsonObject, Prompt, get_message_text
from rrlab.features.token_cache import KEY_CHARS, TokenCache, list_separators

MAX_CHARACTER_BYTES = 4
_SAMPLE_CHAT = [{"role": role, "content": "text"} for role in ("user", "assistant", "user", "assistant", "user")]


class _EncodedTurns(NamedTuple):
    """Copies of a request's messages, the `repr` of its template variables, and the ids up to its last turn's end."""

    messages: list[JsonObject]
    variables_text: str
    tokens: str
    message_bytes: int


_NO_TURNS = _EncodedTurns([], "", "", 0)


class _TurnEncoder:
    """Renders and tokenizes only the messages that a chat adds to an earlier request. `template` is append-only."""

    def __init__(self, template: ChatTemplate, token_cache: TokenCache, separators: Sequence[str]) -> None:
        self._template = template
        self._token_cache = token_cache
        self._separators = tuple(separators)
        self._known_turns = BoundedCache()
        self._tokenize_suffix = lru_cache(maxsize=4)(token_cache.tokenize_whole)

    def encode_chat(self, messages: Sequence[JsonObject], body: JsonObject) -> str | None:
        """Return the ids of the chat, or None if it must be rendered whole."""
        if body.get("continue_final_message"):
            return None
        try:
            return self._encode_turns(messages, body)
        except Exception:  # A template can raise any exception. Rendering the whole chat reports it.
            return None

    def _encode_turns(self, messages: Sequence[JsonObject], body: JsonObject) -> str | None:
        variables = build_template_variables(body)
        variables_text = repr(variables)  # `==` would ignore the order of keys, and equate 1 with True.
        known = self._find_known_turns(messages, variables_text)
        new_messages = list(map(dict, messages[len(known.messages) :]))
        message_bytes = known.message_bytes
        for message in new_messages:
            if message.get("role") == "developer":  # It moves to the front of the chat.
                return None
            for key, value in message.items():
                if type(value) is not str:  # Other values can be mutated, or be equal and render differently.
                    return None
                message_bytes += MAX_CHARACTER_BYTES * (len(key) + len(value)) + ENTRY_BYTES // 2

        turns_text, suffix = self._template.render_turns(known.messages, new_messages, variables)
        if not turns_text or (suffix and not suffix.startswith(self._separators)):
            return None
        if not known.messages:
            tokens = self._token_cache.tokenize_cached(turns_text)
        elif turns_text.startswith(self._separators):
            tokens = known.tokens + self._token_cache.tokenize_whole(turns_text)
        else:
            return None
        turns = _EncodedTurns(known.messages + new_messages, variables_text, tokens, message_bytes)
        size_bytes = ENTRY_BYTES + message_bytes + sys.getsizeof(tokens) + sys.getsizeof(variables_text)
        self._known_turns.add_entries({_build_chat_key(messages, len(messages)): turns}, size_bytes)
        return tokens + self._tokenize_suffix(suffix) if suffix else tokens

    def _find_known_turns(self, messages: Sequence[JsonObject], variables_text: str) -> _EncodedTurns:
        """Return the entry of the messages before the last assistant message, or `_NO_TURNS`."""
        for count in range(len(messages) - 1, self._template.leading_count - 1, -1):
            if messages[count].get("role") == "assistant":
                known = self._known_turns.get_entry(_build_chat_key(messages, count))
                if known and known.variables_text == variables_text and known.messages == messages[:count]:
                    return known
                break
        return _NO_TURNS


def _build_chat_key(messages: Sequence[JsonObject], count: int) -> Hashable:
    """Return a key for the first `count` messages that takes no time to hash. Different chats can share it."""
    last_text = get_message_text(messages[count - 1])
    previous_text = get_message_text(messages[max(count - 2, 0)])
    return count, len(last_text), last_text[-KEY_CHARS:], len(previous_text), previous_text[-KEY_CHARS:]


def make_token_encoder(
    tokenizer: Any, chat_template: str, special_tokens: dict[str, str], tool_template: str | None = None
) -> Encoder:
    """Return an `Encoder` that counts tokens as the server does. It raises the errors of `ChatTemplate`.

    Args:
        tokenizer: A tokenizer of the `tokenizers` library.
        chat_template: The model's Jinja chat template.
        special_tokens: The template's token variables, such as `bos_token`.
        tool_template: The template for requests with tools, if the model has a separate one.
    """
    default_template = ChatTemplate(chat_template, special_tokens)
    template_with_tools = ChatTemplate(tool_template, special_tokens) if tool_template else default_template
    separators = _list_turn_separators(tokenizer, default_template)
    token_cache = TokenCache(tokenizer, separators[0] if separators else None)
    turn_encoder = _TurnEncoder(default_template, token_cache, separators)
    # A template whose generation prompt starts with no separator would be rendered twice for every request.
    reuses_turns = default_template.is_append_only and separators and turn_encoder.encode_chat(_SAMPLE_CHAT, {})

    def encode_tokens(prompt: Prompt, body: JsonObject | None) -> str:
        if isinstance(prompt, str):
            return token_cache.tokenize_whole(prompt, add_special_tokens=True)
        body = body or {}
        template = template_with_tools if body.get("tools") else default_template
        if reuses_turns and template is default_template and (tokens := turn_encoder.encode_chat(prompt, body)):
            return tokens
        return token_cache.tokenize_cached(template.render_chat(prompt, body))

    return encode_tokens


def _list_turn_separators(tokenizer: Any, template: ChatTemplate) -> list[str]:
    """Return the added tokens that `template` puts between turns and at which `tokenizer` splits text."""
    try:
        sample_text = template.render_chat(_SAMPLE_CHAT, {})
    except ChatTemplateError:
        return []
    # LiteLLM has a version of the tokenizers library from before 1.0.
    added_tokens = (
        tokenizer.added_tokens if hasattr(tokenizer, "added_tokens") else tokenizer.get_added_tokens_decoder()
    )
    return list_separators(list(added_tokens.values()), sample_text)
