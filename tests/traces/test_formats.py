"""Check reading compressed files, workbooks, and tables of several chunks."""

import bz2
import gzip
import json
import lzma
import re
import subprocess
import sys
import zipfile
from compression import zstd

import numpy as np
import openpyxl
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from rrlab import InputError, read_traces, write_traces

TABLE = pd.DataFrame({"request_id": ["007", "7"], "mode": "a", "task": "résumé", "latency_ms": [1.5, 0.1 + 0.2]})
HEADER = ["Request ID", "mode", "latency_ms", "score"]
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}
LARGE_ROW_COUNT = 70_000  # several chunks in every format


def write_workbook(directory, **rows_by_sheet):
    workbook = openpyxl.Workbook()
    for title, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    path = directory / "traces.xlsx"
    workbook.save(path)
    return path


def write_large_csv(directory, last_lines, separator=","):
    path = directory / "traces.csv"
    rows = "".join(f"request-number-{index},int8,1000\n" for index in range(LARGE_ROW_COUNT))
    path.write_text(f"request_id,mode,latency_ms\n\n{rows}".replace(",", separator) + last_lines)
    return path


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl"])
def test_compressed_table_is_read(tmp_path, suffix, compression):
    write_traces(TABLE, tmp_path / f"t.{suffix}")
    path = tmp_path / f"t.{suffix}.{compression}"
    path.write_bytes(COMPRESSORS[compression]((tmp_path / f"t.{suffix}").read_bytes()))
    assert_frame_equal(read_traces(path).reset_index(drop=True), TABLE)


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("damage", ["truncated", "not compressed"])
def test_damaged_compressed_file_is_rejected(tmp_path, compression, damage):
    content = TABLE.to_csv().encode()
    path = tmp_path / f"t.csv.{compression}"
    path.write_bytes(COMPRESSORS[compression](content)[:-6] if damage == "truncated" else content)
    with pytest.raises(InputError, match=f"not a complete .{compression} file"):
        read_traces(path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["t.csv.gz", "t.jsonl.gz"])
