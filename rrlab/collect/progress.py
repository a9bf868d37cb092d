"""Progress of a collection, reported to a listener. The default listener writes log records."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

LOG_INTERVAL_S = 30

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkEstimate:
    """An amount of work: its rows, their engine time at the reference speed of `time_estimate`, and its launches."""

    row_count: int
    engine_s: float
    launch_count: int


class LaunchStatistics(Protocol):
    """The launches of a running collection so far. Their time includes warming up and stopping servers."""

    launch_count: int
    total_launch_time_s: float


class ProgressListener(Protocol):
    """A receiver of progress. The row counts include the rows that the journal held at the start."""

    def start(self, completed_rows: int, total_rows: int) -> None:
        """Begin a collection."""

    def update(self, completed_rows: int, total_rows: int, remaining_s: float) -> None:
        """Report new rows, the total that is now expected, and the estimated time until then."""

    def stop(self) -> None:
        """End the collection, whether it is complete or not."""


class LoggingProgressListener:
    """A listener that logs at INFO level, at most every LOG_INTERVAL_S seconds and on completion."""

    def __init__(self) -> None:
        self._next_log_s = 0.0

    def start(self, completed_rows: int, total_rows: int) -> None:
        self._next_log_s = monotonic() + LOG_INTERVAL_S

    def update(self, completed_rows: int, total_rows: int, remaining_s: float) -> None:
        now_s = monotonic()
        if completed_rows < total_rows and now_s < self._next_log_s:
            return
        self._next_log_s = now_s + LOG_INTERVAL_S
        minutes, seconds = divmod(round(remaining_s), 60)
        logger.info("Measured %d/%d rows, %d min %d s left", completed_rows, total_rows, minutes, seconds)

    def stop(self) -> None:
        pass


_installed_listener: ContextVar[ProgressListener | None] = ContextVar("progress_listener", default=None)


@contextmanager
def use_progress_listener(listener: ProgressListener) -> Iterator[None]:
    """Report the progress of every collection inside the block to `listener` instead of the log."""
    token = _installed_listener.set(listener)
    try:
        yield
    finally:
        _installed_listener.reset(token)


class ProgressTracker:
    """The progress of a running collection, which corrects the estimate of its time by the speed so far.

    Args:
        listener: The receiver of every update.
        completed_rows: The rows that the journal holds.
        remaining: The work that is expected.
        launches: The source of the time that a launch takes.
    """

    def __init__(
        self, listener: ProgressListener, completed_rows: int, remaining: WorkEstimate, launches: LaunchStatistics
    ) -> None:
        self._listener = listener
        self._launches = launches
        self._start_s = monotonic()
        self._completed_rows = completed_rows
        self._completed_engine_s = 0.0
        self._set_totals(remaining)

    def add_rows(self, row_count: int, engine_s: float) -> None:
        """Count `row_count` rows as measured, whose engine time was estimated as `engine_s`."""
        self._completed_rows += row_count
        self._completed_engine_s += engine_s
        self._update_listener()

    def set_remaining_work(self, remaining: WorkEstimate) -> None:
        """Replace the expected work, as after a round."""
        previous_total_rows = self._total_rows
        self._set_totals(remaining)
        if self._total_rows != previous_total_rows and self._completed_engine_s:
            self._update_listener()

    def _set_totals(self, remaining: WorkEstimate) -> None:
        self._total_rows: int = self._completed_rows + remaining.row_count
        self._total_engine_s = self._completed_engine_s + remaining.engine_s
        self._total_launch_count = self._launches.launch_count + remaining.launch_count

    def _update_listener(self) -> None:
        self._listener.update(self._completed_rows, self._total_rows, self._estimate_remaining_s())

    def _estimate_remaining_s(self) -> float:
        if self._completed_rows >= self._total_rows or not self._completed_engine_s:
            return 0.0
        launches = self._launches
        measuring_s = max(monotonic() - self._start_s - launches.total_launch_time_s, 0)
        remaining_engine_s = max(self._total_engine_s - self._completed_engine_s, 0)
        remaining_launch_count = max(self._total_launch_count - launches.launch_count, 0)
        remaining_launch_s = remaining_launch_count * launches.total_launch_time_s / max(launches.launch_count, 1)
        return remaining_engine_s * measuring_s / self._completed_engine_s + remaining_launch_s


@contextmanager
def track_progress(
    completed_rows: int, remaining: WorkEstimate, launches: LaunchStatistics
) -> Iterator[ProgressTracker]:
    """Start the installed listener, or else a logging one, and yield a tracker that updates it."""
    listener = _installed_listener.get() or LoggingProgressListener()
    listener.start(completed_rows, completed_rows + remaining.row_count)
    try:
        yield ProgressTracker(listener, completed_rows, remaining, launches)
    finally:
        listener.stop()
