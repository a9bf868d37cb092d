"""Outputs that no manifest lists are identified by their content, and edited ones are not."""

import json
import os
import shutil
import time

import pytest

from rrlab.storage.checksum import add_checksum, add_checksum_comment
from rrlab.storage.signatures import has_file_signature, list_summary_outputs
from tests.support import ROOT


@pytest.fixture
def project_directory(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/1/project", tmp_path / "project", copy_function=shutil.copy)


def mark_modified_later(path):
    modified_time_s = time.time() + 3600
    os.utime(path, (modified_time_s, modified_time_s))


def test_summary_that_is_newer_than_its_report_is_edited(project_directory):
    mark_modified_later(project_directory / "run/results.json")
    names = [path.name for path in list_summary_outputs(project_directory / "run", "run")]
    assert "results.json" not in names
    assert "decisions.csv" in names


def test_router_with_valid_checksum_is_unedited_at_any_time(project_directory):
    path = project_directory / "run/rules.json"
    path.write_text(json.dumps(add_checksum(json.loads(path.read_text())), indent=2))
    mark_modified_later(path)
    assert path in list_summary_outputs(path.parent, "run")


def test_router_with_invalid_checksum_is_edited_at_any_time(project_directory):
    path = project_directory / "run/rules.json"
    path.write_text(json.dumps(add_checksum(json.loads(path.read_text())) | {"default": "base"}, indent=2))
    assert path not in list_summary_outputs(path.parent, "run")


@pytest.mark.parametrize("name", ["router.py", "rrlab_hook.py", "launch.sh"])
def test_export_with_appended_lines_is_edited(project_directory, name):
    path = project_directory / "export" / name
    assert has_file_signature(path, "export")
    path.write_text(path.read_text() + "# mine\n")
    assert not has_file_signature(path, "export")


def test_export_with_invalid_checksum_is_edited(project_directory):
    path = project_directory / "export/router.py"
    path.write_text(add_checksum_comment(path.read_text()))
    assert has_file_signature(path, "export")
    path.write_text(path.read_text().replace("200", "300"))
    assert not has_file_signature(path, "export")
