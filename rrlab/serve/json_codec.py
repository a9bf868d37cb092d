"""Parse and serialize JSON on the request path, about three times as fast as the standard library, and as leniently."""

import json
from typing import Any

import pydantic_core


def decode_json(data: bytes) -> Any:
    """Return what `json.loads` returns for `data`, and raise what it raises."""
    try:
        return pydantic_core.from_json(data, cache_strings="keys")
    except ValueError:  # It also rejects half of a surrogate pair, a byte order mark and deep nesting.
        return json.loads(data)


def encode_json(value: object) -> bytes:
    """Return `value`, which consists of JSON types, as UTF-8 JSON."""
    try:
        return pydantic_core.to_json(value)
    except ValueError:  # half of a surrogate pair, which needs an escape, or deep nesting
        return json.dumps(value).encode()
