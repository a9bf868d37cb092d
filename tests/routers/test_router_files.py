"""Check reading and writing router files."""

import json
import subprocess
import sys

import pytest

import rrlab
from rrlab.routers.io import read_production_router, read_router, read_rule_table

EMPTY_TABLE = {"format": 1, "kind": "rules", "default": "base", "rules": []}


def write_router(directory, data):
    path = directory / "router.json"
    path.write_text(json.dumps(data))
    return path


def list_modules_imported_by_route(router_path):
    code = "import sys, rrlab; rrlab.load(sys.argv[1]).route(task='chat'); print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code, router_path], text=True).split())


@pytest.fixture
def read_trained_router(lossless_run_directory):
    return lambda name: json.loads((lossless_run_directory / f"routers/{name}.json").read_text())


def test_rule_table_imports_no_third_party_library(lossless_run_directory):
    modules = list_modules_imported_by_route(lossless_run_directory / "rules.json")
    assert not modules & {"numpy", "pandas", "numba", "sklearn", "lightgbm", "torch", "pydantic"}


@pytest.mark.parametrize("kind", ["gbm", "mlp"])
def test_cost_model_imports_no_training_library(lossless_run_directory, kind):
    modules = list_modules_imported_by_route(lossless_run_directory / f"routers/{kind}.json")
    assert not modules & {"sklearn", "lightgbm", "torch"}


@pytest.mark.parametrize("name", ["table", "gbm", "mlp"])
def test_save_reproduces_loaded_file(lossless_run_directory, tmp_path, name):
    original_path = lossless_run_directory / f"routers/{name}.json"
    read_router(original_path).save(tmp_path / "copy.json")
    assert (tmp_path / "copy.json").read_bytes() == original_path.read_bytes()


def test_save_keeps_user_keys_and_writes_traffic_last(tmp_path):
    router = read_router(write_router(tmp_path, EMPTY_TABLE | {"traffic": {}, "author": "Ada"}))
    router.save(tmp_path / "copy.json")
    data = json.loads((tmp_path / "copy.json").read_text())
    assert list(data) == ["format", "kind", "author", "default", "rules", "traffic"]
    assert data["author"] == "Ada"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "not a router file"),
        ('{"kind": ["rules"]}', "not a router file"),
        ('{"kind": "rules", "format": 2}', "reads format 1"),
        ("{\n,", "line 2"),
    ],
)
def test_load_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / "router.json").write_text(text)
    with pytest.raises(rrlab.InputError, match=message):
        rrlab.load(tmp_path / "router.json")


@pytest.mark.parametrize("kind", ["gbm", "mlp"])
@pytest.mark.parametrize("key", ["modes", "features", "prices"])
def test_load_rejects_truncated_list(read_trained_router, tmp_path, kind, key):
    data = read_trained_router(kind)
    data[key].pop()
    with pytest.raises(rrlab.InputError, match=f"damaged {kind} router"):
        rrlab.load(write_router(tmp_path, data))


@pytest.mark.parametrize("kind", ["gbm", "mlp"])
def test_load_names_missing_key(read_trained_router, tmp_path, kind):
    data = read_trained_router(kind)
    del data["labels"]
    with pytest.raises(rrlab.InputError, match=f"damaged {kind} router.*`labels`"):
        rrlab.load(write_router(tmp_path, data))


@pytest.mark.parametrize("tree", [None, 1e300, [0, 1, 0.5], [99, 1, 0.5, 0.5], [0, [9999], 0.5, 0.5]])
def test_load_rejects_invalid_gbm_node(read_trained_router, tmp_path, tree):
    data = read_trained_router("gbm")
    data["model"]["trees"][0] = [tree]
    with pytest.raises(rrlab.InputError, match="a node in `trees`"):
        rrlab.load(write_router(tmp_path, data))


def test_load_rejects_gbm_tree_with_too_many_leaves(read_trained_router, tmp_path):
    tree = 0.5
    for _ in range(16):
        tree = [0, 1, 0.5, tree]
    data = read_trained_router("gbm")
    data["model"]["trees"][0] = [tree]
    with pytest.raises(rrlab.InputError, match="17 leaves"):
        rrlab.load(write_router(tmp_path, data))


@pytest.mark.parametrize("key", ["inputs", "first", "second", "last"])
def test_load_rejects_ragged_mlp_array(read_trained_router, tmp_path, key):
    data = read_trained_router("mlp")
    data["model"][key][-1].pop()
    with pytest.raises(rrlab.InputError, match=f"`{key}` must have the shape"):
        rrlab.load(write_router(tmp_path, data))


def test_read_rule_table_rejects_cost_model(lossless_run_directory):
    with pytest.raises(rrlab.InputError, match="a gbm router, where a rule table is needed"):
        read_rule_table(lossless_run_directory / "routers/gbm.json")


@pytest.mark.parametrize("about", [{}, {"quality": "certified"}])
def test_production_accepts_hand_written_or_certified_router(tmp_path, about):
    path = write_router(tmp_path, EMPTY_TABLE | about)
    assert read_production_router(path, allow_unproven=False).route() == "base"


@pytest.mark.parametrize("quality", ["unproven", "violated", None, True])
def test_production_requires_allow_unproven_for_any_other_quality(tmp_path, quality):
    path = write_router(tmp_path, EMPTY_TABLE | {"quality": quality})
    with pytest.raises(rrlab.InputError, match="--allow-unproven"):
        read_production_router(path, allow_unproven=False)
    assert read_production_router(path, allow_unproven=True).route() == "base"
