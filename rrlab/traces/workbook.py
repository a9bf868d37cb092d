"""Read the table in an .xlsx workbook."""

import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from datetime import datetime, time
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any, NamedTuple
from warnings import catch_warnings

import pandas as pd

from rrlab.errors import InputError, format_names
from rrlab.storage.readers import check_content_size
from rrlab.traces.raw_table import MAX_HEADER_LINE_NUMBER, HeaderScore, RawTable, score_header
from rrlab.traces.schema import REQUIRED_COLUMNS
from rrlab.traces.source import TableSource

CHUNK_ROW_COUNT = 4096
SEARCH_BLOCK_BYTES = 2**20
_FORMULA_PATTERN = re.compile(rb"<(?:\w+:)?f[ />]")
_MERGED_RANGE_PATTERN = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_RECALCULATION_PATTERN = re.compile(rb'fullCalcOnLoad="(?:1|true)"')


class _SheetHeader(NamedTuple):
    sheet: Any
    row_number: int
    names: list[str]
    score: HeaderScore


@contextmanager
def open_workbook(path: Path, expected_columns: Collection[str]) -> Iterator[RawTable]:
    """Yield the cells, as text, of the one visible sheet whose header has `expected_columns`.

    Raises:
        InputError: If `path` is not a workbook, is too large when decompressed, has a table on several sheets, or has
            merged cells or a formula that was never calculated in its table.
    """
    import openpyxl

    # openpyxl warns about each feature that it could not write back, such as conditional formats.
    with catch_warnings(action="ignore", category=UserWarning):
        with _wrap_workbook_errors(path):
            with zipfile.ZipFile(path) as archive:
                check_content_size(path, sum(member.file_size for member in archive.infolist()))
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(workbook):
            with _wrap_workbook_errors(path):
                sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
                headers = [header for sheet in sheets if (header := _detect_header(sheet, expected_columns))]
            header = _select_sheet(headers, path)
            with _wrap_workbook_errors(path):
                _check_cells_unmerged(header, path)
                _check_formulas_calculated(header, path)
            yield RawTable.from_chunks(TableSource(str(path)), _read_chunks(header, path))


@contextmanager
def _wrap_workbook_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    # openpyxl has no exception of its own for a damaged file. An XML parser's error is a SyntaxError.
    except (zipfile.BadZipFile, zlib.error, LookupError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"{path}: not a readable .xlsx workbook ({error})") from error


def _detect_header(sheet: Any, expected_columns: Collection[str]) -> _SheetHeader | None:
    """Return the row of `sheet` that has the most `expected_columns`, or None if the sheet is empty."""
    sheet.reset_dimensions()  # some writers state too small a range, which would drop rows
    candidates = []
    for row_number, row in enumerate(islice(sheet.values, MAX_HEADER_LINE_NUMBER), 1):
        names = ["" if value is None else str(value) for value in row]
        if any(names):
            candidates.append(_SheetHeader(sheet, row_number, names, score_header(names, expected_columns)))
    return max(candidates, key=lambda candidate: candidate.score, default=None)


def _select_sheet(headers: list[_SheetHeader], path: Path) -> _SheetHeader:
    """Return the only one of `headers` that could be the table's. Sheets of notes or summaries are ignored."""
    if not headers:
        raise InputError(f"{path}: the file is empty")
    best_count = max(header.score.expected_name_count for header in headers)
    min_count = min(best_count, len(REQUIRED_COLUMNS))
    candidates = [header for header in headers if header.score.expected_name_count >= min_count]
    if len(candidates) > 1:
        raise InputError(
            f"{path}: the sheets {format_names(header.sheet.title for header in candidates)} could each be the traces; "
            "put all of its rows on one sheet, and hide or delete the others"
        )
    return candidates[0]


def _check_cells_unmerged(header: _SheetHeader, path: Path) -> None:
    """Raise an InputError if cells below the header are merged, since only the first of them holds the value."""
    from openpyxl.worksheet.cell_range import CellRange

    # A read-only sheet has no `merged_cells`.
    with zipfile.ZipFile(path) as archive:
        references = [
            match[1] for match in _search_member(archive, header.sheet._worksheet_path, _MERGED_RANGE_PATTERN)
        ]
    for reference in references:
        cells = CellRange(reference.decode())
        if cells.max_row > header.row_number and any(header.names[cells.min_col - 1 : cells.max_col]):
            raise InputError(
                f"{path}: the cells {cells.coord} are merged, so only the first has a value; unmerge and fill them, "
                "or write the file with to_excel(..., merge_cells=False)"
            )


