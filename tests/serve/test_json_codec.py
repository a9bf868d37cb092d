import json

import pytest

from rrlab.serve.json_codec import decode_json, encode_json


@pytest.mark.parametrize(
    "data",
    [
        '{"b": "é\\u0000🙂", "a": 1, "a": [1.0, 1e-7, 0.1, -0.0, 123456789012345678901234567890]}'.encode(),
        b'["\\ud83d"]',
        b"[NaN, -Infinity, 1e999]",
        b"\xef\xbb\xbf{}",
        b"[" * 400 + b"]" * 400,
    ],
    ids=["values", "surrogate", "not finite", "byte order mark", "nested"],
)
def test_round_trip_matches_the_standard_library(data):
    assert repr(json.loads(encode_json(decode_json(data)))) == repr(json.loads(data))


def test_invalid_json_raises_value_error():
    with pytest.raises(ValueError, match="Expecting"):
        decode_json(b'{"a": ')
