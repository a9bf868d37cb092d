"""Record in a router file the requests whose outcomes its author saw, so that no quality test uses them."""

import base64
from typing import Any

import numpy as np
import pandas as pd

from rrlab.errors import InputError
from rrlab.routers.base import Router
from rrlab.routers.metadata import SEEN_REQUESTS_KEY, SEEN_TIMINGS_KEY
from rrlab.traces.matrix import Matrix

UNKNOWN_LENGTH = 0
MIN_COPIED_SHARE = 0.1  # of the timed requests in the smaller table; fewer equal timings may be a coincidence
TIMING_HASH_TYPE = np.dtype("<u4")
# The stored form: the base64 text of these records. The length tells apart requests that only share a `request_id`.
RECORD_TYPE = np.dtype([("id_hash", "<u4"), ("prompt_tokens", "<u2")])


def encode_seen_requests(matrix: Matrix, router: Router) -> dict[str, Any]:
    """Return the keys for `Router.about` that mark the requests of `matrix`, and those that `router` marks, as seen."""
    arrays = {
        SEEN_REQUESTS_KEY: _build_records(matrix),
        SEEN_TIMINGS_KEY: _hash_timings(matrix)[_mask_timed_requests(matrix)],
    }
    about = {}
    for key, array in arrays.items():
        merged_array = np.unique(np.concatenate([array, _decode_array(router, key, array.dtype)]))
        about[key] = base64.b64encode(merged_array.tobytes()).decode()
    return about


def mask_seen_requests(router: Router, matrix: Matrix) -> np.ndarray:
    """Return a mask of the requests of `matrix` that `router` marks as seen, or that share a group with one.

    A request is recognised by its `request_id`, in any mode, load or later measurement. It is another request only if
    both tables state its `prompt_tokens`, and those differ. A renamed request is recognised by its latencies.

    Raises:
        InputError: The router's `seen_requests` is damaged.
    """
    if SEEN_REQUESTS_KEY not in router.about:
        return np.zeros(len(matrix), bool)
    seen_records = _decode_array(router, SEEN_REQUESTS_KEY, RECORD_TYPE)
    records = _build_records(matrix)
    seen_ids = seen_records["id_hash"]
    is_seen = np.isin(records, seen_records)
    is_seen |= np.isin(records["id_hash"], seen_ids[seen_records["prompt_tokens"] == UNKNOWN_LENGTH])
    is_seen |= np.isin(records["id_hash"], seen_ids) & (records["prompt_tokens"] == UNKNOWN_LENGTH)
    is_seen |= _mask_renamed_requests(router, matrix, is_seen)
    return np.isin(matrix.groups, matrix.groups[is_seen])


def describe_seen_requests(router_name: str, seen_mask: np.ndarray) -> str:
    """Return the note for a router whose author saw the requests in `seen_mask`."""
    if seen_mask.all():
        return (
            f"{router_name} was trained or chosen on all of these requests, so these figures are "
            "optimistic. Certifying a mix of modes that includes a lossy one takes fresh requests."
        )
    return (
        f"{router_name} was trained or chosen on {seen_mask.sum():,} of these requests, so the test "
        f"of a mix of modes uses only the other {(~seen_mask).sum():,}. The other figures cover all of them."
    )


def _build_records(matrix: Matrix) -> np.ndarray:
    records = np.zeros(len(matrix), RECORD_TYPE)
    records["id_hash"] = pd.util.hash_array(matrix.keys["request_id"].to_numpy(object)) >> 32
    if "prompt_tokens" in matrix.features:
        token_counts = matrix.features["prompt_tokens"].fillna(UNKNOWN_LENGTH)
        records["prompt_tokens"] = token_counts.to_numpy(np.int64) % 2**16
    return records


def _mask_renamed_requests(router: Router, matrix: Matrix, known_mask: np.ndarray) -> np.ndarray:
    """Return a mask of the requests that may be seen ones under another id. `known_mask` marks those with their id."""
    seen_hashes = _decode_array(router, SEEN_TIMINGS_KEY, TIMING_HASH_TYPE)
    timed_mask = _mask_timed_requests(matrix)
    copied_mask = timed_mask & ~known_mask & np.isin(_hash_timings(matrix), seen_hashes)
    if copied_mask.sum() <= MIN_COPIED_SHARE * min(timed_mask.sum(), len(seen_hashes)):
        return np.zeros(len(matrix), bool)
    return copied_mask | ~timed_mask  # In a renamed copy, nothing shows that an untimed request is fresh.


def _mask_timed_requests(matrix: Matrix) -> np.ndarray:
    return ~np.isnan(matrix.latency_ms).all(axis=1)


def _hash_timings(matrix: Matrix) -> np.ndarray:
    """Return a hash of each request's latencies, which depends on neither its id nor the names of the modes."""
    latency_us = np.sort(np.nan_to_num(matrix.latency_ms * 1000).round().astype(np.int64), axis=1)
    hashes = pd.util.hash_pandas_object(pd.DataFrame(latency_us), index=False).to_numpy()
    return (hashes >> 32).astype(TIMING_HASH_TYPE)


def _decode_array(router: Router, key: str, dtype: np.dtype) -> np.ndarray:
    try:
        return np.frombuffer(base64.b64decode(router.about.get(key, ""), validate=True), dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"the router's `{key}` is damaged; download or train the router again") from error
