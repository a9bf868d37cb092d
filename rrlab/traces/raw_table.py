"""Hold a table that is read in chunks, so that only its converted form is ever in memory as a whole."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd

from rrlab.traces.schema import normalize_column_name
from rrlab.traces.source import TableSource

MAX_HEADER_LINE_NUMBER = 20
SAMPLE_ROW_COUNT = 100
CHUNK_GROWTH_ROW_COUNT = 200_000  # after n times this many rows, a chunk is n times its initial size


@dataclass(frozen=True)
class RawTable:
    """Hold the unvalidated cells of an open table.

    Attributes:
        source: The origin of the table, for error messages.
        sample: The first rows.
        chunks: All rows, indexed by line or row number. There is at least one chunk, and each can be read once.
        has_header: Whether `sample` has every column. In JSON Lines, a key may first appear on any line.
    """

    source: TableSource
    sample: pd.DataFrame
    chunks: Iterator[pd.DataFrame]
    has_header: bool = True

    @classmethod
    def from_chunks(cls, source: TableSource, chunks: Iterable[pd.DataFrame], *, has_header: bool = True) -> RawTable:
        """Read the first of `chunks`, if there is one, for the sample."""
        iterator = iter(chunks)
        first_chunk = next(iterator, pd.DataFrame())
        return cls(source, first_chunk.head(SAMPLE_ROW_COUNT), chain([first_chunk], iterator), has_header)


class HeaderScore(NamedTuple):
    """Rank a row as a candidate for the header. Of equal scores, the first row wins."""

    expected_name_count: int
    has_several_names: bool  # a spreadsheet pads a title with empty cells
    has_several_cells: bool


def score_header(names: Sequence[str], expected_columns: Collection[str]) -> HeaderScore:
    """Return how much `names` resembles the header of a table with `expected_columns`, ignoring letter case."""
    expected_names = {name.lower() for name in expected_columns}
    expected_name_count = sum(normalize_column_name(name).lower() in expected_names for name in names)
    non_empty_count = sum(bool(name.strip()) for name in names)
    return HeaderScore(expected_name_count, non_empty_count > 1, len(names) > 1)


def group_rows[Item](
    items: Iterable[Item], min_row_count: int, count_rows: Callable[[Item], int] = lambda _: 1
) -> Iterator[list[Item]]:
    """Group `items`, which are rows or batches of rows, into chunks of at least `min_row_count` rows, but for the last.

    Converting a chunk has a fixed cost, so chunks grow in proportion to the rows already read. A format whose raw
    rows take more memory gives a smaller `min_row_count`, and so keeps a smaller share of its rows raw.
    """
    group = []
    group_row_count = 0
    total_row_count = 0
    for item in items:
        group.append(item)
        group_row_count += count_rows(item)
        if group_row_count >= min_row_count * max(1, total_row_count / CHUNK_GROWTH_ROW_COUNT):
            yield group
            total_row_count += group_row_count
            group = []
            group_row_count = 0
    if group_row_count:
        yield group


def concatenate_chunks(chunks: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `chunks`, whose column names must be unique. A column that a chunk lacks is missing in its rows.

    Each column's parts are released as soon as it is complete, whereas `pd.concat` holds the whole table twice.
    """
    indices = []
    parts_by_name: dict[str, dict[int, pd.Series]] = {}
    for chunk_index, chunk in enumerate(chunks):
        indices.append(chunk.index)
        for name, values in chunk.items():
            parts_by_name.setdefault(name, {})[chunk_index] = values
    index = indices[0].append(indices[1:])
    columns = {}
    for name in list(parts_by_name):
        columns[name] = _concatenate_column(parts_by_name.pop(name), indices).set_axis(index)
    return pd.DataFrame(columns, index, copy=False)


def _concatenate_column(part_by_chunk: dict[int, pd.Series], indices: list[pd.Index]) -> pd.Series:
    dtype = next(iter(part_by_chunk.values())).dtype
    parts = []
    for chunk_index, index in enumerate(indices):
        part = part_by_chunk.get(chunk_index)
        parts.append(pd.Series(np.nan, index, dtype) if part is None else part)
    return pd.concat(parts, ignore_index=True)
