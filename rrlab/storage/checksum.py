"""A checksum inside a file, which shows that the file is unedited wherever it is copied."""

from collections.abc import Mapping

from rrlab.storage.hashing import hash_value

CHECKSUM_KEY = "checksum"
CHECKSUM_COMMENT = "# rrlab checksum: "


def add_checksum(document: Mapping[str, object]) -> dict[str, object]:
    """Return `document` with the digest of all of its other keys under `checksum`."""
    content = {key: value for key, value in document.items() if key != CHECKSUM_KEY}
    return content | {CHECKSUM_KEY: hash_value(content)}


def has_valid_checksum(document: Mapping[str, object]) -> bool:
    """Return whether `document` has a checksum that matches its content."""
    return document.get(CHECKSUM_KEY) == add_checksum(document)[CHECKSUM_KEY]


def add_checksum_comment(text: str) -> str:
    """Return Python or shell source `text`, which ends with a newline, followed by a comment with its digest."""
    return f"{text}{CHECKSUM_COMMENT}{hash_value(text)}\n"


def has_valid_checksum_comment(text: str) -> bool:
    """Return whether `text` ends with the comment that `add_checksum_comment` gives the text before it."""
    source, _, _ = text.rpartition(CHECKSUM_COMMENT)
    return text == add_checksum_comment(source)
