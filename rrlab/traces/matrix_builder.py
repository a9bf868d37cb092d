"""Pair the rows of a trace table by request and load, and build a `Matrix` from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from rrlab.config.mode_expansion import MAX_MODES
from rrlab.errors import InputError, format_names
from rrlab.features.names import FEATURES, TASK
from rrlab.stats.batch_means import compute_time_quantiles
from rrlab.traces.chance import find_scores_at_chance
from rrlab.traces.constant_arrays import compact_array, is_broadcast_nan
from rrlab.traces.conversion import convert_to_numbers, convert_to_text
from rrlab.traces.grouping import assign_groups
from rrlab.traces.matrix import Matrix, MeasurementRows, compute_mean_by_index, compute_nanmean
from rrlab.traces.mode_columns import get_engine_ids, get_kv_pools, get_mode_labels, get_peak_memory_mb
from rrlab.traces.schema import COLUMNS, CUT_OFF, find_failed_rows, get_load_names
from rrlab.traces.source import TableSource

MAX_TASKS = 1000


@dataclass(frozen=True)
class _RowPairing:
    """Assign the table's rows to matrix cells. The arrays from `mode_index` on have one entry per row."""

    modes: tuple[str, ...]
    baseline_index: int
    keys: pd.DataFrame  # per request
    groups: np.ndarray  # per request
    repeated_prompt_count: int
    mode_index: np.ndarray
    key_code: np.ndarray  # equal for the rows of one request_id and load, whether paired or not
    request_index: np.ndarray  # in range, but meaningless, for an unpaired row
    paired_mask: np.ndarray
    baseline_mask: np.ndarray  # the baseline's paired rows
    timed_request_mask: np.ndarray  # false for the rows of a request that is quality evidence only
    failed_mask: np.ndarray
    elapsed_ms: np.ndarray  # latency_ms, with 0 for a failure that has none

    @property
    def request_count(self) -> int:
        return len(self.keys)

    def compute_cell_means(self, values: np.ndarray) -> np.ndarray:
        """Average the per-row `values` into a requests x modes array."""
        shape = (self.request_count, len(self.modes))
        if is_broadcast_nan(values):
            return np.broadcast_to(np.nan, shape)
        cell_indices = self.request_index * np.int64(len(self.modes)) + self.mode_index
        if not self.paired_mask.all():
            values = np.where(self.paired_mask, values, np.nan)
        return compact_array(compute_mean_by_index(cell_indices, values, shape[0] * shape[1]).reshape(shape))

    def find_modes_with(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the modes that have a row in which `values` is not NaN."""
        return np.bincount(self.mode_index[~np.isnan(values)], minlength=len(self.modes)) > 0

    def compute_success_means(self, values: np.ndarray) -> np.ndarray:
        """Average the per-row `values` of the successful rows into a requests x modes array."""
        return self.compute_cell_means(np.where(self.failed_mask, np.nan, values) if self.failed_mask.any() else values)

    def compute_request_means(self, values: np.ndarray, row_mask: np.ndarray) -> np.ndarray:
        """Return, for every request, the mean of `values` over its rows in `row_mask`."""
        return compute_mean_by_index(self.request_index[row_mask], values[row_mask], self.request_count)

    def broadcast_request_means(self, values: np.ndarray, row_mask: np.ndarray) -> np.ndarray:
        """Return, for every row, the mean of `values` over its request's rows in `row_mask`."""
        return self.compute_request_means(values, row_mask)[self.request_index]


def build_matrix(table: pd.DataFrame, baseline: str | None, extra_features: Sequence[str] = ()) -> Matrix:
    """Pair the rows of `table` with the baseline's. "Pairing" in docs/traces.md gives the rules.

    Args:
        table: A table that `read_traces` or `validate_traces` returned.
        baseline: The mode that the others are compared with.
        extra_features: The columns to use as features, in addition to the standard features that `table` has.

    Raises:
        InputError: If `baseline` is None, unknown or has no latency, if there are too many modes or tasks, or if
            one of `extra_features` is an outcome.
    """
    source: TableSource = table.attrs["source"]
    _check_cardinality(table, source)
    pairing = _pair_rows(table, baseline, source)
    features = _build_features(table, extra_features, pairing, source)
    tasks, task_names = _encode_tasks(features)
    latency_ms = _compute_latency_ms(pairing)
    similarity = _get_numbers(table, "similarity")
    repeat_mask = _get_numbers(table, "repeat") > 0
    compared_tokens = _get_numbers(table, "compared_tokens")
    disagreeing_tokens = _get_numbers(table, "disagreeing_tokens")
    similarity_ignored = _has_other_reference((similarity < 1) | (disagreeing_tokens > 0), repeat_mask, pairing)
    if similarity_ignored:
        similarity = compared_tokens = disagreeing_tokens = np.broadcast_to(np.nan, len(table))
    baseline_repeat_mask = pairing.baseline_mask & repeat_mask & ~pairing.failed_mask
    score = _compute_score_means(table, pairing)
    chance_score = pairing.compute_request_means(_get_numbers(table, "chance_score"), pairing.paired_mask)
    chance_score = np.nan_to_num(chance_score)
    return Matrix(
        source=source.name,
        modes=pairing.modes,
        baseline=pairing.baseline_index,
        keys=pairing.keys,
        features=features,
        groups=pairing.groups,
        tasks=tasks,
        task_names=task_names,
        time_quantiles=_compute_time_quantiles(table, tasks, pairing),
        weights=np.broadcast_to(1.0, pairing.request_count),
        latency_ms=pairing.compute_cell_means(latency_ms),
        energy_j=pairing.compute_cell_means(_add_retry_cost(_get_numbers(table, "energy_j"), pairing)),
        score=score,
        similarity=_compute_quality_means(similarity, pairing),
        output_tokens=pairing.compute_success_means(_get_numbers(table, "output_tokens")),
        compared_tokens=pairing.compute_success_means(compared_tokens),
        disagreeing_tokens=pairing.compute_success_means(disagreeing_tokens),
        failure_rate=pairing.compute_cell_means(pairing.failed_mask.astype(float)),
        defect_rates=_compute_defect_rates(table, repeat_mask, pairing),
        repeat_similarity=pairing.compute_request_means(similarity, baseline_repeat_mask),
        chance_score=chance_score,
        is_at_chance=find_scores_at_chance(score[:, pairing.baseline_index] - chance_score, tasks, pairing.groups),
        distributions=get_mode_labels(table, "distribution", pairing.mode_index),
        repeated_prompt_count=pairing.repeated_prompt_count,
        rows=_build_measurement_rows(table, latency_ms, pairing),
        unpaired_rows=int((~pairing.paired_mask).sum()),
        self_similarity=compute_nanmean(similarity[baseline_repeat_mask]),
        similarity_ignored=similarity_ignored,
        features_us=compute_nanmean(_get_numbers(table, "features_us")[pairing.baseline_mask]),
        memory_mb=get_peak_memory_mb(table),
        kv_pools=get_kv_pools(table),
        engine_ids=get_engine_ids(table, pairing.mode_index),
    )


def _check_cardinality(table: pd.DataFrame, source: TableSource) -> None:
    for name, max_count in (("mode", MAX_MODES), (TASK, MAX_TASKS)):
        count = table[name].nunique() if name in table else 0
        if count > max_count:
            raise InputError(f"{source.name}: `{name}` has {count:,} different values, and the limit is {max_count:,}")


def _pair_rows(table: pd.DataFrame, baseline: str | None, source: TableSource) -> _RowPairing:
    # Sorted codes make every result independent of the order of the rows.
    mode_index, mode_names = pd.factorize(table["mode"], sort=True)
    id_codes, request_ids = pd.factorize(table["request_id"], sort=True)
    load_codes, load_names = pd.factorize(get_load_names(table), sort=True)
    mode_index = mode_index.astype(np.int16)
    key_code = id_codes * len(load_names) + load_codes
    modes = tuple(mode_names)
    baseline_index = _find_baseline_index(modes, baseline, source)
    baseline_mode_mask = mode_index == baseline_index

    failed_mask = find_failed_rows(table)
    latency_ms = _get_numbers(table, "latency_ms")
    elapsed_ms = np.where(failed_mask, np.nan_to_num(latency_ms), latency_ms) if failed_mask.any() else latency_ms
    timed_mask = elapsed_ms > 0
    if not timed_mask[baseline_mode_mask].any():
        raise InputError(f"{source.name}: the baseline {baseline!r} has no measured latency")
    # A baseline that failed without a latency still pairs with the timed rows of the other modes.
    is_timed_failure = failed_mask & np.isin(key_code, key_code[timed_mask]) if failed_mask.any() else failed_mask
    timed_key_codes = np.unique(key_code[baseline_mode_mask & (timed_mask | is_timed_failure)])
    evidence_key_codes = key_code[baseline_mode_mask & _find_quality_only_rows(table, key_code)]

    request_key_codes = np.union1d(timed_key_codes, evidence_key_codes)
    request_id_codes, request_load_codes = np.divmod(request_key_codes, len(load_names))
    request_index = np.searchsorted(request_key_codes, key_code).clip(max=len(request_key_codes) - 1)
    paired_mask = request_key_codes[request_index] == key_code
    grouping = assign_groups(table, id_codes)
    return _RowPairing(
        modes=modes,
        baseline_index=baseline_index,
        keys=pd.DataFrame({"request_id": request_ids[request_id_codes], "load": load_names[request_load_codes]}),
        groups=grouping.groups[request_id_codes],
        repeated_prompt_count=grouping.repeated_prompt_count,
        mode_index=mode_index,
        key_code=key_code,
        request_index=request_index.astype(np.int32),
        paired_mask=paired_mask,
        baseline_mask=paired_mask & baseline_mode_mask,
        timed_request_mask=np.isin(key_code, timed_key_codes),
        failed_mask=failed_mask,
        elapsed_ms=elapsed_ms,
    )


def _find_quality_only_rows(table: pd.DataFrame, key_code: np.ndarray) -> np.ndarray:
    """Return a mask of the rows without a latency that have a score, or an output that others are compared with."""
    is_untimed = np.isnan(_get_numbers(table, "latency_ms"))
    if not is_untimed.any():
        return is_untimed
    has_score = _get_numbers(table, "score") >= 0
    has_comparison = np.isin(key_code, key_code[_get_numbers(table, "similarity") >= 0])
    has_output = has_comparison | ("compared_tokens" in table)
    return is_untimed & (has_score | has_output)


def _find_baseline_index(modes: tuple[str, ...], baseline: str | None, source: TableSource) -> int:
    if baseline in modes:
        return modes.index(baseline)
    problem = "no baseline given; name one with --baseline" if baseline is None else f"no mode {baseline!r}"
    raise InputError(f"{source.name}: {problem}. The modes are {format_names(modes)}")


def _build_features(
    table: pd.DataFrame, extra_features: Sequence[str], pairing: _RowPairing, source: TableSource
) -> pd.DataFrame:
    features = pd.DataFrame(index=range(pairing.request_count))
    for name in dict.fromkeys((*FEATURES, *extra_features)):
        if name not in table or table[name].isna().all():
            continue
        values = table[name] if name in FEATURES else _convert_extra_feature(table[name], pairing, source)
        dtype = "float64" if values.dtype == float else "category"
        features[name] = _select_request_values(values, pairing).astype(dtype)
    return features


def _convert_extra_feature(values: pd.Series, pairing: _RowPairing, source: TableSource) -> pd.Series:
    """Return a user's column as numbers if every cell is one, else as labels, after checking that it is no outcome."""
    if values.name in COLUMNS:
        raise InputError(
            f"{source.name}: {values.name!r} is an outcome or a key, not a property of the request before "
            f"generation, so it cannot be a feature. The standard features are {format_names(FEATURES)}"
        )
    try:
        converted = convert_to_numbers(values, source)
    except InputError:
        converted = convert_to_text(values)
    else:
        source.raise_if_invalid(np.isinf(converted), values, "not a finite number")
    first_values = converted.groupby(pairing.key_code).transform("first")
    source.raise_if_invalid(
        converted.notna() & converted.ne(first_values),
        values,
        "which differs from another row of this request, so it is an outcome and cannot be a feature",
    )
    return converted


def _select_request_values(values: pd.Series, pairing: _RowPairing) -> pd.Series:
    """Return one of `values` per request: the baseline's first, or another mode's if the baseline's are blank."""
    no_row = len(values)
    row_by_request = np.full(pairing.request_count, no_row)
    present_mask = values.notna().to_numpy()
    for row_mask in (pairing.baseline_mask, pairing.paired_mask):
        is_missing = row_by_request == no_row
        if is_missing.any():
            row_indices = np.flatnonzero(row_mask & present_mask)
            row_indices = row_indices[is_missing[pairing.request_index[row_indices]]]
            np.minimum.at(row_by_request, pairing.request_index[row_indices], row_indices)
    return values.iloc[row_by_request.clip(max=no_row - 1)].reset_index(drop=True).where(row_by_request < no_row)


def _encode_tasks(features: pd.DataFrame) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return `Matrix.tasks` and `Matrix.task_names`."""
    if TASK not in features:
        return np.zeros(len(features), int), ("",)
    task_column = features[TASK].cat
    return task_column.codes.to_numpy(int) + 1, ("", *task_column.categories)


def _compute_time_quantiles(table: pd.DataFrame, tasks: np.ndarray, pairing: _RowPairing) -> np.ndarray:
    """Return `Matrix.time_quantiles`, from the baseline's first repeat."""
    if "arrival_s" not in table:
        return np.broadcast_to(np.nan, pairing.request_count)
    row_mask = pairing.baseline_mask & pairing.timed_request_mask & ~(_get_numbers(table, "repeat") > 0)
    arrival_s = pairing.compute_request_means(_get_numbers(table, "arrival_s"), row_mask)
    time_quantiles = np.full(pairing.request_count, np.nan)
    for indices in pairing.keys.groupby("load").indices.values():
        time_quantiles[indices] = compute_time_quantiles(arrival_s[indices], tasks[indices])
    return time_quantiles


def _compute_latency_ms(pairing: _RowPairing) -> np.ndarray:
    """Return each row's latency including any retry, or NaN if its request is quality evidence only."""
    return np.where(pairing.timed_request_mask, _add_retry_cost(pairing.elapsed_ms, pairing), np.nan)


def _compute_ttft_ms(table: pd.DataFrame, pairing: _RowPairing) -> np.ndarray:
    """Return each row's time to first token. A failed request gets its first token from the retry."""
    ttft_ms = _get_numbers(table, "ttft_ms")
    if not pairing.failed_mask.any():
        return ttft_ms
    return np.where(pairing.failed_mask, pairing.elapsed_ms + _estimate_retry_costs(ttft_ms, pairing), ttft_ms)


def _add_retry_cost(costs: np.ndarray, pairing: _RowPairing) -> np.ndarray:
    """Add the cost of a successful retry on the baseline to each failed row."""
    if not pairing.failed_mask.any():
        return costs
    return costs + np.where(pairing.failed_mask, _estimate_retry_costs(costs, pairing), 0)


def _estimate_retry_costs(costs: np.ndarray, pairing: _RowPairing) -> np.ndarray:
    """Return, for every row, the cost of a successful run of its request on the baseline.

    Where the baseline has no such run, this is the largest cost among the modes that answered, each scaled up by the
    baseline's usual ratio to that mode. Where none answered, it is the mean over the other requests.
    """
    answer_costs = pairing.compute_success_means(costs)
    baseline_costs = answer_costs[:, [pairing.baseline_index]]
    is_paired = ~np.isnan(answer_costs + baseline_costs)
    mode_totals = np.where(is_paired, answer_costs, 0).sum(axis=0)
    baseline_totals = np.where(is_paired, baseline_costs, 0).sum(axis=0)
    ratios = np.fmax(baseline_totals / np.where(mode_totals > 0, mode_totals, np.nan), 1)
    estimates = np.fmax.reduce(answer_costs * ratios, axis=1)
    retry_costs = np.where(np.isnan(baseline_costs[:, 0]), estimates, baseline_costs[:, 0])
    mean_cost = compute_nanmean(retry_costs)
    if mean_cost is None:  # no mode answered any request
        return pairing.broadcast_request_means(costs, pairing.baseline_mask)
    return np.nan_to_num(retry_costs, nan=mean_cost)[pairing.request_index]


def _compute_score_means(table: pd.DataFrame, pairing: _RowPairing) -> np.ndarray:
    """Average the scores by cell. A mode that was compared by tokens and never scored gets no 0 for a failure."""
    scores = _get_numbers(table, "score")
    is_only_compared = pairing.find_modes_with(_get_numbers(table, "compared_tokens")) & ~pairing.find_modes_with(
        scores
    )
    return compact_array(np.where(is_only_compared, np.nan, _compute_quality_means(scores, pairing)))


def _compute_quality_means(quality: np.ndarray, pairing: _RowPairing) -> np.ndarray:
    """Average a score or similarity by cell.

    A failed row counts as 0 if it or a successful row of its request has a value. A failed row of the baseline is left
    out, since it would make every other mode look better.
    """
    if not pairing.failed_mask.any():
        return pairing.compute_cell_means(quality)
    successful_quality = pairing.broadcast_request_means(quality, pairing.paired_mask & ~pairing.failed_mask)
    measured_mask = ~np.isnan(successful_quality) | ~np.isnan(quality)
    quality = np.where(pairing.failed_mask & measured_mask, 0, quality)
    return pairing.compute_cell_means(np.where(pairing.failed_mask & pairing.baseline_mask, np.nan, quality))


def _compute_defect_rates(table: pd.DataFrame, repeat_mask: np.ndarray, pairing: _RowPairing) -> dict[str, np.ndarray]:
    defect_rates = {}
    if "output_defect" in table:
        defects = table["output_defect"]
        # Where some outputs of a request were compared by tokens, a blank on any other row means uninspected.
        is_compared = ~np.isnan(_get_numbers(table, "compared_tokens"))
        is_inspected = is_compared | defects.notna().to_numpy() | (pairing.baseline_mask & ~repeat_mask)
        is_inspected |= ~np.isin(pairing.key_code, pairing.key_code[is_compared])
        for defect in sorted(defects.dropna().unique()):
            defect_rates[defect] = pairing.compute_success_means(np.where(is_inspected, defects == defect, np.nan))
    if "finish_reason" in table:
        finish_reasons = table["finish_reason"]
        is_cut_off = finish_reasons == "length"
        if is_cut_off.any():
            defect_rates[CUT_OFF] = pairing.compute_success_means(np.where(finish_reasons.notna(), is_cut_off, np.nan))
    return defect_rates


def _has_other_reference(differs_mask: np.ndarray, repeat_mask: np.ndarray, pairing: _RowPairing) -> bool:
    """Return whether the outputs were compared with a mode other than the baseline.

    No successful first run of the reference mode is in `differs_mask`, the rows whose output differs from it.
    """
    dissimilar_row_mask = ~pairing.failed_mask & ~repeat_mask & differs_mask
    dissimilar_mode_mask = np.bincount(pairing.mode_index[dissimilar_row_mask], minlength=len(pairing.modes)) > 0
    return bool(dissimilar_mode_mask[pairing.baseline_index] and not dissimilar_mode_mask.all())


def _build_measurement_rows(table: pd.DataFrame, latency_ms: np.ndarray, pairing: _RowPairing) -> MeasurementRows:
    ttft_ms = _compute_ttft_ms(table, pairing)
    tpot_ms = ttft_ms
    if not is_broadcast_nan(ttft_ms):
        output_tokens = _get_numbers(table, "output_tokens")
        decoded_tokens = np.where((output_tokens > 1) & ~pairing.failed_mask, output_tokens - 1, np.nan)
        tpot_ms = (latency_ms - ttft_ms) / decoded_tokens
    failed = compact_array(pairing.failed_mask)
    rows = MeasurementRows(pairing.request_index, pairing.mode_index, latency_ms, ttft_ms, tpot_ms, failed)
    return rows.select_rows(pairing.paired_mask & ~np.isnan(latency_ms))


def _get_numbers(table: pd.DataFrame, name: str) -> np.ndarray:
    """Return the column `name` as floats, or a read-only array of NaN if `table` lacks it."""
    return table[name].to_numpy(float) if name in table else np.broadcast_to(np.nan, len(table))
