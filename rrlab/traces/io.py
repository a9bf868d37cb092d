"""Read and write trace tables."""

import json
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from rrlab.config.arguments import validate_arguments
from rrlab.errors import InputError, format_names
from rrlab.storage.atomic import atomic_write
from rrlab.storage.readers import PathLike
from rrlab.traces.column_mapping import (
    MappingOption,
    list_mapped_headers,
    list_numeric_headers,
    parse_table_options,
)
from rrlab.traces.delimited import write_csv
from rrlab.traces.formats import open_table
from rrlab.traces.raw_table import RawTable
from rrlab.traces.schema import COLUMNS, REQUIRED_COLUMNS
from rrlab.traces.source import TableSource
from rrlab.traces.validation import rename_traces, validate_traces

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")  # the formats that are written; more can be read
_MAX_EXACT_INTEGER = 2**53  # in a float64


def get_table_format(path: PathLike) -> str:
    """Return the entry of `TABLE_SUFFIXES` for `path`, a table to write. ".ndjson" counts as ".jsonl".

    Raises:
        InputError: If `path` has any other suffix.
    """
    suffix = Path(path).suffix.lower().replace(".ndjson", ".jsonl")
    if suffix not in TABLE_SUFFIXES:
        raise InputError(f"{path}: to be written, the file name must end in one of {format_names(TABLE_SUFFIXES)}")
    return suffix


@validate_arguments
def read_traces(
    traces: PathLike | pd.DataFrame,
    columns: MappingOption = None,
    *,
    rename_modes: MappingOption = None,
    rename_tasks: MappingOption = None,
) -> pd.DataFrame:
    """Read and validate a trace table.

    Args:
        traces: A .csv, .tsv, .jsonl, .parquet or .xlsx file, or a DataFrame, which is not modified. The first three
            may be compressed as .gz, .bz2, .xz or .zst.
        columns: Maps a schema column to the header that holds it, with an optional unit: {"latency_ms": "e2e:s"}.
        rename_modes: Maps a mode's name in `traces` to its new name: {"fp16_baseline": "fp16"}.
        rename_tasks: The same for tasks.

    Returns:
        The trace table with the schema's names and types, indexed by each row's line or row number in `traces`.

    Raises:
        InputError: If the file cannot be read or the traces are invalid. The message names the row and the column.
    """
    options = parse_table_options(columns=columns, rename_modes=rename_modes, rename_tasks=rename_tasks)
    mapping = None if columns is None else options.columns
    if isinstance(traces, pd.DataFrame):
        table = validate_traces(_prepare_dataframe(traces), mapping)
    else:
        expected_headers = [*COLUMNS, *list_mapped_headers(options.columns)]
        with open_table(traces, expected_headers, list_numeric_headers(options.columns)) as raw_table:
            table = validate_traces(raw_table, mapping)
    return rename_traces(table, options.rename_modes, options.rename_tasks)


def read_raw_table(
    path: PathLike, expected_columns: Collection[str] = COLUMNS, numeric_columns: Collection[str] = ()
) -> tuple[pd.DataFrame, TableSource]:
    """Return all cells that `open_table` yields for the same arguments, indexed by line or row, and their source."""
    with open_table(path, expected_columns, numeric_columns) as raw_table:
        return pd.concat(raw_table.chunks), raw_table.source


@validate_arguments
def write_traces(table: pd.DataFrame, path: PathLike) -> None:
    """Write a trace table atomically, replacing any file at `path`.

    Args:
        table: The trace table. Its index is not written.
        path: The file to write. Its suffix selects the format.

    Raises:
        InputError: If the suffix is not one of `TABLE_SUFFIXES`, or the file cannot be written.
    """
    suffix = get_table_format(path)
    table = table.copy(deep=False)
    table.attrs = {}
    for name in table.select_dtypes("float"):
        if _contains_only_integers(table[name]):
            table[name] = table[name].astype("Int64")
    with atomic_write(path) as temporary_path:
        if suffix == ".parquet":
            table.to_parquet(temporary_path, index=False)
        elif suffix == ".jsonl":
            _write_jsonl(table, temporary_path)
        else:
            write_csv([table], temporary_path, "\t" if suffix == ".tsv" else ",")


def number_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` indexed from 1, which is how error messages count rows."""
    return table.set_axis(np.arange(1, len(table) + 1))


def _prepare_dataframe(frame: pd.DataFrame) -> RawTable:
    original_source = frame.attrs.get("source")
    if isinstance(original_source, TableSource):
        # `read_traces` returned this table, so it has the source's row numbers, and its decimal commas are converted.
        return RawTable.from_chunks(TableSource(original_source.name, original_source.unit), [frame])
    has_required_index_level = any(name in REQUIRED_COLUMNS and name not in frame for name in frame.index.names)
    rows = number_rows(frame.reset_index(drop=not has_required_index_level))
    return RawTable.from_chunks(TableSource("the DataFrame"), [rows])


def _write_jsonl(table: pd.DataFrame, path: Path) -> None:
    records = table.astype(object).where(table.notna(), None).to_dict("records")
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")


def _contains_only_integers(values: pd.Series) -> bool:
    numbers = values.dropna()
    return bool(((numbers % 1 == 0) & (numbers.abs() < _MAX_EXACT_INTEGER)).all())
