import shutil

import pytest

from rrlab.errors import InputError
from rrlab.traces.metadata import CollectionMetadata, LaunchRecord, get_metadata_path, read_metadata, write_metadata
from tests.support import ROOT


def test_stored_metadata_is_rewritten_identically(tmp_path):
    stored_path = ROOT / "tests/stored/1/traces.csv.meta.json"
    shutil.copyfile(stored_path, tmp_path / "old.csv.meta.json")
    write_metadata(read_metadata(tmp_path / "old.csv"), tmp_path / "new.csv")
    assert (tmp_path / "new.csv.meta.json").read_text() == stored_path.read_text()


def test_table_without_metadata_file_has_empty_metadata(tmp_path):
    assert read_metadata(tmp_path / "t.csv") == CollectionMetadata()


@pytest.mark.parametrize(
    "text", ["[]", '{"starts": [{}]}', '{"probes": [{"mode": "a", "device": null, "latency_ms": 0}]}']
)
def test_malformed_metadata_is_refused(tmp_path, text):
    get_metadata_path(tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=r"t\.csv\.meta\.json: not the metadata of a collection"):
        read_metadata(tmp_path / "t.csv")


def test_load_time_is_shortest_launch():
    launches = [LaunchRecord(mode="a", load_s=load_s, memory_mb=None) for load_s in (5, 2, 3)]
    assert CollectionMetadata(launches=launches).get_load_times_s() == {"a": 2}
