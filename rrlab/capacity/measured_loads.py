"""Group one mode's rows of a trace table into the loads that the simulator can repeat."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from rrlab.capacity.traffic import Traffic
from rrlab.traces.schema import find_failed_rows, get_load_names

TIMING_COLUMNS = ("latency_ms", "ttft_ms", "output_tokens")
_AVERAGED_COLUMNS = [*TIMING_COLUMNS, "prompt_tokens", "cached_tokens"]
# A request counts as alone if others were in flight for less than 1% of its latency.
MAX_IDLE_CONCURRENCY = 1.01
# Arrival times describe a load only if the in-flight counts that they imply are within this factor of those recorded.
MAX_CONCURRENCY_MISMATCH = 1.25
RUN_GAP_S = 60.0
MIN_WINDOW_REQUESTS_PER_SLOT = 2
FILLERS_PER_SLOT = 3
# The requests in flight must differ by this factor between the lightest and the heaviest EXTREME_ROW_COUNT rows.
MIN_CONCURRENCY_RATIO = 1.5
EXTREME_ROW_COUNT = 5


class SendingOrder(NamedTuple):
    rows: np.ndarray
    measured_mask: np.ndarray  # False for a filler
    window_start_mask: np.ndarray


@dataclass(frozen=True)
class MeasuredLoad:
    """The successful requests of one mode under one load, in sending order.

    Attributes:
        concurrency: The number of requests in flight in a closed loop, or None to replay `traffic.arrival_s`.
        request_indices: Each row's index among the mode's distinct requests.
        mean_in_flight: The mean number of requests in flight during each request, itself included.
        window_indices: Each row's measurement window. A closed loop starts each on an idle engine.
    """

    name: str
    concurrency: int | None
    request_indices: np.ndarray
    traffic: Traffic
    latency_ms: np.ndarray
    ttft_ms: np.ndarray
    mean_in_flight: np.ndarray
    window_indices: np.ndarray

    def __len__(self) -> int:
        return len(self.latency_ms)

    @property
    def decode_ms(self) -> np.ndarray:
        return self.latency_ms - self.ttft_ms

    @cached_property
    def sending_order(self) -> SendingOrder:
        """The rows to send. Each window of a closed loop ends with copies of its first rows, as the collector's do."""
        windows = np.split(np.arange(len(self)), np.flatnonzero(np.diff(self.window_indices)) + 1)
        filler_count = FILLERS_PER_SLOT * (self.concurrency or 0)
        rows = np.concatenate([np.resize(window, len(window) + filler_count) for window in windows])
        positions = np.concatenate([np.arange(len(window) + filler_count) for window in windows])
        window_lengths = np.concatenate([np.full(len(window) + filler_count, len(window)) for window in windows])
        return SendingOrder(rows, measured_mask=positions < window_lengths, window_start_mask=positions == 0)

    def select_rows(self, rows: np.ndarray) -> MeasuredLoad:
        """Return the load with only `rows`, which is a mask or an array of indices."""
        return MeasuredLoad(
            self.name,
            self.concurrency,
            self.request_indices[rows],
            self.traffic.select_requests(rows),
            self.latency_ms[rows],
            self.ttft_ms[rows],
            self.mean_in_flight[rows],
            self.window_indices[rows],
        )


@dataclass(frozen=True)
class ModeMeasurements:
    """One mode's measurements.

    Attributes:
        request_ids: The distinct requests.
        loads: The loads, lightest first.
        idle: The mean row of each request that was measured with no other in flight.
    """

    request_ids: pd.Index
    loads: list[MeasuredLoad]
    idle: MeasuredLoad

    @property
    def max_total_tokens(self) -> int:
        return max(int(load.traffic.total_tokens.max()) for load in self.loads)


