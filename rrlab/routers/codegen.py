"""Generate the Python source of `route`, for loaded routers and for exports.

Names and labels from a router file enter the source only as `repr` literals or as checked identifiers, so a file
cannot inject code.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from keyword import iskeyword
from typing import Any

from rrlab.features.extraction import NO_CHARACTER_LIMIT
from rrlab.features.names import CHAT_FEATURES, FEATURES
from rrlab.routers.argument_checks import check_feature_names, create_type_error
from rrlab.routers.conditions import Condition, Conditions, Range, list_label_aliases
from rrlab.routers.decision_tree_compiler import DecisionBranch, DecisionNode, build_decision_tree

CHAT_ROUTE_NAME = "route_chat"
_INDENT = "    "
# The lower-case first letter keeps parameters apart from NAN and from the helpers, which start with an underscore.
_PARAMETER_NAME_PATTERN = re.compile(r"[a-z][A-Za-z0-9_]*")
_ARGUMENT_CHECKS = {function.__name__: function for function in (check_feature_names, create_type_error)}
_CALLED_NAMES = {"locals", *_ARGUMENT_CHECKS}  # a parameter of that name would shadow the function


def assign_variable_names(features: Iterable[str]) -> dict[str, str]:
    """Map the standard features and `features` to Python identifiers: the feature's name where that is valid."""
    variable_names = {}
    for index, feature in enumerate(dict.fromkeys((*FEATURES, *features))):
        if _PARAMETER_NAME_PATTERN.fullmatch(feature) and not iskeyword(feature) and feature not in _CALLED_NAMES:
            variable_names[feature] = feature
        else:
            variable_names[feature] = f"_feature_{index}"
    return variable_names


def generate_route_source(
    rule_conditions: Sequence[Conditions],
    result_expressions: Sequence[str],
    variable_names: dict[str, str],
    numeric_features: Iterable[str] = (),
    function_name: str = "route",
) -> str:
    """Return the source of a decision function, which needs a global `NAN` and the functions of `argument_checks`.

    Args:
        rule_conditions: The conditions of each rule. The last entry must be empty.
        result_expressions: For each rule, the expression that is returned if that rule is the first match.
        variable_names: The result of `assign_variable_names`.
        numeric_features: The features that `result_expressions` read as numbers.
        function_name: The function's name. Its first parameters are FEATURES, in that order.
    """
    lines = list(_generate_signature(function_name, variable_names))
    lines.extend(_BodyGenerator(result_expressions, variable_names).generate_body(rule_conditions, numeric_features))
    return "\n".join(lines) + "\n"


def generate_chat_route_source(rule_conditions: Sequence[Conditions], result_expressions: Sequence[str]) -> str:
    """Return the source of the `route_chat` of `create_request_route`, for rules on CHAT_FEATURES and `prompt_chars`.

    Each test of `prompt_chars` reads only as many further messages as decide it. The function needs the globals of
    `generate_route_source`, and `add_message_characters`.
    """
    lines = [f"def {CHAT_ROUTE_NAME}(_messages, {', '.join(CHAT_FEATURES)}):", "    prompt_chars = 0"]
    generator = _BodyGenerator(result_expressions, assign_variable_names(()), counted_feature="prompt_chars")
    lines.extend(generator.generate_body(rule_conditions, ()))
    return "\n".join(lines) + "\n"


def compile_route_source(source: str, function_name: str = "route", /, **helpers: Any) -> Callable[..., str]:
    """Execute the output of `generate_route_source` with `helpers` as globals, and return its function."""
    namespace: dict[str, Any] = {"NAN": math.nan, **_ARGUMENT_CHECKS, **helpers}
    exec(compile(source, "<rrlab router>", "exec"), namespace)
    return namespace[function_name]


def _generate_signature(function_name: str, variable_names: dict[str, str]) -> Iterator[str]:
    """Yield the lines that check the keywords and bind every feature to its variable."""
    renamed_features = [feature for feature, variable in variable_names.items() if variable != feature]
    accepted_names = f"_{function_name.upper()}_ACCEPTED_NAMES"
    yield f"{accepted_names} = set({renamed_features or ''})"
    yield ""
    yield ""
    yield f"def {function_name}("
    for feature, variable in variable_names.items():
        if variable == feature:
            yield f"    {variable}=None,"
    yield "    **_other,"
    yield "):"
    yield f"    if _other and not {accepted_names}.issuperset(_other):"
    yield f"        check_feature_names(_other, locals(), {accepted_names})"
    for feature in renamed_features:
        yield f"    {variable_names[feature]} = _other.get({feature!r})"


