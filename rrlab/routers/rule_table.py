"""Route with an ordered list of rules: the first match wins. Decision trees are stored and run in this form too."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Never

from rrlab.errors import InputError, format_names
from rrlab.features.extraction import add_message_characters
from rrlab.features.labels import find_case_variant
from rrlab.features.names import CHAT_FEATURES, FEATURES, TASK
from rrlab.routers.base import COMPILED_ATTRIBUTES, FeatureColumns, Router
from rrlab.routers.certificate import remove_stale_verdict
from rrlab.routers.codegen import (
    CHAT_ROUTE_NAME,
    assign_variable_names,
    compile_route_source,
    generate_chat_route_source,
    generate_route_source,
)
from rrlab.routers.conditions import (
    Condition,
    Conditions,
    describe_conditions,
    is_label_condition,
    parse_condition,
    serialize_condition,
)

if TYPE_CHECKING:
    import numpy as np

MAX_RULES = 10_000
EARLY_ROUTE_NAME = "route_early"

logger = logging.getLogger(__name__)


class Rule(NamedTuple):
    """Send the requests that meet the conditions `when` to `mode`. The field names are keys of the router file."""

    when: Conditions
    mode: str
    note: str | None = None


class _ReadOnlyConditions(dict[str, Condition]):
    """Refuse an edit in place, which a compiled `route` would ignore."""

    def _refuse_edit(self, *args: object, **kwargs: object) -> Never:
        raise InputError(
            "a rule's conditions are read-only; edit the dict `router.to_dict() | router.about`, and load that"
        )

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse_edit

    def __reduce__(self) -> tuple[type, tuple[Conditions]]:
        return type(self), (dict(self),)


@dataclass(repr=False)
class RuleTable(Router):
    """Route each request to the mode of its first matching rule, or to `default` if no rule matches.

    `rules` is stored as a tuple. Assigning `rules` or `default` recompiles `route`, and removes a stale verdict.
    """

    rules: Sequence[Rule]
    default: str
    about: dict[str, Any] = field(default_factory=dict)

    def __setattr__(self, name: str, value: Any) -> None:
        attributes = vars(self)
        is_edit = name in ("rules", "default") and name in attributes
        attributes[name] = tuple(value) if name == "rules" else value
        if is_edit:
            for compiled_name in COMPILED_ATTRIBUTES:
                attributes.pop(compiled_name, None)
            self.about = remove_stale_verdict(self.about, self.to_dict())

    @property
    def rules_with_default(self) -> list[Rule]:
        """Return `rules`, followed by `default` as a rule that always matches."""
        return [*self.rules, Rule({}, self.default)]

    @property
    def modes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(rule.mode for rule in self.rules_with_default))

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(feature for rule in self.rules for feature in rule.when))

    def get_labels(self, feature: str) -> set[str]:
        conditions = [rule.when.get(feature) for rule in self.rules]
        value_sets = [condition for condition in conditions if isinstance(condition, frozenset)]
        return {value for values in value_sets for value in values if isinstance(value, str)}

    def generate_source(self) -> str:
        """Return the Python source of `route`, which needs the globals that `generate_route_source` names."""
        return self._generate_source([rule.mode for rule in self.rules_with_default])

    def generate_early_source(self) -> str | None:
        """Return the source of the `route_early` of `create_request_route`, or None if it would never choose a mode."""
        from rrlab.features.request_routing import find_deferred_length

        deferred_length = find_deferred_length(self.features)
        if deferred_length is None:
            return None
        rule_conditions = []
        modes = []
        for rule in self.rules_with_default:
            rule_conditions.append({name: test for name, test in rule.when.items() if name != deferred_length})
            modes.append(None if deferred_length in rule.when else rule.mode)
            if not rule_conditions[-1]:
                break
        if not any(modes):
            return None
        variable_names = assign_variable_names(self.features)
        return generate_route_source(rule_conditions, list(map(repr, modes)), variable_names, (), EARLY_ROUTE_NAME)

    def generate_chat_source(self) -> str | None:
        """Return the source of the `route_chat` of `create_request_route`, or None if the rules need other features."""
        if not {*CHAT_FEATURES, "prompt_chars"}.issuperset(self.features):
            return None
        rules = self.rules_with_default
        return generate_chat_route_source([rule.when for rule in rules], [repr(rule.mode) for rule in rules])

    def compile_route(self) -> Callable[..., str]:
        return compile_route_source(self.generate_source())

    def explain(self, **features: Any) -> dict[str, Any]:
        """Report which rule decides the request that has these `features`.

        A label that the rules have only in another letter case does not match, and is logged as a warning.

        Returns:
            A dict with `mode`, `rule` (the rule's number, from 1; None for the default) and `because` (the rule's
            conditions as text).
        """
        for name, value in features.items():
            if isinstance(value, str) and (label := find_case_variant(value, self.get_labels(name))):
                logger.warning("%s %r matches no rule, since labels are case-sensitive; give %r", name, value, label)
        rule_index = self._find_rule_index(**features)
        if rule_index == len(self.rules):
            return {"mode": self.default, "rule": None, "because": "no rule matched"}
        rule = self.rules[rule_index]
        return {"mode": rule.mode, "rule": rule_index + 1, "because": describe_conditions(rule.when)}

    def parse_features(self, pairs: list[str]) -> dict[str, str | float]:
        """Parse `name=value` strings into keyword arguments for `route`, with the types that this table reads.

        Raises:
            InputError: If a name is not a feature, or the value of a numeric feature is not a number.
        """
        valid_names = dict.fromkeys((*FEATURES, *self.features))
        label_features = self._find_label_features()
        features: dict[str, str | float] = {}
        for pair in pairs:
            name, separator, value = pair.partition("=")
            if not separator or name not in valid_names:
                raise InputError(f"{pair!r}: expected name=value, with one of {format_names(valid_names)}")
            try:
                features[name] = value if name in label_features else float(value)
            except ValueError as error:
                raise InputError(f"{pair!r}: {name} must be a number") from error
        return features

    def match_rules(self, columns: FeatureColumns) -> np.ndarray:
        """Return the first matching rule of each request, as an index into `rules_with_default`."""
        from rrlab.routers.feature_batch import FeatureBatch

        return FeatureBatch(columns).find_first_match([rule.when for rule in self.rules])

    def choose_mode_indices(self, columns: FeatureColumns) -> np.ndarray:
        import numpy as np

        modes = self.modes
        mode_index_by_rule = np.array([modes.index(rule.mode) for rule in self.rules_with_default])
        return mode_index_by_rule[self.match_rules(columns)]

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "rules", "default": self.default, "rules": [_serialize_rule(rule) for rule in self.rules]}

    @cached_property
    def _find_rule_index(self) -> Callable[..., Any]:
        """Compile a variant of `route` that returns an index into `rules_with_default`."""
        return compile_route_source(self._generate_source(range(len(self.rules) + 1)))

    def _compile_early_route(self) -> Callable[..., str | None] | None:
        source = self.generate_early_source()
        return compile_route_source(source, EARLY_ROUTE_NAME) if source else None

    def _compile_chat_route(self) -> Callable[..., str] | None:
        source = self.generate_chat_source()
        if source is None:
            return None
        return compile_route_source(source, CHAT_ROUTE_NAME, add_message_characters=add_message_characters)

    def _describe_logic(self) -> list[str]:
        lines = ["The first matching rule wins."]
        for number, rule in enumerate(self.rules, 1):
            lines.append(f"{number:3}. {describe_conditions(rule.when)}: {rule.mode}")
        return [*lines, f"     otherwise: {self.default}"]

    def _generate_source(self, results: Sequence[object]) -> str:
        rule_conditions = [rule.when for rule in self.rules_with_default]
        result_expressions = [repr(result) for result in results]
        return generate_route_source(rule_conditions, result_expressions, assign_variable_names(self.features))

    def _find_label_features(self) -> set[str]:
        label_features = {TASK}
        for rule in self.rules:
            label_features.update(feature for feature, condition in rule.when.items() if is_label_condition(condition))
        return label_features


def _serialize_rule(rule: Rule) -> dict[str, object]:
    conditions = {feature: serialize_condition(condition) for feature, condition in rule.when.items()}
    data: dict[str, object] = {"when": conditions, "mode": rule.mode}
    if rule.note:
        data["note"] = rule.note
    return data


def parse_rule_table(data: dict[str, Any], source: str) -> RuleTable:
    """Build a table from the keys `default` and `rules` of the JSON object `data`. Its `about` is empty.

    Raises:
        InputError: If either key is invalid. The message starts with `source` and the rule's number.
    """
    if not _is_mode_name(data.get("default")):
        raise InputError(f"{source}: `default` must name a mode")
    if not isinstance(data.get("rules"), list):
        raise InputError(f"{source}: `rules` must be a list; it may be empty")
    if len(data["rules"]) > MAX_RULES:
        raise InputError(f"{source}: more than {MAX_RULES:,} rules (it has {len(data['rules']):,})")
    rules = []
    is_label_by_feature: dict[str, bool] = {}
    for rule_number, rule_data in enumerate(data["rules"], 1):
        location = f"{source}, rule {rule_number}"
        rule = _parse_rule(rule_data, location)
        for feature, condition in rule.when.items():
            if not condition:  # an empty value set has no type
                continue
            is_label = is_label_condition(condition)
            if is_label_by_feature.setdefault(feature, is_label) != is_label:
                raise InputError(f"{location}: {feature!r} is a label in one rule and a number in another")
        rules.append(rule)
    return RuleTable(rules, data["default"])


def _parse_rule(data: object, location: str) -> Rule:
    if not isinstance(data, dict) or not isinstance(data.get("when"), dict):
        raise InputError(f'{location}: must look like {{"when": {{...}}, "mode": "..."}}')
    unknown_keys = data.keys() - Rule._fields
    if unknown_keys:
        raise InputError(f"{location}: unknown key {min(unknown_keys)!r}; conditions go inside `when`")
    if not _is_mode_name(data.get("mode")):
        raise InputError(f"{location}: `mode` must name a mode")
    conditions = {feature: parse_condition(feature, value, location) for feature, value in data["when"].items()}
    return Rule(_ReadOnlyConditions(conditions), data["mode"], data.get("note"))


def _is_mode_name(value: object) -> bool:
    return isinstance(value, str) and value != ""
