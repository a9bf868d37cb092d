"""Read the columns of a trace table that describe a mode rather than a request."""

import numpy as np
import pandas as pd

from rrlab.traces.kv_pool import KvPool


def get_mode_labels(table: pd.DataFrame, column: str, mode_index: np.ndarray) -> tuple[str, ...]:
    """Return each mode's value of `column`, or "" if its rows have none or several. `mode_index` is per row."""
    if column not in table:
        return ("",) * (mode_index.max() + 1)
    labels_by_mode = table[column].groupby(mode_index)
    return tuple(labels_by_mode.first().where(labels_by_mode.nunique() == 1).fillna(""))


def get_engine_ids(table: pd.DataFrame, mode_index: np.ndarray) -> np.ndarray:
    """Return, for each mode, the index of the first mode with its `shared_engine`, or its own if it has none."""
    labels = get_mode_labels(table, "shared_engine", mode_index)
    return np.array([labels.index(label) if label else index for index, label in enumerate(labels)])


def get_peak_memory_mb(table: pd.DataFrame) -> dict[str, float]:
    """Return the highest `memory_mb` of each mode that has one."""
    return _find_mode_maxima(table, "memory_mb")


def get_kv_pools(table: pd.DataFrame) -> dict[str, KvPool]:
    """Return the KV pool of each mode that records one. Without `context_tokens`, its longest request is used."""
    sizes_mb = _find_mode_maxima(table, "kv_pool_mb")
    capacities = _find_mode_maxima(table, "kv_pool_tokens")
    if not sizes_mb and not capacities:
        return {}
    context_lengths = _find_longest_requests(table) | _find_mode_maxima(table, "context_tokens")
    pools = {}
    for mode in sorted(sizes_mb | capacities):
        tokens = int(capacities.get(mode, 0))
        context_tokens = int(context_lengths.get(mode, 0))
        pools[mode] = KvPool(sizes_mb.get(mode) or None, tokens or None, context_tokens or None)
    return pools


def _find_longest_requests(table: pd.DataFrame) -> dict[str, float]:
    lengths = table.reindex(columns=["prompt_tokens", "max_tokens", "output_tokens"])
    output_lengths = lengths[["max_tokens", "output_tokens"]].max(axis=1).fillna(0)
    requests = pd.DataFrame({"mode": table["mode"], "tokens": lengths["prompt_tokens"] + output_lengths})
    return _find_mode_maxima(requests, "tokens")


def _find_mode_maxima(table: pd.DataFrame, column: str) -> dict[str, float]:
    if column not in table:
        return {}
    maxima = table.groupby("mode")[column].max().dropna()
    return {str(mode): float(value) for mode, value in maxima.items()}