def extract_measurements(mode_table: pd.DataFrame) -> ModeMeasurements | str:
    """Return the measurements in one mode's rows, or a clause that says why they cannot calibrate it."""
    missing_columns = [name for name in TIMING_COLUMNS if name not in mode_table or mode_table[name].isna().all()]
    if missing_columns:
        return f"its rows have no {', no '.join(missing_columns)}"
    rows = _select_timed_rows(mode_table)
    if rows.empty:
        return "it has no successful rows with a time to the first token"
    measurements = _group_loads(rows)
    return _find_load_problem(measurements) or measurements


def _find_load_problem(measurements: ModeMeasurements) -> str | None:
    """Return why the loads cannot separate a step's fixed time from its time for each sequence, or None if they can."""
    if not measurements.loads:
        return "its loads have neither a fixed concurrency nor usable arrival times"
    in_flight_counts = np.sort(np.concatenate([load.mean_in_flight for load in measurements.loads]))
    if len(in_flight_counts) < 2 * EXTREME_ROW_COUNT:
        return f"it has fewer than {2 * EXTREME_ROW_COUNT} timed measurements"
    if in_flight_counts[-EXTREME_ROW_COUNT] >= MIN_CONCURRENCY_RATIO * in_flight_counts[EXTREME_ROW_COUNT - 1]:
        return None
    if len(measurements.loads) == 1:
        return "it was measured under one load only"
    return "its loads differ too little in the number of requests in flight"


def _select_timed_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return the successful, streamed rows that have TIMING_COLUMNS, without their waits for the mode to load."""
    columns = ["request_id", "load", "repeat", "device", "concurrency", "arrival_s", "reload_ms", *_AVERAGED_COLUMNS]
    rows = table.reindex(columns=columns).assign(load_name=get_load_names(table))[~find_failed_rows(table)]
    rows = rows.reset_index(drop=True)
    reload_ms = rows.reload_ms.fillna(0)
    # The only token of an output ends the request.
    ttft_ms = rows.ttft_ms.mask(rows.output_tokens <= 1, rows.latency_ms)
    rows = rows.assign(
        arrival_s=rows.arrival_s + reload_ms / 1000, latency_ms=rows.latency_ms - reload_ms, ttft_ms=ttft_ms - reload_ms
    )
    is_streamed = (rows.ttft_ms < rows.latency_ms) | (rows.output_tokens <= 1)
    return rows[is_streamed & (rows.ttft_ms > 0) & rows.output_tokens.notna()]


def _group_loads(rows: pd.DataFrame) -> ModeMeasurements:
    """Group the timed rows of one mode by load. Open loops without usable arrival times are left out."""
    request_indices, request_ids = pd.factorize(rows.request_id)
    rows = rows.assign(request_index=request_indices, window_index=0)
    # Without a `load` column, `concurrency` may be a count that a server's log recorded at each arrival.
    replay = _order_replay(rows) if rows.load.isna().all() else None
    ordered_rows = {"recorded": replay} if replay is not None else _order_named_loads(rows)
    loads = []
    for name, load_rows in ordered_rows.items():
        if name.isdecimal():
            loads.append(_build_load(name, int(name), _average_repeats(load_rows)))
        else:
            loads.append(_build_load(name, None, load_rows))
    loads.sort(key=lambda load: load.mean_in_flight.mean())
    all_rows = pd.concat([rows[:0].assign(mean_in_flight=1.0), *ordered_rows.values()])
    idle_rows = _average_repeats(all_rows[all_rows.mean_in_flight < MAX_IDLE_CONCURRENCY])
    return ModeMeasurements(pd.Index(request_ids), loads, _build_load("1", 1, idle_rows))


def count_overlaps(start_s: np.ndarray, end_s: np.ndarray, times_s: np.ndarray) -> np.ndarray:
    """Return how many of the intervals from `start_s` until `end_s` contain each of `times_s`."""
    return np.searchsorted(np.sort(start_s), times_s, "right") - np.searchsorted(np.sort(end_s), times_s, "right")


def _order_named_loads(rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the rows of each load that can be repeated, in sending order and with `mean_in_flight`."""
    ordered_rows = {}
    for name, load_rows in rows.groupby("load_name", sort=False):
        if str(name).isdecimal() and int(str(name)) > 0:
            sorted_rows = load_rows.sort_values(["device", "repeat", "arrival_s"], kind="stable")
            concurrency = int(str(name))
            window_indices = _number_windows(sorted_rows, concurrency)
            ordered_rows[str(name)] = sorted_rows.assign(mean_in_flight=concurrency, window_index=window_indices)
        elif (replay := _order_replay(load_rows)) is not None:
            ordered_rows[str(name)] = replay
    return ordered_rows


