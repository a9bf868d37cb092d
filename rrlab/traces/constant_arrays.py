"""Store an array whose entries are all equal, such as an outcome that was never measured, as a read-only view."""

import numpy as np


def is_broadcast(values: np.ndarray) -> bool:
    """Return whether `values` is a view of one number."""
    return values.size > 0 and not any(values.strides)


def is_broadcast_nan(values: np.ndarray) -> bool:
    """Return whether `values` is a view of one NaN."""
    return is_broadcast(values) and bool(np.isnan(values.flat[0]))


def compact_array(values: np.ndarray) -> np.ndarray:
    """Return `values`, as a view of one number if its entries are all equal or all NaN."""
    if not values.size or is_broadcast(values):
        return values
    first_value = values.flat[0]
    is_equal = np.isnan(values) if np.isnan(first_value) else values == first_value
    return np.broadcast_to(first_value, values.shape) if is_equal.all() else values


def take_rows(values: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    """Return `values[row_indices]`, which remains a view of one number if `values` is."""
    if is_broadcast(values):
        return np.broadcast_to(values.flat[0], (len(row_indices), *values.shape[1:]))
    return values.take(row_indices, axis=0)
