"""Hash the measurements of a trace table, so that a router's training traces can be recognised."""

import numpy as np
import pandas as pd

_SLICE_ROW_COUNT = 2**18  # hashing converts text to Python objects, which are several times larger


def compute_fingerprints(table: pd.DataFrame) -> np.ndarray:
    """Return the sorted 52-bit hashes of the rows of `table`, which depend on neither file format nor row order."""
    measurements = table[["request_id", "mode", "latency_ms"]]
    fingerprints = np.empty(len(table), np.uint64)
    for start in range(0, len(table), _SLICE_ROW_COUNT):
        rows = slice(start, start + _SLICE_ROW_COUNT)
        rounded_measurements = measurements.iloc[rows].round({"latency_ms": 3})
        fingerprints[rows] = pd.util.hash_pandas_object(rounded_measurements, index=False).to_numpy() >> 12
    fingerprints.sort()
    return fingerprints
