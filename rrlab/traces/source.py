"""Locate invalid cells in the file or DataFrame that a table was read from."""

from dataclasses import dataclass

import pandas as pd

from rrlab.errors import InputError

MAX_QUOTED_CHARS = 60


@dataclass(frozen=True)
class TableSource:
    """Describe where a table came from. The table's index holds each row's number in that source.

    Attributes:
        name: The file path, or a description such as "the DataFrame".
        unit: What the index counts: "row" or "line".
        decimal_comma: Whether the source's numbers have a comma as their decimal separator.
    """

    name: str
    unit: str = "row"
    decimal_comma: bool = False

    def raise_if_invalid(self, invalid_mask: pd.Series, values: pd.Series, problem: str) -> None:
        """Raise InputError for the first row in `invalid_mask`, if there is one.

        Args:
            invalid_mask: True for each invalid row.
            values: The column to name and quote.
            problem: The end of the message "SOURCE, line N: COLUMN is VALUE, PROBLEM".
        """
        invalid_count = int(invalid_mask.sum())
        if invalid_count == 0:
            return
        position = int(invalid_mask.to_numpy().argmax())
        value = values.iloc[position]
        quoted_value = "blank" if pd.isna(value) else repr(str(value)[:MAX_QUOTED_CHARS])
        message = f"{self.name}, {self.unit} {values.index[position]}: {values.name} is {quoted_value}, {problem}"
        if invalid_count > 1:  # `values` may be one chunk of the table
            message += f" (and at least {invalid_count - 1} more rows)"
        raise InputError(message)
