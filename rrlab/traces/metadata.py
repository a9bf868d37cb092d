"""FILE.meta.json: the settings, versions and hardware with which a trace table was measured.

The journal stores the same records. Secrets are masked when a record is constructed, so none is compared, printed or
copied, even if the file that was read holds one.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from time import time
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from rrlab.config.modes import Mode
from rrlab.config.secrets import mask_arguments, mask_environment_digests, mask_request_fields, mask_url_credentials
from rrlab.errors import InputError
from rrlab.storage.atomic import write_json
from rrlab.storage.hashing import hash_value
from rrlab.storage.readers import read_json

COLLECTION_FORMAT_VERSION = 1


class StoredRecord(BaseModel):
    """A record of a metadata file or a journal. The field names and their order are the file format."""

    model_config = ConfigDict(frozen=True)


class ModeSettings(StoredRecord):
    """The settings that determine a mode's measurements.

    Attributes:
        request: The fields added to every request body.
        env: A digest of each environment variable's value, or None where the value may be a secret.
    """

    engine: str | None
    model: str
    args: list[str]
    request: dict[str, Any]
    env: dict[str, str | None]

    @classmethod
    def from_mode(cls, mode: Mode, default_model: str) -> Self:
        """Return the masked settings of `mode`. `default_model` applies if it names no model."""
        env: dict[str, str | None] = {name: hash_value(value) for name, value in mode.env.items()}
        return cls(engine=mode.engine, model=mode.model or default_model, args=mode.args, request=mode.request, env=env)

    @field_validator("model")
    @classmethod
    def _mask_model(cls, model: str) -> str:
        return mask_url_credentials(model)

    @field_validator("args")
    @classmethod
    def _mask_args(cls, args: list[str]) -> list[str]:
        return mask_arguments(args)

    @field_validator("request")
    @classmethod
    def _mask_request(cls, request_fields: dict[str, Any]) -> dict[str, Any]:
        return mask_request_fields(request_fields)

    @field_validator("env")
    @classmethod
    def _mask_env(cls, digests: dict[str, str | None]) -> dict[str, str | None]:
        return mask_environment_digests(digests)


class ModeDescription(StoredRecord):
    """A mode as the experiment file defines it.

    Attributes:
        command: The launch command without host and port, or None for a server that is already running.
        claims: The flags in which the mode differs from the baseline on purpose.
    """

    settings: ModeSettings
    command: list[str] | None
    claims: list[str]

    @field_validator("command")
    @classmethod
    def _mask_command(cls, command: list[str] | None) -> list[str] | None:
        return None if command is None else mask_arguments(command)


class MeasuredMode(ModeDescription):
    """A mode's description, and the identity of the server that it was measured on.

    Attributes:
        version: The engine's version.
        weights: A fingerprint of local weight files.
        url: A digest of a running server's URL.
    """

    version: str | None = None
    weights: str | None = None
    url: str | None = None


class HardwareRecord(StoredRecord):
    """The machine that ran the collector."""

    cpu: str
    cores: int | None
    memory_gb: int
    gpus: list[str]
    driver: str | None
    system: str


class StartRecord(StoredRecord):
    """One start or resumption of a collection.

    Attributes:
        rrlab: The package version.
        device: The value of the `device` column in the rows that follow.
        device_memory_mb: The total memory of that device: its GPUs, or else the host.
        shard: The shard as "I/N", or None for the whole workload.
        replays: The digest of each replay file, by file name.
        modes: The modes that had measurements pending.
    """

    kind: Literal["start"]
    format: int
    time_s: float
    date: str
    rrlab: str
    python: str
    hardware: HardwareRecord
    device: str | None
    device_memory_mb: int | None = Field(default=None, exclude_if=lambda size_mb: size_mb is None)
    shard: str | None
    tokenizer: str | None
    replays: dict[str, str]
    modes: dict[str, MeasuredMode]


def get_timestamp_s() -> float:
    """Return the Unix time, rounded to milliseconds as records store it."""
    return round(time(), 3)


class EventRecord(StoredRecord):
    """An event during a collection. Only the journal stores `kind`; a metadata file has one list for each kind."""

    time_s: float = Field(default_factory=get_timestamp_s)


class LaunchRecord(EventRecord):
    """A server launch: the time until it generated, the memory that it then used, and the digests of its files."""

    kind: Literal["launch"] = Field(default="launch", exclude=True)
    mode: str
    load_s: float
    memory_mb: int | float | None
    files: dict[str, str] = Field(default={}, exclude_if=lambda digests: not digests)


class LaunchFailureRecord(EventRecord):
    """A mode that lacks rows because it could not be launched. `cause` has its secrets redacted."""

    kind: Literal["launch_failure"] = Field(default="launch_failure", exclude=True)
    mode: str
    cause: str


class IdlePowerRecord(EventRecord):
    """A GPU's idle power. `card` is the GPU's model name, and `period_s` the update period of its energy `source`."""

    kind: Literal["idle"] = Field(default="idle", exclude=True)
    card: str
    source: str
    idle_w: float | None
    period_s: float


class EnergyMismatchRecord(EventRecord):
    """A window without energy, because the counter of a `card` was `ratio` times its integrated power."""

    kind: Literal["energy_mismatch"] = Field(default="energy_mismatch", exclude=True)
    card: str
    ratio: float


class EarlyStopRecord(EventRecord):
    """A mode's first output that ended before `max_tokens`, although its request set `ignore_eos`."""

    kind: Literal["early_stop"] = Field(default="early_stop", exclude=True)
    mode: str
    output_tokens: int | float | None
    max_tokens: int


