import json
import shutil

import pytest

from rrlab.collect.journal import open_journal, read_journal
from rrlab.collect.journal_entries import JOURNAL_ENTRY_ADAPTER, read_entries, serialize_entry
from rrlab.errors import InputError, StorageError
from tests.support import ROOT


@pytest.fixture
def journal_path(tmp_path):
    """Return a copy of a stored journal of six lines, as the journal of `traces_path`."""
    return shutil.copyfile(ROOT / "tests/stored/1/traces.csv.journal", tmp_path / "t.csv.journal")


def test_stored_entries_serialize_to_identical_lines(journal_path):
    lines = [json.dumps(serialize_entry(entry)) for _, entry in read_entries(journal_path, JOURNAL_ENTRY_ADAPTER)]
    assert lines == journal_path.read_text().splitlines()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "not a valid journal entry"),
        ('{"digest": "0"}', "kind"),
        ('{"kind": "row", "request_id": "r9"}', "row.mode: Field required"),
        ('{"kind": "void", "request_id": "r9", "mode": "a", "repeat": 0, "load": "1"}', "'r9' has no row"),
    ],
)
def test_malformed_line_is_reported_and_not_modified(journal_path, traces_path, line, cause):
    text = f"{journal_path.read_text()}{line}\npartial line"
    journal_path.write_text(text)
    with pytest.raises(InputError, match=f"t.csv.journal, line 7: .*{cause}"), open_journal(traces_path):
        pass
    assert journal_path.read_text() == text


def test_row_of_undescribed_mode_is_refused(journal_path, traces_path):
    journal_path.write_text(journal_path.read_text().replace('"mode": "b"', '"mode": "c"'))
    with pytest.raises(InputError, match=r"line 2: .*describes mode 'c'"):
        read_journal(traces_path)


def test_newer_format_is_refused(journal_path, traces_path):
    journal_path.write_text('{"kind": "start", "format": 2, "other_layout": true}\n')
    with pytest.raises(InputError, match="written by a newer rrlab"):
        read_journal(traces_path)


def test_second_writer_is_refused(traces_path):
    with open_journal(traces_path), pytest.raises(StorageError, match="another collection"), open_journal(traces_path):
        pass
