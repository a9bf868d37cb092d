"""Read and write CSV and TSV files, including the variants that spreadsheets produce."""

import csv
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from rrlab.errors import InputError
from rrlab.storage.readers import open_binary, open_text
from rrlab.traces.raw_table import MAX_HEADER_LINE_NUMBER, RawTable, group_rows, score_header
from rrlab.traces.schema import is_numeric_column, normalize_column_name
from rrlab.traces.source import TableSource

MIN_CHUNK_ROW_COUNT = 16_384
MAX_HEADER_CHARS = 100_000  # below the csv module's limit on the size of a field
MAX_ERROR_CHARS = 300
SEPARATORS = ",\t;|"

# A spreadsheet evaluates a cell that starts like a formula. The writer prefixes such a cell with an apostrophe, which
# keeps it text, and the reader removes that apostrophe.
_FORMULA_PATTERN = r"'*[=+\-@\t\r]"
_NEGATIVE_NUMBER_PATTERN = r"-\d+(\.\d+)?"
_THOUSANDS_COMMA_PATTERN = r"\s*[1-9]\d{0,2}(,\d{3})+(\.\d*)?\s*"
_THOUSANDS_POINT_PATTERN = r"\s*[1-9]\d{0,2}(\.\d{3})+\s*"
_COUNT_SUFFIXES = ("tokens", "_chars", "_length")


class _Header(NamedTuple):
    line_number: int
    separator: str
    names: list[str]


@contextmanager
def open_delimited(
    path: Path, expected_columns: Collection[str], numeric_columns: Collection[str]
) -> Iterator[RawTable]:
    """Yield the cells of `path` as text, indexed by line number. `formats.open_table` describes the parameters.

    The header line, the separator and the decimal notation are detected.
    """
    header = _detect_header(path, expected_columns)
    numeric_names = {name.lower() for name in numeric_columns}
    numeric_positions = [
        position
        for position, name in enumerate(header.names)
        if is_numeric_column(normalize_column_name(name)) or name.strip().lower() in numeric_names
    ]
    source = TableSource(str(path), "line", _detect_decimal_commas(path, header, numeric_positions))
    with closing(_read_chunks(path, header)) as chunks:
        yield RawTable.from_chunks(source, (_unescape_formulas(chunk, numeric_positions) for chunk in chunks))


def _detect_header(path: Path, expected_columns: Collection[str]) -> _Header:
    """Return the line and separator that yield the most `expected_columns`, since a title may precede the header."""
    with open_text(path) as file:
        lines = list(islice(file, MAX_HEADER_LINE_NUMBER))
    candidates = []
    for line_number, line in enumerate(lines, 1):
        for separator in SEPARATORS:
            reader = csv.reader([line[:MAX_HEADER_CHARS]], delimiter=separator, skipinitialspace=True)
            candidates.append(_Header(line_number, separator, next(reader, [])))
    if not any(candidate.names for candidate in candidates):
        raise InputError(f"{path}: the file is empty")
    return max(candidates, key=lambda candidate: score_header(candidate.names, expected_columns))


def _read_chunks(path: Path, header: _Header) -> Generator[pd.DataFrame]:
    """Yield the lines below `header` as text."""
    column_ids = [str(position) for position in range(len(header.names))]  # header names may repeat
    skipped_line_numbers: list[int] = []
    malformed_rows: list[pyarrow.csv.InvalidRow] = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f" \t{header.separator}"):
            malformed_rows.append(row)
            return "error"
        skipped_line_numbers.append(row.number)
        return "skip"

    read_options = pyarrow.csv.ReadOptions(column_names=column_ids, skip_rows=header.line_number, use_threads=False)
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=header.separator,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=handle_invalid_row,
    )
    convert_options = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(column_ids, pa.large_string()), null_values=[""], strings_can_be_null=True
    )
    next_line_number = header.line_number + 1
    try:
        with open_binary(path) as file:
            batches = pyarrow.csv.open_csv(file, read_options, parse_options, convert_options)
            for cells in map(pa.Table.from_batches, group_rows(batches, MIN_CHUNK_ROW_COUNT, len)):
                line_numbers = next_line_number + np.arange(len(cells) + len(skipped_line_numbers))
                line_numbers = line_numbers[~np.isin(line_numbers, skipped_line_numbers)][: len(cells)]
                next_line_number = line_numbers[-1] + 1
                yield cells.to_pandas(use_threads=False).set_axis(line_numbers).set_axis(header.names, axis="columns")
    except pa.ArrowInvalid as error:
        problem = _diagnose_parse_failure(path, header, malformed_rows) or str(error)
        raise InputError(f"{path}: {problem[:MAX_ERROR_CHARS]}") from error


