"""Define the interface of an importer and the records that it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from rrlab.features.extraction import JsonObject, Prompt

# Maps columns of the trace table to one row's values.
type TraceValues = dict[str, str | float | None]


@dataclass(frozen=True)
class ImportedRequest:
    """Hold one request of an imported file.

    Attributes:
        columns: Its values for the trace table. `arrival_s` may have any origin.
        prompt: What identifies the request across files.
        label: Its id in the file, which identifies it if there is no `prompt`.
        output: The generated text, for the comparison with the baseline's.
        body: The fields that were sent, as far as the file holds them.
    """

    columns: TraceValues
    prompt: Prompt | None = None
    label: str | None = None
    output: str | None = None
    body: JsonObject = field(default_factory=dict)


@dataclass(frozen=True)
class ImportedFile:
    """Hold the contents of an imported file.

    Attributes:
        pairing_hint: How the requests are identified across files, and what to do if they cannot be paired.
        has_timings: True for a file of timings, false for a file of scores.
        notes: What the user should know about the file, each without a final full stop.
    """

    requests: list[ImportedRequest]
    pairing_hint: str
    has_timings: bool = True
    notes: list[str] = field(default_factory=list)


class Importer(Protocol):
    """Read one tool's JSON or JSON Lines result files.

    Attributes:
        tool_name: The tool's name in messages.
        file_description: The file that the user must pass, such as "GuideLLM's benchmarks.json".
    """

    tool_name: str
    file_description: str

    def can_read(self, first_record: JsonObject) -> bool:
        """Return whether a file that starts with the object `first_record` is this tool's."""

    def read_file(self, records: list[JsonObject], path: Path, metrics: Sequence[str]) -> ImportedFile:
        """Convert the objects `records` of the file `path`.

        `metrics` are the user's `--metric` values. An implementation may index `records` without checks, because
        the caller reports a missing key or a wrong type as an error in the file.
        """


def build_load_columns(concurrency: int | None, rate: float | None, arrival_pattern: str = "poisson") -> TraceValues:
    """Return the columns for a concurrency limit, an arrival rate or both, with the collector's load names."""
    if rate is None:
        return {"load": str(concurrency or "unlimited"), "concurrency": concurrency}
    load_name = f"{arrival_pattern}-{rate:g}"
    if concurrency:
        load_name += f"-max{concurrency}"
    return {"load": load_name}
