"""Check a trace table for conditions that limit what its figures show. Each check yields zero or more messages."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from rrlab.errors import format_names
from rrlab.features.drift import detect_drift, format_drift_change, validate_sketch
from rrlab.routers.base import Router
from rrlab.routers.feature_batch import FeatureBatch
from rrlab.routers.rule_table import RuleTable
from rrlab.stats.intervals import compute_ratio_interval
from rrlab.traces.matrix import Matrix
from rrlab.traces.schema import COLUMNS, is_simulated

# A mode stops early if its outputs are significantly shorter than the baseline's, and under this share of their length.
EARLY_STOP_LENGTH_RATIO = 0.9
EARLY_STOP_ALPHA = 0.05
# Its shorter outputs explain its speed if its time per token is at least this share of the baseline's.
EARLY_STOP_TOKEN_TIME_RATIO = 0.9


def check_router_provenance(router: Router, router_name: str, overlaps_training_data: bool) -> Iterator[str]:
    """Report that `router` was edited after its quality test, or is scored on the traces that it was fitted on."""
    metadata = router.metadata
    if metadata.is_edited:
        yield f"{router_name}: {metadata.describe_edit()}"
    if overlaps_training_data:
        message = f"{router_name} was fitted on these very traces, so these figures are optimistic."
        if metadata.is_edited:
            message += " Certifying a mix of modes after an edit takes new traces."
        yield message


def describe_missing_features(table: pd.DataFrame) -> str:
    """Return the warning for traces without a standard feature, naming the columns that could serve as one."""
    message = "The traces have no feature such as task or prompt_tokens, so there is nothing to route on."
    custom_columns = [name for name in table if name not in COLUMNS]
    if custom_columns:
        names = format_names(custom_columns)
        message += f" Map one of {names} with --column prompt_tokens=HEADER, or name it with --feature."
    return message


def check_split_modes(modes: Sequence[str]) -> Iterator[str]:
    """Report the modes whose outputs contradict their `distribution` label."""
    for mode in modes:
        yield f"{mode} differs significantly from the other modes with its `distribution` label, so it is tested alone."


def check_stale_requests(request_count: int) -> Iterator[str]:
    """Report the requests that the traces hold but the experiment's workload does not."""
    if request_count:
        yield f"{request_count:,} requests in the traces have left the workload, and are not used."


def check_router_features(routers: Sequence[Router], features: pd.DataFrame) -> Iterator[str]:
    """Report the features and labels that `routers` test but `features` lacks."""
    required_names = dict.fromkeys(name for router in routers for name in router.features)
    missing_names = [name for name in required_names if name not in features]
    if missing_names:
        yield f"The traces have no {', '.join(missing_names)}, so no condition on that matches."
    for router in routers:
        # In a hand-written table, a label that matches no request is usually a typo.
        if isinstance(router, RuleTable) and router.metadata.quality is None:
            yield from _check_rule_labels(router, features)


def _check_rule_labels(table: RuleTable, features: pd.DataFrame) -> Iterator[str]:
    batch = FeatureBatch(features)
    for rule_number, rule in enumerate(table.rules, 1):
        for name, condition in rule.when.items():
            if not isinstance(condition, frozenset) or name not in features:
                continue
            if not batch.match_conditions({name: condition}).any():
                required_labels = format_names(sorted(condition))
                present_labels = format_names(sorted(features[name].dropna().astype("str").unique()))
                yield (
                    f"Rule {rule_number} never matches: it requires the {name} {required_labels}, and the traces "
                    f"have {present_labels}."
                )


def check_traffic_drift(router: Router, router_name: str, features: pd.DataFrame) -> Iterator[str]:
    """Report how `features` differ from the traffic that `router` was fitted on, if its file records that.

    Raises:
        InputError: The file's record of the traffic is malformed.
    """
    stored_sketch = router.metadata.traffic
    if stored_sketch is None:
        return
    changes = detect_drift(validate_sketch(stored_sketch, router_name), features)
    if changes:
        descriptions = "; ".join(format_drift_change(change) for change in changes)
        yield f"The traffic has drifted from what {router_name} was fitted on: {descriptions}."


