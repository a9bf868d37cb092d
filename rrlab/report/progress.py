"""Show progress on stderr: a bar for a collection, and a status line for a computation."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from rrlab.collect.progress import use_progress_listener
from rrlab.progress import logger as progress_logger

STATUS_INTERVAL_S = 5  # between two lines, if stderr is not a terminal
ERASE_LINE = "\r\x1b[K"


def format_duration(duration_s: float) -> str:
    """Return `duration_s` as in "1 h 40 min", with seconds only below ten minutes."""
    minutes, seconds = divmod(round(duration_s), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    if minutes >= 10:
        return f"{minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


class StatusLine(logging.Handler):
    """A handler that shows the latest progress record on one line of the terminal `console`."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._is_shown = False

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()[: self._console.width - 1]  # A wrapped line could not be erased.
        print(ERASE_LINE + text, end="", file=self._console.file, flush=True)
        self._is_shown = True

    def erase(self, _record: logging.LogRecord | None = None) -> bool:
        """Erase the line. It returns True, so that it can be a filter of another handler on the same terminal."""
        if self._is_shown:
            print(ERASE_LINE, end="", file=self._console.file, flush=True)
        self._is_shown = False
        return True


class StatusLog(logging.Handler):
    """A handler that logs a progress record at INFO level at most every `STATUS_INTERVAL_S` seconds."""

    def __init__(self) -> None:
        super().__init__()
        self._next_log_s = monotonic() + STATUS_INTERVAL_S

    def emit(self, record: logging.LogRecord) -> None:
        if monotonic() >= self._next_log_s:
            self._next_log_s = monotonic() + STATUS_INTERVAL_S
            logging.getLogger("rrlab").info("%s", record.getMessage())


class ProgressBar:
    """A progress listener that draws on `console`, in place of `status_line`, while a collection runs."""

    def __init__(self, console: Console, status_line: StatusLine) -> None:
        self._status_line = status_line
        self._progress = Progress(
            TextColumn("Measuring"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            console=console,
        )
        self._task_id = self._progress.add_task("")

    def start(self, completed_rows: int, total_rows: int) -> None:
        self._progress.reset(self._task_id, completed=completed_rows, total=total_rows, description="")
        self._status_line.erase()
        self._progress.start()

    def update(self, completed_rows: int, total_rows: int, remaining_s: float) -> None:
        description = f"{format_duration(remaining_s)} left"
        self._progress.update(self._task_id, completed=completed_rows, total=total_rows, description=description)

    def stop(self) -> None:
        self._progress.stop()


@contextmanager
def _handle_progress(handler: logging.Handler) -> Iterator[None]:
    """Send the progress records of the block to `handler` alone."""
    previous_level = progress_logger.level
    progress_logger.setLevel(logging.DEBUG)
    progress_logger.addHandler(handler)
    progress_logger.propagate = False
    try:
        yield
    finally:
        progress_logger.propagate = True
        progress_logger.removeHandler(handler)
        progress_logger.setLevel(previous_level)


@contextmanager
def show_progress() -> Iterator[None]:
    """Draw the progress of the block if stderr is a terminal. Otherwise log it."""
    console = Console(stderr=True, highlight=False)
    if not console.is_terminal or console.is_dumb_terminal:
        with _handle_progress(StatusLog()):
            yield
        return
    status_line = StatusLine(console)
    with ExitStack() as stack:
        stack.callback(status_line.erase)
        for handler in logging.getLogger("rrlab").handlers:
            handler.addFilter(status_line.erase)
            stack.callback(handler.removeFilter, status_line.erase)
        stack.enter_context(_handle_progress(status_line))
        stack.enter_context(use_progress_listener(ProgressBar(console, status_line)))
        yield
