"""The kinds of journal entry. Those that FILE.meta.json also holds are defined in rrlab.traces.metadata."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, NotRequired, TypedDict

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from rrlab.collect.journal_file import read_format_version, read_journal_lines
from rrlab.errors import InputError
from rrlab.traces.metadata import (
    COLLECTION_FORMAT_VERSION,
    DriftProbeRecord,
    DropRecord,
    EarlyStopRecord,
    EnergyMismatchRecord,
    IdlePowerRecord,
    LaunchFailureRecord,
    LaunchRecord,
    SettledLoadRecord,
    StartRecord,
    StoredRecord,
    describe_validation_error,
)
from rrlab.workloads.outputs import ToolCall


def _discard_invalid_value(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        return None


# Values copied from a server's response. An invalid one, such as -1, is unknown, and must not stop the collection.
ReportedNumber = Annotated[NonNegativeInt | NonNegativeFloat | None, WrapValidator(_discard_invalid_value)]
ReportedText = Annotated[str | None, WrapValidator(_discard_invalid_value)]


class PairingKey(NamedTuple):
    """The identity of the rows that are compared with each other: one request, repeat and load, in every mode."""

    request_id: str
    repeat: int
    load: str


class RowKey(NamedTuple):
    """The identity of one row."""

    request_id: str
    mode: str
    repeat: int
    load: str

    @property
    def pairing_key(self) -> PairingKey:
        return PairingKey(self.request_id, self.repeat, self.load)


class AnswerKey(NamedTuple):
    """The identity of one untimed answer."""

    request_id: str
    mode: str
    repeat: int = 0


class RequestFields(TypedDict):
    """The fields of a row or an answer that depend on the request alone.

    The lengths are in tokens if the experiment has a tokenizer, and otherwise in characters. `features_us` is the time
    taken to compute them, and `digest` the hash of the request body.
    """

    prompt_chars: NotRequired[int]
    prefix_chars: NotRequired[int]
    prompt_tokens: NotRequired[int]
    prefix_tokens: NotRequired[int]
    task: str | None
    group: str | None
    max_tokens: int
    features_us: float
    digest: str


class KeyedEntry(StoredRecord):
    """An entry about one row."""

    request_id: str
    mode: str
    repeat: int
    load: str

    @property
    def key(self) -> RowKey:
        return RowKey(self.request_id, self.mode, self.repeat, self.load)


class RowEntry(KeyedEntry):
    """One timed generation. A field that has the name of a trace column is that column.

    `is_greedy` is None in a journal from before that field existed.
    """

    kind: Literal["row"] = "row"
    status: str
    latency_ms: float
    ttft_ms: float | None
    prompt_tokens: ReportedNumber
    output_tokens: ReportedNumber
    cached_tokens: ReportedNumber
    queue_ms: ReportedNumber
    prefill_ms: ReportedNumber
    decode_ms: ReportedNumber
    finish_reason: ReportedText
    output: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    is_greedy: bool | None = None
    error: str | None
    arrival_s: float
    planned_s: float | None = None
    concurrency: int
    memory_pressure: int | float | None
    energy_j: float | None
    memory_mb: int | float | None
    kv_pool_mb: int | float | None = None
    kv_pool_tokens: int | None = None
    context_tokens: int | None = None
    device: str | None
    prompt_chars: int | None = None
    prefix_chars: int | None = None
    prefix_tokens: int | None = None
    task: str | None
    group: str | None
    max_tokens: int
    features_us: float
    digest: str


class AnswerEntry(StoredRecord):
    """One untimed generation, with the fields of `RowEntry`. `repeat` is 1 for the baseline's second answer."""

    kind: Literal["answer"] = "answer"
    request_id: str
    mode: str
    repeat: int = 0
    status: str
    output: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    is_greedy: bool | None = None
    error: str | None
    finish_reason: ReportedText = None
    output_tokens: ReportedNumber = None
    prompt_tokens: ReportedNumber
    prompt_chars: int | None = None
    prefix_chars: int | None = None
    prefix_tokens: int | None = None
    task: str | None
    group: str | None
    max_tokens: int
    features_us: float
    digest: str

    @property
    def key(self) -> AnswerKey:
        return AnswerKey(self.request_id, self.mode, self.repeat)


type GenerationEntry = RowEntry | AnswerEntry