def test_other_encoding_is_rejected(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(gzip.compress(TABLE.to_csv().encode(encoding)))
    with pytest.raises(InputError, match="not UTF-8 text; save it as UTF-8"):
        read_traces(tmp_path / name)


def test_workbook_table_is_found_below_title_and_beside_notes(tmp_path):
    rows = [["Runs of May"], [], HEADER, ["007", "a", 1.5, True], [], [7, "a", 1200, 0]]
    table = read_traces(write_workbook(tmp_path, notes=[["mode", "latency_ms"], ["a", 600]], runs=rows))
    assert table.to_numpy().tolist() == [["007", "a", 1.5, 1], ["7", "a", 1200, 0]]
    assert table.index.tolist() == [4, 6]


def test_workbook_with_several_tables_is_rejected(tmp_path):
    path = write_workbook(tmp_path, fp16=[HEADER, [1, "fp16", 2, 1]], int8=[HEADER[:3], [1, "int8", 1]])
    with pytest.raises(InputError, match="'fp16', 'int8' could each be the traces"):
        read_traces(path)


def test_workbook_error_cell_is_rejected(tmp_path):
    with pytest.raises(InputError, match="row 2: latency_ms is '#DIV/0!'"):
        read_traces(write_workbook(tmp_path, runs=[HEADER, [1, "a", "#DIV/0!", 1]]))


def write_formula_workbook(directory, cell_type, result, is_calculated):
    """Write a table whose score is a formula with the stored `result`."""
    path = write_workbook(directory, runs=[HEADER, [1, "a", 5, "=1-1"]])
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in members.items():
            text = re.sub(r'<c r="D2".*?</c>', f'<c r="D2" t="{cell_type}"><f>1-1</f><v>{result}</v></c>', text)
            archive.writestr(name, text.replace('fullCalcOnLoad="1"', "") if is_calculated else text)
    return path


@pytest.mark.parametrize("result", ["", "0"], ids=["openpyxl", "XlsxWriter"])
def test_uncalculated_formula_is_rejected(tmp_path, result):
    with pytest.raises(InputError, match="the formula in cell D2 has never been calculated"):
        read_traces(write_formula_workbook(tmp_path, "n", result, is_calculated=False))


@pytest.mark.parametrize(("cell_type", "result", "expected_scores"), [("n", "0", [0]), ("str", "", [])])
def test_calculated_formula_is_read_as_its_result(tmp_path, cell_type, result, expected_scores):
    table = read_traces(write_formula_workbook(tmp_path, cell_type, result, is_calculated=True))
    assert table.reindex(columns=["score"]).score.dropna().tolist() == expected_scores


def test_text_file_named_as_workbook_is_rejected(tmp_path):
    (tmp_path / "t.xlsx").write_text(TABLE.to_csv())
    with pytest.raises(InputError, match=r"not a readable \.xlsx workbook"):
        read_traces(tmp_path / "t.xlsx")


@pytest.mark.parametrize("block_bytes", [32, 47, 2**20])
def test_merged_cells_in_table_are_refused(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr("rrlab.traces.workbook.SEARCH_BLOCK_BYTES", block_bytes)
    TABLE.set_index(["task", "request_id"]).to_excel(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="the cells A2:A3 are merged"):
        read_traces(tmp_path / "t.xlsx")


def test_merged_title_above_header_is_ignored(tmp_path):
    path = write_workbook(tmp_path, runs=[["Latency study"], HEADER, ["q1", "a", 1.5, 1]])
    workbook = openpyxl.load_workbook(path)
    workbook["runs"].merge_cells("A1:D1")
    workbook.save(path)
    assert read_traces(path).latency_ms.tolist() == [1.5]


def test_error_in_later_chunk_names_line(tmp_path):
    with pytest.raises(InputError, match=f"line {LARGE_ROW_COUNT + 4}: latency_ms is '-1'"):
        read_traces(write_large_csv(tmp_path, " \nq,int8,-1\n"))


def test_duplicate_key_in_later_chunk_is_rejected(tmp_path):
    with pytest.raises(InputError, match=f"line {LARGE_ROW_COUNT + 3}: request_id is 'request-number-0', a second"):
        read_traces(write_large_csv(tmp_path, "request-number-0,int8,1\n"))


def test_decimal_comma_in_later_chunk_is_detected(tmp_path):
    assert read_traces(write_large_csv(tmp_path, "q;int8;1,5\n", ";")).latency_ms.iloc[-1] == 1.5


def test_json_lines_key_may_first_appear_in_later_chunk(tmp_path):
    records = [{"request_id": index, "mode": "a", "score": 1} for index in range(5000)]
    records.append({"request_id": "last", "mode": "a", "e2e": 2, "task": "chat"})
    path = tmp_path / "t.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    table = read_traces(path, {"latency_ms": "e2e:s"})
    assert table.dropna(subset="latency_ms")[["request_id", "task", "latency_ms"]].to_numpy().tolist() == [
        ["last", "chat", 2000]
    ]
    assert table.task.dtype == "str"


@pytest.mark.parametrize("index", [pd.RangeIndex(LARGE_ROW_COUNT), pd.Index(np.arange(LARGE_ROW_COUNT)).astype("str")])
def test_parquet_index_is_read_as_column(tmp_path, index):
    pd.DataFrame({"mode": "a", "latency_ms": 1}, index.rename("request_id")).to_parquet(tmp_path / "t.parquet")
    assert read_traces(tmp_path / "t.parquet").request_id.tolist() == index.astype("str").tolist()


MEASURE_ALLOCATIONS = """
import sys, tracemalloc
import pyarrow
from rrlab import read_traces
read_traces(sys.argv[1])
tracemalloc.start()
table = read_traces(sys.argv[2])
peak_bytes = tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory()
print(peak_bytes / table.memory_usage(deep=True).sum())
"""


def test_json_lines_are_not_held_as_objects(tmp_path):
    """Use a new process, because Arrow's peak cannot be reset."""
    table = pd.DataFrame({"request_id": range(50_000), "mode": "a", "task": "t" * 100, "latency_ms": 1.5})
    table.head(1).to_json(tmp_path / "small.jsonl", orient="records", lines=True)
    table.to_json(tmp_path / "large.jsonl", orient="records", lines=True)
    command = [sys.executable, "-c", MEASURE_ALLOCATIONS, tmp_path / "small.jsonl", tmp_path / "large.jsonl"]
    assert float(subprocess.check_output(command)) < 3
