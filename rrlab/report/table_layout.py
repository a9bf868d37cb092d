"""Lay out a table as lines of a given width, without dropping a column or splitting a number.

Headers wrap first, then long names. A table that is still too wide continues below in further parts, each of which
repeats the columns that identify a row.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from rich.cells import cell_len, chop_cells

from rrlab.report.formatting import TextTable

COLUMN_SEPARATOR = "  "
HIGHLIGHT_MARK = " *"
MAX_HEADER_LINES = 3
# No formatted number is this wide, even with its interval, so only text is ever wrapped.
MIN_WRAPPED_WIDTH = 26
WORD_BOUNDARY = re.compile(r"(?<= )")
NAME_BOUNDARY = re.compile(r"(?<= )|(?<=\w[-_/:=])")
NUMBER_START = re.compile(r"[-+<>]?\d")


@dataclass(frozen=True)
class _Column:
    header: str
    cells: Sequence[str]
    width: int
    is_numeric: bool


def format_table(table: TextTable, width: int, highlighted_row: str | None = None) -> list[str]:
    """Return the lines of `table` within `width` columns. The row named `highlighted_row` gets `HIGHLIGHT_MARK`."""
    lines = []
    for part in _split_into_parts(_mark_row(table, highlighted_row), width):
        lines += ["", *_format_part(part)]
    return lines[1:]


def fits_width(table: TextTable, width: int, highlighted_row: str | None = None) -> bool:
    """Return whether `format_table` lays out `table` in one part."""
    return len(_split_into_parts(_mark_row(table, highlighted_row), width)) <= 1


def _mark_row(table: TextTable, row_name: str | None) -> TextTable:
    rows = [[name + HIGHLIGHT_MARK if name == row_name else name, *cells] for name, *cells in table.rows]
    return table._replace(rows=rows)


def _split_into_parts(table: TextTable, width: int) -> list[list[_Column]]:
    if not table.rows:
        return []
    columns = [_create_column(header, cells) for header, *cells in zip(table.headers, *table.rows, strict=True)]
    for line_count in range(1, MAX_HEADER_LINES + 1):
        columns = [_wrap_header(column, line_count) for column in columns]
        if _measure_width(columns) <= width:
            return [columns]
    while _measure_width(columns) > width:
        max_width = max(column.width for column in columns)
        if max_width <= MIN_WRAPPED_WIDTH:
            break
        columns = [replace(column, width=min(column.width, max_width - 1)) for column in columns]
    key_count = _count_key_columns(table)
    parts = [columns[:key_count]]
    for column in columns[key_count:]:
        if len(parts[-1]) > key_count and _measure_width([*parts[-1], column]) > width:
            parts.append(columns[:key_count])
        parts[-1].append(column)
    return parts


def _create_column(header: str, cells: Sequence[str]) -> _Column:
    is_numeric = any(NUMBER_START.match(cell) for cell in cells)
    return _Column(header, cells, max(map(cell_len, [header, *cells])), is_numeric)


def _wrap_header(column: _Column, line_count: int) -> _Column:
    """Return `column` at the smallest width that holds its cells, and its header on `line_count` lines."""
    width = max(map(cell_len, [*column.header.split(), *column.cells]))
    while len(_wrap_text(column.header, width, WORD_BOUNDARY)) > line_count:
        width += 1
    return replace(column, width=width)


def _measure_width(columns: Sequence[_Column]) -> int:
    return sum(column.width for column in columns) + len(COLUMN_SEPARATOR) * (len(columns) - 1)


def _count_key_columns(table: TextTable) -> int:
    """Return 1 if the first column identifies each row, and 2 if it names groups of rows."""
    names = [row[0] for row in table.rows]
    return 1 if all(names) and len(set(names)) == len(names) else 2


def _format_part(columns: Sequence[_Column]) -> list[str]:
    columns = [replace(columns[0], is_numeric=False), *columns[1:]]
    headers = [_wrap_text(column.header, column.width, WORD_BOUNDARY) for column in columns]
    header_height = max(map(len, headers))
    lines = _format_row([[""] * (header_height - len(header)) + header for header in headers], columns)
    lines.append("-" * _measure_width(columns))
    for row_index in range(len(columns[0].cells)):
        cells = [_wrap_cell(column.cells[row_index], column.width) for column in columns]
        lines += _format_row(cells, columns)
    return lines


def _wrap_cell(cell: str, width: int) -> list[str]:
    """Return the lines of `cell`. Continuation lines are indented, so that they do not read as further rows."""
    if cell_len(cell) <= width:
        return [cell]
    first_line, *other_lines = _wrap_text(cell, width - 1, NAME_BOUNDARY)
    return [first_line, *(f" {line}" for line in other_lines)]


def _wrap_text(text: str, width: int, boundary: re.Pattern[str]) -> list[str]:
    """Break `text` at matches of `boundary`, and elsewhere only inside a word that is wider than `width`."""
    lines = [""]
    for word in boundary.split(text):
        for piece in [word] if cell_len(word.rstrip()) <= width else chop_cells(word, width):
            if cell_len((lines[-1] + piece).rstrip()) > width:
                lines.append("")
            lines[-1] += piece
    return [line.rstrip() for line in lines]


def _format_row(cells: Sequence[Sequence[str]], columns: Sequence[_Column]) -> list[str]:
    lines = []
    for texts in zip_longest(*cells, fillvalue=""):
        aligned_texts = []
        for text, column in zip(texts, columns, strict=True):
            padding = " " * (column.width - cell_len(text))
            aligned_texts.append(padding + text if column.is_numeric else text + padding)
        lines.append(COLUMN_SEPARATOR.join(aligned_texts).rstrip())
    return lines