class ForcedComparisonEntry(StoredRecord):
    """A mode's teacher-forced comparison with the baseline's output. The counts are None if it was not possible."""

    kind: Literal["forced"] = "forced"
    request_id: str
    mode: str
    compared_tokens: int | None
    disagreeing_tokens: int | None


class LabelSampleEntry(StoredRecord):
    """The outputs of `mode` that were handed out for labelling: the digest of each pair, by request ID."""

    kind: Literal["label_sample"] = "label_sample"
    mode: str
    sample_id: str
    pair_digests: dict[str, str]


class LabelEntry(StoredRecord):
    """The scores given to the baseline's and a mode's outputs, which have these digests. Equal outputs have None."""

    kind: Literal["label"] = "label"
    request_id: str
    mode: str
    baseline_digest: str
    output_digest: str
    baseline_score: float | None
    score: float | None


class InvalidationEntry(KeyedEntry):
    """The removal of an earlier row, which is to be measured again."""

    kind: Literal["void"] = "void"


class ServerFailureEntry(KeyedEntry):
    """A request during which its server stopped generating."""

    kind: Literal["death"] = "death"


class StopResetEntry(StoredRecord):
    """The withdrawal of every earlier drop and settled load, because the experiment has changed."""

    kind: Literal["stop_reset"] = "stop_reset"


class TableEntry(StoredRecord):
    """The digest of a trace table written from the journal. A table with no recorded digest has been edited.

    `scorer_version` is the `SCORER_VERSION` of its scores. An entry that lacks the key has version 1.
    """

    kind: Literal["table"] = "table"
    digest: str
    scorer_version: int = Field(default=1, exclude_if=lambda version: version == 1)


class ShardCountEntry(StoredRecord):
    """The first entry of a distributed collection's own journal: the number of shards."""

    kind: Literal["start"] = "start"
    format: int
    shards: int = Field(ge=1)


type JournalEntry = (
    StartRecord
    | RowEntry
    | AnswerEntry
    | ForcedComparisonEntry
    | LabelSampleEntry
    | LabelEntry
    | InvalidationEntry
    | ServerFailureEntry
    | TableEntry
    | LaunchRecord
    | IdlePowerRecord
    | EnergyMismatchRecord
    | DriftProbeRecord
    | DropRecord
    | SettledLoadRecord
    | StopResetEntry
    | EarlyStopRecord
    | LaunchFailureRecord
)
type DistributedJournalEntry = ShardCountEntry | TableEntry

JOURNAL_ENTRY_ADAPTER: TypeAdapter[JournalEntry] = TypeAdapter(Annotated[JournalEntry, Field(discriminator="kind")])
DISTRIBUTED_ENTRY_ADAPTER: TypeAdapter[DistributedJournalEntry] = TypeAdapter(
    Annotated[DistributedJournalEntry, Field(discriminator="kind")]
)


def serialize_entry(entry: JournalEntry | DistributedJournalEntry) -> dict[str, object]:
    """Return the JSON object of `entry`, with `kind` first and without the optional fields that do not apply."""
    return {"kind": entry.kind} | entry.model_dump(exclude_defaults=isinstance(entry, RowEntry | AnswerEntry))


def read_entries[Entry](path: Path, adapter: TypeAdapter[Entry]) -> Iterator[tuple[int, Entry]]:
    """Yield the line number and the validated entry of each line of the journal `path`.

    Raises:
        InputError: The journal is malformed, or has a newer format.
    """
    _check_format_version(path, read_format_version(path))
    for line_number, document in read_journal_lines(path):
        try:
            entry = adapter.validate_python(document)
        except ValidationError as error:
            raise make_malformed_entry_error(path, line_number, describe_validation_error(error)) from None
        if isinstance(entry, StartRecord):
            _check_format_version(path, entry.format)
        yield line_number, entry


def _check_format_version(path: Path, format_version: int | None) -> None:
    if format_version is not None and format_version > COLLECTION_FORMAT_VERSION:
        raise InputError(f"{path}: written by a newer rrlab (format {format_version}); upgrade to resume it")


def make_malformed_entry_error(path: Path, line_number: int, cause: str) -> InputError:
    """Return the error for an invalid line of the journal `path`."""
    return InputError(
        f"{path}, line {line_number}: not a valid journal entry ({cause}); restore the file, or collect into a new one"
    )
