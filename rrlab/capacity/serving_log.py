"""Read one server's log as input for calibration."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from rrlab.capacity.measured_loads import ModeMeasurements, extract_measurements
from rrlab.capacity.traffic import LENGTH_COLUMNS, Traffic
from rrlab.errors import InputError, format_names
from rrlab.storage.readers import PathLike
from rrlab.traces.arrivals import read_arrivals
from rrlab.traces.column_mapping import (
    ColumnMapping,
    MappingOption,
    list_mapped_headers,
    list_numeric_headers,
    map_columns,
    parse_table_options,
)
from rrlab.traces.formats import open_table
from rrlab.traces.io import read_traces
from rrlab.traces.schema import COLUMNS, get_load_names, is_simulated

MIN_REQUESTS = 10
DEFAULT_MODE = "default"


@dataclass(frozen=True)
class ServingLog:
    """The successful requests of one mode on one server, without the time that they waited for the mode to load."""

    mode: str
    traffic: Traffic
    latency_ms: np.ndarray
    ttft_ms: np.ndarray  # NaN where unknown
    reload_s: float | None  # the longest wait for the mode to load
    is_simulated: bool

    @property
    def max_total_tokens(self) -> int:
        return int(self.traffic.total_tokens.max())

    @property
    def has_prefix_hits(self) -> bool:
        return bool(self.traffic.cached_tokens.any())


@dataclass(frozen=True)
class ClosedLoopLog:
    """One mode's rows of a collection with closed-loop loads, whose unrecorded filler requests rule out a replay."""

    mode: str
    measurements: ModeMeasurements
    reload_s: float | None
    is_simulated: bool

    @property
    def max_total_tokens(self) -> int:
        return self.measurements.max_total_tokens

    @property
    def has_prefix_hits(self) -> bool:
        return any(load.traffic.cached_tokens.any() for load in self.measurements.loads)


def read_serving_log(
    path: PathLike, mode: str | None = None, columns: MappingOption = None
) -> ServingLog | ClosedLoopLog:
    """Read the rows of `mode` from the trace table at `path`. `mode` is optional if the table has only one.

    `columns` is as for `read_traces`.

    Raises:
        InputError: If the rows are of several modes, are too few, have invalid times, or can be neither replayed on
            one device nor repeated as closed loops.
    """
    mapping = parse_table_options(columns=columns).columns
    names = _find_populated_columns(path, mapping)
    has_arrivals = "arrival_s" in names
    # Beside arrival times, `concurrency` may be a count that a server's log recorded at each arrival.
    has_planned_loads = "load" in names or ("concurrency" in names and not has_arrivals)
    if has_planned_loads and "mode" in names and "request_id" in names:
        table = read_traces(path, mapping)
        mode_name = _resolve_mode_name(table, mode, path)
        table = table[table["mode"] == mode_name]
        if not has_arrivals or (pd.to_numeric(get_load_names(table), errors="coerce") > 1).any():
            measurements = extract_measurements(table)
            if isinstance(measurements, ModeMeasurements):
                _check_prompt_tokens(table, path)
                return ClosedLoopLog(mode_name, measurements, _find_reload_s(table), bool(is_simulated(table).any()))
            if not has_arrivals:
                raise InputError(f"{path}: has no arrival_s, and {mode_name} cannot be calibrated: {measurements}")
    return _read_replayed_log(path, mode, mapping)


def _find_populated_columns(path: PathLike, columns: ColumnMapping) -> set[str]:
    """Return the names, after the mapping `columns`, of the columns of `path` that have a value."""
    names: set[str] = set()
    with open_table(path, [*COLUMNS, *list_mapped_headers(columns)], list_numeric_headers(columns)) as raw_table:
        for chunk in raw_table.chunks:
            names.update(map_columns(chunk, raw_table.source, columns).dropna(axis="columns", how="all"))
    return names


def _check_prompt_tokens(table: pd.DataFrame, path: PathLike) -> None:
    if "prompt_tokens" not in table or table.prompt_tokens.isna().all():
        raise InputError(f"{path}: has no prompt_tokens, so the time of a prefill token is unknown")


def _find_reload_s(table: pd.DataFrame) -> float | None:
    """Return the longest wait for the mode to load, or None if no request waited."""
    return table.reindex(columns=["reload_ms"]).reload_ms.fillna(0).max() / 1000 or None


def _read_replayed_log(path: PathLike, mode: str | None, columns: ColumnMapping) -> ServingLog:
    arrivals = read_arrivals(Path(path), (*LENGTH_COLUMNS, "latency_ms"), columns)
    table = arrivals.table.dropna(axis="columns", how="all")
    mode_name = _resolve_mode_name(table, mode, path)
    if mode and "mode" in table:
        table = table[table["mode"] == mode]
    if "device" in table and table.device.nunique() > 1:
        raise InputError(f"{path}: has rows of the devices {format_names(table.device.unique())}; keep one server's")
    if len(table) < MIN_REQUESTS:
        raise InputError(f"{path}: calibration needs at least {MIN_REQUESTS} successful requests, got {len(table)}")

    # Waiting for a mode to load is not part of the engine's work.
    reload_ms = table.reindex(columns=["reload_ms"]).reload_ms.fillna(0)
    table = table.assign(
        arrival_s=table.arrival_s + reload_ms / 1000,
        latency_ms=table.latency_ms - reload_ms,
        ttft_ms=table.get("ttft_ms", np.nan) - reload_ms,
    ).sort_values("arrival_s", kind="stable")
    if (table.latency_ms <= 0).any() or (table.ttft_ms < 0).any():
        raise InputError(f"{path}: latency_ms and ttft_ms must include reload_ms, and so be greater than it")
    return ServingLog(
        mode=mode_name,
        traffic=Traffic.from_table(table),
        latency_ms=table.latency_ms.to_numpy(float),
        ttft_ms=table.ttft_ms.to_numpy(float),
        reload_s=_find_reload_s(table),
        is_simulated=bool(is_simulated(table).any()),
    )


def _resolve_mode_name(table: pd.DataFrame, requested_mode: str | None, path: PathLike) -> str:
    if "mode" not in table:
        return requested_mode or DEFAULT_MODE
    mode_names = list(table["mode"].dropna().unique())
    if requested_mode in mode_names:
        return str(requested_mode)
    if requested_mode or len(mode_names) > 1:
        raise InputError(f"{path}: has the modes {format_names(mode_names)}; choose one of them with --mode")
    return mode_names[0]
