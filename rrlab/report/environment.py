"""The notice of environment variables whose values rrlab left out of a file."""

from collections.abc import Sequence


def format_required_variables(variable_names: Sequence[str]) -> list[str]:
    """Return the line that asks the user to set `variable_names`, or no line if there are none."""
    if not variable_names:
        return []
    return [f"These environment variables are not stored, and must be set: {', '.join(variable_names)}"]
