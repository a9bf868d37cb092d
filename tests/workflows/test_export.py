"""Overwrite protection in `export`. The targets are tested in tests/export/."""

import pytest

from rrlab.errors import InputError, StorageError
from rrlab.storage.manifest import MANIFEST_NAME
from rrlab.workflows.export import export_router
from tests.support import write_rule_table

USER_TEXT = "# mine\n"


@pytest.fixture
def table_path(tmp_path):
    return write_rule_table(tmp_path / "rules.json", "fp16", ({"task": ["chat"]}, "int8"))


@pytest.mark.parametrize(
    ("target", "output_name", "existing_name"),
    [
        ("python", "router.py", "router.py"),
        ("python", "Makefile", "Makefile"),
        ("litellm", "config.yaml", "config.yaml"),
        ("litellm", "config.yaml", "config.py"),
    ],
)
def test_export_refuses_existing_file(table_path, tmp_path, target, output_name, existing_name):
    (tmp_path / existing_name).write_text(USER_TEXT)
    with pytest.raises(StorageError, match=f"{existing_name}: .*--force"):
        export_router(table_path, target, tmp_path / output_name)
    assert (tmp_path / existing_name).read_text() == USER_TEXT
    assert {path.name for path in tmp_path.iterdir()} == {"rules.json", existing_name}


def test_force_replaces_existing_file(table_path, tmp_path):
    (tmp_path / "router.py").write_text(USER_TEXT)
    export_router(table_path, "python", tmp_path / "router.py", force=True)
    assert "def route" in (tmp_path / "router.py").read_text()


def test_force_does_not_replace_an_input(table_path):
    with pytest.raises(StorageError, match="is an input"):
        export_router(table_path, "python", table_path, force=True)


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("target", ["python", "litellm"])
def test_export_replaces_an_earlier_export(table_path, tmp_path, target, has_manifest):
    export_router(table_path, target, tmp_path / "hook.py")
    if not has_manifest:
        (tmp_path / MANIFEST_NAME).unlink()
    write_rule_table(table_path, "awq")
    result = export_router(table_path, target, tmp_path / "hook.py")
    assert all("awq" in path.read_text() for path in result.paths)


def test_export_refuses_an_edited_export(table_path, tmp_path):
    [export_path] = export_router(table_path, "python", tmp_path / "router.py").paths
    export_path.write_text(export_path.read_text() + USER_TEXT)
    with pytest.raises(StorageError, match="--force"):
        export_router(table_path, "python", export_path)


def test_unknown_target_error_lists_the_targets(table_path, tmp_path):
    with pytest.raises(InputError, match=r"cannot export to 'nginx'; choose from .*litellm"):
        export_router(table_path, "nginx", tmp_path / "nginx.conf")


@pytest.mark.parametrize("target", ["python", "litellm"])
def test_export_refuses_an_edited_export_without_manifest(table_path, tmp_path, target):
    export_path = tmp_path / "hook.py"
    export_router(table_path, target, export_path)
    (tmp_path / MANIFEST_NAME).unlink()
    export_path.write_text(export_path.read_text().replace("int8", "awq"))
    with pytest.raises(StorageError, match="--force"):
        export_router(table_path, target, export_path)
