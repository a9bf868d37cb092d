"""A verdict applies only to the decision logic that was tested."""

import json
import pickle

import pytest

import rrlab
from rrlab.errors import InputError
from rrlab.export.python import generate_python_source
from rrlab.routers.conditions import Range
from rrlab.routers.io import read_production_router
from rrlab.routers.metadata import RouterMetadata
from rrlab.routers.rule_table import Rule, RuleTable


def save_tested_table(directory, quality="certified", drop_bound_pp=1.0):
    rules = [Rule({"task": frozenset("ab"), "prompt_tokens": Range(None, 300.0)}, "spec"), Rule({}, "base")]
    table = RuleTable(rules, "base")
    table.set_metadata(RouterMetadata(quality, drop_bound_pp, baseline="base", lossless=("spec",), fitted_on=(1,)))
    path = directory / "rules.json"
    table.save(path)
    return path


def edit_file(path, edit):
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document, sort_keys=True))
    return path


def set_lossy_default(document):
    document["default"] = "int8"


@pytest.mark.parametrize(
    "edit",
    [
        set_lossy_default,
        lambda document: document["rules"].reverse(),
        lambda document: document["rules"].pop(),
        lambda document: document["rules"][0]["when"]["prompt_tokens"].update(max=301),
        lambda document: document["rules"][0]["when"]["task"].append("c"),
    ],
)
def test_edit_removes_verdict_and_bound(tmp_path, edit):
    about = rrlab.load(edit_file(save_tested_table(tmp_path), edit)).about
    assert not about.keys() & {"quality", "drop_bound_pp"}
    assert about["quality_before_edit"] == "certified"


@pytest.mark.parametrize(
    "edit",
    [
        lambda document: document.update(owner="search team"),
        lambda document: document["rules"][0].update(note="short prompts"),
        lambda document: document["rules"][0]["when"]["prompt_tokens"].update(max=300),
        lambda document: document["rules"][0]["when"]["task"].reverse(),
    ],
)
def test_formatting_and_notes_keep_verdict(tmp_path, edit):
    assert rrlab.load(edit_file(save_tested_table(tmp_path), edit)).about["quality"] == "certified"


def test_edit_in_python_removes_verdict(tmp_path):
    path = save_tested_table(tmp_path)
    table = rrlab.load(path)
    table.default = "int8"
    table.save(path)
    assert table.metadata.is_edited
    assert "quality" not in json.loads(path.read_text())


@pytest.mark.parametrize(("name", "value"), [("default", "int8"), ("rules", [Rule({}, "int8")])])
def test_assignment_recompiles_route(name, value):
    table = rrlab.load({"default": "base", "rules": []})
    assert table.route_request({}) == table.explain()["mode"] == "base"
    setattr(table, name, value)
    assert table.route() == table.route_request({}) == table.explain()["mode"] == "int8"


def test_assignment_removes_verdict_from_about(tmp_path):
    table = rrlab.load(save_tested_table(tmp_path))
    table.rules = table.rules[1:]
    assert "quality" not in table.about


def test_edit_in_place_is_refused(tmp_path):
    table = rrlab.load(save_tested_table(tmp_path))
    with pytest.raises(TypeError):
        table.rules[0] = Rule({}, "int8")
    with pytest.raises(InputError, match="read-only"):
        table.rules[0].when["prompt_tokens"] = Range(None, 900)


def test_loaded_table_can_be_pickled(tmp_path):
    table = pickle.loads(pickle.dumps(rrlab.load(save_tested_table(tmp_path))))
    assert table.route(task="a", prompt_tokens=300) == "spec"
    assert table.metadata.is_certified


def test_edited_certified_table_is_used_with_warning(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("logging.Logger.warning", lambda logger, text, *values: warnings.append(text % values))
    table = read_production_router(edit_file(save_tested_table(tmp_path), set_lossy_default), allow_unproven=False)
    assert "hand-written" in warnings[0]
    assert "hand-written" in generate_python_source(table)


@pytest.mark.parametrize("quality", ["violated", "unproven", "unmeasured"])
def test_edited_uncertified_table_needs_allow_unproven(tmp_path, quality):
    path = edit_file(save_tested_table(tmp_path, quality), set_lossy_default)
    rrlab.load(path).save(path)
    with pytest.raises(InputError, match=f"{quality}.*--allow-unproven"):
        read_production_router(path, allow_unproven=False)


@pytest.mark.parametrize(
    ("default_mode", "drop_bound_pp", "expected_quality"),
    [("spec", None, "certified"), ("int8", 1.0, "certified"), ("int8", None, None)],
)
def test_table_without_digest_needs_a_bound_for_a_lossy_mode(tmp_path, default_mode, drop_bound_pp, expected_quality):
    path = save_tested_table(tmp_path, drop_bound_pp=drop_bound_pp)
    edit_file(path, lambda document: document.pop("decision_digest"))
    edit_file(path, lambda document: document.update(default=default_mode))
    assert rrlab.load(path).metadata.quality == expected_quality
