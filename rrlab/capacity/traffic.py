"""The simulator's input: arrival times and token counts."""

import math
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import pandas as pd

from rrlab.capacity.kernel import BLOCK_TOKENS
from rrlab.capacity.profile import Profile
from rrlab.errors import InputError
from rrlab.storage.readers import PathLike
from rrlab.traces.arrivals import Arrivals, read_arrivals
from rrlab.traces.column_mapping import MappingOption

LENGTH_COLUMNS = ("prompt_tokens", "output_tokens")
UNLIMITED_KV_TOKENS = 2**50


@dataclass(frozen=True)
class Traffic:
    """Requests in order of arrival. `prompt_tokens` and `output_tokens` are at least 1.

    `prefix_tokens` is 0 wherever the table recorded `cached_tokens`.
    """

    arrival_s: np.ndarray
    prompt_tokens: np.ndarray
    output_tokens: np.ndarray
    cached_tokens: np.ndarray
    prefix_tokens: np.ndarray

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> Traffic:
        """Read the columns that are named like the fields. Token counts are rounded up, and missing ones are 0."""
        counts = table.reindex(columns=[*LENGTH_COLUMNS, "cached_tokens", "prefix_tokens"]).astype(float)
        prompt_tokens, output_tokens, cached_tokens, prefix_tokens = np.ceil(counts.fillna(0).to_numpy()).astype(int).T
        return cls(
            arrival_s=table.arrival_s.to_numpy(float),
            prompt_tokens=np.maximum(prompt_tokens, 1),
            output_tokens=np.maximum(output_tokens, 1),
            cached_tokens=cached_tokens,
            prefix_tokens=np.where(counts.cached_tokens.isna(), prefix_tokens.clip(0, prompt_tokens), 0),
        )

    def __len__(self) -> int:
        return len(self.arrival_s)

    @property
    def total_tokens(self) -> np.ndarray:
        return self.prompt_tokens + self.output_tokens

    def select_requests(self, rows: np.ndarray | slice) -> Traffic:
        """Return the requests at `rows`, which is a mask, an array of indices or a slice."""
        return Traffic(*(getattr(self, field.name)[rows] for field in fields(self)))

    def select_prompt_range(self, above_tokens: float, max_tokens: float) -> Traffic:
        """Return the requests with `above_tokens` < prompt_tokens <= `max_tokens`."""
        return self.select_requests((self.prompt_tokens > above_tokens) & (self.prompt_tokens <= max_tokens))

    def scale_rate(self, factor: float) -> Traffic:
        """Return the same requests, arriving `factor` times as fast."""
        return replace(self, arrival_s=self.arrival_s / factor)

    def compute_cached_tokens(self, profile: Profile) -> np.ndarray:
        """Return each request's prefix hit in the mode of `profile`, which caches whole blocks or nothing."""
        if not profile.prefix_caching:
            return self.cached_tokens
        return self.cached_tokens + self.prefix_tokens // BLOCK_TOKENS * BLOCK_TOKENS

    def compute_fit_mask(self, profile: Profile) -> np.ndarray:
        """Return whether each request fits the KV cache of `profile`."""
        return self.total_tokens <= count_fitting_tokens(profile)


def count_fitting_tokens(profile: Profile) -> int:
    """Return the length of the longest request that fits the KV cache. A request's last token is never cached."""
    return count_kv_blocks(profile) * BLOCK_TOKENS + 1


def count_kv_blocks(profile: Profile) -> int:
    return (profile.kv_tokens or UNLIMITED_KV_TOKENS) // BLOCK_TOKENS


def read_demand(path: PathLike, speed: float = 1, columns: MappingOption = None) -> Arrivals:
    """Read arrivals with their lengths, `speed` times as fast. `columns` is as for `read_arrivals`.

    If a request has rows in several modes, only those of its first mode are kept.

    Raises:
        InputError: If `speed` is not a positive number, or the file is not a table of arrivals.
    """
    if not 0 < speed < math.inf:
        raise InputError(f"speed: must be a finite number greater than 0, got {speed}")
    arrivals = read_arrivals(Path(path), LENGTH_COLUMNS, columns)
    table = arrivals.table
    if "request_id" in table and "mode" in table:
        first_mode = table.groupby("request_id")["mode"].transform("first")
        table = table[first_mode.isna() | (table["mode"] == first_mode)]
    return replace(arrivals, table=table.assign(arrival_s=table.arrival_s / speed))
