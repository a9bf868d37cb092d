"""rrlab replaces or deletes only what it can tell that it wrote, and never an input."""

import json
import os

import pytest

from rrlab.errors import StorageError
from rrlab.storage.checksum import add_checksum
from rrlab.storage.manifest import MANIFEST_NAME
from rrlab.storage.output_directory import OutputDirectory
from rrlab.storage.protection import check_output


def write_results(directory, texts, command="run", stale_patterns=(), **options):
    output_directory = OutputDirectory(directory, command, list(texts), **options)
    with output_directory.stage(stale_patterns) as staging_directory:
        for name, text in texts.items():
            (staging_directory / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).write_text(text)


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST_NAME]
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def test_command_replaces_its_own_results(tmp_path):
    write_results(tmp_path, {"a.csv": "first", "sub/b.json": "first"})
    write_results(tmp_path, {"a.csv": "second", "sub/b.json": "second"})
    assert read_files(tmp_path) == {"a.csv": "second", "sub/b.json": "second"}


def test_foreign_file_is_refused_before_any_work(tmp_path):
    (tmp_path / "a.csv").write_text("mine")
    with pytest.raises(StorageError, match=r"a\.csv: already exists.*--force"):
        OutputDirectory(tmp_path, "run", ["*.csv"])


def test_edited_result_is_refused(tmp_path):
    write_results(tmp_path, {"a.csv": "first"})
    (tmp_path / "a.csv").write_text("edited")
    with pytest.raises(StorageError, match="not an unedited output"):
        write_results(tmp_path, {"a.csv": "second"})


def test_another_commands_result_is_refused(tmp_path):
    write_results(tmp_path, {"report.html": "tuning"}, command="tune")
    with pytest.raises(StorageError, match="would be overwritten"):
        write_results(tmp_path, {"report.html": "run"})


def test_force_replaces_foreign_file(tmp_path):
    (tmp_path / "a.csv").write_text("mine")
    write_results(tmp_path, {"a.csv": "new"}, force=True)
    assert read_files(tmp_path) == {"a.csv": "new"}


@pytest.mark.parametrize("make_link", [os.symlink, os.link])
def test_force_never_replaces_input(tmp_path, make_link):
    write_results(tmp_path, {"a.csv": "first"})
    make_link(tmp_path / "a.csv", tmp_path / "link.csv")
    with pytest.raises(StorageError, match="is an input"):
        write_results(tmp_path, {"a.csv": "second"}, inputs=[tmp_path / "link.csv"], force=True)


def test_only_own_unedited_stale_files_are_deleted(tmp_path):
    write_results(tmp_path, {"stale.tex": "old", "edited.tex": "old", "input.tex": "old"})
    (tmp_path / "edited.tex").write_text("edited")
    (tmp_path / "foreign.tex").write_text("mine")
    write_results(tmp_path, {"new.tex": "new"}, stale_patterns=["*.tex"], inputs=[tmp_path / "input.tex"], force=True)
    assert read_files(tmp_path) == {"edited.tex": "edited", "input.tex": "old", "foreign.tex": "mine", "new.tex": "new"}


def test_failure_leaves_earlier_results(tmp_path):
    write_results(tmp_path, {"a.csv": "first"})
    with pytest.raises(KeyboardInterrupt), OutputDirectory(tmp_path, "run", ["a.csv"]).stage() as staging_directory:
        (staging_directory / "a.csv").write_text("partial")
        raise KeyboardInterrupt
    assert read_files(tmp_path) == {"a.csv": "first"}


def test_file_that_appears_during_the_work_loses_neither_version(tmp_path):
    output_directory = OutputDirectory(tmp_path, "run", ["a.csv"])
    (tmp_path / "a.csv").write_text("mine")
    with pytest.raises(StorageError, match="new results are in"), output_directory.stage() as staging_directory:
        (staging_directory / "a.csv").write_text("new")
    assert (tmp_path / "a.csv").read_text() == "mine"
    assert (staging_directory / "a.csv").read_text() == "new"


def test_truncated_manifest_line_hides_no_other_entry(tmp_path):
    write_results(tmp_path, {"a.csv": "first"})
    with (tmp_path / MANIFEST_NAME).open("a") as manifest:
        manifest.write('\n{"format": 1, "comm')
    write_results(tmp_path, {"a.csv": "second"})
    write_results(tmp_path, {"a.csv": "third"})
    assert read_files(tmp_path) == {"a.csv": "third"}


def test_unedited_router_from_another_directory_is_replaced(tmp_path):
    write_results(tmp_path, {"rules.json": "first"})
    router = add_checksum({"format": 1, "kind": "rules", "fitted_on": "1", "default": "a"})
    (tmp_path / "rules.json").write_text(json.dumps(router | {"default": "edited"}, indent=2))
    with pytest.raises(StorageError):
        write_results(tmp_path, {"rules.json": "second"})
    (tmp_path / "rules.json").write_text(json.dumps(router, indent=2))
    write_results(tmp_path, {"rules.json": "second"})
    assert read_files(tmp_path) == {"rules.json": "second"}


def test_directory_is_not_replaced_by_file(tmp_path):
    with pytest.raises(StorageError, match="is a directory"):
        check_output(tmp_path, force=True)


def test_device_is_not_replaced_by_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(StorageError, match="not a regular file"):
        check_output(tmp_path / "pipe", force=True)


def test_file_in_place_of_the_directory_is_refused(tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(StorageError, match="needs a directory"):
        OutputDirectory(tmp_path / "out", "run", ["routers/tree.json"])
