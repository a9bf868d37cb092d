"""Open a table in any supported format, without validating its cells."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow as pa

from rrlab.errors import InputError, format_names
from rrlab.storage.readers import (
    COMPRESSION_SUFFIXES,
    PathLike,
    check_content_size,
    check_size,
    get_content_suffix,
    read_json_lines,
    wrap_os_errors,
)
from rrlab.traces.delimited import open_delimited
from rrlab.traces.raw_table import RawTable, group_rows
from rrlab.traces.schema import COLUMNS
from rrlab.traces.source import TableSource
from rrlab.traces.workbook import open_workbook

MIN_JSONL_CHUNK_ROW_COUNT = 4096
MIN_PARQUET_CHUNK_ROW_COUNT = 16_384
_PARQUET_BUFFER_BYTES = 2**16  # for each column
_MIN_CELL_BYTES = 8  # of a number, or of the offset of a string


@contextmanager
def open_table(
    path: PathLike, expected_columns: Collection[str] = COLUMNS, numeric_columns: Collection[str] = ()
) -> Iterator[RawTable]:
    """Yield the cells of `path`. Those of a CSV, TSV or .xlsx file are text.

    Args:
        path: A .csv, .tsv or .jsonl file, which may be compressed, or a .parquet or .xlsx file.
        expected_columns: The names by which the header of a CSV, TSV or .xlsx file is detected.
        numeric_columns: The headers, in addition to the schema's, whose cells may have a decimal comma.

    Raises:
        InputError: If the file has another suffix, exceeds the size limit, or cannot be read or parsed.
    """
    path = Path(path)
    content_suffix = get_content_suffix(path)
    with wrap_os_errors(path):
        if content_suffix in (".jsonl", ".ndjson"):
            yield RawTable.from_chunks(TableSource(str(path), "line"), _read_jsonl_chunks(path), has_header=False)
        elif content_suffix in (".csv", ".tsv"):
            check_size(path)
            with open_delimited(path, expected_columns, numeric_columns) as raw_table:
                yield raw_table
        elif path.suffix.lower() == ".parquet":
            check_size(path)
            yield RawTable.from_chunks(TableSource(str(path)), _read_parquet_chunks(path))
        elif path.suffix.lower() == ".xlsx":
            check_size(path)
            with open_workbook(path, expected_columns) as raw_table:
                yield raw_table
        else:
            raise InputError(
                f"{path}: a table's name must end in one of '.csv', '.tsv', '.jsonl', '.parquet', '.xlsx'. The first "
                f"three may be followed by one of {format_names(COMPRESSION_SUFFIXES)}"
            )


def _read_jsonl_chunks(path: Path) -> Iterator[pd.DataFrame]:
    return map(_tabulate_records, group_rows(read_json_lines(path), MIN_JSONL_CHUNK_ROW_COUNT))


def _tabulate_records(numbered_records: list[tuple[int, dict[str, object]]]) -> pd.DataFrame:
    record_by_line = dict(numbered_records)
    # The object dtype keeps a long numeric id from being rounded to a float.
    return pd.DataFrame(record_by_line.values(), list(record_by_line), dtype=object)


def _read_parquet_chunks(path: Path) -> Iterator[pd.DataFrame]:
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False) as file:
            metadata = file.metadata
            check_content_size(path, metadata.num_rows * metadata.num_columns * _MIN_CELL_BYTES)
            row_groups = map(metadata.row_group, range(metadata.num_row_groups))
            check_content_size(path, sum(row_group.total_byte_size for row_group in row_groups))
            row_count = 0
            byte_count = 0
            batches = file.iter_batches(MIN_PARQUET_CHUNK_ROW_COUNT, use_threads=False)
            for batch in map(pa.Table.from_batches, group_rows(batches, MIN_PARQUET_CHUNK_ROW_COUNT, len)):
                byte_count += batch.nbytes  # the metadata counts a repeated string once
                check_content_size(path, byte_count)
                yield _convert_parquet_batch(batch, row_count)
                row_count += batch.num_rows
    except pa.ArrowException as error:
        raise InputError(f"{path}: not a readable Parquet file ({error})") from error


def _convert_parquet_batch(batch: pa.Table, row_offset: int) -> pd.DataFrame:
    """Return `batch`, which starts at `row_offset`, with any named index of its DataFrame as columns."""
    frame = batch.to_pandas(use_threads=False)
    for index in (batch.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict):  # pandas stores only the bounds of a RangeIndex
            full_index = pd.RangeIndex(index["start"], index["stop"], index["step"], name=index["name"])
            if len(full_index) >= row_offset + len(frame):
                frame.index = full_index[row_offset : row_offset + len(frame)]
    index_names = [name for name in frame.index.names if name is not None and name not in frame]
    if index_names:
        frame = frame.reset_index(index_names)
    return frame.set_axis(pd.RangeIndex(row_offset + 1, row_offset + 1 + len(frame)))
