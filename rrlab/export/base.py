"""The interface of an export target.

To add a target, write an `ExportTarget` function in a new module and add it to `rrlab.export.registry.TARGETS`.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from rrlab.config.experiment import Experiment
from rrlab.config.servers import group_modes_by_server
from rrlab.routers.rule_table import RuleTable

FIRST_PORT = 8001


@dataclass(frozen=True)
class ExportFile:
    """A file to write. `name` is relative to the directory of the output path.

    Python or shell source, which `is_source` marks, gains a checksum comment that reveals later edits.
    """

    name: str
    text: str
    is_executable: bool = False
    is_source: bool = False


@dataclass(frozen=True)
class ExportBundle:
    """The files of one export, and the environment variables that must be set where they are used."""

    files: list[ExportFile]
    required_env: list[str] = field(default_factory=list)


class ExportTarget(Protocol):
    def __call__(self, table: RuleTable, output_path: Path, experiment: Experiment | None) -> ExportBundle:
        """Generate the export of `table`. A target writes nothing, and includes no secret of `experiment`.

        Args:
            table: The router to export.
            output_path: The main file's path, which the names of any other files are derived from.
            experiment: The experiment that defines the table's modes, if the user gave one.

        Raises:
            InputError: The target cannot express `table`, or needs an `experiment`.
        """


def assign_ports(table: RuleTable, experiment: Experiment | None) -> dict[str, int]:
    """Return the port of each mode's server. All targets use these, so that their outputs work together."""
    ports = {mode_name: port for port, mode_name in enumerate(table.modes, FIRST_PORT)}
    if experiment:
        for mode_names in group_modes_by_server(experiment, table.modes).values():
            ports |= dict.fromkeys(mode_names, ports[mode_names[0]])
    return ports


def format_comment(text: str) -> str:
    """Return `text` as one comment line for Python, shell or YAML, with unprintable characters escaped."""
    characters = [character if character.isprintable() else ascii(character)[1:-1] for character in text]
    return "# " + "".join(characters)
