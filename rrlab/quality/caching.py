"""Cache the tests of a policy, which calibration and scoring request several times with equal arrays."""

import hashlib
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, cast

import numpy as np


def cache_by_content[Method: Callable[..., Any]](method: Method) -> Method:
    """Cache `method` on its immutable instance, keyed by the content of array arguments. Do not mutate a result."""
    attribute_name = f"_{method.__name__}_cache"

    @wraps(method)
    def call_cached(instance: object, *args: Any, **kwargs: Any) -> Any:
        cache = vars(instance).setdefault(attribute_name, {})
        key = (tuple(kwargs), *map(_compute_key, (*args, *kwargs.values())))
        if key not in cache:
            cache[key] = method(instance, *args, **kwargs)
        return cache[key]

    return cast(Method, call_cached)


def _compute_key(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(np.ascontiguousarray(value).data).digest()
    return value
