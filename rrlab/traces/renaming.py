"""Rename the modes and tasks of a trace table, and reject those that differ only in letter case."""

import shlex
from collections.abc import Collection, Iterable, Mapping

import pandas as pd

from rrlab.errors import InputError, format_names
from rrlab.features.labels import find_case_variant


def rename_labels(
    table: pd.DataFrame, column: str, renames: Mapping[str, str] | None, source_name: str
) -> pd.DataFrame:
    """Return `table` with the labels in `column` replaced. All are replaced at once, so two names can be swapped.

    Args:
        table: A table whose `column`, if it has one, holds text.
        column: "mode" or "task".
        renames: Maps a label in `table` to its new name. Several labels may get the same name.
        source_name: The origin of `table`, for error messages.

    Raises:
        InputError: If `table` lacks a label that is renamed.
    """
    if not renames:
        return table
    labels = list_labels(table, column)
    unknown_labels = [label for label in renames if label not in labels]
    if unknown_labels:
        raise InputError(
            f"--rename-{column}: {source_name} has no {column} {format_names(unknown_labels)}; its {column}s are "
            f"{format_names(labels)}. Give each as OLD=NEW"
        )
    codes, distinct_labels = pd.factorize(table[column])
    new_names = pd.array([renames.get(label, label) for label in distinct_labels], dtype="str")
    return table.assign(**{column: new_names.take(codes, allow_fill=True)})


def list_labels(table: pd.DataFrame, column: str) -> list[str]:
    """Return the distinct labels in `column` in order of first appearance, or none if `table` lacks it."""
    return table[column].dropna().unique().tolist() if column in table else []


def check_distinct_labels(labels: Iterable[str], column: str, source_name: str) -> None:
    """Raise an InputError if two of `labels`, the distinct values of `column`, differ only in letter case."""
    first_spellings: dict[str, str] = {}
    for label in labels:
        first_spelling = first_spellings.setdefault(label.casefold(), label)
        if first_spelling != label:
            raise InputError(
                f"{source_name}: the {column}s {first_spelling!r} and {label!r} differ only in letter case. If they "
                f"are one {column}, give {_format_option(column, label, first_spelling)}; otherwise rename one of them "
                "to a distinct name"
            )


def list_router_label_warnings(table: pd.DataFrame, column: str, router_labels: Collection[str]) -> list[str]:
    """Return a warning for each label in `column` of `table` that `router_labels` has only in another letter case."""
    warnings = []
    for label in list_labels(table, column):
        router_label = find_case_variant(label, router_labels)
        if router_label is not None:
            warnings.append(
                f"The {column} {label!r} does not match the router's {router_label!r}, since names are "
                f"case-sensitive. Correct the router, or give {_format_option(column, label, router_label)}."
            )
    return warnings


def _format_option(column: str, label: str, new_name: str) -> str:
    return f"--rename-{column} {shlex.quote(f'{label}={new_name}')}"
