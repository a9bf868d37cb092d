import math

import pytest

from rrlab.errors import InputError
from rrlab.learn.coordinate_descent import Threshold
from rrlab.routers.conditions import Range
from rrlab.routers.rule_table import Rule, RuleTable
from rrlab.tuning.constraints import resolve_constraints

MODES = ("a", "b", "c,d")
TABLE = RuleTable([Rule({"prompt_tokens": Range(100, 200)}, "a"), Rule({"task": frozenset(["chat"])}, "b")], "a")
LOWER = Threshold(0, "prompt_tokens", "min")
UPPER = Threshold(0, "prompt_tokens", "max")


def resolve(freeze=(), **bounds):
    return resolve_constraints(TABLE, MODES, freeze, list(bounds.items()))


@pytest.mark.parametrize(
    ("pattern", "expected_thresholds", "expected_rule_indices"),
    [
        ("rule1.prompt_tokens.max", {UPPER}, set()),
        ("rule1", {LOWER, UPPER}, {0}),
        ("*.mode", set(), {0, 1, 2}),
        ("default", set(), {2}),
    ],
)
def test_freeze_selects_by_name_prefix_or_glob(pattern, expected_thresholds, expected_rule_indices):
    constraints = resolve([pattern])
    assert constraints.intervals.keys() == expected_thresholds
    assert constraints.modes.keys() == expected_rule_indices


@pytest.mark.parametrize(
    ("bound", "expected"), [("150:500", (150, 500)), ((150, None), (150, math.inf)), (":0.5", (-math.inf, 0.5))]
)
def test_threshold_bound_is_parsed(bound, expected):
    assert resolve(**{"rule1.prompt_tokens.max": bound}).intervals[UPPER] == expected


@pytest.mark.parametrize(("bound", "expected"), [("b,a", ("a", "b")), (["b"], ("b",)), ("c,d", ("c,d",))])
def test_mode_bound_is_parsed(bound, expected):
    assert resolve(**{"default.mode": bound}).modes[2] == expected


@pytest.mark.parametrize(
    ("freeze", "bounds", "message"),
    [
        (["rule1.prompt_token"], {}, r"matches no threshold or mode; the rule table has 'rule1\.prompt_tokens\.min'"),
        (["rule"], {}, "matches no threshold"),
        (["*"], {}, "every threshold and mode is frozen"),
        ([], {"rule1.prompt_tokens.max": "500"}, "give LOW:HIGH"),
        ([], {"rule1.prompt_tokens.max": "nan:5"}, "give LOW:HIGH"),
        ([], {"rule1.prompt_tokens.max": ["a", "b"]}, "give LOW:HIGH"),
        ([], {"rule1.prompt_tokens.max": (9, 1)}, "low end 9 is above"),
        ([], {"rule1.mode": "x"}, "is a mode, so list some of"),
        ([], {"rule1.mode": (1, 2)}, "is a mode"),
        (["rule1.mode"], {"rule1.mode": "b"}, "contradicts"),
        (["rule1.prompt_tokens.max"], {"rule1.prompt_tokens.min": "300:"}, "nothing can match"),
    ],
)
def test_invalid_constraint_is_refused(freeze, bounds, message):
    with pytest.raises(InputError, match=message):
        resolve(freeze, **bounds)


def test_projection_moves_free_bound_to_keep_range_valid():
    table = resolve(**{"rule1.prompt_tokens.min": (300, 400)}).project_table(TABLE)
    assert table.rules[0].when["prompt_tokens"] == Range(300, 300)


def test_crossing_values_keep_frozen_bound():
    table = resolve(["rule1.prompt_tokens.max"]).replace_thresholds(TABLE, {LOWER: 900})
    assert table.rules[0].when["prompt_tokens"] == Range(200, 200)
