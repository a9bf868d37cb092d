"""Validate a raw table against the trace schema."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from rrlab.errors import InputError, format_names
from rrlab.traces.column_mapping import ColumnMapping, convert_chunks
from rrlab.traces.conversion import convert_to_numbers, convert_to_text
from rrlab.traces.raw_table import RawTable
from rrlab.traces.renaming import rename_labels
from rrlab.traces.schema import (
    ALLOWED_VALUES,
    COLUMNS,
    REQUIRED_COLUMNS,
    NumericColumn,
    find_failed_rows,
    get_load_names,
    normalize_column_name,
)
from rrlab.traces.source import TableSource
from rrlab.traces.status import convert_status

_SLICE_ROW_COUNT = 32_768  # for the checks whose temporary arrays would otherwise be larger than the table


def validate_traces(raw_table: RawTable, columns: ColumnMapping | None = None) -> pd.DataFrame:
    """Return the rows of `raw_table` with the schema's column names and types, and its source in `attrs["source"]`.

    Empty rows are dropped. Columns that are not in the schema are kept unchanged.

    Args:
        raw_table: The unvalidated cells.
        columns: The user's mapping, or None if the user cannot give one, so that no error suggests `--column`.

    Raises:
        InputError: If a required column is missing, a cell is invalid or two rows have the same key.
    """
    source = raw_table.source
    table = convert_chunks(
        raw_table,
        columns or {},
        check_names=lambda names: _check_required_columns(names, raw_table, suggest_mapping=columns is not None),
        convert_chunk=lambda chunk: _convert_chunk(chunk, source),
    )
    if table.empty:
        raise InputError(f"{source.name}: holds no rows")
    if "repeat" in table:
        table["repeat"] = table["repeat"].fillna(0).astype("int64")
    for rows in _iterate_slices(table):
        _check_required_values(rows, source)
    _check_unique_keys(table, source)
    table.attrs["source"] = source
    return table


def rename_traces(table: pd.DataFrame, modes: Mapping[str, str], tasks: Mapping[str, str]) -> pd.DataFrame:
    """Return the validated `table` with each mode in `modes` and each task in `tasks` replaced by its new name.

    Raises:
        InputError: If `table` lacks a mode or task that is renamed, or two rows then have the same key.
    """
    source = table.attrs["source"]
    table = rename_labels(table, "mode", modes, source.name)
    if modes:
        _check_unique_keys(table, replace(source, name=f"{source.name} after --rename-mode"))
    return rename_labels(table, "task", tasks, source.name)


def _check_required_columns(names: list[str], raw_table: RawTable, suggest_mapping: bool) -> None:
    source = raw_table.source
    if not names:
        raise InputError(f"{source.name}: holds no rows")
    missing_columns = [name for name in REQUIRED_COLUMNS if name not in names]
    if not missing_columns:
        return
    message = f"missing column {format_names(missing_columns)}; the columns are {format_names(names)}"
    if suggest_mapping:
        message += f". Map one with --column {missing_columns[0]}=HEADER"
    if "mode" in missing_columns and "request_id" in names:
        message += _describe_wide_layout(raw_table.sample, names)
    raise InputError(f"{source.name}: {message}")


def _describe_wide_layout(sample: pd.DataFrame, names: list[str]) -> str:
    """Return how to reshape `sample` if it may have one column of latencies for each mode, and otherwise ""."""
    numeric_headers = []
    other_headers = []
    for header, values in sample.items():
        name = normalize_column_name(header)
        is_numeric = convert_to_text(values).str.fullmatch(r"[\d.,]+").any()
        if is_numeric and name in names and name not in COLUMNS:
            numeric_headers.append(header)
        elif name:
            other_headers.append(header)
    if len(numeric_headers) < 2:
        return ""
    return (
        f". If {format_names(numeric_headers)} are modes, reshape the table from one column for each mode to one row "
        f"for each request and mode. In pandas: "
        f"table.melt(id_vars={other_headers!r}, var_name='mode', value_name='latency_ms')"
    )


def _convert_chunk(cells: pd.DataFrame, source: TableSource) -> pd.DataFrame:
    """Return the non-empty rows of `cells` with the schema's types, after the checks that need no other row."""
    columns = {}
    has_value_mask = np.zeros(len(cells), bool)
    for name, values in cells.items():
        if name in COLUMNS:
            columns[name] = _convert_column(values, COLUMNS[name], source)
            has_value_mask |= columns[name].notna().to_numpy()
        else:
            columns[name] = values.copy()  # a view would keep the whole chunk in memory
    table = pd.DataFrame(columns, cells.index, copy=False)
    if not has_value_mask.all():
        table = table[has_value_mask]
    _check_token_counts(table, source)
    return table


