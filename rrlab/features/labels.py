"""Compare the labels of a categorical feature, which are case-sensitive."""

from collections.abc import Collection


def find_case_variant(label: str, known_labels: Collection[str]) -> str | None:
    """Return the one of `known_labels` that differs from `label` only in letter case, unless `label` is known too."""
    if label in known_labels:
        return None
    return min((known for known in known_labels if known.casefold() == label.casefold()), default=None)
