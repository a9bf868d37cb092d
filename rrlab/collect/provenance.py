"""What a collection is measured with, and the checks that keep rows of different configurations out of one table."""

import os
import platform
from collections.abc import Collection
from datetime import UTC, datetime
from importlib.metadata import version

from rrlab.collect.journal import Journal, WritableJournal
from rrlab.collect.shards import Shard
from rrlab.config.experiment import Experiment
from rrlab.engines.fingerprints import compute_launch_fingerprints, compute_weights_fingerprint
from rrlab.engines.launch import build_command, check_launchable, read_engine_version
from rrlab.engines.memory_plan import measure_physical_memory
from rrlab.errors import InputError
from rrlab.hardware.gpu import MB, list_visible_gpus
from rrlab.hardware.machine import describe_machine
from rrlab.storage.hashing import hash_file, hash_value
from rrlab.traces.metadata import (
    COLLECTION_FORMAT_VERSION,
    HardwareRecord,
    MeasuredMode,
    ModeDescription,
    ModeSettings,
    StartRecord,
    get_timestamp_s,
)
from rrlab.workloads.requests import Request

DEVICE_ID_LENGTH = 8
_REMEDY = "undo the change, or collect into a new file"


def describe_mode(experiment: Experiment, mode_name: str) -> ModeDescription:
    """Return the settings, launch command and claims of a mode, with secrets masked. No engine is needed."""
    mode = experiment.modes[mode_name]
    settings = ModeSettings.from_mode(mode, experiment.model)
    command = build_command(experiment, mode_name) if mode.engine else None
    return ModeDescription(settings=settings, command=command, claims=mode.claims)


def compute_device_id(experiment: Experiment) -> str | None:
    """Return an identifier of the visible GPUs, or else of this machine. Return None if every mode is remote."""
    if not any(mode.is_local for mode in experiment.modes.values()):
        return None
    gpu_uuids = [gpu.uuid for gpu in list_visible_gpus(os.environ)]
    return hash_value(gpu_uuids or platform.node())[:DEVICE_ID_LENGTH]


def check_experiment_unchanged(journal: Journal, experiment: Experiment, requests: list[Request]) -> None:
    """Check that nothing that `journal` has measured has changed. Modes and requests may be added or removed.

    Raises:
        InputError: A measured mode, a measured request, the tokenizer or a replay file differs from its record.
    """
    _check_modes_unchanged(journal, experiment)
    if journal.rows and journal.latest_start.tokenizer != experiment.tokenizer:
        raise InputError(f"{experiment.path}: the tokenizer has changed since {journal.path} was started; {_REMEDY}")
    _check_replays_unchanged(journal, experiment)
    _check_requests_unchanged(journal, experiment, requests)


def check_weights_and_urls_unchanged(journal: Journal, experiment: Experiment) -> None:
    """Check the measured modes' weights and URLs. No server is needed, and weights that are absent are not compared.

    Raises:
        InputError: A mode's weights or URL differ from those that `journal` measured.
    """
    measured_names = journal.get_measured_modes()
    for name, recorded_mode in journal.metadata.get_modes().items():
        if name not in measured_names or name not in experiment.modes:
            continue
        if recorded_mode.url and recorded_mode.url != _hash_url(experiment, name):
            raise _make_server_change_error(journal, name, "url")
        if recorded_mode.weights and compute_weights_fingerprint(experiment, name) not in (None, recorded_mode.weights):
            raise _make_server_change_error(journal, name, "weights")
        if journal.metadata.get_file_digests(name):
            check_files_unchanged(journal, name, compute_launch_fingerprints(experiment, name))


def check_files_unchanged(journal: Journal, mode_name: str, digests: dict[str, str]) -> None:
    """Raise an InputError if a mode has rows, and one of `digests` differs from what its earlier launches loaded."""
    changed_file = journal.metadata.find_changed_file(mode_name, digests)
    if changed_file and mode_name in journal.get_measured_modes():
        raise _make_server_change_error(journal, mode_name, changed_file)


def _hash_url(experiment: Experiment, mode_name: str) -> str | None:
    url = experiment.modes[mode_name].url
    return hash_value(url.rstrip("/")) if url else None


def _make_server_change_error(journal: Journal, mode_name: str, changed_property: str) -> InputError:
    return InputError(
        f"{journal.path}: mode {mode_name!r} has changed its {changed_property} since it was measured; {_REMEDY}"
    )


def _check_modes_unchanged(journal: Journal, experiment: Experiment) -> None:
    measured_modes = journal.get_measured_modes()
    recorded_modes = journal.metadata.get_modes()
    for name in experiment.modes:
        if name not in measured_modes:
            continue
        recorded_settings = recorded_modes[name].settings.model_dump()
        current_settings = describe_mode(experiment, name).settings.model_dump()
        changed_keys = [f"`{key}`" for key, value in current_settings.items() if value != recorded_settings[key]]
        if changed_keys:
            raise InputError(
                f"{experiment.path}: mode {name!r} has changed its {', '.join(changed_keys)} since {journal.path} "
                f"measured it; {_REMEDY}"
            )


