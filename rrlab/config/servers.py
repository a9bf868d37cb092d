"""Decide which modes of an experiment share a server."""

from collections.abc import Iterable

from rrlab.config.experiment import Experiment
from rrlab.config.modes import Mode


def get_server_names(experiment: Experiment) -> dict[str, str]:
    """Map each mode to the name of its server, which is that of the server's first mode in `experiment`.

    Modes share a server if they differ in `request` and in no setting that identifies the server. Modes that are equal
    in `request` too are replicas, and each has its own.
    """
    modes_by_server: dict[str, list[Mode]] = {}
    server_names = {}
    for mode_name, mode in experiment.modes.items():
        matching_names = (
            name for name, members in modes_by_server.items() if _can_share_server(mode, members, experiment.model)
        )
        server_name = next(matching_names, mode_name)
        modes_by_server.setdefault(server_name, []).append(mode)
        server_names[mode_name] = server_name
    return server_names


def group_modes_by_server(experiment: Experiment, mode_names: Iterable[str] | None = None) -> dict[str, list[str]]:
    """Map the name of each server to its modes among `mode_names`, which defaults to all modes, in that order."""
    server_names = get_server_names(experiment)
    groups: dict[str, list[str]] = {}
    for mode_name in dict.fromkeys(experiment.modes if mode_names is None else mode_names):
        groups.setdefault(server_names[mode_name], []).append(mode_name)
    return groups


def list_server_modes(experiment: Experiment, mode_name: str) -> list[str]:
    """Return all modes that have the server of `mode_name`, including that one."""
    return next(names for names in group_modes_by_server(experiment).values() if mode_name in names)


def merge_server_settings(experiment: Experiment, mode_name: str) -> Mode:
    """Return a mode in which the gateway's per-server keys are merged with those of the other modes of its server."""
    members = [experiment.modes[name] for name in list_server_modes(experiment, mode_name)]
    merged_settings = {
        "max_in_flight": min((member.max_in_flight for member in members if member.max_in_flight), default=None),
        "switch": next((member.switch for member in members if member.switch), None),
        "config": next((member.config for member in members if member.config), None),
        "weights_mb": max((member.weights_mb for member in members if member.weights_mb), default=None),
        "workspace_mb": max(member.workspace_mb for member in members),
        "gpus": list(dict.fromkeys(uuid for member in members for uuid in member.gpus)),
    }
    return experiment.modes[mode_name].model_copy(update=merged_settings)


def include_fallbacks(experiment: Experiment, mode_names: Iterable[str]) -> list[str]:
    """Return `mode_names` without duplicates, followed by their transitive fallbacks."""
    names = list(dict.fromkeys(mode_names))
    while True:
        fallbacks = {experiment.modes[name].fallback for name in names}
        missing_names = sorted(name for name in fallbacks if name and name not in names)
        if not missing_names:
            return names
        names += missing_names


def _can_share_server(mode: Mode, members: list[Mode], default_model: str) -> bool:
    if _get_server_identity(mode, default_model) != _get_server_identity(members[0], default_model):
        return False
    return all(mode.request != member.request for member in members)


def _get_server_identity(mode: Mode, default_model: str) -> tuple[object, ...]:
    # The model also identifies a server at a `url`, because a proxy forwards each model to another engine.
    return (
        (mode.url or "").rstrip("/"),
        mode.engine,
        mode.executable,
        mode.model or default_model,
        mode.args,
        mode.env,
        set(mode.required_env),
        mode.api_key_env,
    )
