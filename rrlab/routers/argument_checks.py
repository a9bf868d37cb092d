"""Reject a misspelt feature or a value of the wrong type. Exports inline this module: use only built-in names."""

from collections.abc import Iterable, Mapping

from rrlab.errors import InputError

MAX_ACCEPTED_NAMES = 1024  # bounds the cache if a caller generates names
_INTERNAL_NAMES = ("_other", "_error", "_messages")  # the locals of a decision function that are not features


def check_feature_names(names: Iterable[str], features: Mapping[str, object], accepted_names: set[str]) -> None:
    """Raise an InputError if one of `names` is a misspelling of a feature whose value in `features` is None.

    Other names are features that the router does not read. Those that resemble no feature join `accepted_names`.
    """
    for name in names:
        if name in accepted_names:
            continue
        similar_features = [feature for feature in features if feature != "_other" and _is_misspelling(name, feature)]
        if similar_features and all(features[feature] is None for feature in similar_features):
            raise InputError(f"unknown feature {name!r}; did you mean {similar_features[0]!r}?")
        if not similar_features and len(accepted_names) < MAX_ACCEPTED_NAMES:
            accepted_names.add(name)


def create_type_error(features: Mapping[str, object]) -> Exception:
    """Return the InputError for `features` that a router could not compare, with the type of each non-number."""
    descriptions = [
        f"{name} ({type(value).__name__})"
        for name, value in features.items()
        if value is not None and not isinstance(value, (int, float)) and name not in _INTERNAL_NAMES
    ]
    return InputError(f"a label must be a str and any other feature a number; got {', '.join(descriptions)}")


def _is_misspelling(name: str, feature: str) -> bool:
    """Return whether the two differ by at most one edit, apart from letter case and separators."""
    first = "".join(filter(str.isalnum, name.lower()))
    second = "".join(filter(str.isalnum, feature.lower()))
    if first[:1] != second[:1] and len(second) <= 4:  # "mask" is a word of its own
        return False
    while first and first[:1] == second[:1]:
        first = first[1:]
        second = second[1:]
    while first and first[-1:] == second[-1:]:
        first = first[:-1]
        second = second[:-1]
    is_transposed = len(first) == 2 and first == second[::-1]
    return is_transposed or max(len(first), len(second)) <= 1
