"""Parse and edit an engine's command-line arguments by flag name."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

_FLAG_PATTERN = re.compile(r"--?[A-Za-z]")  # a negative number is a value
# vLLM's other spellings of the flags that rrlab reads.
_SYNONYMS = {
    "device-memory-utilization": "gpu-memory-utilization",
    "disable-prefix-caching": "no-enable-prefix-caching",
    "disable-chunked-prefill": "no-enable-chunked-prefill",
    "disable-sleep-mode": "no-enable-sleep-mode",
    "disable-lora": "no-enable-lora",
}


class FlagGroup(NamedTuple):
    """One flag with its values.

    Attributes:
        name: The flag without leading dashes, with "-" for "_". A bare `--no-x` has the name "x".
        value: The values joined by spaces; "on" for a bare `--x` and "off" for a bare `--no-x`.
        arguments: The original arguments of the flag and its values.
    """

    name: str
    value: str
    arguments: list[str]


def is_flag(argument: str) -> bool:
    """Return whether `argument` is a flag, as opposed to a value."""
    return bool(_FLAG_PATTERN.match(argument))


def parse_flag_groups(args: Sequence[str]) -> list[FlagGroup]:
    """Split `args` into flags with their values, in order. The first argument always starts a group."""
    argument_groups: list[list[str]] = []
    for argument in args:
        if not argument_groups or is_flag(argument):
            argument_groups.append([])
        argument_groups[-1].append(argument)
    return [_parse_flag_group(arguments) for arguments in argument_groups]


def _parse_flag_group(arguments: list[str]) -> FlagGroup:
    flag, separator, inline_value = arguments[0].partition("=")
    name = flag.lstrip("-").replace("_", "-")
    name = _SYNONYMS.get(name, name)
    values = arguments[1:]
    if separator:
        values.insert(0, inline_value)
    if values:
        return FlagGroup(name, " ".join(values), arguments)
    if name.startswith("no-"):
        return FlagGroup(name.removeprefix("no-"), "off", arguments)
    return FlagGroup(name, "on", arguments)


def parse_flags(args: Sequence[str]) -> dict[str, str]:
    """Map each flag name in `args` to its last value, both as in `FlagGroup`."""
    return {group.name: group.value for group in parse_flag_groups(args)}


def get_flag(args: Sequence[str], *names: str) -> str | None:
    """Return the last value in `args` of the flag that has the aliases `names`, or None if it is absent."""
    for group in reversed(parse_flag_groups(args)):
        if group.name in names:
            return group.value
    return None


def remove_flags(args: Sequence[str], names: Collection[str]) -> list[str]:
    """Return `args` without the flags in `names` and their values."""
    remaining_args = []
    for group in parse_flag_groups(args):
        if group.name not in names:
            remaining_args.extend(group.arguments)
    return remaining_args


def override_flags(args: Sequence[str], overrides: Sequence[str]) -> list[str]:
    """Return `args` followed by `overrides`, without the flags of `args` that `overrides` sets or negates."""
    return [*remove_flags(args, parse_flags(overrides)), *overrides]
