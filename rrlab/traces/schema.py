"""Define the columns of the trace table. docs/traces.md describes each one."""

import math
import re
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import pandas as pd

from rrlab.traces.conversion import convert_to_text


@dataclass(frozen=True)
class NumericColumn:
    """Hold the inclusive bounds on a numeric column's values."""

    min_value: float = 0.0
    max_value: float = math.inf
    is_integer: bool = False


class OutputDefect(StrEnum):
    """The values of the `output_defect` column."""

    EMPTY = "empty"
    LOOPING = "looping"
    INVALID_JSON = "invalid_json"
    INVALID_TOOL_CALL = "invalid_tool_call"


CUT_OFF = "cut_off"  # the defect of an output whose `finish_reason` is "length"

_TEXT = None
_NON_NEGATIVE = NumericColumn()
_FRACTION = NumericColumn(max_value=1.0)
_TIMESTAMP = NumericColumn(min_value=-math.inf)

# Maps each column, in file order, to its bounds, or to None if it holds text.
COLUMNS: dict[str, NumericColumn | None] = {
    "request_id": _TEXT,
    "mode": _TEXT,
    "load": _TEXT,
    "repeat": NumericColumn(is_integer=True),
    "group": _TEXT,
    "task": _TEXT,
    "prompt_tokens": _NON_NEGATIVE,
    "max_tokens": _NON_NEGATIVE,
    "prefix_tokens": _NON_NEGATIVE,
    "concurrency": NumericColumn(min_value=1.0),
    "memory_pressure": _FRACTION,
    "prompt_chars": _NON_NEGATIVE,
    "prefix_chars": _NON_NEGATIVE,
    "latency_ms": _NON_NEGATIVE,
    "ttft_ms": _NON_NEGATIVE,
    "queue_ms": _NON_NEGATIVE,
    "reload_ms": _NON_NEGATIVE,
    "prefill_ms": _NON_NEGATIVE,
    "decode_ms": _NON_NEGATIVE,
    "output_tokens": _NON_NEGATIVE,
    "cached_tokens": _NON_NEGATIVE,
    "energy_j": _NON_NEGATIVE,
    "memory_mb": _NON_NEGATIVE,
    "kv_pool_mb": _NON_NEGATIVE,
    "kv_pool_tokens": _NON_NEGATIVE,
    "context_tokens": _NON_NEGATIVE,
    "shared_engine": _TEXT,
    "finish_reason": _TEXT,
    "score": _FRACTION,
    "chance_score": _FRACTION,
    "similarity": _FRACTION,
    "compared_tokens": _NON_NEGATIVE,
    "disagreeing_tokens": _NON_NEGATIVE,
    "output_defect": _TEXT,
    "distribution": _TEXT,
    "status": _TEXT,
    "arrival_s": _TIMESTAMP,
    "planned_s": _TIMESTAMP,
    "device": _TEXT,
    "path": _TEXT,
    "features_us": _NON_NEGATIVE,
}
REQUIRED_COLUMNS = ("request_id", "mode", "latency_ms")
ALLOWED_VALUES = {
    "status": ("ok", "error", "timeout", "cancelled", "rejected"),
    "path": ("warm", "cold", "overflow"),
    "output_defect": tuple(defect.value for defect in OutputDefect),
}
# Columns outside the schema that hold a request's prompt, in any letter case.
PROMPT_COLUMNS = ("prompt", "prompt_text", "prompt_hash", "messages", "question")
SIMULATED_DEVICE = "simulated"


def normalize_column_name(header: object) -> str:
    """Return the schema's name for a header such as "Latency (ms)". Any other header is only stripped."""
    stripped_header = str(header).strip()
    snake_case_name = re.sub(r"[\s()\[\]_-]+", "_", stripped_header.lower()).strip("_")
    return snake_case_name if snake_case_name in COLUMNS else stripped_header


def is_numeric_column(name: str) -> bool:
    """Return whether `name` is a numeric column of the schema."""
    return COLUMNS.get(name) is not None


def get_load_names(table: pd.DataFrame) -> pd.Series:
    """Return each row's planned load: its `load`, else its `concurrency`, else "1"."""
    load_names = table.get("load")
    if load_names is not None and load_names.notna().all():
        return load_names
    concurrency = table.get("concurrency", pd.Series(np.nan, table.index))
    codes, counts = pd.factorize(concurrency, use_na_sentinel=False)
    count_names = convert_to_text(pd.Series(counts)).fillna("1").array
    default_names = pd.Series(count_names.take(codes), table.index)
    return default_names if load_names is None else load_names.fillna(default_names)


def find_failed_rows(table: pd.DataFrame) -> np.ndarray:
    """Return the mask of the rows whose `status` is neither blank nor "ok". `status` must be in lower case."""
    if "status" not in table:
        return np.zeros(len(table), bool)
    return table["status"].fillna("ok").ne("ok").to_numpy()


def is_simulated(table: pd.DataFrame) -> pd.Series:
    """Return the mask of the rows that the simulator wrote."""
    return table.get("device", pd.Series("", table.index)).eq(SIMULATED_DEVICE)
