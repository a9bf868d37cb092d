"""Read the records of a workload file, whatever its format."""

import re
from typing import Any, NamedTuple

import numpy as np

from rrlab.errors import InputError
from rrlab.features.extraction import JsonObject
from rrlab.storage.readers import MAX_DATA_MB, PathLike, get_content_suffix, read_json, read_json_lines

TEXT_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")


class SourceRecord(NamedTuple):
    """One record of an input file, with its position: a `unit` such as "line", and its `number`."""

    unit: str
    number: int
    fields: JsonObject

    @property
    def position(self) -> str:
        """The position as error messages show it, such as "line 3"."""
        return f"{self.unit} {self.number}"


def read_records(path: PathLike, columns: tuple[str, ...]) -> list[SourceRecord]:
    """Read the records of a table, a JSON list or a JSON Lines file, according to the suffix of `path`.

    A table's header that matches one of `columns`, ignoring case and spacing, is renamed to it.

    Raises:
        InputError: If the file is unreadable or malformed.
    """
    suffix = get_content_suffix(path)
    if suffix in (*TEXT_TABLE_SUFFIXES, ".parquet"):
        return _read_table_records(path, columns)
    if suffix == ".json":
        items = read_json(path, MAX_DATA_MB)
        # A page of LiteLLM's /spend/logs/v2 has its records under "data".
        if isinstance(items, dict):
            items = items.get("data")
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise InputError(f"{path}: must be a list of objects; for one object per line, use the suffix .jsonl")
        return [SourceRecord("item", number, item) for number, item in enumerate(items, 1)]
    return [SourceRecord("line", number, fields) for number, fields in read_json_lines(path)]


def _read_table_records(path: PathLike, columns: tuple[str, ...]) -> list[SourceRecord]:
    from rrlab.traces.io import read_raw_table  # It imports pandas, which a JSON workload does not need.

    table, source = read_raw_table(path, columns)
    canonical_names = {_normalize_header(name): name for name in columns}
    table = table.rename(columns=lambda header: canonical_names.get(_normalize_header(header), header))
    rows = table.dropna(how="all").astype(object).iterrows()
    return [SourceRecord(source.unit, number, _convert_to_json(row.dropna().to_dict())) for number, row in rows]


def _normalize_header(header: object) -> str:
    return re.sub(r"[\s()\[\]_-]+", "_", str(header).lower()).strip("_")


def _convert_to_json(value: object) -> Any:
    """Replace Parquet's arrays with lists, and remove the nulls with which it gives every object the same keys."""
    if isinstance(value, dict):
        return {key: _convert_to_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, np.ndarray):
        return [_convert_to_json(item) for item in value.tolist()]
    return value
