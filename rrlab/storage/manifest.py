"""The record of the files that rrlab has written into a directory.

It is append-only JSON Lines, so commands that share a directory need no lock, and a crash loses no earlier entry.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from rrlab.storage.readers import read_text, wrap_os_errors

MANIFEST_NAME = ".rrlab-manifest.jsonl"
MANIFEST_FORMAT = 1


class ManifestEntry(NamedTuple):
    """One version of one file. `name` is a POSIX path relative to the manifest's directory."""

    command: str
    name: str
    digest: str


def read_manifest(directory: Path) -> list[ManifestEntry]:
    """Return the entries of the manifest in `directory`, oldest first; an empty list if there is none."""
    path = directory / MANIFEST_NAME
    if not path.is_file():
        return []
    entries = []
    for line in read_text(path).splitlines():
        try:
            record = json.loads(line)
        except ValueError:  # A write that was cut off. Its file was not moved into the directory.
            continue
        match record:
            case {"command": str(command), "name": str(name), "digest": str(digest)}:
                entries.append(ManifestEntry(command, name, digest))
    return entries


def append_to_manifest(directory: Path, entries: Iterable[ManifestEntry]) -> None:
    """Add those of `entries` that the manifest in `directory` lacks, and flush them to disk."""
    recorded_entries = set(read_manifest(directory))
    text = ""
    for entry in entries:
        if entry not in recorded_entries:
            # The newline comes first, so that an entry never continues a line that was cut off.
            text += "\n" + json.dumps({"format": MANIFEST_FORMAT, **entry._asdict()})
    if not text:
        return
    path = directory / MANIFEST_NAME
    with wrap_os_errors(path), path.open("a", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