def _check_formulas_calculated(header: _SheetHeader, path: Path) -> None:
    """Raise an InputError if a formula in the table has no result, which openpyxl would read as a blank cell."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        sheet_names = [name for name in archive.namelist() if name.startswith("xl/worksheets/")]
        if not any(any(_search_member(archive, name, _FORMULA_PATTERN)) for name in sheet_names):
            return
        # XlsxWriter stores 0 as the result of every formula, and asks the spreadsheet program to calculate them.
        missing_results = (None, 0) if _RECALCULATION_PATTERN.search(archive.read("xl/workbook.xml")) else (None,)
    bounds = {"min_row": header.row_number, "max_col": len(header.names)}
    with closing(openpyxl.load_workbook(path, read_only=True)) as workbook:
        formula_sheet = workbook[header.sheet.title]
        formula_sheet.reset_dimensions()
        formula_cells = chain.from_iterable(formula_sheet.iter_rows(**bounds))
        for formula, result in zip(formula_cells, chain.from_iterable(header.sheet.iter_rows(**bounds)), strict=True):
            is_empty_text = result.data_type == "str"
            if formula.data_type == "f" and result.value in missing_results and not is_empty_text:
                raise InputError(
                    f"{path}: the formula in cell {formula.coordinate} has never been calculated; recalculate and "
                    "save the workbook in a spreadsheet program, or write values instead of formulas"
                )


def _format_cell(value: object) -> str | None:
    if isinstance(value, datetime) and value.time() == time.min:  # A workbook stores a date as its midnight.
        return value.date().isoformat()
    return None if value in (None, "") else str(value)


def _search_member(archive: zipfile.ZipFile, name: str, pattern: re.Pattern[bytes]) -> Iterator[re.Match[bytes]]:
    """Yield the matches of `pattern`, each of which must lie within one tag, in the XML file `name` of `archive`."""
    with archive.open(name) as file:
        last_tag = b""
        while block := file.read(SEARCH_BLOCK_BYTES):
            text = last_tag + block
            last_tag_start = max(text.rfind(b"<"), 0)
            yield from pattern.finditer(text, 0, last_tag_start)
            last_tag = text[last_tag_start:][:SEARCH_BLOCK_BYTES]
        yield from pattern.finditer(last_tag)


def _read_rows(header: _SheetHeader) -> Iterator[tuple[int, list[str | None]]]:
    """Yield the number and the cells of each row below the header.

    The sheet's own `iter_rows` retains the element and the attributes of every row, which can exceed the table's size.
    """
    from openpyxl.worksheet._reader import DATA_TAG, ROW_TAG, WorkSheetParser
    from openpyxl.xml.functions import iterparse

    sheet = header.sheet
    workbook = sheet.parent
    with sheet._get_source() as source:
        parser = WorkSheetParser(
            source,
            sheet._shared_strings,
            data_only=True,
            epoch=workbook.epoch,
            date_formats=workbook._date_formats,
            timedelta_formats=workbook._timedelta_formats,
        )
        rows_element = None
        for event, element in iterparse(source, ("start", "end")):
            if element.tag == ROW_TAG and event == "end":
                row_number, cells = parser.parse_row(element)
                parser.row_dimensions.clear()
                if rows_element is not None:
                    rows_element.clear()
                if row_number > header.row_number:
                    values = {cell["column"]: cell["value"] for cell in cells}
                    yield row_number, [_format_cell(values.get(index + 1)) for index in range(len(header.names))]
            elif element.tag == DATA_TAG:
                rows_element = element


def _read_chunks(header: _SheetHeader, path: Path) -> Iterator[pd.DataFrame]:
    with _wrap_workbook_errors(path):
        for batch in batched(_read_rows(header), CHUNK_ROW_COUNT, strict=False):
            row_numbers, cells = zip(*batch, strict=True)
            yield pd.DataFrame(cells, list(row_numbers), header.names, dtype="str")
