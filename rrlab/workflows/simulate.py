"""`rrlab simulate`: simulate arrivals on profiles, and write the result as a trace table."""

import glob
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from rrlab.capacity.profile import Profile, read_profiles
from rrlab.capacity.simulated_traces import ReplicaGroup, simulate_colocated_traces, simulate_traces
from rrlab.capacity.simulator import MAX_REPLICAS
from rrlab.capacity.traffic import read_demand
from rrlab.config.arguments import validate_arguments
from rrlab.errors import InputError, format_names
from rrlab.features.names import TASK
from rrlab.report.simulation import format_simulation_notes
from rrlab.routers.base import Router
from rrlab.routers.io import RouterSource, get_router_path, read_router
from rrlab.storage.output_directory import OutputDirectory
from rrlab.storage.readers import PathLike
from rrlab.traces.column_mapping import MappingOption, parse_table_options
from rrlab.traces.io import get_table_format, read_raw_table, write_traces
from rrlab.traces.renaming import list_router_label_warnings, rename_labels
from rrlab.traces.schema import is_simulated

# With more requests in flight, a router chooses as it does with this many.
MAX_ROUTED_CONCURRENCY = 1024


@validate_arguments
def simulate(
    arrivals: PathLike,
    *,
    profiles: Sequence[PathLike | Profile],
    out: PathLike | None = None,
    router: RouterSource | None = None,
    replicas: Sequence[int] = (1,),
    shared: bool = False,
    colocated: bool = False,
    speed: float = 1,
    columns: MappingOption = None,
    rename_tasks: MappingOption = None,
    force: bool = False,
) -> tuple[pd.DataFrame, list[str]]:
    """Simulate continuous batching under the given arrivals.

    Args:
        arrivals: A file with `arrival_s`, `prompt_tokens` and `output_tokens`, or a trace as Azure, Mooncake,
            Qwen-Bailian or BurstGPT publish it.
        profiles: One profile for each mode, as a file or a result of `calibrate`.
        out: The trace table to write. None writes nothing.
        router: The router that chooses among the modes, as a file, a dict or a loaded router. Required if there are
            several `profiles`.
        replicas: The size of each mode's pool: one count for all, or one for each profile.
        shared: Run all modes on one pool, whose replicas switch among them. Every profile then needs `reload_s`.
        colocated: Run one engine for each mode on each of `replicas` GPUs, which the busy engines time-slice. The
            router's `concurrency` is then the simulated number of requests in flight.
        speed: Replay the arrivals this many times as fast.
        columns: The file's own header and unit for a standard column, as in `{"arrival_s": "time:ms"}`.
        rename_tasks: Maps a task in `arrivals` to the name that `router` has for it.
        force: Replace `out` even if this command did not write it.

    Returns:
        The simulated trace table, and one sentence for each caveat about it.

    Raises:
        InputError: An input or option is invalid, or `out` is protected.
    """
    output_path = Path(out) if out else None
    router_path = get_router_path(router)
    profile_paths = [profile for profile in profiles if not isinstance(profile, Profile)]
    output = _open_output(output_path, [arrivals, *profile_paths, router_path], force) if output_path else None
    table_options = parse_table_options(columns=columns, rename_tasks=rename_tasks)
    demand = read_demand(arrivals, speed, table_options.columns)
    demand = replace(demand, table=rename_labels(demand.table, TASK, table_options.rename_tasks, str(arrivals)))
    mode_profiles = read_profiles(profiles)
    groups = _build_replica_groups(mode_profiles, replicas, shared, colocated)
    mode_router = _read_optional_router(router, mode_profiles)
    missing_features = [name for name in mode_router.features if name not in demand.table] if mode_router else []
    if colocated:
        choices = _route_by_load(mode_router, router_path, demand.table, mode_profiles)
        traces = simulate_colocated_traces(demand.table, mode_profiles, choices, groups[0].replica_count)
        missing_features = [name for name in missing_features if name != "concurrency"]
    else:
        choices = _route_arrivals(mode_router, router_path, demand.table, mode_profiles)
        traces = simulate_traces(demand.table, mode_profiles, choices, groups)
    if output and output_path:
        with output.stage() as staging_directory:
            write_traces(traces.table, staging_directory / output_path.name)
    notes = format_simulation_notes(traces, missing_features, demand.failed_count)
    if mode_router:
        notes += list_router_label_warnings(demand.table, TASK, mode_router.get_labels(TASK))
    return traces.table, notes


