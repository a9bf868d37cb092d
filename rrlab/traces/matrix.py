"""Hold paired traces as request x mode matrices. `matrix_builder` builds them from a trace table."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from rrlab.traces.constant_arrays import compact_array, is_broadcast, is_broadcast_nan, take_rows
from rrlab.traces.kv_pool import KvPool
from rrlab.traces.schema import CUT_OFF


@dataclass(frozen=True)
class MeasurementRows:
    """Hold the individual measurements behind a matrix's cells, for percentiles. Each array has one entry per row.

    `tpot_ms` is the time per output token after the first, or NaN if it is unknown or the row failed.
    """

    request_index: np.ndarray
    mode_index: np.ndarray
    latency_ms: np.ndarray
    ttft_ms: np.ndarray
    tpot_ms: np.ndarray
    failed: np.ndarray

    def select_requests(self, request_mask: np.ndarray) -> MeasurementRows:
        """Return the rows of the requests in `request_mask`, with those requests renumbered from 0."""
        rows = self.select_rows(request_mask[self.request_index])
        new_request_indices = np.cumsum(request_mask, dtype=self.request_index.dtype) - 1
        return replace(rows, request_index=new_request_indices[rows.request_index])

    def select_rows(self, row_mask: np.ndarray) -> MeasurementRows:
        """Return the rows for which the boolean array `row_mask` is true."""
        row_indices = np.flatnonzero(row_mask)
        return MeasurementRows(
            request_index=take_rows(self.request_index, row_indices),
            mode_index=take_rows(self.mode_index, row_indices),
            latency_ms=take_rows(self.latency_ms, row_indices),
            ttft_ms=take_rows(self.ttft_ms, row_indices),
            tpot_ms=take_rows(self.tpot_ms, row_indices),
            failed=take_rows(self.failed, row_indices),
        )


@dataclass(frozen=True)
class Matrix:
    """Hold the features of each request and its outcomes in each mode.

    A request is one `request_id` under one load at which the baseline was measured. The outcomes, `latency_ms` to
    `failure_rate`, are requests x modes arrays, averaged over repeats, with NaN where there is no measurement.
    An outcome whose entries are all equal is a read-only view of one number.
    A failed run has a `score` and `similarity` of 0, except in the baseline, where it has none.

    Attributes:
        source: The name of the trace table, for messages.
        modes: The mode names, sorted.
        baseline: The index of the baseline in `modes`.
        keys: Each request's `request_id` and `load`.
        features: Each request's features: numbers as floats, labels as categories.
        groups: Each request's group index. Groups are the independent units of splits and bounds.
        tasks: Each request's index in `task_names`.
        task_names: The task labels. The first is "", for requests without a task.
        time_quantiles: The order of measurement under each load, from `compute_time_quantiles`.
        weights: Each request's weight in means of latency and energy. All are 1, unless `equalize_loads` set them.
        compared_tokens: The tokens of a successful run that were compared with the baseline's first output.
        disagreeing_tokens: Those of them that differ. The baseline's column of both holds its repeats.
        failure_rate: The share of the runs that failed, timed or not.
        defect_rates: For each `OutputDefect` or `CUT_OFF` that occurs, the share of the successful runs that have it.
        repeat_similarity: Per request, the similarity of the baseline's repeats to its first output, or NaN.
        chance_score: Per request, the score of guessing.
        is_at_chance: Per request, whether it has a score but the baseline does no better than guessing on its task.
        distributions: Each mode's `distribution` label, or "" if it has none.
        repeated_prompt_count: The number of groups that were merged into another because they repeat its prompt.
        rows: The paired measurements that have a latency.
        unpaired_rows: The number of table rows that were dropped because the baseline lacks their request.
        self_similarity: The mean similarity of the baseline's repeats to its first output.
        similarity_ignored: Whether `similarity` and the token counts are all NaN, because the table's were measured
            against another mode.
        features_us: The mean time to compute a request's features.
        memory_mb: The peak memory of each mode for which it was measured.
        kv_pools: The KV pool of each mode for which it was recorded.
        engine_ids: For each mode, the index of the first mode that has the same server.
    """

    source: str
    modes: tuple[str, ...]
    baseline: int
    keys: pd.DataFrame
    features: pd.DataFrame
    groups: np.ndarray
    tasks: np.ndarray
    task_names: tuple[str, ...]
    time_quantiles: np.ndarray
    weights: np.ndarray
    latency_ms: np.ndarray
    energy_j: np.ndarray
    score: np.ndarray
    similarity: np.ndarray
    output_tokens: np.ndarray
    compared_tokens: np.ndarray
    disagreeing_tokens: np.ndarray
    failure_rate: np.ndarray
    defect_rates: dict[str, np.ndarray]
    repeat_similarity: np.ndarray
    chance_score: np.ndarray
    is_at_chance: np.ndarray
    distributions: tuple[str, ...]
    repeated_prompt_count: int
    rows: MeasurementRows
    unpaired_rows: int
    self_similarity: float | None
    similarity_ignored: bool
    features_us: float | None
    memory_mb: dict[str, float]
    kv_pools: dict[str, KvPool]
    engine_ids: np.ndarray

    def __len__(self) -> int:
        return len(self.groups)

    @cached_property
    def group_count(self) -> int:
        return int(np.count_nonzero(np.bincount(self.groups)))

    @cached_property
    def request_codes(self) -> np.ndarray:
        """Return an integer for each request, equal for those that are one `request_id` under several loads."""
        if self.group_count == len(self):  # The rows of one `request_id` would be one group.
            return np.arange(len(self))
        return pd.factorize(self.keys["request_id"])[0]

    @property
    def sizes_mb(self) -> np.ndarray:
        """Return each mode's peak memory, or inf where it is unknown."""
        return np.array([self.memory_mb.get(mode, np.inf) for mode in self.modes])

    @cached_property
    def min_sizes_mb(self) -> np.ndarray:
        """Return each mode's memory with the smallest KV pool that the gateway would give it, or inf if unknown."""
        releasable_mb = [self.kv_pools[mode].releasable_mb if mode in self.kv_pools else 0 for mode in self.modes]
        return np.maximum(self.sizes_mb - releasable_mb, 0)

    def compute_memory_mb(self, mode_indices: Iterable[int]) -> float:
        """Return the least memory in which the modes are resident together, with each server counted once."""
        sizes_by_engine_mb: dict[int, float] = {}
        for mode in mode_indices:
            engine_id = self.engine_ids[mode]
            sizes_by_engine_mb[engine_id] = max(sizes_by_engine_mb.get(engine_id, 0), self.min_sizes_mb[mode])
        return float(sum(sizes_by_engine_mb.values()))

    @property
    def baseline_failed(self) -> np.ndarray:
        """Return a mask of the requests on which every run of the baseline failed."""
        return self.failure_rate[:, self.baseline] == 1

    def count_by_task(self, cell_mask: np.ndarray) -> np.ndarray:
        """Return tasks x modes: the number of true entries of the requests x modes array `cell_mask`."""
        return np.column_stack(
            [np.bincount(self.tasks[column], minlength=len(self.task_names)) for column in cell_mask.T]
        )

    def compute_digest(self) -> int:
        """Hash everything that a trainer reads. Stored tuning studies are named by this value, so keep it stable."""
        outcomes = np.column_stack([self.groups, self.latency_ms, self.energy_j, self.score, self.similarity])
        features = self.features.assign(_=0)  # pandas cannot hash a frame without columns
        frames = [features, pd.DataFrame(outcomes), pd.Series(self.modes)]
        # Optional evidence enters only if the table has it, so that other tables keep their digest.
        defect_rates = [rates for defect, rates in self.defect_rates.items() if defect != CUT_OFF]
        for values in (self.compared_tokens, self.disagreeing_tokens, self.chance_score, *defect_rates):
            if (values > 0).any():
                frames.append(pd.DataFrame(values))
        if any(self.distributions):
            frames.append(pd.Series(self.distributions))
        if self.kv_pools or len(set(self.engine_ids)) < len(self.modes):
            frames.append(pd.DataFrame(np.column_stack([self.engine_ids, self.min_sizes_mb])))
        if not is_broadcast(self.weights):
            frames.append(pd.Series(self.weights))
        return sum(int(pd.util.hash_pandas_object(frame).sum()) for frame in frames)

    def equalize_loads(self) -> Matrix:
        """Return the same requests, weighted so that every load counts as if it had the same number of timed ones."""
        is_timed = pd.Series(~np.isnan(self.latency_ms[:, self.baseline]))
        timed_counts = is_timed.groupby(self.keys["load"].to_numpy()).transform("sum")
        weights = timed_counts.max() / timed_counts.clip(lower=1)
        return replace(self, weights=compact_array(weights.where(is_timed, 1.0).to_numpy()))

    def apply_weights(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, which has one entry or row per request, times `weights`."""
        return values if is_broadcast(self.weights) else (values.T * self.weights).T

    def compute_mean(self, values: np.ndarray) -> float | None:
        """Return the weighted mean of the per-request `values` that are not NaN, or None if there are none."""
        return compute_nanmean(values, None if is_broadcast(self.weights) else self.weights)

    def isolate_load(self, load_name: str) -> Matrix:
        """Return the same requests, with those of every other load as untimed quality evidence."""
        load_mask = (self.keys["load"] == load_name).to_numpy()
        if load_mask.all():
            return self

        def clear_other_loads(outcomes: np.ndarray) -> np.ndarray:
            return outcomes if is_broadcast_nan(outcomes) else np.where(load_mask[:, None], outcomes, np.nan)

        return replace(
            self,
            weights=np.broadcast_to(1.0, len(self)),
            latency_ms=clear_other_loads(self.latency_ms),
            energy_j=clear_other_loads(self.energy_j),
            rows=self.rows.select_rows(load_mask[self.rows.request_index]),
        )

    def select_requests(self, request_mask: np.ndarray) -> Matrix:
        """Return the matrix of the requests for which the boolean array `request_mask` is true."""
        if request_mask.all():
            return self
        request_indices = np.flatnonzero(request_mask)
        return replace(
            self,
            keys=self.keys[request_mask],
            features=self.features[request_mask],
            groups=take_rows(self.groups, request_indices),
            tasks=take_rows(self.tasks, request_indices),
            time_quantiles=take_rows(self.time_quantiles, request_indices),
            weights=take_rows(self.weights, request_indices),
            latency_ms=take_rows(self.latency_ms, request_indices),
            energy_j=take_rows(self.energy_j, request_indices),
            score=take_rows(self.score, request_indices),
            similarity=take_rows(self.similarity, request_indices),
            output_tokens=take_rows(self.output_tokens, request_indices),
            compared_tokens=take_rows(self.compared_tokens, request_indices),
            disagreeing_tokens=take_rows(self.disagreeing_tokens, request_indices),
            failure_rate=take_rows(self.failure_rate, request_indices),
            defect_rates={defect: take_rows(rates, request_indices) for defect, rates in self.defect_rates.items()},
            repeat_similarity=take_rows(self.repeat_similarity, request_indices),
            chance_score=take_rows(self.chance_score, request_indices),
            is_at_chance=take_rows(self.is_at_chance, request_indices),
            rows=self.rows.select_requests(request_mask),
        )


def gather_chosen(values: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """Return each request's entry of the requests x modes array `values`, at its mode index in `choices`."""
    return gather_cells(values, np.arange(len(choices)), choices)


def gather_cells(values: np.ndarray, rows: np.ndarray, mode_indices: np.ndarray) -> np.ndarray:
    """Return `values[rows, mode_indices]`. One flat index is about twice as fast as two."""
    if is_broadcast(values):
        return np.full(len(rows), values.flat[0])
    if not values.flags.c_contiguous or mode_indices.min(initial=0) < 0:
        return values[rows, mode_indices]
    return values.take(rows * values.shape[1] + mode_indices)


def compute_nanmean(values: np.ndarray, weights: np.ndarray | None = None) -> float | None:
    """Return the mean of the `values` that are not NaN, weighted by `weights`, or None if there are none."""
    is_missing = np.isnan(values)
    if is_missing.all():
        return None
    if weights is not None:
        return float(np.average(values[~is_missing], weights=weights[~is_missing]))
    return float(np.nanmean(values) if is_missing.any() else values.mean())


def compute_mean_by_index(indices: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Return the mean of the non-NaN `values` at each of `size` indices, or NaN for an index that has none."""
    measured_mask = ~np.isnan(values)
    if not measured_mask.all():
        indices = indices[measured_mask]
        values = values[measured_mask]
    counts = np.bincount(indices, minlength=size).astype(float)
    counts[counts == 0] = np.nan
    return np.divide(np.bincount(indices, values, size), counts, out=counts)
