"""Apply the user's `--column NAME=HEADER[:UNIT]` mapping from their headers and units to the schema's."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Annotated

import pandas as pd
from pydantic import AfterValidator, BeforeValidator, StringConstraints

from rrlab.config.base import Settings, validate_model
from rrlab.errors import InputError, format_names
from rrlab.progress import report_progress
from rrlab.traces.conversion import convert_to_numbers
from rrlab.traces.raw_table import RawTable, concatenate_chunks
from rrlab.traces.schema import COLUMNS, is_numeric_column, normalize_column_name
from rrlab.traces.source import TableSource

# Maps a schema column to HEADER or HEADER:UNIT.
type ColumnMapping = Mapping[str, str]
# A mapping, or the command line's KEY=VALUE strings.
type MappingOption = Mapping[str, str] | Sequence[str] | None

_PERCENT = {"percent": Fraction(1, 100)}
# Maps the last word of a column's name to the accepted units, and each unit to its conversion factor.
UNIT_FACTORS: dict[str, Mapping[str, Fraction | int]] = {
    "ms": {"s": 1000, "ms": 1, "us": Fraction(1, 10**3), "ns": Fraction(1, 10**6)},
    "s": {"s": 1, "ms": Fraction(1, 10**3), "us": Fraction(1, 10**6), "ns": Fraction(1, 10**9)},
    "j": {"J": 1, "mJ": Fraction(1, 10**3), "Wh": 3600, "kWh": 3_600_000},
    "mb": {"B": Fraction(1, 2**20), "MB": 1, "GB": 1024},
    "score": _PERCENT,
    "similarity": _PERCENT,
    "pressure": _PERCENT,
}


def _parse_pairs(option: object, form: str) -> object:
    """Return a list of KEY=VALUE strings as a dict, and None as an empty one. `form` describes such a string."""
    if option is None:
        return {}
    if not isinstance(option, list | tuple):
        return option
    mapping: dict[str, str] = {}
    for pair in option:
        key, separator, value = str(pair).partition("=")
        if not separator:
            raise ValueError(f"give each as {form}, got {pair!r}")
        if mapping.setdefault(key, value) != value:
            raise ValueError(f"{key!r} is given twice, as {mapping[key]!r} and as {value!r}")
    return mapping


def _check_column_names(columns: dict[str, str]) -> dict[str, str]:
    unknown_names = [name for name in columns if name not in COLUMNS]
    if unknown_names:
        raise ValueError(
            f"the trace table has no {format_names(unknown_names)}; choose from {format_names(COLUMNS, len(COLUMNS))}"
        )
    return columns


# The types of the settings fields that take a `MappingOption`.
ColumnsField = Annotated[
    dict[str, str],
    BeforeValidator(lambda option: _parse_pairs(option, "NAME=HEADER, or NAME=HEADER:UNIT")),
    AfterValidator(_check_column_names),
]
RenamesField = Annotated[
    dict[str, Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]],
    BeforeValidator(lambda option: _parse_pairs(option, "OLD=NEW")),
]


class TableOptions(Settings):
    """The options that translate a user's table. `read_traces` describes each."""

    columns: ColumnsField = {}
    rename_modes: RenamesField = {}
    rename_tasks: RenamesField = {}


def parse_table_options(**options: MappingOption) -> TableOptions:
    """Validate the fields of `TableOptions`. Raise an InputError that names an invalid one."""
    return validate_model(TableOptions, options, "options")


def list_mapped_headers(columns: ColumnMapping) -> list[str]:
    """Return the headers that `columns` names. A colon may be part of a header, so both readings are listed."""
    return [header for header_spec in columns.values() for header in (header_spec, _strip_unit(header_spec))]


def list_numeric_headers(columns: ColumnMapping) -> list[str]:
    """Return `list_mapped_headers` of the numeric columns only."""
    return list_mapped_headers({name: spec for name, spec in columns.items() if is_numeric_column(name)})


