"""Snapshot the inputs of a decision, and find those that have changed since it was recorded."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import cast

from pydantic import JsonValue

from rrlab.collect.provenance import describe_mode
from rrlab.config.experiment import Experiment
from rrlab.config.gate import GateConfig, GateLimits
from rrlab.config.secrets import mask_arguments, mask_environment_digests, mask_request_fields, mask_url_credentials
from rrlab.config.servers import merge_server_settings
from rrlab.engines.fingerprints import compute_weights_fingerprint
from rrlab.engines.launch import read_engine_version
from rrlab.gate.records import GateSnapshot, ModeSnapshot, RuntimeSnapshot
from rrlab.hardware import machine
from rrlab.storage.hashing import hash_value
from rrlab.workloads.requests import Request


def list_gate_modes(config: GateConfig) -> list[str]:
    """Return the sorted names of both candidates' modes and of the modes that they preload."""
    mode_names = set()
    for candidate in (config.primary, config.fallback):
        mode_names.add(candidate.mode)
        mode_names.update(candidate.preload or ())
    return sorted(mode_names)


def snapshot_configuration(experiment: Experiment, config: GateConfig, requests: Sequence[Request]) -> GateSnapshot:
    """Return the current value of every input of a decision, with secrets masked."""
    candidates = (config.primary, config.fallback)
    mode_names = list_gate_modes(config)
    modes = {name: _snapshot_mode(experiment, name) for name in mode_names}
    runtime = RuntimeSnapshot(
        candidates=[candidate.model_dump(include={"mode", "device", "preload"}) for candidate in candidates],
        serve=experiment.serve.model_dump(),
        timeouts=experiment.collect.model_dump(include={"timeout_s", "start_timeout_s"}),
        modes=modes,
    )
    configuration = GateSnapshot(
        model={name: [modes[name].model, compute_weights_fingerprint(experiment, name)] for name in mode_names},
        prompts=hash_value([[request.build_body(), request.task] for request in requests]),
        limits=[limits.model_dump(include=set(GateLimits.model_fields)) for limits in (config, *candidates)],
        load={"requests": len(requests), "requests_per_hour": config.requests_per_hour},
        runtime=runtime,
        hardware=cast(JsonValue, machine.describe_machine()),
        costs=[config.cost_per_failure, *(candidate.costs.model_dump() for candidate in candidates)],
    )
    return mask_configuration(configuration)


def mask_configuration(configuration: GateSnapshot) -> GateSnapshot:
    """Return `configuration` without any value that may be a secret. Masking is idempotent."""
    modes = {name: _mask_mode(mode) for name, mode in configuration.runtime.modes.items()}
    models = {name: [_mask_location(text) for text in entry] for name, entry in configuration.model.items()}
    return replace(configuration, model=models, runtime=replace(configuration.runtime, modes=modes))


def find_changed_parts(recorded: GateSnapshot, current: GateSnapshot) -> list[str]:
    """Return the names of the fields that differ between two masked configurations."""
    names = [field.name for field in fields(GateSnapshot)]
    return [name for name in names if getattr(recorded, name) != getattr(current, name)]


def _snapshot_mode(experiment: Experiment, mode_name: str) -> ModeSnapshot:
    mode = merge_server_settings(experiment, mode_name)
    return ModeSnapshot(
        **describe_mode(experiment, mode_name).settings.model_dump(),
        url=mode.url,
        fallback=mode.fallback,
        max_in_flight=mode.max_in_flight,
        switch=mode.switch,
        config=mode.config,
        weights_mb=mode.weights_mb,
        workspace_mb=mode.workspace_mb,
        version=read_engine_version(experiment, mode_name),
    )


def _mask_mode(mode: ModeSnapshot) -> ModeSnapshot:
    return replace(
        mode,
        model=mask_url_credentials(mode.model),
        args=mask_arguments(mode.args),
        request=mask_request_fields(mode.request),
        env=mask_environment_digests(mode.env),
        url=_mask_location(mode.url),
        config=_mask_location(mode.config),
    )


def _mask_location(path_or_url: str | None) -> str | None:
    return None if path_or_url is None else mask_url_credentials(path_or_url)
