"""Make prompts and outputs, which are untrusted, safe to display as text."""

import re

# Control characters except tab and line feed, characters that are invisible or reorder text, and lone surrogates.
_UNSAFE_PATTERN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\ud800-\udfff]"
)
ELLIPSIS = "[...]"


def escape_control_characters(text: str) -> str:
    """Return `text` with each control character other than tab and line feed as its Python escape sequence."""
    return _UNSAFE_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def truncate_middle(text: str, max_chars: int | None) -> str:
    """Return `text` with its middle replaced by `ELLIPSIS` if it is longer than `max_chars`. None is no limit."""
    if max_chars is None or len(text) <= max_chars:
        return text
    tail_chars = max_chars // 3
    head_chars = max_chars - tail_chars - len(ELLIPSIS)
    return text[:head_chars] + ELLIPSIS + text[-tail_chars:]