def _number_windows(rows: pd.DataFrame, concurrency: int) -> np.ndarray:
    """Return each row's window, which starts after a moment with nothing in flight. Implausibly short ones merge."""
    runs = [rows.device, rows.repeat]
    last_end_s = (rows.arrival_s + rows.latency_ms / 1000).groupby(runs, dropna=False).cummax()
    is_overlapping = rows.arrival_s <= last_end_s.groupby(runs, dropna=False).shift()
    window_indices = (~is_overlapping).to_numpy().cumsum()
    if concurrency == 1 or len(rows) < MIN_WINDOW_REQUESTS_PER_SLOT * concurrency * window_indices[-1]:
        return np.zeros(len(rows), int)
    return window_indices


def _order_replay(rows: pd.DataFrame) -> pd.DataFrame | None:
    """Return `rows` on one timeline with `mean_in_flight`, or None if their arrival times do not describe the load."""
    if rows.arrival_s.isna().any():
        return None
    runs = []
    run_start_s = 0.0
    for _, run in rows.groupby(["device", "repeat"], dropna=False):
        arrival_s = run.arrival_s - run.arrival_s.min() + run_start_s
        runs.append(run.assign(arrival_s=arrival_s).sort_values("arrival_s", kind="stable"))
        run_start_s = arrival_s.max() + run.latency_ms.max() / 1000 + RUN_GAP_S
    replay = pd.concat(runs)
    start_s = replay.arrival_s.to_numpy()
    end_s = start_s + replay.latency_ms.to_numpy() / 1000
    mismatch = count_overlaps(start_s, end_s, start_s).mean() / replay.concurrency.mean()
    if mismatch > MAX_CONCURRENCY_MISMATCH or mismatch < 1 / MAX_CONCURRENCY_MISMATCH:
        return None
    return replay.assign(mean_in_flight=_compute_mean_in_flight(start_s, end_s))


def _compute_mean_in_flight(start_s: np.ndarray, end_s: np.ndarray) -> np.ndarray:
    """Return the time average, over each interval, of the number of intervals that are open."""
    event_s = np.unique(np.concatenate([start_s, end_s]))
    areas = count_overlaps(start_s, end_s, event_s[:-1]) * np.diff(event_s)
    integral = np.concatenate([[0], areas.cumsum()])
    return (np.interp(end_s, event_s, integral) - np.interp(start_s, event_s, integral)) / (end_s - start_s)


def _average_repeats(rows: pd.DataFrame) -> pd.DataFrame:
    repeats = rows.groupby("request_index", sort=False)
    means = repeats[[*_AVERAGED_COLUMNS, "mean_in_flight"]].mean()
    return means.assign(arrival_s=0.0, window_index=repeats.window_index.first()).reset_index()


def _build_load(name: str, concurrency: int | None, rows: pd.DataFrame) -> MeasuredLoad:
    return MeasuredLoad(
        name=name,
        concurrency=concurrency,
        request_indices=rows.request_index.to_numpy(int),
        traffic=Traffic.from_table(rows),
        latency_ms=rows.latency_ms.to_numpy(float),
        ttft_ms=rows.ttft_ms.to_numpy(float),
        mean_in_flight=rows.mean_in_flight.to_numpy(float),
        window_indices=rows.window_index.to_numpy(int),
    )
