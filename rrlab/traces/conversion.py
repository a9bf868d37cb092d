"""Convert a column of raw cells to text or to numbers."""

from contextlib import suppress

import numpy as np
import pandas as pd

from rrlab.traces.source import TableSource

# How R, pandas, spreadsheets and databases write a missing number. In a text column these remain text.
MISSING_NUMBER_STRINGS = ("", "na", "n/a", "#n/a", "nan", "null", "none")
_NUMERIC_OBJECT_TYPES = ("integer", "floating", "mixed-integer-float")


def convert_to_text(values: pd.Series) -> pd.Series:
    """Return `values` as stripped strings, with NaN for blank cells. The number 7.0 becomes "7"."""
    may_hold_numbers = values.dtype == object and pd.api.types.infer_dtype(values) != "string"
    if may_hold_numbers or pd.api.types.is_float_dtype(values):
        values = _format_labels(values)
    text = values.astype("str").str.strip()
    return text.mask(text == "")


def _format_labels(values: pd.Series) -> pd.Series:
    """Format each distinct value once, which is much faster than formatting every cell."""
    hashable_values = values.map(str, na_action="ignore") if _has_nested_values(values) else values
    codes, distinct_values = pd.factorize(hashable_values)
    labels = pd.array([_format_label(value) for value in distinct_values], dtype="str")
    return pd.Series(labels.take(codes, allow_fill=True), values.index, name=values.name)


def _format_label(value: object) -> str:
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    return str(value)


def _has_nested_values(values: pd.Series) -> bool:
    return values.dtype == object and any(isinstance(value, list | dict | np.ndarray) for value in values)


def convert_to_numbers(values: pd.Series, source: TableSource) -> pd.Series:
    """Return `values` as float64, with NaN for missing cells. "true" and "false" become 1 and 0.

    Raises:
        InputError: If a cell is not a number in the decimal notation of `source`.
    """
    if pd.api.types.is_numeric_dtype(values):
        return values.astype("float64")
    if values.dtype == object and pd.api.types.infer_dtype(values) in _NUMERIC_OBJECT_TYPES:
        with suppress(OverflowError, TypeError):
            return values.astype("float64")
    text = values.astype("str")
    if not source.decimal_comma:
        # Arrow's cast is fast, but accepts only plain numbers and does not report which cell failed.
        with suppress(ValueError):
            return text.astype("float64[pyarrow]").astype("float64")
    text = text.str.strip().str.lower().replace({"true": "1", "false": "0"})
    text = text.mask(text.isin(MISSING_NUMBER_STRINGS))
    if source.decimal_comma:
        point_mask = text.str.contains(".", regex=False)
        source.raise_if_invalid(point_mask, values, "but this file's numbers have decimal commas")
        text = text.str.replace(",", ".", regex=False)
    numbers = pd.to_numeric(text, errors="coerce").astype("float64")
    unparsed_mask = numbers.isna() & text.notna()
    source.raise_if_invalid(unparsed_mask, values, "not a plain number without units or thousands separators")
    return numbers
