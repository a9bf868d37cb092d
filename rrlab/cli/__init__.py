"""Argument parsing and printing. Each command imports its workflow when it runs, which keeps --help fast."""

import atexit
import gc
import logging
import signal
import sys

from rrlab.cli.app import app
from rrlab.errors import InputError

INPUT_ERROR_EXIT_CODE = 2


def main() -> None:
    """Run the `rrlab` command, and print an InputError without a traceback."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A scheduler's stop is handled like Ctrl-C.
    atexit.register(gc.freeze)  # This skips the final collection of every imported module.
    _configure_logging()
    try:
        app()
    except InputError as error:
        print(f"rrlab: {error}", file=sys.stderr)
        sys.exit(INPUT_ERROR_EXIT_CODE)


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("rrlab: %(message)s"))
    logger = logging.getLogger("rrlab")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
