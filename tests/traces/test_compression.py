"""Test the compact forms of tables and arrays."""

import numpy as np
import pandas as pd
import pytest

import rrlab
from rrlab.traces.compression import compress_table, decompress_table
from rrlab.traces.constant_arrays import compact_array, is_broadcast, take_rows
from rrlab.traces.delimited import format_csv_cells
from tests.scenarios import SCENARIOS, build_traces


def test_decompressed_table_equals_original():
    traces = build_traces(*SCENARIOS["under load"].sample(100, seed=1))
    table = rrlab.read_traces(traces.assign(repeat=0, ttft_ms=np.nan, group=None))
    compressed_table = compress_table(table)
    assert compressed_table.memory_usage(deep=True).sum() < table.memory_usage(deep=True).sum() / 2
    pd.testing.assert_frame_equal(decompress_table(compressed_table), table.reset_index(drop=True))


@pytest.mark.parametrize(
    ("row", "is_constant"), [([np.nan, np.nan], True), ([0, 0], True), ([np.nan, 0], False), ([0, np.nan], False)]
)
def test_only_constant_array_becomes_view(row, is_constant):
    values = np.array([row] * 3, float)
    rows = take_rows(compact_array(values), np.array([0, 2]))
    np.testing.assert_array_equal(rows, values[[0, 2]])
    assert is_broadcast(rows) is is_constant


def test_csv_cells_are_quoted_and_escaped():
    cells = format_csv_cells(pd.Series(["plain", "a,b", 'a"b', "a\rb", "=1+1"]))
    assert cells.tolist() == ["plain", '"a,b"', '"a""b"', '"a\rb"', "'=1+1"]
