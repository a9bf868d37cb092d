"""Check reading, validating and writing trace tables."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from rrlab import InputError, read_traces, write_traces
from tests.support import SPECIAL_CHARACTER_NAMES

VALID_CSV = "request_id,mode,task,latency_ms,score\n007,a,NA,1.5,1\n7,a,,1200.25,0\n"
JSON_LINE = '{"request_id": 9007199254740993, "mode": "a", "latency_ms": 1}\n'
COLUMN_MAPPING = {"request_id": "id", "mode": "config", "latency_ms": "E2E time:s", "score": "Score:percent"}


def read_from_text(directory, text, file_name="traces.csv"):
    path = directory / file_name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_traces(path)


@pytest.fixture
def custom_header_path(tmp_path):
    path = tmp_path / "traces.csv"
    path.write_text("My runs\nid;config;E2E time;Score\n007;a;1,5;50\n007;b;0,5;100\n")
    return path


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_table_round_trips(tmp_path, suffix):
    names = [*SPECIAL_CHARACTER_NAMES, "'=kept", "-5", "a\tb", "a\rb", "12345678901234567890"]
    table = pd.DataFrame({"request_id": names, "mode": "m", "task": [None, *names[1:]], "latency_ms": 0.1 + 0.2})
    table["energy_j"] = [np.nan, *range(len(names) - 1)]
    path = tmp_path / f"traces.{suffix}"
    write_traces(table, path)
    assert_frame_equal(read_traces(path).reset_index(drop=True), table)


def test_write_escapes_spreadsheet_formulas(tmp_path):
    path = tmp_path / "traces.csv"
    write_traces(pd.DataFrame({"request_id": ["=1+1"], "mode": "@m", "latency_ms": 1}), path)
    assert path.read_text().splitlines()[1] == "'=1+1,'@m,1"


CSV_VARIANTS = {
    "byte-order mark and CRLF": "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
    "decimal commas": VALID_CSV.replace(",", ";").replace(".", ","),
    "tabs": VALID_CSV.replace(",", "\t"),
    "spaces": VALID_CSV.replace(",", ", "),
    "header spelling": VALID_CSV.replace("request_id,mode,task,latency_ms", "Request ID,MODE,Task,Latency (ms)"),
    "title": "Benchmark of May\n\n" + VALID_CSV,
    "empty rows": VALID_CSV.replace("\n", "\n\n,,,,\n"),
    "empty column": VALID_CSV.replace("\n", ",\n"),
    "boolean scores": VALID_CSV.replace(",1\n", ",TRUE\n").replace(",0\n", ",False\n"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_read_accepts_spreadsheet_variant(tmp_path, variant):
    table = read_from_text(tmp_path, CSV_VARIANTS[variant])
    assert table.request_id.tolist() == ["007", "7"]
    assert table.task.fillna("blank").tolist() == ["NA", "blank"]
    assert table.latency_ms.tolist() == [1.5, 1200.25]
    assert table.score.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_CSV.replace("latency_ms", "time"), "missing column 'latency_ms'; the columns are .*'time'"),
        (VALID_CSV.replace("1200.25", "-3"), "line 3: latency_ms is '-3', which cannot be negative"),
        (VALID_CSV.replace("1200.25", "0"), "line 3: latency_ms is .*greater than 0.*Leave the cell empty"),
        (VALID_CSV.replace("1200.25", "inf"), "line 3: latency_ms .* not a finite number"),
        (VALID_CSV.replace("1200.25", '"1,200"'), "line 3: latency_ms is '1,200', not a plain number"),
        (VALID_CSV.replace(",", ";").replace("1.5", "1,5"), "line 3: .*decimal commas"),
        (VALID_CSV.replace(",1\n", ",83\n"), "line 2: score is '83', not from 0 to 1"),
        (VALID_CSV.replace("007", "7"), "line 3: request_id is '7', a second row"),
        (VALID_CSV.replace("7,a,,", "7,,,"), "line 3: mode is blank"),
        (VALID_CSV.replace("score", "status"), "line 2: status is '1', not one of 'ok'"),
        (VALID_CSV.replace("score", "Mode"), "more than one column is named 'mode'"),
        (VALID_CSV + "8,a\n", "line 4: Expected 5 columns"),
        (VALID_CSV.splitlines()[0] + "\n", "holds no rows"),
        ("", "empty"),
        (VALID_CSV.encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_file_error_names_location_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=f"traces.csv.*{message}"):
        read_from_text(tmp_path, text)


def test_invalid_encoding_far_below_header_is_reported(tmp_path):
    rows = "".join(f"request-{index},a,chat,1.5,1\n" for index in range(5000))
    with pytest.raises(InputError, match="not UTF-8"):
        read_from_text(tmp_path, (VALID_CSV + rows + "8,a,café,1.5,1\n").encode("latin-1"))


def test_json_lines_keep_long_integer_id(tmp_path):
    assert read_from_text(tmp_path, JSON_LINE, "traces.jsonl").request_id.tolist() == ["9007199254740993"]


def test_json_lines_error_names_line(tmp_path):
    with pytest.raises(InputError, match="line 3: not valid JSON"):
        read_from_text(tmp_path, JSON_LINE + "\n{", "traces.jsonl")


def test_read_does_not_modify_dataframe():
    frame = pd.DataFrame({"request_id": [1, 2], "Mode": "a", "latency_ms": [1, 2]})
    original_frame = frame.copy()
    assert read_traces(frame).request_id.tolist() == ["1", "2"]
    assert_frame_equal(frame, original_frame)


def test_read_accepts_concatenated_validated_tables(tmp_path):
    table = read_from_text(tmp_path, VALID_CSV)
    assert len(read_traces(pd.concat([table, table.assign(mode="b")]))) == 4


def test_column_mapping_converts_headers_and_units(custom_header_path):
    table = read_traces(custom_header_path, COLUMN_MAPPING)
    assert table.to_numpy().tolist() == [["007", "a", 1500, 0.5], ["007", "b", 500, 1]]


def test_run_command_applies_column_mapping(custom_header_path, tmp_path, run_cli):
    column_options = [f"--column={name}={header}" for name, header in COLUMN_MAPPING.items()]
    process = run_cli("run", "--traces", custom_header_path, "--baseline=a", "--out", tmp_path, *column_options)
    assert "3.00x" in process.stdout


@pytest.mark.parametrize(
    ("invalid_mapping", "message"),
    [
        ({"latency_ms": "E2E time:h"}, "no unit 'h'"),
        ({"mode": "x"}, "needs one column 'x'"),
        ({"x": "id"}, "has no 'x'"),
    ],
)
def test_invalid_column_mapping_is_rejected(custom_header_path, invalid_mapping, message):
    with pytest.raises(InputError, match=message):
        read_traces(custom_header_path, COLUMN_MAPPING | invalid_mapping)
