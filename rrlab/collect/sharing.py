"""Decide which modes are measured on one process, and label those that share a server when they are deployed."""

from rrlab.config.experiment import Experiment
from rrlab.config.modes import Mode
from rrlab.config.servers import group_modes_by_server
from rrlab.engines.registry import get_engine


def get_process_names(experiment: Experiment) -> dict[str, str]:
    """Map each mode to the name of the process that measures it, which is that of the process's first mode.

    The modes of a server share one process, except those whose speed would depend on the requests of the others.
    """
    process_names = {}
    for server_modes in group_modes_by_server(experiment).values():
        isolated_modes = [name for name in server_modes if is_isolated(experiment.modes[name])]
        for name in server_modes:
            process_names[name] = isolated_modes[0] if name in isolated_modes else name
    return process_names


def label_shared_engines(experiment: Experiment) -> dict[str, str]:
    """Return the `shared_engine` column's value for each mode that shares its server with another."""
    servers = group_modes_by_server(experiment)
    return {mode: server_name for server_name, modes in servers.items() if len(modes) > 1 for mode in modes}


def is_isolated(mode: Mode) -> bool:
    """Return whether the speed of `mode` is independent of its server's requests from other modes and passes."""
    # A server at a `url` cannot be duplicated. `cache_check` detects a cache that another mode has warmed.
    return mode.engine is None or get_engine(mode.engine).isolates_requests(mode.args, mode.request)
