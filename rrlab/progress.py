"""Report the progress of a long computation, as DEBUG records of the logger `rrlab.progress`."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger(__name__)

_is_suppressed: ContextVar[bool] = ContextVar("is_progress_suppressed", default=False)


def report_progress(description: str) -> None:
    """Report the step that is now running."""
    if not _is_suppressed.get():
        logger.debug("%s", description)


def track_items[Item](items: Iterable[Item], description: str, total: int, completed: int = 0) -> Iterator[Item]:
    """Yield `items`, and report how many of `total` are complete. `completed` were so before the first item."""
    report_progress(f"{description}: {completed}/{total}")
    for count, item in enumerate(items, completed + 1):
        report_progress(f"{description}: {count}/{total}")
        yield item


@contextmanager
def suppress_progress() -> Iterator[None]:
    """Report nothing inside the block, which is one step of a computation that reports its own progress."""
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)
