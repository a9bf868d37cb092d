"""The journal: the append-only record of a collection, from which it resumes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import assert_never

from rrlab.collect.journal_entries import (
    JOURNAL_ENTRY_ADAPTER,
    AnswerEntry,
    AnswerKey,
    ForcedComparisonEntry,
    InvalidationEntry,
    JournalEntry,
    LabelEntry,
    LabelSampleEntry,
    RowEntry,
    RowKey,
    ServerFailureEntry,
    StopResetEntry,
    TableEntry,
    make_malformed_entry_error,
    read_entries,
    serialize_entry,
)
from rrlab.collect.journal_file import JournalWriter, get_journal_path, has_journal, open_journal_writer
from rrlab.storage.hashing import hash_file
from rrlab.traces.metadata import (
    CollectionMetadata,
    DriftProbeRecord,
    DropRecord,
    EarlyStopRecord,
    EnergyMismatchRecord,
    IdlePowerRecord,
    LaunchFailureRecord,
    LaunchRecord,
    SettledLoadRecord,
    StartRecord,
)


class Journal:
    """The state that a journal's entries add up to.

    Attributes:
        path: The journal file.
        metadata: The records that are also written to FILE.meta.json.
        rows: The valid timed rows.
        first_rows: The earliest row of each (request_id, mode), even if it was invalidated later.
        answers: The latest untimed answers.
        failure_counts: The number of failed attempts at each row or answer.
        forced_comparisons: The teacher-forced comparisons, by (request_id, mode).
        label_samples: The samples that were handed out for labelling, by sample ID.
        labels: The latest label of each (request_id, mode).
        server_failure_keys: The rows during which a server has stopped generating.
        table_digests: The scorer version of every trace table written from this journal, by the table's digest.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata = CollectionMetadata()
        self.rows: dict[RowKey, RowEntry] = {}
        self.first_rows: dict[tuple[str, str], RowEntry] = {}
        self.answers: dict[AnswerKey, AnswerEntry] = {}
        self.failure_counts: Counter[RowKey | AnswerKey] = Counter()
        self.forced_comparisons: dict[tuple[str, str], ForcedComparisonEntry] = {}
        self.label_samples: dict[str, LabelSampleEntry] = {}
        self.labels: dict[tuple[str, str], LabelEntry] = {}
        self.server_failure_keys: set[RowKey] = set()
        self.table_digests: dict[str, int] = {}

    @property
    def starts(self) -> list[StartRecord]:
        return self.metadata.starts

    @property
    def latest_start(self) -> StartRecord:
        return self.starts[-1]

    def get_measured_modes(self) -> set[str]:
        """Return the modes that have at least one timed row."""
        return {key.mode for key in self.rows}

    def is_unedited_table(self, path: Path) -> bool:
        """Return whether `path` is a table written from this journal and not edited since."""
        return path.is_file() and hash_file(path) in self.table_digests

    def get_scorer_version(self, path: Path) -> int:
        """Return the scorer version of the table at `path`. An edited table is assumed to have the oldest recorded."""
        return self.table_digests.get(hash_file(path), min(self.table_digests.values(), default=1))

    def load_entries(self) -> None:
        """Apply the entries in the file. Raise an InputError that names the line if one is malformed."""
        for line_number, entry in read_entries(self.path, JOURNAL_ENTRY_ADAPTER):
            inconsistency = self._find_inconsistency(entry)
            if inconsistency:
                raise make_malformed_entry_error(self.path, line_number, inconsistency)
            self._apply_entry(entry)

    def _find_inconsistency(self, entry: JournalEntry) -> str | None:
        if isinstance(entry, RowEntry) and not any(entry.mode in start.modes for start in self.starts):
            return f"no earlier start entry describes mode {entry.mode!r}"
        if isinstance(entry, InvalidationEntry) and entry.key not in self.rows:
            return f"request {entry.request_id!r} has no row in mode {entry.mode!r} to invalidate"
        return None

    def _apply_entry(self, entry: JournalEntry) -> None:
        if isinstance(entry, RowEntry | AnswerEntry) and entry.status != "ok":
            self.failure_counts[entry.key] += 1
        match entry:
            case RowEntry():
                self.rows[entry.key] = entry
                self.first_rows.setdefault((entry.request_id, entry.mode), entry)
                self._clear_launch_failure(entry.mode)
            case AnswerEntry():
                self.answers[entry.key] = entry
            case ForcedComparisonEntry():
                self.forced_comparisons[entry.request_id, entry.mode] = entry
            case LabelSampleEntry():
                self.label_samples[entry.sample_id] = entry
            case LabelEntry():
                self.labels[entry.request_id, entry.mode] = entry
            case InvalidationEntry():
                del self.rows[entry.key]
            case ServerFailureEntry():
                self.server_failure_keys.add(entry.key)
            case TableEntry():
                self.table_digests[entry.digest] = entry.scorer_version
            case StartRecord():
                self.metadata.starts.append(entry)
            case LaunchRecord():
                self.metadata.launches.append(entry)
            case LaunchFailureRecord():
                self._clear_launch_failure(entry.mode)
                self.metadata.launch_failures.append(entry)
            case IdlePowerRecord():
                self.metadata.idles.append(entry)
            case EnergyMismatchRecord():
                self.metadata.energy_mismatches.append(entry)
            case DriftProbeRecord():
                self.metadata.probes.append(entry)
            case EarlyStopRecord():
                self.metadata.early_stops.append(entry)
            case DropRecord():
                self.metadata.drops.append(entry)
            case StopResetEntry():
                self.metadata.drops.clear()
                self.metadata.settled_loads.clear()
            case SettledLoadRecord():
                self.metadata.settled_loads.append(entry)
            case _:
                assert_never(entry)

    def _clear_launch_failure(self, mode: str) -> None:
        failures = self.metadata.launch_failures
        failures[:] = [failure for failure in failures if failure.mode != mode]


class WritableJournal(Journal):
    """A journal that this process has locked for appending."""

    def __init__(self, path: Path, writer: JournalWriter) -> None:
        super().__init__(path)
        self._writer = writer

    def append_entries(self, *entries: JournalEntry) -> None:
        """Write `entries` to disk, all or none, and then apply them."""
        self._writer.append_lines(serialize_entry(entry) for entry in entries)
        for entry in entries:
            self._apply_entry(entry)


def read_journal(traces: Path) -> Journal:
    """Read the journal of the trace table `traces` without writing any file. It is empty if there is none.

    Raises:
        InputError: The journal is malformed.
    """
    journal = Journal(get_journal_path(traces))
    if has_journal(traces):
        journal.load_entries()
    return journal


@contextmanager
def open_journal(traces: Path) -> Iterator[WritableJournal]:
    """Lock and read the journal of the trace table `traces`, creating it if necessary.

    Raises:
        InputError: The journal is malformed, locked or unwritable, or an unrelated file has its name.
    """
    path = get_journal_path(traces)
    with open_journal_writer(path) as writer:
        journal = WritableJournal(path, writer)
        journal.load_entries()
        yield journal