def _convert_column(values: pd.Series, column: NumericColumn | None, source: TableSource) -> pd.Series:
    if values.name == "status":
        return convert_status(convert_to_text(values), source)
    if values.name in ALLOWED_VALUES:
        return _convert_enum_column(convert_to_text(values), ALLOWED_VALUES[values.name], source)
    if column is None:
        return convert_to_text(values)
    numbers = convert_to_numbers(values, source)
    source.raise_if_invalid(np.isinf(numbers), values, "not a finite number")
    out_of_range_mask = (numbers < column.min_value) | (numbers > column.max_value)
    source.raise_if_invalid(out_of_range_mask, values, _describe_range_violation(column))
    if column.is_integer:
        source.raise_if_invalid(numbers % 1 > 0, values, "not an integer")
    return numbers


def _describe_range_violation(column: NumericColumn) -> str:
    if column.max_value < math.inf:
        return f"not from {column.min_value:g} to {column.max_value:g}"
    if column.min_value == 0:
        return "which cannot be negative"
    return f"below the minimum of {column.min_value:g}"


def _convert_enum_column(values: pd.Series, allowed_values: tuple[str, ...], source: TableSource) -> pd.Series:
    lowercase_values = values.str.lower()
    invalid_mask = lowercase_values.notna() & ~lowercase_values.isin(allowed_values)
    source.raise_if_invalid(invalid_mask, values, f"not one of {format_names(allowed_values)}")
    return lowercase_values


def _check_required_values(table: pd.DataFrame, source: TableSource) -> None:
    for name in ("request_id", "mode"):
        source.raise_if_invalid(table[name].isna(), table[name], "but every row needs one")
    source.raise_if_invalid(
        (table["latency_ms"] == 0) & ~find_failed_rows(table),
        table["latency_ms"],
        "but must be greater than 0 when status is 'ok'. Leave the cell empty if it was not measured",
    )


def _check_token_counts(table: pd.DataFrame, source: TableSource) -> None:
    counts = table.reindex(columns=["compared_tokens", "disagreeing_tokens"])
    for name, other_name in itertools.permutations(counts.columns):
        is_alone = counts[name].notna() & counts[other_name].isna()
        source.raise_if_invalid(is_alone, counts[name], f"but {other_name} is empty. Give both or neither")
    source.raise_if_invalid(
        counts["disagreeing_tokens"] > counts["compared_tokens"],
        counts["disagreeing_tokens"],
        "which is more than compared_tokens",
    )


def _check_unique_keys(table: pd.DataFrame, source: TableSource) -> None:
    # Hashes take 8 bytes a row. The keys themselves are compared only where two hashes are equal.
    hashes = np.concatenate([_hash_keys(rows) for rows in _iterate_slices(table)])
    sorted_hashes = np.sort(hashes)
    repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    if len(repeated_hashes) == 0:
        return
    candidates = table[np.isin(hashes, repeated_hashes)]
    source.raise_if_invalid(
        _select_keys(candidates).duplicated(),
        candidates["request_id"],
        "a second row with the same mode, load and repeat; number such rows in a `repeat` column",
    )


def _select_keys(table: pd.DataFrame) -> pd.DataFrame:
    return table.filter(["request_id", "mode", "repeat"]).assign(load=get_load_names(table))


def _hash_keys(table: pd.DataFrame) -> np.ndarray:
    return pd.util.hash_pandas_object(_select_keys(table), index=False).to_numpy()


def _iterate_slices(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    for start in range(0, len(table), _SLICE_ROW_COUNT):
        yield table.iloc[start : start + _SLICE_ROW_COUNT]