def map_headers(raw_headers: Iterable[object], source: TableSource, columns: ColumnMapping) -> list[str]:
    """Return the column names of a whole table with `raw_headers`, after `map_columns`.

    Raises:
        InputError: If a header in `columns` is absent, or two columns have the same name.
    """
    empty_table = pd.DataFrame(columns=list(raw_headers))
    headers = [normalize_column_name(header) for header in empty_table.columns]
    for header_spec in columns.values():
        header, _ = _parse_header_spec(header_spec, headers)
        if header not in headers:
            raise InputError(f"{source.name}: needs one column {header!r}; the columns are {format_names(headers)}")
    return list(map_columns(empty_table, source, columns).columns)


def map_columns(chunk: pd.DataFrame, source: TableSource, columns: ColumnMapping) -> pd.DataFrame:
    """Return the unvalidated `chunk` with the schema's names and units. Columns without a header are dropped.

    A header in `columns` that `chunk` lacks is skipped, because another chunk of JSON Lines may have it.

    Raises:
        InputError: If a unit does not exist, a cell with a unit is not a number, or two columns have the same name.
    """
    table = chunk.rename(columns=normalize_column_name).drop(columns="", errors="ignore")
    used_headers = []
    mapped_columns = {}
    for name, header_spec in columns.items():
        header, unit = _parse_header_spec(header_spec, table.columns)
        if header not in table:
            continue
        _check_unique_names(table[[header]], source)
        used_headers.append(header)
        if unit:
            factor = _get_unit_factor(name, unit)
            mapped_columns[name] = convert_to_numbers(table[header], source) * factor.numerator / factor.denominator
        else:
            mapped_columns[name] = table[header]
    if columns:
        table = table.drop(columns=[*used_headers, *columns], errors="ignore").assign(**mapped_columns)
    _check_unique_names(table, source)
    return table


def _check_unique_names(table: pd.DataFrame, source: TableSource) -> None:
    duplicate_names = sorted(set(table.columns[table.columns.duplicated()]))
    if duplicate_names:
        raise InputError(f"{source.name}: more than one column is named {format_names(duplicate_names)}")


def _strip_unit(header_spec: str) -> str:
    return header_spec.rpartition(":")[0] or header_spec


def _parse_header_spec(header_spec: str, headers: Collection[str]) -> tuple[str, str]:
    """Return the header that `header_spec` names, and the unit, which is empty if none is given."""
    header = normalize_column_name(header_spec)
    if header in headers or ":" not in header_spec:  # a header may itself contain a colon
        return header, ""
    return normalize_column_name(_strip_unit(header_spec)), header_spec.rpartition(":")[2]


def _get_unit_factor(name: str, unit: str) -> Fraction | int:
    factors = UNIT_FACTORS.get(name.rpartition("_")[2], {})
    if unit not in factors:
        raise InputError(f"--column: {name} has no unit {unit!r}; its units are {format_names(factors)}")
    return factors[unit]


def convert_chunks(
    raw_table: RawTable,
    columns: ColumnMapping,
    check_names: Callable[[list[str]], None],
    convert_chunk: Callable[[pd.DataFrame], pd.DataFrame],
) -> pd.DataFrame:
    """Apply `columns` and then `convert_chunk` to each chunk of `raw_table`, and concatenate the results.

    `check_names` is called with the table's mapped column names, as soon as all of them are known.
    """
    source = raw_table.source
    raw_headers: dict[object, None] = {}

    def iterate_converted_chunks() -> Iterator[pd.DataFrame]:
        row_count = 0
        for chunk in raw_table.chunks:
            row_count += len(chunk)
            report_progress(f"Reading {source.name}: {row_count:,} rows")
            raw_headers.update(dict.fromkeys(chunk.columns))
            yield convert_chunk(map_columns(chunk, source, columns))

    if raw_table.has_header:
        check_names(map_headers(raw_table.sample.columns, source, columns))
    table = concatenate_chunks(iterate_converted_chunks())
    if not raw_table.has_header:
        check_names(map_headers(raw_headers, source, columns))
    return table