def check_simulated_rows(table: pd.DataFrame) -> Iterator[str]:
    """Report the rows that come from the simulator."""
    row_count = is_simulated(table).sum()
    if row_count:
        yield f"{row_count:,} of the {len(table):,} rows are simulated, and so is every figure that rests on them."


def check_untimed_failures(table: pd.DataFrame, baseline: str) -> Iterator[str]:
    """Report the baseline's failures that have no latency."""
    if "status" not in table:
        return
    baseline_rows = table[table["mode"] == baseline]
    failed_mask = baseline_rows.status.fillna("ok").ne("ok")
    row_count = (failed_mask & ~(baseline_rows.latency_ms > 0)).sum()
    if row_count:
        yield (
            f"{row_count:,} of the baseline's {len(baseline_rows):,} rows are failures without a time. Each is "
            "charged only the time of a retry."
        )


def check_early_stopping(matrix: Matrix) -> Iterator[str]:
    """Report the modes that are faster than the baseline only because their outputs are shorter."""
    tokens = matrix.output_tokens
    latency_ms = matrix.latency_ms
    for mode_index, mode in enumerate(matrix.modes):
        paired_mask = (tokens[:, matrix.baseline] > 0) & (tokens[:, mode_index] > 0) & (latency_ms[:, mode_index] > 0)
        if not paired_mask.any():
            continue
        mode_tokens = tokens[paired_mask, mode_index]
        baseline_tokens = tokens[paired_mask, matrix.baseline]
        length_ratio = mode_tokens.sum() / baseline_tokens.sum()
        time_ratio = latency_ms[paired_mask, mode_index].sum() / latency_ms[paired_mask, matrix.baseline].sum()
        interval = compute_ratio_interval(mode_tokens, baseline_tokens, matrix.groups[paired_mask], EARLY_STOP_ALPHA)
        stops_early = length_ratio < EARLY_STOP_LENGTH_RATIO and (interval is None or interval[1] < 1)
        if stops_early and EARLY_STOP_TOKEN_TIME_RATIO * length_ratio <= time_ratio < 1:
            yield (
                f"{mode} looks fast only because it stops early: it takes {time_ratio:.0%} of the baseline's time for "
                f"{length_ratio:.0%} of its tokens."
            )


def check_unpaired_rows(matrix: Matrix) -> Iterator[str]:
    """Report the rows that were dropped because the baseline has no row to pair them with."""
    if not matrix.unpaired_rows:
        return
    message = (
        f"{matrix.unpaired_rows:,} rows have no timed baseline row for the same request and load, and are left out."
    )
    unpaired_modes = _list_unmeasured_modes(matrix, matrix.latency_ms)
    if unpaired_modes:
        message += f" That is every row of {', '.join(unpaired_modes)}: measure the baseline under their load."
    yield message


def check_failed_rows(matrix: Matrix) -> Iterator[str]:
    """Report the failed rows and how they are scored."""
    rows = matrix.rows
    row_count = int(rows.failed.sum())
    if row_count:
        modes = ", ".join(matrix.modes[mode_index] for mode_index in np.unique(rows.mode_index[rows.failed]))
        yield f"{row_count:,} rows are failures, of {modes}. Each counts against its mode, and costs a retry too."


def check_similarity_reference(matrix: Matrix) -> Iterator[str]:
    """Report a similarity column that does not refer to this baseline."""
    if matrix.similarity_ignored:
        yield "The similarity column was measured against another mode than this baseline, so it is ignored."


def check_energy_coverage(matrix: Matrix) -> Iterator[str]:
    """Report the modes that an energy objective cannot choose."""
    modes = _list_unmeasured_modes(matrix, matrix.energy_j)
    if modes:
        yield f"The objective counts energy, so the modes without any are not chosen: {', '.join(modes)}."


def _list_unmeasured_modes(matrix: Matrix, values: np.ndarray) -> list[str]:
    return [matrix.modes[mode_index] for mode_index in np.flatnonzero(np.isnan(values).all(axis=0))]
