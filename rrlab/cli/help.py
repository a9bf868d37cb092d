"""The layout of --help: the commands grouped by job, and each command's examples."""

import inspect
from typing import Any

from typer.core import TyperGroup

COMMAND_GROUPS = {
    "Train and tune routers": ("run", "tune", "ablate", "reproduce"),
    "Inspect a router": ("evaluate", "compare", "explain"),
    "Measure a model": ("doctor", "init", "collect", "diff"),
    "Assemble traces": ("import", "merge", "rescore"),
    "Deploy and monitor": ("export", "serve", "verify", "gate", "summary", "drift"),
    "Plan capacity": ("calibrate", "simulate", "pools"),
}


class GroupedCommands(TyperGroup):
    """Lists the commands under `COMMAND_GROUPS`, with summaries that wrap instead of being truncated."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:  # Typer keeps both types private.
        name_width = max(map(len, self.commands))
        for title, names in COMMAND_GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(name_width), self._get_summary(name)) for name in names])

    def _get_summary(self, name: str) -> str:
        """Return the first paragraph of the help of the command `name`."""
        return inspect.cleandoc(self.commands[name].help or "").partition("\n\n")[0]


def format_examples(*lines: str) -> str:
    """Return an epilog that shows `lines` as written: the parser does not rewrap a paragraph that starts with \\b."""
    return "\n".join(["\b", "Examples:", *(f"  {line}" for line in lines)])
