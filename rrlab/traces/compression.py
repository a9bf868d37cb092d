"""Shrink a trace table that is kept for later use, by storing each distinct value of a column once."""

import pandas as pd
import pyarrow as pa

from rrlab.traces.schema import COLUMNS

SAMPLE_ROW_COUNT = 20_000
MAX_DISTINCT_SHARE = 0.25  # of the sampled rows; beyond it, the codes save too little


def compress_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return the schema's columns of `table`, with those that repeat their values as categories, and no index."""
    columns = {}
    for name in table.columns.intersection(list(COLUMNS)):
        values = table[name].reset_index(drop=True)
        sample = values.iloc[:SAMPLE_ROW_COUNT]
        columns[name] = values.astype("category") if sample.nunique() <= MAX_DISTINCT_SHARE * len(sample) else values
    return pd.DataFrame(columns, copy=False)


def decompress_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return some rows of a result of `compress_table` with their original types."""
    categorical_columns = table.select_dtypes("category")
    return table.astype({name: values.cat.categories.dtype for name, values in categorical_columns.items()})


def release_table_memory() -> None:
    """Return the memory of discarded text columns to the operating system."""
    pa.default_memory_pool().release_unused()