class DriftProbeRecord(EventRecord):
    """The latency of a fixed request, measured before or after a mode's time slice."""

    kind: Literal["probe"] = Field(default="probe", exclude=True)
    mode: str
    device: str | None
    latency_ms: float = Field(gt=0)


class StopRecord(EventRecord):
    """A decision of successive halving. `scope` is a digest of the loads, modes and requests for which it holds."""

    scope: str | None = Field(default=None, exclude_if=lambda scope: scope is None)


class DropRecord(StopRecord):
    """The elimination of a mode by successive halving."""

    kind: Literal["drop"] = Field(default="drop", exclude=True)
    mode: str


class SettledLoadRecord(StopRecord):
    """The end of timing under `load`, whose ranking of the modes was settled by the first `request_count` requests."""

    kind: Literal["settled_load"] = Field(default="settled_load", exclude=True)
    load: str
    request_count: int = Field(ge=1)


class CollectionMetadata(BaseModel):
    """The contents of a metadata file, each list in the order of recording.

    `scorer_version` is the `SCORER_VERSION` of the table's scores.
    """

    starts: list[StartRecord] = []
    launches: list[LaunchRecord] = []
    idles: list[IdlePowerRecord] = []
    probes: list[DriftProbeRecord] = []
    drops: list[DropRecord] = []
    energy_mismatches: list[EnergyMismatchRecord] = Field(default=[], exclude_if=lambda records: not records)
    launch_failures: list[LaunchFailureRecord] = Field(default=[], exclude_if=lambda records: not records)
    early_stops: list[EarlyStopRecord] = Field(default=[], exclude_if=lambda records: not records)
    settled_loads: list[SettledLoadRecord] = Field(default=[], exclude_if=lambda records: not records)
    scorer_version: int = Field(default=1, exclude_if=lambda version: version == 1)

    def get_modes(self) -> dict[str, MeasuredMode]:
        """Return the most recent record of each mode."""
        modes: dict[str, MeasuredMode] = {}
        for start in self.starts:
            modes.update(start.modes)
        return modes

    def get_file_digests(self, mode_name: str) -> dict[str, str]:
        """Return the latest digest of each file that a launch of `mode_name` loaded."""
        launches = [launch for launch in self.launches if launch.mode == mode_name]
        return {name: digest for launch in launches for name, digest in launch.files.items()}

    def find_changed_file(self, mode_name: str, digests: Mapping[str, str]) -> str | None:
        """Return the first name in `digests` that the launches of `mode_name` recorded with another digest."""
        recorded_digests = self.get_file_digests(mode_name)
        return next((name for name, digest in digests.items() if recorded_digests.get(name, digest) != digest), None)

    def rename_modes(self, new_names: Mapping[str, str]) -> Self:
        """Return a copy in which each mode in `new_names` has its new name."""
        record_lists = {
            name: [_rename_record(record, new_names) for record in records]
            for name, records in self
            if isinstance(records, list)
        }
        return self.model_copy(update=record_lists)

    def get_dropped_modes(self) -> list[str]:
        """Return the modes that successive halving eliminated, each once, in order of elimination."""
        return list(dict.fromkeys(drop.mode for drop in self.drops))

    def get_launch_failures(self) -> dict[str, str]:
        """Return the latest cause for each mode that could not be launched, and has had no row since."""
        return {failure.mode: failure.cause for failure in self.launch_failures}

    def get_load_times_s(self) -> dict[str, float]:
        """Return the shortest launch time of each launched mode."""
        slowest_first = sorted(self.launches, key=lambda launch: -launch.load_s)
        return {launch.mode: launch.load_s for launch in slowest_first}