def _diagnose_parse_failure(path: Path, header: _Header, malformed_rows: list[pyarrow.csv.InvalidRow]) -> str | None:
    """Return why Arrow rejected `path`, or None if the cause is unknown. Arrow has one exception type for all."""
    if malformed_rows:
        row = malformed_rows[0]
        return f"line {row.number}: Expected {row.expected_columns} columns, got {row.actual_columns}: {row.text}"
    try:
        with open_text(path) as file:
            line_count = sum(1 for _ in file)
    except UnicodeDecodeError:
        return "not UTF-8 text; save it as UTF-8"
    return "holds no rows" if line_count <= header.line_number else None


def _unescape_formulas(chunk: pd.DataFrame, numeric_positions: Collection[int]) -> pd.DataFrame:
    for position, (_, values) in enumerate(chunk.items()):
        if position not in numeric_positions and values.str.startswith("'").any():
            chunk.isetitem(position, values.str.replace(f"^'({_FORMULA_PATTERN})", r"\1", regex=True))
    return chunk


def _detect_decimal_commas(path: Path, header: _Header, numeric_positions: list[int]) -> bool:
    """Return whether the numbers in `path` have decimal commas. Any cell may decide that, so it takes its own pass.

    Raises:
        InputError: If every point could separate thousands, and semicolons or a count like 1.185 suggest so.
    """
    if header.separator == ",":
        return False
    has_decimal_point = False
    ambiguous_cells = None
    with closing(_read_chunks(path, header)) as chunks:
        for chunk in chunks:
            for name, values in chunk.iloc[:, numeric_positions].items():
                if _has_decimal_commas(values, header.separator):
                    return True
                if has_decimal_point:
                    continue
                values_with_point = values[values.str.fullmatch(r"[^:]*\.[^:]*")]  # a time of day is not a number
                has_decimal_point = not values_with_point.str.fullmatch(_THOUSANDS_POINT_PATTERN).all()
                is_suspect = header.separator == ";" or normalize_column_name(name).lower().endswith(_COUNT_SUFFIXES)
                if is_suspect and ambiguous_cells is None and not values_with_point.empty:
                    ambiguous_cells = values_with_point
    if ambiguous_cells is not None and not has_decimal_point:
        TableSource(str(path), "line").raise_if_invalid(
            ambiguous_cells.notna(),
            ambiguous_cells,
            "where the point may separate thousands; save the file without thousands separators, or comma-separated",
        )
    return False


def _has_decimal_commas(values: pd.Series, separator: str) -> bool:
    values_with_comma = values[values.str.contains(",", regex=False)]
    if values_with_comma.empty:
        return False
    # Commas that could all be thousands separators are ambiguous, unless semicolons indicate the locale.
    return separator == ";" or not values_with_comma.str.fullmatch(_THOUSANDS_COMMA_PATTERN).all()


def write_csv(parts: Iterable[pd.DataFrame], path: Path, separator: str = ",") -> None:
    """Write `parts`, which must have the same columns, as one table. Text that starts like a formula is escaped."""
    with path.open("w", encoding="utf-8", newline="") as file:
        for part_index, part in enumerate(parts):
            table = part.copy(deep=False)
            quoting: int = csv.QUOTE_MINIMAL
            for name in table.select_dtypes(["object", "str"]):
                text = table[name].astype("str")
                # Minimal quoting covers only the writer's own line terminator, so it would leave "\r" unquoted.
                if text.str.contains("\r", regex=False).any():
                    quoting = csv.QUOTE_NONNUMERIC
                table[name] = _escape_formulas(text)
            table.to_csv(file, sep=separator, index=False, header=part_index == 0, lineterminator="\n", quoting=quoting)


def format_csv_cells(text: pd.Series) -> pd.Series:
    """Return each of `text` as a cell of a comma-separated file: escaped like in `write_csv`, and quoted if needed."""
    text = _escape_formulas(text.astype("str"))
    needs_quotes = text.str.contains('[",\r\n]')
    if not needs_quotes.any():
        return text
    return text.mask(needs_quotes, '"' + text.str.replace('"', '""', regex=False) + '"')


def _escape_formulas(text: pd.Series) -> pd.Series:
    formula_mask = text.str.match(_FORMULA_PATTERN) & ~text.str.fullmatch(_NEGATIVE_NUMBER_PATTERN)
    if not formula_mask.any():
        return text
    return text.mask(formula_mask, "'" + text)
