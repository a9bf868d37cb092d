"""Apply a user's function to a matrix as a policy, and time its decisions."""

import inspect
import reprlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from rrlab.errors import InputError, format_names
from rrlab.evaluate.overhead import DecisionCost, build_route_arguments, get_features_us
from rrlab.features.names import FEATURES
from rrlab.routers.argument_checks import check_feature_names
from rrlab.traces.matrix import Matrix
from rrlab.traces.schema import COLUMNS

# Takes a request's features as keywords, as `Router.route` does, and returns a mode name.
type RouteFunction = Callable[..., str]


@dataclass(frozen=True)
class FunctionRouter:
    """A user's function, and the keywords to call it with.

    Attributes:
        function: The function.
        name: Its name in messages.
        features: The features that it receives.
        optional_features: Those that have a default, which applies to a request that lacks the feature.
    """

    function: RouteFunction
    name: str
    features: tuple[str, ...]
    optional_features: frozenset[str]

    def route_matrix(self, matrix: Matrix) -> tuple[np.ndarray, DecisionCost]:
        """Return each request's index in `matrix.modes`, and the mean cost of a decision.

        The function is called once for each request, so one that is slow or that caches is timed as it would serve.

        Raises:
            InputError: The function raises, or returns something other than a mode of `matrix`.
        """
        calls = self._build_calls(matrix)
        function = self.function
        modes: list[object] = []
        start_s = perf_counter()
        try:
            for arguments in calls:
                modes.append(function(**arguments))
        except Exception as error:
            raise InputError(f"{self._format_call(calls[len(modes)])} raised {error!r}") from error
        route_us = (perf_counter() - start_s) / len(calls) * 1e6

        choices = np.empty(len(calls), int)
        for index, mode in enumerate(modes):
            if not isinstance(mode, str) or mode not in matrix.modes:
                raise InputError(
                    f"{self._format_call(calls[index])} returned {reprlib.repr(mode)}, which is not a mode of "
                    f"{matrix.source}; its modes are {format_names(matrix.modes)}"
                )
            choices[index] = matrix.modes.index(mode)
        return choices, DecisionCost(route_us, get_features_us(self.features, matrix))

    def _build_calls(self, matrix: Matrix) -> list[dict[str, object]]:
        missing_values: dict[str, object] = {name: None for name in self.features if name not in self.optional_features}
        features = matrix.features[[name for name in self.features if name in matrix.features]]
        if features.columns.empty:
            return [missing_values] * len(matrix)
        return [missing_values | arguments for arguments in build_route_arguments(features)]

    def _format_call(self, arguments: dict[str, object]) -> str:
        return f"{self.name}({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"


def inspect_function(
    function: RouteFunction, columns: Collection[str], extra_features: Sequence[str]
) -> FunctionRouter:
    """Find the features that `function` takes: those that it names, and with `**` the standard and `extra_features`.

    Raises:
        InputError: A parameter is a misspelt feature, or has no default and is neither a feature nor one of `columns`.
    """
    name = getattr(function, "__name__", type(function).__name__)
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError as error:
        raise InputError(f"{name}: its parameters cannot be inspected; wrap it in a function") from error
    features = []
    optional_features = set()
    for parameter in parameters:
        has_default = parameter.default is not parameter.empty
        # In `lambda mode=mode: ...` the parameter is a constant. Without a default, the matrix refuses such a column.
        is_constant = has_default and parameter.name in COLUMNS
        is_feature = parameter.name in FEATURES or (parameter.name in columns and not is_constant)
        if parameter.kind is parameter.VAR_KEYWORD:
            features += [feature for feature in (*FEATURES, *extra_features) if feature in columns]
        elif parameter.kind is parameter.VAR_POSITIONAL:
            continue
        elif is_feature and parameter.kind is not parameter.POSITIONAL_ONLY:
            features.append(parameter.name)
            if has_default:
                optional_features.add(parameter.name)
        elif not has_default:
            raise InputError(
                f"{name}: cannot pass its parameter {parameter.name!r}. It is called with features as keywords, as in "
                f"{name}(task=..., prompt_tokens=...); the standard features are {format_names(FEATURES)}"
            )
    parameter_names = [parameter.name for parameter in parameters]
    named_features = {feature: feature in parameter_names or None for feature in FEATURES}
    check_feature_names(parameter_names, named_features, {*features, *columns})
    return FunctionRouter(function, name, tuple(dict.fromkeys(features)), frozenset(optional_features))
