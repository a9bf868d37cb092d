"""Print sentences and tables to standard output. Names are printed as text, never interpreted as markup."""

import shutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from rich.console import Console

from rrlab.report.formatting import TextTable, drop_blank_columns, wrap_sentence
from rrlab.report.policy_table import build_console_policy_tables
from rrlab.report.table_layout import format_table

if TYPE_CHECKING:
    from rrlab.evaluate.metrics import PolicyMetrics

MAX_SENTENCE_WIDTH = 100


def get_console_width() -> int:
    """Return $COLUMNS or the terminal's width, and 80 if the output is redirected."""
    return shutil.get_terminal_size().columns


def print_lines(*lines: str, style: str | None = None, bullet: str = "") -> None:
    """Print each of `lines` after `bullet`, wrapped to the console's width, in a Rich `style`."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    width = min(get_console_width(), MAX_SENTENCE_WIDTH)
    for line in lines:
        console.print(wrap_sentence(line, width, bullet), style=style)


def print_section(title: str, sentences: Sequence[str]) -> None:
    """Print `sentences` as a list under `title`, or nothing if there are none."""
    if sentences:
        print_lines("", title, style="bold")
        print_lines(*sentences, bullet="- ")


def print_table(table: TextTable, highlighted_row: str | None = None) -> None:
    """Print a blank line, then `table` without its blank columns. The row named `highlighted_row` is marked."""
    lines = format_table(drop_blank_columns(table), get_console_width(), highlighted_row)
    if lines:
        print("", *lines, sep="\n")


def print_policy_table(metrics: Mapping[str, PolicyMetrics], highlighted_row: str | None = None) -> None:
    """Print one row for each policy in `metrics`, with speed and quality apart unless the console is wide."""
    for table in build_console_policy_tables(metrics, get_console_width(), highlighted_row):
        print_table(table, highlighted_row)
