"""Check every form of a rule table against a direct implementation of the first-match rule."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rrlab
from rrlab.export.python import generate_python_source
from rrlab.routers.rule_table import parse_rule_table
from tests.support import ROOT, SPECIAL_CHARACTER_NAMES, write_rule_table

NUMERIC_FEATURES = ["prompt_tokens", "concurrency", "class", "odd name'"]
BOUNDS = st.sampled_from([0, 1, 4, 384, 0.1, float(np.float32(0.1)), -2.5, 1e12])
LABELS = st.sampled_from(SPECIAL_CHARACTER_NAMES)
NUMERIC_CONDITIONS = st.one_of(
    st.fixed_dictionaries({}, optional={"min": BOUNDS}),
    st.fixed_dictionaries({"max": BOUNDS}),
    st.lists(BOUNDS, min_size=2, max_size=2).map(lambda pair: {"min": min(pair), "max": max(pair)}),
    st.lists(BOUNDS, max_size=3),
)
CONDITIONS = st.fixed_dictionaries(
    {}, optional={"task": st.lists(LABELS, max_size=6), **dict.fromkeys(NUMERIC_FEATURES, NUMERIC_CONDITIONS)}
)
RULES = st.fixed_dictionaries({"when": CONDITIONS, "mode": LABELS})
TABLES = st.fixed_dictionaries({"default": LABELS, "rules": st.lists(RULES, max_size=12)})
NUMERIC_VALUES = st.one_of(
    BOUNDS,
    st.builds(math.nextafter, BOUNDS, st.sampled_from([-math.inf, math.inf])),
    st.sampled_from([None, math.nan]),
)
REQUESTS = st.fixed_dictionaries(
    {}, optional={"task": LABELS | st.none(), **dict.fromkeys(NUMERIC_FEATURES, NUMERIC_VALUES)}
)
REQUEST_LISTS = st.lists(REQUESTS, min_size=1, max_size=25)


def is_condition_met(value, condition):
    if value is None:
        return False
    if isinstance(condition, list):
        return value in condition
    return condition.get("min", -math.inf) <= value <= condition.get("max", math.inf)


def find_expected_mode(table_data, features):
    for rule in table_data["rules"]:
        if all(is_condition_met(features.get(name), condition) for name, condition in rule["when"].items()):
            return rule["mode"]
    return table_data["default"]


def get_compiled_route(table):
    return table.route


def get_reloaded_route(table):
    return parse_rule_table(json.loads(json.dumps(table.to_dict())), "test").route


def get_exported_route(table):
    namespace = {}
    exec(generate_python_source(table), namespace)
    return namespace["route"]


def get_explain_route(table):
    return lambda **features: table.explain(**features)["mode"]


@pytest.mark.parametrize("get_route", [get_compiled_route, get_reloaded_route, get_exported_route, get_explain_route])
@given(TABLES, REQUEST_LISTS)
def test_route_returns_first_match(get_route, table_data, requests):
    route = get_route(parse_rule_table(table_data, "test"))
    for features in requests:
        assert route(**features, unused=1) == find_expected_mode(table_data, features)


@given(TABLES, REQUEST_LISTS)
def test_route_batch_returns_first_match(table_data, requests):
    columns = {name: [features.get(name) for features in requests] for name in ["task", *NUMERIC_FEATURES]}
    modes = parse_rule_table(table_data, "test").route_batch(columns).tolist()
    assert modes == [find_expected_mode(table_data, features) for features in requests]


@pytest.mark.parametrize("rule_count", [32, 200, 3000])
def test_long_table_returns_first_match(rule_count):
    rng = np.random.default_rng(rule_count)
    feature_names = NUMERIC_FEATURES[:3]
    rules = []
    for rule_index in range(rule_count):
        lower_bounds = {name: int(rng.integers(100)) for name in feature_names}
        conditions = {name: {"min": bound, "max": bound + 30} for name, bound in lower_bounds.items()}
        rules.append({"when": conditions, "mode": str(rule_index % 7)})
    table_data = {"default": "base", "rules": rules}
    route = parse_rule_table(table_data, "test").route
    for values in rng.integers(130, size=(200, len(feature_names))).tolist():
        features = dict(zip(feature_names, values, strict=True))
        assert route(**features) == find_expected_mode(table_data, features)


@pytest.fixture(scope="module")
def published_table():
    return rrlab.load(ROOT / "experiments/rules/requestrouter-final.json")


def test_explain_reports_matching_rule(published_table):
    assert published_table.explain(prompt_tokens=384, max_tokens=64) == {
        "mode": "speculative",
        "rule": 8,
        "because": "prompt_tokens <= 384 and max_tokens <= 64",
    }


def test_explain_reports_no_rule_for_default(published_table):
    assert published_table.explain()["rule"] is None


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"prompt_tokens": {"gte": 1}}, "unknown key 'gte'"),
        ({"prompt_tokens": {"min": "1"}}, "finite numbers"),
        ({"prompt_tokens": {"min": math.nan}}, "finite numbers"),
        ({"prompt_tokens": {"min": 2, "max": 1}}, "nothing can match"),
        ({"prompt_tokens": ["900"]}, "list of numbers"),
        ({"task": {"min": 1}}, "a task is a label"),
    ],
)
def test_invalid_condition_error_names_file_and_rule(tmp_path, conditions, message):
    path = write_rule_table(tmp_path / "router.json", "a", ({}, "a"), (conditions, "b"))
    with pytest.raises(rrlab.InputError, match=f"router.json, rule 2.*{message}"):
        rrlab.load(path)