def _check_replays_unchanged(journal: Journal, experiment: Experiment) -> None:
    recorded_digests: dict[str, str] = {}
    for start in journal.starts:
        recorded_digests.update(start.replays)
    for file_name, digest in _hash_replay_files(experiment).items():
        if file_name in recorded_digests and recorded_digests[file_name] != digest:
            raise InputError(f"{experiment.path}: {file_name} has changed since {journal.path} replayed it; {_REMEDY}")


def _check_requests_unchanged(journal: Journal, experiment: Experiment, requests: list[Request]) -> None:
    digests = {request.request_id: hash_value(request.build_body()) for request in requests}
    for entries in (journal.rows.values(), journal.answers.values()):
        for entry in entries:
            if entry.request_id in digests and digests[entry.request_id] != entry.digest:
                raise InputError(
                    f"{experiment.path}: request {entry.request_id!r} has changed since {journal.path} measured it; "
                    f"{_REMEDY}"
                )


def _hash_replay_files(experiment: Experiment) -> dict[str, str]:
    """Return a digest of each replay file. It includes any `columns`, which can change the arrival times."""
    digests = {}
    for replay in experiment.collect.replay:
        file_digest = hash_file(replay.file)
        digests[replay.file.name] = hash_value([file_digest, replay.columns]) if replay.columns else file_digest
    return digests


def record_start(
    journal: WritableJournal, experiment: Experiment, mode_names: Collection[str], shard: Shard | None
) -> None:
    """Append a start entry that describes the modes `mode_names` and this machine.

    Raises:
        InputError: A mode cannot be launched, or a measured mode's engine version, GPU model, weights or URL changed.
    """
    modes = _inspect_modes(experiment, mode_names)
    start = StartRecord(
        kind="start",
        format=COLLECTION_FORMAT_VERSION,
        time_s=get_timestamp_s(),
        date=datetime.now(UTC).date().isoformat(),
        rrlab=version("rrlab"),
        python=platform.python_version(),
        hardware=HardwareRecord(**describe_machine()),
        device=compute_device_id(experiment),
        device_memory_mb=_measure_device_memory_mb(experiment),
        shard=str(shard) if shard else None,
        tokenizer=experiment.tokenizer,
        replays=_hash_replay_files(experiment),
        modes=modes,
    )
    _check_servers_unchanged(journal, start)
    journal.append_entries(start)


def _measure_device_memory_mb(experiment: Experiment) -> int | None:
    """Return the total memory that launched modes run in. The device of a server at a `url` is unknown."""
    if not any(mode.engine for mode in experiment.modes.values()):
        return None
    return int(measure_physical_memory(experiment).total_bytes / MB) or None


def _inspect_modes(experiment: Experiment, mode_names: Collection[str]) -> dict[str, MeasuredMode]:
    # Reading a version starts the executable, which can take seconds, so each is asked once.
    versions_by_program: dict[tuple[str | None, str | None], str | None] = {}
    measured_modes = {}
    for name, mode in experiment.modes.items():
        if name not in mode_names:
            continue
        check_launchable(experiment, name)
        program = (mode.engine, mode.executable)
        if program not in versions_by_program:
            versions_by_program[program] = read_engine_version(experiment, name)
        description = describe_mode(experiment, name)
        measured_modes[name] = MeasuredMode(
            settings=description.settings,
            command=description.command,
            claims=description.claims,
            version=versions_by_program[program],
            weights=compute_weights_fingerprint(experiment, name) if mode.engine else None,
            url=_hash_url(experiment, name),
        )
    return measured_modes


def _check_servers_unchanged(journal: Journal, start: StartRecord) -> None:
    measured_modes = journal.get_measured_modes()
    for earlier_start in journal.starts:
        for name in start.modes:
            if name not in measured_modes or name not in earlier_start.modes:
                continue
            changed_property = _find_server_change(name, earlier_start, start)
            if changed_property:
                raise _make_server_change_error(journal, name, changed_property)


def _find_server_change(mode_name: str, earlier_start: StartRecord, start: StartRecord) -> str | None:
    """Return the name of a changed property that makes the mode a different one, or None."""
    earlier_mode = earlier_start.modes[mode_name]
    mode = start.modes[mode_name]
    if not mode.command:
        return "url" if mode.url != earlier_mode.url else None
    if mode.version != earlier_mode.version:
        return "version"
    if start.hardware.gpus != earlier_start.hardware.gpus:
        return "GPU model"
    if mode.weights != earlier_mode.weights:
        return "weights"
    return None
