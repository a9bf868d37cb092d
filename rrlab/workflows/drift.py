"""`rrlab drift`: compare new traffic with the traffic that a router or a pool plan was fitted on."""

import logging
from pathlib import Path

import pandas as pd

from rrlab.errors import InputError, format_names
from rrlab.features import drift
from rrlab.features.names import TASK
from rrlab.routers.io import read_router
from rrlab.storage.readers import PathLike
from rrlab.traces.arrivals import read_arrivals
from rrlab.traces.column_mapping import MappingOption, parse_table_options
from rrlab.traces.io import read_traces
from rrlab.traces.renaming import rename_labels
from rrlab.traces.schema import get_load_names

logger = logging.getLogger(__name__)

# A finding of no drift gets a warning if a larger share of the requests could have moved undetected.
MAX_UNDETECTED_CHANGE = 0.2


def detect_drift(
    router_path: PathLike, traces_path: PathLike, columns: MappingOption = None, rename_tasks: MappingOption = None
) -> list[str]:
    """Describe each significant change in the traffic. An empty list means no drift.

    Args:
        router_path: A trained router, or the rule table of a pool plan.
        traces_path: A trace table for a router, or arrivals for a plan.
        columns: The table's own header and unit for a standard column, as in `{"arrival_s": "time:ms"}`.
        rename_tasks: Maps a task in the table to the name that the router has for it.

    Raises:
        InputError: The router has no record of its traffic, or the table has none of the recorded features.
    """
    metadata = read_router(router_path).metadata
    sketch = drift.validate_sketch(metadata.traffic, str(router_path))
    is_pool_plan = bool(sketch["rate"])
    options = parse_table_options(columns=columns, rename_tasks=rename_tasks)
    if is_pool_plan:
        table = read_arrivals(Path(traces_path), columns=options.columns).table
    else:
        table = read_traces(traces_path, options.columns)
    table = rename_labels(table, TASK, options.rename_tasks, str(traces_path))
    feature_names = list(sketch["shares"])
    if not any(name in table and table[name].notna().any() for name in feature_names):
        raise InputError(f"{traces_path}: has none of the columns {format_names(feature_names)}")
    requests = _select_distinct_requests(table)
    rate = drift.compute_arrival_rate(requests.arrival_s.dropna().to_numpy()) if "arrival_s" in table else None
    changes = drift.detect_drift(sketch, requests, rate)
    if not changes:
        _warn_if_sample_is_small(sketch, len(requests))
    return [drift.format_drift_change(change) for change in changes]


def _warn_if_sample_is_small(sketch: drift.TrafficSketch, request_count: int) -> None:
    min_change = drift.compute_min_detectable_change(sketch, request_count)
    if min_change <= MAX_UNDETECTED_CHANGE:
        return
    changes = "any drift" if min_change >= 1 else f"a change in under {min_change:.0%} of the traffic"
    logger.warning(
        f"{request_count:,} requests, against the router's {sketch['requests']:,}, are too few to detect {changes}"
    )


def _select_distinct_requests(table: pd.DataFrame) -> pd.DataFrame:
    """Keep one row for each request and load. A row without a `request_id` is a request of its own."""
    keys = table.reindex(columns=["request_id"]).assign(load=get_load_names(table))
    return table[keys.request_id.isna() | ~keys.duplicated()]
