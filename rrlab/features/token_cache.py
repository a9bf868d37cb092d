"""Tokenize only what follows a known prefix of a prompt. Exported hooks inline this module: use Python 3.10.

A tokenizer first cuts its text at every added token that is not normalized, and encodes the pieces independently. So a
prompt can be split in front of such a token, and the two parts' ids concatenated. The token stays at the start of its
part, so that it still strips whitespace to its right, and the text after it gets no start-of-text prefix.
"""

import struct
import sys
from collections.abc import Collection
from typing import Any

from rrlab.features.bounded_cache import ENTRY_BYTES, MAX_CACHE_BYTES, BoundedCache

_MIN_ARRAY_CHARS = 2000  # For a shorter text, numpy costs more in processor cache misses than it saves.
KEY_CHARS = 64  # A key has only the end of a text, so that hashing takes no time. A hit is then compared in full.

# A text that starts with the prefix, that text's ids, and the number of ids of the prefix.
_Prefix = tuple[str, str, int]


def _import_numpy() -> Any:
    """Return numpy, or None if it is not installed beside an export."""
    try:
        import numpy
    except ImportError:
        return None
    return numpy


def list_separators(added_tokens: Collection[Any], sample_text: str) -> list[str]:
    """Return those `added_tokens` in `sample_text` at which any text can be split exactly, most frequent first."""
    if any(token.single_word for token in added_tokens):  # Such a match depends on the text after the split.
        return []
    contents = [token.content for token in added_tokens]
    candidates = [
        token.content
        for token in added_tokens
        # A preceding token may strip the whitespace at the start of this one.
        if token.content in sample_text and token.content[:1].strip() and not token.lstrip and not token.normalized
    ]
    separators = [candidate for candidate in candidates if not _can_be_overlapped(candidate, contents)]
    return sorted(sorted(separators), key=sample_text.count, reverse=True)


def _can_be_overlapped(separator: str, contents: list[str]) -> bool:
    """Return whether a match of one of `contents` can cover the start of `separator`, and take precedence over it."""
    prefixes = tuple(separator[:length] for length in range(1, len(separator)))
    return any(content.endswith(prefixes) or (separator in content and content != separator) for content in contents)


class TokenCache:
    """Tokenizes texts, and caches the ids of each prefix that `separator` follows. It is thread-safe.

    `separator` is one of `list_separators`. If it is None, each text is tokenized whole and nothing is cached.
    """

    def __init__(self, tokenizer: Any, separator: str | None, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self._tokenizer = tokenizer
        self._separator = separator
        self._numpy = _import_numpy()
        self._prefixes = BoundedCache(max_bytes)
        self._separator_id = self.tokenize_whole(separator or "")

    def tokenize_whole(self, text: str, add_special_tokens: bool = False) -> str:
        """Return a string whose code points are the token ids of `text`, without using the cache."""
        if not text.isascii():
            text = text.encode(errors="replace").decode()  # The tokenizer rejects half of a surrogate pair.
        encoding = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        # Creating an int and a character for each id takes longer than tokenizing.
        if len(text) >= _MIN_ARRAY_CHARS and self._numpy and hasattr(encoding, "ids_dlpack"):
            packed_ids = self._numpy.from_dlpack(encoding.ids_dlpack).astype("<u4").tobytes()
        else:
            token_ids = encoding.ids
            packed_ids = struct.pack(f"<{len(token_ids)}I", *token_ids)
        return packed_ids.decode("utf-32-le", "surrogatepass")

    def tokenize_cached(self, text: str) -> str:
        """Return what `tokenize_whole` does, tokenizing only what follows the longest cached prefix of `text`."""
        if self._separator is None:
            return self.tokenize_whole(text)
        keys = []  # of the prefixes that were looked up, longest first
        prefix_tokens = ""
        end = len(text)
        while (end := text.rfind(self._separator, 0, end)) > 0:
            key = (end, text[max(end - KEY_CHARS, 0) : end])
            keys.append(key)
            prefix = self._prefixes.get_entry(key)
            if prefix and text.startswith(prefix[0][:end]):
                prefix_tokens = prefix[1][: prefix[2]]
                break
        new_text = text[max(end, 0) :]
        new_tokens = self.tokenize_whole(new_text)
        tokens = prefix_tokens + new_tokens
        # If other text yields the separator's id too, the ids do not show where the prefixes end.
        if keys and new_tokens.count(self._separator_id) == len(keys) + (end == 0):
            self._store_prefixes(keys, text, tokens)
        return tokens

    def _store_prefixes(self, keys: list[tuple[int, str]], text: str, tokens: str) -> None:
        """Store the prefixes `keys` of `text`, which end at the last separators in its `tokens`, longest first."""
        prefixes: dict[tuple[int, str], _Prefix] = {}
        token_count = len(tokens)
        for key in keys:
            token_count = tokens.rfind(self._separator_id, 0, token_count)
            prefixes[key] = (text, tokens, token_count)
        self._prefixes.add_entries(prefixes, sys.getsizeof(text) + sys.getsizeof(tokens) + ENTRY_BYTES * len(keys))
