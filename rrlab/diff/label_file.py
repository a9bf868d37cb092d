"""The file of blind pairs that a person or a judge scores."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from rrlab.diff.text import escape_control_characters, truncate_middle
from rrlab.errors import InputError, format_names
from rrlab.storage.protection import check_output
from rrlab.traces.conversion import convert_to_numbers, convert_to_text
from rrlab.traces.io import get_table_format, read_raw_table, write_traces

ID_COLUMN = "pair_id"
SCORE_COLUMNS = ("score_a", "score_b")
REQUIRED_COLUMNS = (ID_COLUMN, *SCORE_COLUMNS)
# Excel moves the rest of a cell longer than 32,767 characters into new rows.
MAX_SPREADSHEET_CELL_CHARS = 32_000


@dataclass(frozen=True)
class BlindPair:
    """One row of the file, before it is scored. The field names are its headers."""

    pair_id: str
    prompt: str
    output_a: str
    output_b: str


class PairScores(NamedTuple):
    """The scores of one row, each from 0 to 1."""

    score_a: float
    score_b: float


def check_label_output(path: Path, inputs: Sequence[Path]) -> None:
    """Raise an InputError if `path` has an unknown suffix, is one of `inputs`, or exists and may hold labels."""
    get_table_format(path)
    check_output(path, inputs=inputs, is_own=_is_unscored_label_file)


def write_label_file(pairs: Sequence[BlindPair], path: Path) -> None:
    """Write `pairs` with blank scores, in the format that the suffix of `path` selects."""
    max_chars = MAX_SPREADSHEET_CELL_CHARS if get_table_format(path) in (".csv", ".tsv") else None
    table = pd.DataFrame(map(asdict, pairs), dtype=object)
    table = table.map(lambda text: truncate_middle(escape_control_characters(text), max_chars))
    write_traces(table.assign(**dict.fromkeys(SCORE_COLUMNS, float("nan"))), path)


def read_label_file(path: Path) -> dict[str, PairScores]:
    """Return the scores in `path` by pair ID. Other columns, the order of rows and empty rows are ignored.

    Raises:
        InputError: A column is missing, a pair ID is blank or repeated, or a score is blank or not from 0 to 1.
    """
    raw_table, source = read_raw_table(path, REQUIRED_COLUMNS, SCORE_COLUMNS)
    table = raw_table.rename(columns=_normalize_header)
    invalid_names = [name for name in REQUIRED_COLUMNS if list(table.columns).count(name) != 1]
    if invalid_names:
        raise InputError(f"{path}: expected exactly one column each of {format_names(invalid_names)}")
    table = table[list(REQUIRED_COLUMNS)].dropna(how="all")

    pair_ids = convert_to_text(table[ID_COLUMN])
    source.raise_if_invalid(pair_ids.isna(), pair_ids, "but each scored row needs the ID that it was written with")
    source.raise_if_invalid(pair_ids.duplicated(), pair_ids, "which an earlier row has too")
    score_columns = []
    for name in SCORE_COLUMNS:
        scores = convert_to_numbers(table[name], source)
        source.raise_if_invalid(scores.isna(), scores, "but every pair needs both scores, or the sample is biased")
        source.raise_if_invalid(~scores.between(0, 1), table[name], "expected a score from 0 to 1")
        score_columns.append(scores)
    return dict(zip(pair_ids, map(PairScores, *score_columns, strict=True), strict=True))


def _normalize_header(header: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(header).strip().lower())


def _is_unscored_label_file(path: Path) -> bool:
    try:
        table, _ = read_raw_table(path, REQUIRED_COLUMNS)
    except InputError:
        return False
    expected_columns = [*(field.name for field in fields(BlindPair)), *SCORE_COLUMNS]
    return list(table.columns) == expected_columns and bool(table[list(SCORE_COLUMNS)].isna().all(axis=None))