@dataclass(frozen=True)
class _BodyGenerator:
    """Generates the statements of a decision function. `counted_feature` is summed over `_messages` on demand."""

    result_expressions: Sequence[str]
    variable_names: dict[str, str]
    counted_feature: str | None = None

    def generate_body(self, rule_conditions: Sequence[Conditions], numeric_features: Iterable[str]) -> Iterator[str]:
        yield "    try:"
        converted_features = {self.counted_feature} if self.counted_feature else set()
        yield from self._generate_conversions(numeric_features, converted_features, 2 * _INDENT)
        is_counted = any(self.counted_feature in conditions for conditions in rule_conditions)
        tree = build_decision_tree(
            rule_conditions, self.result_expressions, self.counted_feature if is_counted else None
        )
        yield from self._generate_node(tree, converted_features, 2 * _INDENT)
        yield "    except (TypeError, ValueError) as _error:"
        yield "        raise create_type_error(locals()) from _error"

    def _generate_conversions(
        self, features: Iterable[str], converted_features: set[str], indent: str
    ) -> Iterator[str]:
        """Yield the lines that replace None by NaN in those `features` that `converted_features` lacks, and add them.

        NaN fails every comparison. A feature is converted at its first use on a path, so other paths do not pay for it.
        """
        for feature in features:
            if feature not in converted_features:
                converted_features.add(feature)
                yield f"{indent}if {self.variable_names[feature]} is None:"
                yield f"{indent}{_INDENT}{self.variable_names[feature]} = NAN"

    def _generate_node(self, node: DecisionNode, converted_features: set[str], indent: str) -> Iterator[str]:
        """Yield the statements for `node`. Every path through them returns, so no `else` is needed."""
        converted_features = set(converted_features)
        if isinstance(node, DecisionBranch):
            if isinstance(node.test, Range):
                yield from self._generate_conversions([node.feature], converted_features, indent)
            yield f"{indent}if {self._generate_feature_test(node.feature, node.test)}:"
            yield from self._generate_node(node.if_true, converted_features, indent + _INDENT)
            yield from self._generate_node(node.if_false, converted_features, indent)
            return
        for conditions, rule_index in node:
            return_statement = f"return {self.result_expressions[rule_index]}"
            if not conditions:
                yield indent + return_statement
                continue
            compared_features = [feature for feature, condition in conditions.items() if isinstance(condition, Range)]
            yield from self._generate_conversions(compared_features, converted_features, indent)
            features = sorted(conditions, key=lambda feature: feature == self.counted_feature)  # the costly test last
            tests = [self._generate_feature_test(feature, conditions[feature]) for feature in features]
            yield f"{indent}if {' and '.join(tests)}:"
            yield indent + _INDENT + return_statement

    def _generate_feature_test(self, feature: str, condition: Condition) -> str:
        variable = self.variable_names[feature]
        if feature != self.counted_feature:
            return _generate_test(variable, condition)
        # A partial sum above every bound of the test gives the same result as the total.
        limit = NO_CHARACTER_LIMIT
        if isinstance(condition, Range):
            limit = math.floor(max((bound for bound in (condition.min, condition.max) if bound is not None), default=0))
        return _generate_test(f"({variable} := add_message_characters(_messages, {variable}, {limit}))", condition)


def _generate_test(variable: str, condition: Condition) -> str:
    if isinstance(condition, Range):
        return _generate_range_test(variable, condition)
    literals = [repr(alias) for value in sorted(condition) for alias in list_label_aliases(value)]
    if not literals:
        return "False"
    if len(literals) == 1:
        return f"{variable} == {literals[0]}"
    return f"{variable} in {{{', '.join(literals)}}}"


def _generate_range_test(variable: str, bounds: Range) -> str:
    if bounds.min is None and bounds.max is None:
        return f"{variable} == {variable}"  # false only for NaN
    if bounds.min is None:
        return f"{variable} <= {bounds.max!r}"
    if bounds.max is None:
        return f"{variable} >= {bounds.min!r}"
    return f"{bounds.min!r} <= {variable} <= {bounds.max!r}"