def _rename_record(record: StoredRecord, new_names: Mapping[str, str]) -> StoredRecord:
    if isinstance(record, StartRecord):
        modes = {new_names.get(name, name): mode for name, mode in record.modes.items()}
        return record.model_copy(update={"modes": modes})
    mode_name = getattr(record, "mode", "")
    return record.model_copy(update={"mode": new_names[mode_name]}) if mode_name in new_names else record


def concatenate_metadata(parts: Iterable[CollectionMetadata]) -> CollectionMetadata:
    """Return the records of all `parts` as the metadata of one table."""
    merged = CollectionMetadata()
    for part in parts:
        merged.starts.extend(part.starts)
        merged.launches.extend(part.launches)
        merged.idles.extend(part.idles)
        merged.probes.extend(part.probes)
        merged.drops.extend(part.drops)
        merged.settled_loads.extend(part.settled_loads)
        merged.energy_mismatches.extend(part.energy_mismatches)
        merged.launch_failures.extend(part.launch_failures)
        merged.early_stops.extend(part.early_stops)
    return merged


def get_metadata_path(traces: Path) -> Path:
    """Return the path of the metadata file of the trace table `traces`."""
    return traces.with_name(f"{traces.name}.meta.json")


def read_metadata(traces: Path) -> CollectionMetadata:
    """Read the metadata of the trace table `traces`. It is empty if the table has no metadata file.

    Raises:
        InputError: The metadata file is unreadable or malformed.
    """
    path = get_metadata_path(traces)
    if not path.exists():
        return CollectionMetadata()
    try:
        return CollectionMetadata.model_validate(read_json(path))
    except ValidationError as error:
        cause = describe_validation_error(error)
        raise InputError(f"{path}: not the metadata of a collection ({cause}); restore or remove it") from None


def write_metadata(metadata: CollectionMetadata, traces: Path, *, sort_keys: bool = False) -> None:
    """Write the metadata file of the trace table `traces`. `sort_keys` orders its top-level lists by name."""
    record_lists = metadata.model_dump()
    if sort_keys:
        record_lists = dict(sorted(record_lists.items()))
    write_json(get_metadata_path(traces), {"format": COLLECTION_FORMAT_VERSION, **record_lists})


def is_metadata_file(path: Path) -> bool:
    """Return whether `path` holds what `write_metadata` writes, and nothing else."""
    try:
        document = read_json(path)
        CollectionMetadata.model_validate(document)
    except InputError, ValidationError:
        return False
    optional_keys = [name for name, field in CollectionMetadata.model_fields.items() if field.exclude_if]
    return {*document, *optional_keys} == {"format", *CollectionMetadata.model_fields}


def describe_validation_error(error: ValidationError) -> str:
    """Return the location and cause of the first failure in `error`. The value is omitted, as it may be a secret."""
    failure = error.errors()[0]
    location = ".".join(str(part) for part in failure["loc"])
    if not location:
        return failure["msg"]
    return f"{location}: {failure['msg']}"
