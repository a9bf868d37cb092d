"""Name the environment variables that replace secrets in an export."""

import re
from dataclasses import dataclass

from rrlab.config.secrets import VARIABLE_PREFIX


@dataclass(frozen=True)
class _Variable:
    value: str | None
    descriptions: list[str]


class VariableTable:
    """The variables that an export reads. Two different values never share a variable."""

    def __init__(self) -> None:
        self._variables: dict[str, _Variable] = {}

    @property
    def names(self) -> list[str]:
        return list(self._variables)

    def add_variable(self, preferred_name: str, value: str | None, description: str) -> str:
        """Register a secret, and return the name of the variable that holds it.

        Args:
            preferred_name: The name to use. It gets a numeric suffix if another value has it.
            value: The secret, or None if the experiment already reads it from `preferred_name`. Add those first, so
                that they keep their names.
            description: Where the experiment uses the secret, which tells the user what to set the variable to.
        """
        stem = preferred_name
        if not (stem.isascii() and stem.isidentifier()):
            stem = VARIABLE_PREFIX + re.sub(r"\W", "_", stem, flags=re.ASCII).upper()
        name = stem
        suffix = 1
        while name in self._variables and self._variables[name].value != value:
            suffix += 1
            name = f"{stem}_{suffix}"
        self._variables.setdefault(name, _Variable(value, [])).descriptions.append(description)
        return name

    def describe_variables(self) -> list[str]:
        """Return lines that tell the user which variables to set, or no lines if there are none."""
        if not self._variables:
            return []
        lines = ["These environment variables must be set:"]
        for name, variable in self._variables.items():
            lines.append(f"  {name}: {'; '.join(dict.fromkeys(variable.descriptions))}")
        return lines
