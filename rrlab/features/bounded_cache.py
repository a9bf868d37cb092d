"""A cache with a limit in bytes. Exported hooks inline this module: use Python 3.10."""

import threading
from collections.abc import Hashable, Mapping
from typing import Any

MAX_CACHE_BYTES = 32 * 2**20
ENTRY_BYTES = 640  # an upper bound on a key and a record, without the record's texts, and their share of a dict


class BoundedCache:
    """Holds at most `max_bytes` in two generations. When the current one is full, the previous one is dropped.

    It is thread-safe. Only writers take the lock, so a reader that races can miss.
    """

    def __init__(self, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self._max_generation_bytes = max_bytes // 2
        self._lock = threading.Lock()
        self._current: dict[Hashable, Any] = {}
        self._previous: dict[Hashable, Any] = {}
        self._current_bytes = 0

    def get_entry(self, key: Hashable) -> Any:
        """Return the entry of `key`, or None."""
        return self._current.get(key) or self._previous.get(key)

    def add_entries(self, entries: Mapping[Any, Any], size_bytes: int) -> None:
        """Store `entries`, whose total size is `size_bytes`, unless they exceed a generation."""
        if size_bytes > self._max_generation_bytes:
            return
        with self._lock:
            if self._current_bytes + size_bytes > self._max_generation_bytes:
                self._previous = self._current
                self._current = {}
                self._current_bytes = 0
            self._current.update(entries)
            self._current_bytes += size_bytes
