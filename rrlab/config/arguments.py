"""Check the arguments of a public function against its annotations."""

import difflib
import functools
import inspect
import re
import reprlib
from collections.abc import Callable, Iterable, KeysView, Mapping, Set
from typing import Any, TypeAliasType, get_args, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from rrlab.errors import InputError

_TYPE_CHECK_CONFIG = ConfigDict(strict=True, arbitrary_types_allowed=True)
_MODULE_PREFIX_PATTERN = re.compile(r"\b(?:[a-z_]\w*\.)+")


def validate_arguments[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a public function, so that a missing or unknown argument or a wrong type raises an InputError.

    `**options: Unpack[SomeTypedDict]` stands for that dict's keys, which the new signature lists in its place.
    Ranges of values are the function's own concern.
    """
    source = f"rrlab.{function.__name__}"
    signature = _expand_signature(function)
    annotations = {name: parameter.annotation for name, parameter in signature.parameters.items()}

    @functools.wraps(function)
    def call_validated(*args: Any, **kwargs: Any) -> Result:
        _check_keywords(source, kwargs, annotations)
        args = tuple(map(_convert_to_builtin, args))
        kwargs = {
            name: _convert_to_builtin(value)
            for name, value in kwargs.items()
            if value is not None or signature.parameters[name].default is not None  # None then selects the default
        }
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"{source}: {error}") from None
        for name, value in [*zip(signature.parameters, args, strict=False), *kwargs.items()]:
            _check_type(source, name, value, annotations[name])
        return function(*args, **kwargs)

    call_validated.__signature__ = signature  # type: ignore[attr-defined]
    return call_validated


def format_annotation(annotation: object) -> str:
    """Return `annotation` as it is written in source code, without module names."""
    return _MODULE_PREFIX_PATTERN.sub("", inspect.formatannotation(annotation))


def _expand_signature(function: Callable[..., object]) -> inspect.Signature:
    signature = inspect.signature(function)
    parameters = []
    for parameter in signature.parameters.values():
        if parameter.kind is not parameter.VAR_KEYWORD:
            parameters.append(parameter)
            continue
        (typed_dict,) = get_args(parameter.annotation)
        for name, annotation in get_type_hints(typed_dict).items():
            keyword = inspect.Parameter(name, parameter.KEYWORD_ONLY, annotation=annotation)
            if name not in typed_dict.__required_keys__:
                is_alias = isinstance(annotation, TypeAliasType)
                keyword = keyword.replace(default=None, annotation=annotation if is_alias else annotation | None)
            parameters.append(keyword)
    return signature.replace(parameters=parameters)


def _check_keywords(source: str, names: Iterable[str], annotations: Mapping[str, Any]) -> None:
    for name in names:
        if name not in annotations:
            matches = difflib.get_close_matches(name, annotations, n=1)
            hint = f"did you mean {matches[0]!r}?" if matches else f"help({source}) lists the arguments"
            raise InputError(f"{source}: {name}: unknown keyword; {hint}")


def _convert_to_builtin(value: Any) -> Any:
    """Convert a numpy scalar to Python's, and an array, a Series, a set or a range to a list."""
    if hasattr(value, "tolist") and hasattr(value, "dtype"):
        return value.tolist()
    if isinstance(value, Set | KeysView | range):
        return list(value)
    return value


@functools.cache
def _get_adapter(annotation: Any) -> TypeAdapter:
    # A tuple accepts a configuration even if `annotation` is a dataclass, which alone does not.
    return TypeAdapter(tuple[annotation], config=_TYPE_CHECK_CONFIG)


def _check_type(source: str, name: str, value: object, annotation: Any) -> None:
    try:
        _get_adapter(annotation).validate_python((value,))
    except ValidationError:
        description = type(value).__name__
        # A mapping or an object of another type can hold a credential, or have a repr of many lines.
        if isinstance(value, str | int | float | list | tuple):
            description += f" {reprlib.repr(value)}"
        raise InputError(f"{source}: {name}: expected {format_annotation(annotation)}, got {description}") from None
