"""The paired timings under one load, as the stopping rules of successive halving read them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from rrlab.stats.batch_means import compute_time_quantiles
from rrlab.stats.intervals import compute_ratio_interval
from rrlab.traces.schema import find_failed_rows, get_load_names

# The classes narrow towards the longest requests, which take most of the time.
LENGTH_QUANTILES = (1 / 4, 1 / 2, 3 / 4, 7 / 8, 15 / 16)


@dataclass(frozen=True)
class LoadTimings:
    """The requests that every mode was timed on under one load. The frames are requests x modes.

    Attributes:
        latency_ms: The latency, with a penalty for each failure.
        energy_j: NaN where it was not measured.
        failure_rate: The share of the repeats that failed.
        groups: Each request's group index.
        time_quantiles: The order of the measurements, from `compute_time_quantiles`.
        partitions: Several divisions of the requests, each as their class indices. A mode for each class of the best
            one stands in for a trained router.
    """

    latency_ms: pd.DataFrame
    energy_j: pd.DataFrame
    failure_rate: pd.DataFrame
    groups: np.ndarray
    time_quantiles: np.ndarray
    partitions: list[np.ndarray]

    def compute_interval(
        self, latency_ms: np.ndarray, reference_ms: np.ndarray, alpha: float
    ) -> tuple[float, float] | None:
        """Return the interval for the ratio of the totals of two per-request arrays, or None with too few groups."""
        return compute_ratio_interval(latency_ms, reference_ms, self.groups, alpha, time_quantiles=self.time_quantiles)

    def get_latency_ms(self, mode: str) -> np.ndarray:
        """Return each request's latency in `mode`."""
        return self.latency_ms[mode].to_numpy()

    def route_by_class(self, modes: list[str], *, leave_one_out: bool = False) -> np.ndarray:
        """Return each request's latency in the one of `modes` that is fastest on its class.

        Without `leave_one_out` the request takes part in that choice, so the result is optimistic. With it, the only
        request of a class gets the best single mode.
        """
        latency_ms = self.latency_ms[modes].to_numpy()
        classes = min(self.partitions, key=lambda classes: _sum_by_class(latency_ms, classes).min(axis=1).sum())
        totals_ms = _sum_by_class(latency_ms, classes)[classes]
        if leave_one_out:
            is_only_request = np.bincount(classes)[classes] == 1
            totals_ms = np.where(is_only_request[:, None], latency_ms.sum(axis=0), totals_ms) - latency_ms
        return latency_ms[np.arange(len(latency_ms)), totals_ms.argmin(axis=1)]


def _sum_by_class(latency_ms: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return np.column_stack([np.bincount(classes, column) for column in latency_ms.T])


def pair_timings(table: pd.DataFrame, modes: list[str]) -> dict[str, LoadTimings]:
    """Pair the rows of `modes` in the trace table `table`, by load. A load without a paired request is omitted."""
    rows = table.assign(load=get_load_names(table))[table["mode"].isin(modes)]
    timings_by_load = {}
    for load_name, load_rows in rows.groupby("load", observed=True):
        timings = _pair_load_rows(load_rows, modes)
        if timings is not None:
            timings_by_load[str(load_name)] = timings
    return timings_by_load


def _pair_load_rows(rows: pd.DataFrame, modes: list[str]) -> LoadTimings | None:
    has_failed = find_failed_rows(rows)
    outcomes = rows.reindex(columns=["request_id", "mode", "energy_j"]).assign(
        # A request that fails quickly must not make its mode look fast.
        latency_ms=rows["latency_ms"] + has_failed * rows["latency_ms"].mean(),
        failure_rate=has_failed,
    )
    means = outcomes.groupby(["request_id", "mode"], observed=True).mean().unstack()
    latency_ms = means["latency_ms"].reindex(columns=modes).dropna()
    if latency_ms.empty:
        return None
    requests = rows.groupby("request_id", observed=True).first().loc[latency_ms.index].reset_index()
    labels = requests.reindex(columns=["group", "task"]).astype(object)
    tasks = labels["task"].fillna("")
    arrival_s = requests.reindex(columns=["arrival_s"])["arrival_s"].to_numpy(float)
    return LoadTimings(
        latency_ms=latency_ms,
        energy_j=means["energy_j"].reindex_like(latency_ms).astype(float),
        failure_rate=means["failure_rate"].reindex_like(latency_ms).astype(float),
        groups=pd.factorize(labels["group"].fillna(requests["request_id"].astype(object)))[0],
        time_quantiles=compute_time_quantiles(arrival_s, tasks.to_numpy()),
        partitions=_partition_requests(requests, tasks),
    )


def select_length_unit(requests: pd.DataFrame) -> str:
    """Return the suffix of the columns of `requests` that the stopping rules read as prompt and prefix lengths."""
    return "chars" if "prompt_chars" in requests else "tokens"


def _partition_requests(requests: pd.DataFrame, tasks: pd.Series) -> list[np.ndarray]:
    """Divide by task, shared prefix and above-median lengths together, and by each length's quantiles alone."""
    unit = select_length_unit(requests)
    lengths = requests.filter([f"prompt_{unit}", "max_tokens"])
    attributes = (lengths > lengths.groupby(tasks).transform("median")).assign(task=tasks)
    if f"prefix_{unit}" in requests and f"prompt_{unit}" in requests:
        attributes["has_shared_prefix"] = requests[f"prefix_{unit}"] > requests[f"prompt_{unit}"] / 2
    partitions = [attributes.groupby(list(attributes)).ngroup().to_numpy()]
    for _, values in lengths.dropna(axis="columns", how="all").items():
        partitions.append(np.searchsorted(values.quantile(LENGTH_QUANTILES), values))
    return partitions
