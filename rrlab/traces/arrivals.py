"""Read arrival times and request lengths from a trace table, or from one of the published traces."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from rrlab.errors import InputError, format_names
from rrlab.traces.arrival_formats import (
    MOONCAKE_BLOCK_TOKENS,
    PUBLISHED_HEADERS,
    TIMESTAMP_HEADER,
    ArrivalFormat,
    build_default_mapping,
    detect_arrival_format,
    holds_dates,
)
from rrlab.traces.column_mapping import (
    MappingOption,
    convert_chunks,
    list_mapped_headers,
    list_numeric_headers,
    parse_table_options,
)
from rrlab.traces.conversion import convert_to_numbers, convert_to_text
from rrlab.traces.formats import open_table
from rrlab.traces.schema import COLUMNS, find_failed_rows, is_numeric_column
from rrlab.traces.source import TableSource
from rrlab.traces.status import convert_status

MAX_TOKEN_COUNT = 10**7


@dataclass(frozen=True)
class Arrivals:
    """Hold the requests of an arrivals file.

    Attributes:
        table: The requests, sorted by `arrival_s`, which starts at 0. The schema's columns have their types, and
            other columns, such as `hash_ids`, are unchanged.
        failed_count: The number of failed requests that are not in `table`, because they lack a required value.
        block_tokens: The number of prompt tokens that each of a request's `hash_ids` stands for.
    """

    table: pd.DataFrame
    failed_count: int
    block_tokens: int = MOONCAKE_BLOCK_TOKENS


def read_arrivals(
    path: Path, required_columns: Sequence[str] = (), columns: MappingOption = None, option_name: str = "--column"
) -> Arrivals:
    """Read the arrivals in `path`.

    Args:
        path: A table with the column `arrival_s`, or in one of `ARRIVAL_FORMATS`.
        required_columns: The numeric columns that every row needs. A failed request without them is dropped.
        columns: Maps a schema column to HEADER or HEADER:UNIT. It takes precedence over a published format.
        option_name: The option that gives `columns`, for error messages.

    Raises:
        InputError: If a column is missing, a value is invalid, or no row remains.
    """
    user_columns = parse_table_options(columns=columns).columns
    expected_headers = [*COLUMNS, *PUBLISHED_HEADERS, *list_mapped_headers(user_columns)]
    with open_table(path, expected_headers, [*PUBLISHED_HEADERS, *list_numeric_headers(user_columns)]) as raw_table:
        arrival_format = detect_arrival_format(raw_table.sample)
        all_columns = build_default_mapping(arrival_format, raw_table.sample) | user_columns
        converter = _ArrivalConverter(raw_table.source, arrival_format, required_columns, option_name)
        table = convert_chunks(raw_table, all_columns, converter.check_names, converter.convert_chunk)
    if converter.missing_value_error:
        raise converter.missing_value_error
    if table.empty:
        problem = "holds no rows whose status is ok" if converter.failed_count else "holds no rows"
        raise InputError(f"{path}: {problem}")

    table["arrival_s"] = _subtract_first_arrival(table["arrival_s"], path)
    if not table["arrival_s"].is_monotonic_increasing:
        order = np.argsort(table["arrival_s"].to_numpy(), kind="stable")
        table = _reorder_rows(table, order)
    return Arrivals(table, converter.failed_count, arrival_format.block_tokens)


@dataclass
class _ArrivalConverter:
    """Convert and validate the chunks of one file."""

    source: TableSource
    arrival_format: ArrivalFormat
    required_columns: Sequence[str]
    option_name: str
    failed_count: int = 0
    # In JSON Lines, a blank value cannot be told from a missing column until the whole file is read.
    missing_value_error: InputError | None = None

    def check_names(self, names: list[str]) -> None:
        """Raise an InputError that says how to map a column, if `names` lacks one that is needed."""
        if not names:
            raise InputError(f"{self.source.name}: holds no rows")
        missing_names = [name for name in self.required_columns if name not in names]
        if missing_names:
            raise InputError(
                f"{self.source.name}: missing column {format_names(missing_names)}; the columns are "
                f"{format_names(names)}. Map one with {self.option_name} {missing_names[0]}=HEADER"
            )
        if "arrival_s" not in names:
            header = next((name for name in names if name.lower() == TIMESTAMP_HEADER), "HEADER")
            raise InputError(
                f"{self.source.name}: needs a column arrival_s, in seconds or as ISO 8601 dates; the columns are "
                f"{format_names(names)}. Map one with its unit, as in {self.option_name} arrival_s={header}:s or "
                f"arrival_s={header}:ms"
            )

    def convert_chunk(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Return the usable rows of `cells`, with the schema's types. `arrival_s` holds numbers or dates."""
        cells = cells.dropna(how="all")
        cells = cells.reindex(columns=list(dict.fromkeys([*cells.columns, *self.required_columns, "arrival_s"])))
        table = cells.copy(deep=False)
        for name in cells.columns.intersection(list(COLUMNS)):
            table[name] = self._convert_column(cells[name])
        if self.arrival_format.has_empty_failures and "output_tokens" in table and "status" not in table:
            empty_mask = table["output_tokens"] == 0
            table["status"] = pd.Series("ok", table.index).mask(empty_mask, "error")
            table["output_tokens"] = table["output_tokens"].mask(empty_mask)

        failed_mask = self._find_unusable_failures(table)
        self.failed_count += int(failed_mask.sum())
        table = table[~failed_mask]
        cells = cells[~failed_mask]
        self._check_ranges(table, cells)
        try:
            self._check_required_values(table, cells)
        except InputError as error:
            self.missing_value_error = self.missing_value_error or error
        return table

    def _convert_column(self, values: pd.Series) -> pd.Series:
        if values.name == "arrival_s" and holds_dates(values):
            return pd.to_datetime(convert_to_text(values), format="ISO8601", utc=True, errors="coerce")
        if is_numeric_column(values.name):
            return convert_to_numbers(values, self.source)
        labels = convert_to_text(values)
        return convert_status(labels, self.source) if values.name == "status" else labels

    def _find_unusable_failures(self, table: pd.DataFrame) -> np.ndarray:
        """Return the mask of the failed requests that lack a required value."""
        failed_mask = find_failed_rows(table)
        if "latency_ms" in self.required_columns:
            return failed_mask  # the time until a failure is not a latency, so every failed request lacks one
        return failed_mask & table[list(self.required_columns)].isna().any(axis="columns").to_numpy()

    def _check_required_values(self, table: pd.DataFrame, cells: pd.DataFrame) -> None:
        invalid_time_mask = table["arrival_s"].isna() | table["arrival_s"].isin([np.inf, -np.inf])
        self.source.raise_if_invalid(invalid_time_mask, cells["arrival_s"], "not a time")
        for name in self.required_columns:
            self.source.raise_if_invalid(~np.isfinite(table[name]), cells[name], "but every row needs one")

    def _check_ranges(self, table: pd.DataFrame, cells: pd.DataFrame) -> None:
        """Validate the converted `table`. Error messages quote the original `cells`."""
        source = self.source
        for name in cells.columns.intersection(["prompt_tokens", "output_tokens", "cached_tokens"]):
            invalid_mask = (table[name] < 0) | (table[name] > MAX_TOKEN_COUNT)
            source.raise_if_invalid(invalid_mask, cells[name], f"not a number of tokens from 0 to {MAX_TOKEN_COUNT:,}")
        if "latency_ms" not in self.required_columns:
            return
        source.raise_if_invalid(table["latency_ms"] <= 0, cells["latency_ms"], "not above 0")
        for name in cells.columns.intersection(["ttft_ms", "reload_ms"]):
            invalid_mask = (table[name] < 0) | (table[name] > table["latency_ms"])
            source.raise_if_invalid(invalid_mask, cells[name], "not from 0 to the row's latency_ms")


def _subtract_first_arrival(times: pd.Series, path: Path) -> pd.Series:
    """Return the seconds from the earliest of `times`, which are seconds or dates."""
    times = times.infer_objects()  # an empty chunk has no dates, so its type is float
    if times.dtype == object:
        raise InputError(f"{path}: arrival_s holds both dates and numbers")
    elapsed = times - times.min()
    return elapsed if pd.api.types.is_float_dtype(elapsed) else elapsed.dt.total_seconds()


def _reorder_rows(table: pd.DataFrame, order: np.ndarray) -> pd.DataFrame:
    """Return `table.iloc[order]`, emptying `table` column by column, so that the table is not held twice."""
    index = table.index[order]
    columns = {name: table.pop(name).iloc[order].set_axis(index) for name in list(table.columns)}
    return pd.DataFrame(columns, index, copy=False)
