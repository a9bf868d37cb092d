"""What a collection still lacks and whether it can be resumed. Nothing here measures or writes a file."""

from pathlib import Path

import pandas as pd

from rrlab.collect import provenance
from rrlab.collect.evidence_pool import EvidencePool, RequestCounts, count_requests
from rrlab.collect.forced_comparisons import find_unforced_references
from rrlab.collect.greedy_pass import find_missing_greedy_answers
from rrlab.collect.journal import Journal, read_journal
from rrlab.collect.journal_file import has_journal
from rrlab.collect.outputs import (
    check_table_unedited,
)
from rrlab.collect.plan import CollectionPlan, plan_collection
from rrlab.collect.retries import find_answers_to_retry, find_steps_to_retry
from rrlab.collect.schedule import iterate_steps
from rrlab.collect.scoring import list_row_keys
from rrlab.config.experiment import Experiment
from rrlab.errors import InputError
from rrlab.traces.io import get_table_format, read_traces
from rrlab.traces.metadata import read_metadata


def count_remaining_evidence(plan: CollectionPlan, traces: Path, mode: str) -> RequestCounts:
    """Count the requests that `collect_evidence` can add for `mode`: none, unless `traces` is as it was collected."""
    journal = read_journal(traces)
    if mode not in plan.experiment.modes or not journal.is_unedited_table(traces):
        return RequestCounts(0, 0)
    return count_requests(EvidencePool(plan, journal, [mode]).list_remaining_requests())


def is_collection_incomplete(experiment: Experiment, traces: Path) -> bool:
    """Return whether the journal of `traces` lacks a timed row or an answer of the greedy pass, as after a budget.

    A failure that will be retried is not a missing row.
    """
    if not has_journal(traces):
        return False
    plan = plan_collection(experiment)
    journal = read_journal(traces)
    return any(plan.find_missing_steps(journal)) or bool(find_missing_greedy_answers(plan, journal))


def needs_measurements(experiment: Experiment, traces: Path, budget_s: float | None) -> bool:
    """Return whether `collect_traces` would measure anything, without writing any file.

    Raises:
        InputError: `collect_traces` would refuse to resume `traces`.
    """
    get_table_format(traces)
    plan = plan_collection(experiment)
    if traces.exists() and not has_journal(traces):
        read_complete_table(plan, traces, budget_s)
        return False
    journal = read_journal(traces)
    check_resumable(plan, journal, traces)
    if budget_s == 0 or not has_pending_work(plan, journal, traces):
        return False
    check_table_unedited(traces, journal.is_unedited_table, force=None)
    return True


def has_pending_work(plan: CollectionPlan, journal: Journal, traces: Path) -> bool:
    """Return whether there is anything to measure. An edited table that has every timed row is used as it is."""
    if any(plan.find_missing_steps(journal)):
        return True
    if is_edited_table(traces, journal):
        return False
    return any(plan.find_missing_steps(journal, retry_launches=True)) or bool(
        find_steps_to_retry(plan, journal, provenance.compute_device_id(plan.experiment))
        or find_missing_greedy_answers(plan, journal)
        or find_answers_to_retry(plan, journal, plan.experiment.modes)
        or find_unforced_references(plan, journal, plan.experiment.modes)
    )


def is_edited_table(traces: Path, journal: Journal) -> bool:
    """Return whether `traces` exists and differs from every table that `journal` recorded."""
    return traces.exists() and not journal.is_unedited_table(traces)


def read_complete_table(plan: CollectionPlan, traces: Path, budget_s: float | None) -> pd.DataFrame:
    """Read a table that has no journal. Raise an InputError if it lacks rows of `plan`, unless `budget_s` is 0."""
    table = read_traces(traces)
    if budget_s == 0:
        return table
    stored_keys = set(list_row_keys(table))
    metadata = read_metadata(traces)
    unlaunched_modes = metadata.get_launch_failures()
    timed_counts = plan.get_timed_counts(metadata)
    for step in iterate_steps(plan.passes):
        # Successive halving may have dropped any mode except the baseline.
        may_be_dropped = plan.uses_halving or step.mode in unlaunched_modes
        is_required = step.mode == plan.baseline or not may_be_dropped
        is_timed = step.request_index < timed_counts[step.load.name]
        if is_required and is_timed and plan.get_row_key(step) not in stored_keys:
            raise InputError(
                f"{traces}: lacks some rows of this experiment, and has no journal to resume; collect into a new file, "
                "or use it as it is with --budget 0"
            )
    return table


def check_resumable(plan: CollectionPlan, journal: Journal, traces: Path) -> None:
    """Raise an InputError if `journal` was started with another experiment or shard than that of `plan`."""
    provenance.check_experiment_unchanged(journal, plan.experiment, plan.all_requests)
    provenance.check_weights_and_urls_unchanged(journal, plan.experiment)
    if not journal.rows:
        return
    recorded_shard = journal.latest_start.shard
    requested_shard = str(plan.shard) if plan.shard else None
    if recorded_shard != requested_shard:
        option = f"with --shard {recorded_shard}" if recorded_shard else "without --shard"
        raise InputError(f"{traces}: was started {option}; resume it in the same way")
