"""The parts of a workload that must be timed before timing may stop: its tasks, its long requests and large groups."""

from dataclasses import dataclass

import pandas as pd

from rrlab.collect.load_timings import LoadTimings, select_length_unit

LENGTH_COLUMNS = ["prompt_length", "max_tokens"]
# Each factor gives strata: the lengths that exceed the median by it, and the groups of at least that size.
STRATUM_FACTORS = (4, 16, 64)
# A stratum needs a timed group if it has this share of the requests, or that share of a length's total.
MIN_REQUEST_SHARE = 0.01
MIN_LENGTH_SHARE = 0.05
# The share of the total latency that one timed group may stand for.
LATENCY_SHARE_PER_GROUP = 0.025
# A prefix cache starts cold. This is how much less of the timed prompts' length may be shared than of all prompts'.
MAX_PREFIX_SHARE_DEFICIT = 0.03
# A deficit up to this length a request is less than one block of a prefix cache.
MIN_PREFIX_DEFICIT_LENGTH = 16
# A deficit within this many standard errors is due to sampling.
PREFIX_SHARE_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Stratum:
    """A subset of the workload.

    Attributes:
        groups: The group of each of its requests, by request ID.
        request_share: Its share of the workload's requests.
        length_share: Its largest share of the workload's total prompt length or `max_tokens`.
    """

    groups: pd.Series
    request_share: float
    length_share: float

    def is_covered(self, timings: LoadTimings, sufficient_count: int) -> bool:
        """Return whether `timings` hold enough of these groups for their share of latency, or `sufficient_count`."""
        latency_ms = timings.latency_ms
        stratum_latency_ms = latency_ms[latency_ms.index.isin(self.groups.index)]
        if stratum_latency_ms.empty:
            return self.request_share < MIN_REQUEST_SHARE and self.length_share < MIN_LENGTH_SHARE
        latency_share = self.request_share * (stratum_latency_ms.mean() / latency_ms.mean()).max()
        required_count = min(latency_share // LATENCY_SHARE_PER_GROUP, sufficient_count, self.groups.nunique())
        return self.groups.loc[stratum_latency_ms.index].nunique() >= required_count


class StratifiedWorkload:
    """The requests that the full grid would time, and their strata, which may overlap.

    Args:
        requests: Their `request_id`, `task`, `group` and length columns, as in a trace table. Any value but the ID
            may be missing.
    """

    def __init__(self, requests: pd.DataFrame) -> None:
        unit = select_length_unit(requests)
        requests = requests.rename(columns={f"prompt_{unit}": "prompt_length", f"prefix_{unit}": "prefix_length"})
        requests = requests.set_index("request_id").reindex(columns=["task", "group", "prefix_length", *LENGTH_COLUMNS])
        requests["group"] = requests["group"].astype(object).fillna(requests.index.to_series().astype(object))
        self._requests = requests
        self._strata = _list_strata(requests)

    def is_covered(self, timings: LoadTimings, sufficient_count: int) -> bool:
        """Return whether `timings` represent the workload. `sufficient_count` groups suffice for any stratum."""
        if self._has_cold_cache(timings.latency_ms.index):
            return False
        return all(stratum.is_covered(timings, sufficient_count) for stratum in self._strata)

    def _has_cold_cache(self, timed_ids: pd.Index) -> bool:
        """Return whether clearly less of the timed prompts' length is a shared prefix than of the workload's."""
        requests = self._requests
        prefix_share = requests["prefix_length"].sum() / max(requests["prompt_length"].sum(), 1)
        deficits = prefix_share * requests["prompt_length"] - requests["prefix_length"]
        variance = (deficits.groupby(requests["group"]).sum() ** 2).sum() * len(timed_ids) / len(requests)
        timed_length = requests.loc[timed_ids, "prompt_length"].sum()
        max_deficit = max(
            MAX_PREFIX_SHARE_DEFICIT * timed_length,
            MIN_PREFIX_DEFICIT_LENGTH * len(timed_ids),
            PREFIX_SHARE_STANDARD_ERRORS * variance**0.5,
        )
        return deficits.loc[timed_ids].sum() > max_deficit


def _list_strata(requests: pd.DataFrame) -> list[Stratum]:
    subsets = [rows for _, rows in requests.groupby("task", dropna=False, observed=True)]
    group_sizes = requests.groupby("group")["group"].transform("size")
    for factor in STRATUM_FACTORS:
        subsets.append(requests[group_sizes >= factor])
        for column in LENGTH_COLUMNS:
            lengths = requests[column]
            subsets.append(requests[lengths > lengths.median() * factor])
    total_lengths = requests[LENGTH_COLUMNS].sum().clip(lower=1)
    return [
        Stratum(rows["group"], len(rows) / len(requests), (rows[LENGTH_COLUMNS].sum() / total_lengths).max())
        for rows in subsets
    ]
