"""Input beyond a documented limit is refused quickly."""

import os
import zipfile
from compression import zstd

import pandas as pd
import pytest

import rrlab
from rrlab.config.experiment import read_experiment


@pytest.mark.parametrize(
    ("name", "size_mb", "read_file"),
    [("t.csv", 4097, rrlab.read_traces), ("r.json", 129, rrlab.load), ("e.toml", 129, read_experiment)],
)
def test_file_over_size_limit_is_refused(tmp_path, name, size_mb, read_file):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, size_mb * 2**20)
    with pytest.raises(rrlab.InputError, match=f"is {size_mb:,} MB, and the limit"):
        read_file(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text", "read_file"),
    [
        ("r.json", "[" * 10**5, rrlab.load),
        ("t.jsonl", "9" * 10**5, rrlab.read_traces),
        ("e.toml", "a = " + "[" * 10**5, read_experiment),
    ],
    ids=["router", "traces", "experiment"],
)
def test_deep_nesting_is_refused(tmp_path, name, text, read_file):
    (tmp_path / name).write_text(text)
    with pytest.raises(rrlab.InputError, match="nested too deeply"):
        read_file(tmp_path / name)


@pytest.mark.parametrize("column", ["mode", "task"])
def test_too_many_distinct_labels_are_refused(column):
    traces = pd.DataFrame({"request_id": range(2000), "mode": "0", "latency_ms": 1} | {column: range(2000)})
    with pytest.raises(rrlab.InputError, match=f"`{column}` has 2,000 d"):
        rrlab.run(traces=traces, baseline="0", out=None)


def test_compressed_file_over_size_limit_is_refused(tmp_path):
    (tmp_path / "r.json.zst").write_bytes(zstd.compress(b" " * 2**20) * 129)
    with pytest.raises(rrlab.InputError, match="over 128 MB when decompressed"):
        rrlab.load(tmp_path / "r.json.zst")


def test_workbook_over_size_limit_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w") as archive:
        archive.writestr("xl/worksheets/sheet1.xml", "")
        archive.filelist[0].file_size = 4097 * 2**20
    with pytest.raises(rrlab.InputError, match="over 4,096 MB when decompressed"):
        rrlab.read_traces(tmp_path / "t.xlsx")