def _open_output(path: Path, inputs: list[PathLike | None], force: bool) -> OutputDirectory:
    get_table_format(path)  # Rejects an unknown suffix before the simulation.
    return OutputDirectory(
        path.parent, "simulate", [glob.escape(path.name)], inputs=inputs, force=force, has_signature=_is_simulated_table
    )


def _is_simulated_table(path: Path) -> bool:
    try:
        table, _ = read_raw_table(path)
    except InputError:
        return False
    return not table.empty and bool(is_simulated(table).all())


def _build_replica_groups(
    profiles: list[Profile], replica_counts: Sequence[int], shared: bool, colocated: bool
) -> list[ReplicaGroup]:
    if shared and colocated:
        raise InputError("colocated: keeps every mode loaded, while `shared` switches among them; give only one")
    if shared:
        unloadable_modes = [profile.mode for profile in profiles if profile.reload_s is None]
        if unloadable_modes:
            raise InputError(f"shared: needs `reload_s` in the profiles of {format_names(unloadable_modes)}")
    if shared or colocated:
        index_ranges = [range(len(profiles))]
    else:
        index_ranges = [range(index, index + 1) for index in range(len(profiles))]
    is_in_range = all(1 <= count <= MAX_REPLICAS for count in replica_counts)
    if len(replica_counts) not in (1, len(index_ranges)) or not is_in_range:
        raise InputError(
            f"replicas: expected one count, or one for each pool ({len(index_ranges)}), from 1 to {MAX_REPLICAS}; "
            f"got {list(replica_counts)}"
        )
    counts = np.broadcast_to(replica_counts, len(index_ranges))
    return [ReplicaGroup(indices, int(count)) for indices, count in zip(index_ranges, counts, strict=True)]


def _read_optional_router(source: RouterSource | None, profiles: list[Profile]) -> Router | None:
    if source is None and len(profiles) > 1:
        raise InputError(f"router: is required to choose among {len(profiles)} profiles; give --router")
    return None if source is None else read_router(source)


def _route_arrivals(
    router: Router | None, router_path: PathLike | None, arrivals: pd.DataFrame, profiles: list[Profile]
) -> np.ndarray:
    """Return each request's index in `profiles`."""
    if router is None:
        return np.zeros(len(arrivals), int)
    mode_names = [profile.mode for profile in profiles]
    router_indices = router.choose_mode_indices(arrivals)
    choices = pd.Index(mode_names).get_indexer(pd.Index(router.modes))[router_indices]
    if (choices < 0).any():
        raise InputError(
            f"{router_path or 'router'}: routes requests to mode {router.modes[router_indices[choices < 0][0]]!r}, "
            f"which has no profile; the profiles are of {format_names(mode_names)}"
        )
    return choices


def _route_by_load(
    router: Router | None, router_path: PathLike | None, arrivals: pd.DataFrame, profiles: list[Profile]
) -> np.ndarray:
    """Return each request's index in `profiles` for each number in flight, up to the last at which a choice changes."""
    level_count = MAX_ROUTED_CONCURRENCY if router and "concurrency" in router.features else 1
    columns: list[np.ndarray] = []
    unchanged_count = 0
    for concurrency in range(1, level_count + 1):
        choices = _route_arrivals(router, router_path, arrivals.assign(concurrency=concurrency), profiles)
        if columns and np.array_equal(choices, columns[-1]):
            unchanged_count += 1
        else:
            columns += columns[-1:] * unchanged_count
            columns.append(choices)
            unchanged_count = 0
    return np.column_stack(columns)
