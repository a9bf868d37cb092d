"""Short content digests. Stored files hold them, so the algorithm is part of the file formats."""

import hashlib
import json
from pathlib import Path

from rrlab.storage.readers import wrap_os_errors

DIGEST_LENGTH = 16
_ENCODER = json.JSONEncoder(sort_keys=True, default=str)


def hash_value(value: object) -> str:
    """Return the hexadecimal digest of JSON-like data, independent of the order of its keys."""
    text = _ENCODER.encode(value)
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


def hash_file(path: Path) -> str:
    """Return the hexadecimal digest of the bytes of the file at `path`."""
    with wrap_os_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
