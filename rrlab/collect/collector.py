"""A whole collection: measure what the journal lacks, then write the trace table from the journal."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import pandas as pd

from rrlab.collect import provenance
from rrlab.collect.answers import AnswerRunner
from rrlab.collect.context import CollectionContext, run_with_servers
from rrlab.collect.evidence_pool import EvidencePool, RequestCounts, count_requests, find_replacement_answers
from rrlab.collect.forced_comparisons import find_unforced_references
from rrlab.collect.greedy_pass import find_missing_greedy_answers, is_sampled_request
from rrlab.collect.journal import WritableJournal, open_journal
from rrlab.collect.journal_entries import AnswerKey, InvalidationEntry, RowKey, StopResetEntry, TableEntry
from rrlab.collect.journal_file import check_journal_output, get_journal_path, has_journal
from rrlab.collect.launch_failures import find_preflight_failures, record_launch_failures
from rrlab.collect.outputs import (
    check_metadata_output,
    check_resumable_table,
    check_table_unedited,
    write_recorded_table,
    write_scored_metadata,
)
from rrlab.collect.plan import CollectionPlan, plan_collection
from rrlab.collect.progress import WorkEstimate
from rrlab.collect.retries import find_answers_to_retry, find_steps_to_retry
from rrlab.collect.round_runner import RoundRunner
from rrlab.collect.schedule import ANSWER_CONCURRENCY, Passes, Step, filter_steps, iterate_steps
from rrlab.collect.scoring import build_scored_table, list_row_keys, restore_removed_scores
from rrlab.collect.shards import Shard
from rrlab.collect.status import check_resumable, has_pending_work, is_edited_table, read_complete_table
from rrlab.collect.time_estimate import estimate_request_s
from rrlab.config.experiment import Experiment
from rrlab.engines.memory_plan import estimate_memory_shares
from rrlab.engines.process import wait_until_engines_exit
from rrlab.errors import InputError, StorageError, format_names
from rrlab.traces.io import get_table_format, read_traces
from rrlab.workloads.scorers import SCORER_VERSION

# The share of a time budget that is kept for the greedy pass, if every request is sampled.
GREEDY_PASS_BUDGET_SHARE = 0.25

logger = logging.getLogger(__name__)


class BudgetTooShortError(InputError):
    """The time budget ended before any request was measured in every mode."""


@dataclass(frozen=True)
class EvidenceResult:
    """The outcome of `collect_evidence`.

    Attributes:
        added: The requests that now have an answer from each of the modes and the baseline, and did not before.
        remaining: The requests of the pool that still lack one.
        is_stopped_by_deadline: Whether the deadline left some of the selected requests unanswered.
    """

    added: RequestCounts
    remaining: RequestCounts
    is_stopped_by_deadline: bool


def collect_traces(
    experiment: Experiment,
    out: Path,
    *,
    budget_s: float | None = None,
    top_up: Sequence[str] = (),
    shard: Shard | None = None,
    force: bool | None = None,
    answer_untimed: bool = True,
) -> pd.DataFrame:
    """Measure the rows of `experiment` that the trace table `out` lacks, and return the whole table.

    The journal, the metadata file and the engines' logs are written beside `out`. An edited table, or one without a
    journal, is returned unmodified if nothing needs measuring.

    Args:
        experiment: The modes, workload and loads.
        out: The trace table to create or resume.
        budget_s: The time limit. With 0, nothing is measured.
        top_up: If not empty, collect only untimed answers, from these modes and the baseline.
        shard: The part of the workload to measure, or None for all of it.
        force: Whether to replace a table or metadata file that rrlab did not write, or None if the caller has no
            --force option for them. An unrelated file with the journal's name is never replaced.
        answer_untimed: Whether to collect untimed answers for the requests that a settled load leaves untimed, so
            that the table has as much quality evidence as the full grid.

    Raises:
        EngineError: The baseline or a server at a `url` does not start, or a server stops generating. The rows measured
            so far are kept.
        StorageError: An output file is protected or cannot be written.
        InputError: The experiment is invalid or differs from what the journal measured, or the budget is too short.
    """
    deadline_s = None if budget_s is None else monotonic() + budget_s
    _check_top_up(experiment, out, top_up)
    get_table_format(out)
    plan = plan_collection(experiment, shard)
    if out.exists() and not has_journal(out):
        try:
            return read_complete_table(plan, out, budget_s)
        except InputError:
            if not force:
                raise

    with _open_collector(plan, out, force) as collector:
        if top_up:
            collector.check_pool_exists(top_up)
            collector.collect_evidence(top_up, None, None, deadline_s)
        else:
            collector.collect_missing(deadline_s, answer_untimed)
    return read_traces(out)


def collect_evidence(
    experiment: Experiment,
    traces: Path,
    modes: Sequence[str],
    *,
    scored_count: int | None,
    unscored_count: int | None,
    deadline_s: float | None,
) -> EvidenceResult:
    """Add untimed answers from `modes` and the baseline to the collected table `traces`.

    The requests are a random sample, in whole groups, of those that have not been timed.

    Args:
        experiment: The modes and the workload.
        traces: A table that has a journal.
        modes: The modes to ask. The baseline is not one of them.
        scored_count: The number of further requests that have a reference answer, or None for all of them.
        unscored_count: The same for the requests that have none.
        deadline_s: The time on the `monotonic` clock at which to stop, or None.

    Raises:
        InputError: As for `collect_traces`.
    """
    _check_top_up(experiment, traces, modes)
    with _open_collector(plan_collection(experiment), traces, force=None) as collector:
        return collector.collect_evidence(modes, scored_count, unscored_count, deadline_s)


def _get_log_directory(out: Path) -> Path:
    return out.with_name(f"{out.name}.logs")


def _has_passed(deadline_s: float | None) -> bool:
    return deadline_s is not None and monotonic() >= deadline_s


@contextmanager
def _tolerate_unavailable_servers() -> Iterator[None]:
    """Log an error of the block instead of raising it, so that a complete table is usable without its servers."""
    try:
        yield
    except StorageError:
        raise
    except InputError as error:
        logger.warning("Retries and teacher forcing are skipped, and the traces are used as they are: %s", error)


def _check_top_up(experiment: Experiment, out: Path, modes: Sequence[str]) -> None:
    invalid_modes = [mode for mode in modes if mode not in experiment.modes or mode == experiment.baseline]
    if invalid_modes:
        raise InputError(
            f"{experiment.path}: cannot top up {format_names(invalid_modes)}; name a mode other than the baseline"
        )
    if modes and not (out.exists() and has_journal(out)):
        raise InputError(f"{out}: a top-up adds to collected traces and their journal; collect them first")


class _Collector:
    """One run of a collection, whose journal is locked. The parameters are those of `collect_traces`."""

    def __init__(self, plan: CollectionPlan, journal: WritableJournal, out: Path, force: bool | None) -> None:
        self._plan = plan
        self._experiment = plan.experiment
        self._journal = journal
        self._out = out
        self._log_directory = _get_log_directory(out)
        self._force = force

    def collect_missing(self, deadline_s: float | None, answer_untimed: bool) -> None:
        """Time the missing rows and retries, collect the answers that they need, and write the table."""

        def find_untimed_keys() -> list[AnswerKey]:
            return find_replacement_answers(self._plan, self._journal) if answer_untimed else []

        lacks_answers = bool(find_untimed_keys()) and not is_edited_table(self._out, self._journal)
        if _has_passed(deadline_s) or not (lacks_answers or has_pending_work(self._plan, self._journal, self._out)):
            self._refresh_table()
            return
        with self._write_after_measuring():
            has_missing_rows = any(self._plan.find_missing_steps(self._journal, retry_launches=True))
            with nullcontext() if has_missing_rows else _tolerate_unavailable_servers():
                self._collect_timed_rows(deadline_s)
            answer_keys = find_missing_greedy_answers(self._plan, self._journal) + find_untimed_keys()
            launched_modes = self._experiment.modes.keys() - self._journal.metadata.get_launch_failures()
            with nullcontext() if answer_keys else _tolerate_unavailable_servers():
                self._collect_answers(answer_keys, launched_modes, deadline_s)

    def check_pool_exists(self, modes: Sequence[str]) -> None:
        """Raise an InputError if a top-up of `modes` has no request to send, and never had one."""
        timed_ids = {key.request_id for key in self._journal.rows}
        has_untimed_answers = any(key.request_id not in timed_ids for key in self._journal.answers)
        if not has_untimed_answers and not EvidencePool(self._plan, self._journal, modes).list_remaining_requests():
            raise InputError(f"{self._experiment.path}: every request is measured; add more to the workload")

    def collect_evidence(
        self, modes: Sequence[str], scored_count: int | None, unscored_count: int | None, deadline_s: float | None
    ) -> EvidenceResult:
        """Run the module's `collect_evidence`."""
        pool = EvidencePool(self._plan, self._journal, modes)
        requests = pool.select_requests(scored_count, unscored_count)
        keys = [key for request in requests for key in pool.list_missing_answers(request)]
        if _has_passed(deadline_s) or (not keys and is_edited_table(self._out, self._journal)):
            self._refresh_table()
        else:
            with self._write_after_measuring():
                self._collect_answers(keys, [self._plan.baseline, *modes], deadline_s)
        added_requests = [request for request in requests if not pool.list_missing_answers(request)]
        return EvidenceResult(
            added=count_requests(added_requests),
            remaining=count_requests(pool.list_remaining_requests()),
            is_stopped_by_deadline=len(added_requests) < len(requests),
        )

    @contextmanager
    def _write_after_measuring(self) -> Iterator[None]:
        """Write the table when the block ends. After an error or interruption it gets every row."""
        check_table_unedited(self._out, self._journal.is_unedited_table, self._force)
        try:
            yield
        except BaseException:
            self._write_outputs(self._journal.rows)
            raise
        self._write_complete_rows()

    def _refresh_table(self) -> None:
        """Score the journal against the current workload, unless that would replace an edited table."""
        if not is_edited_table(self._out, self._journal):
            self._write_complete_rows()

    def _write_complete_rows(self) -> None:
        """Write the rows of the requests that were measured in every mode. The journal keeps the others."""
        keys = self._select_complete_rows()
        if keys:
            self._write_outputs(keys)
            return
        self._write_outputs(self._journal.rows)
        raise BudgetTooShortError(
            f"{self._out}: the time budget ended before any request was measured in every mode; increase --budget"
        )

    def _collect_answers(self, new_keys: list[AnswerKey], modes: Collection[str], deadline_s: float | None) -> None:
        """Collect the answers `new_keys`, and the pending retries and teacher-forced comparisons of `modes`."""
        keys = list(dict.fromkeys([*find_answers_to_retry(self._plan, self._journal, modes), *new_keys]))
        pending_modes = {key.mode for key in keys} | set(find_unforced_references(self._plan, self._journal, modes))
        if not pending_modes or _has_passed(deadline_s):
            return
        provenance.record_start(self._journal, self._experiment, pending_modes, self._plan.shard)

        async def collect_answers(context: CollectionContext) -> None:
            await AnswerRunner(context, pending_modes, deadline_s).collect_answers(keys)

        answer_counts = Counter(key.request_id for key in keys)
        indices = [
            index for index, request in enumerate(self._plan.all_requests) if request.request_id in answer_counts
        ]
        requests = [self._plan.all_requests[index] for index in indices]
        engine_s = sum(
            answer_counts[request.request_id] * estimate_request_s(request, ANSWER_CONCURRENCY) for request in requests
        )
        run_with_servers(
            collect_answers,
            self._plan,
            self._journal,
            request_count=max(indices, default=-1) + 1,
            log_directory=self._log_directory,
            work=WorkEstimate(len(keys), engine_s, self._plan.count_launches(pending_modes)),
            deadline_s=deadline_s,
        )

    def _collect_timed_rows(self, budget_deadline_s: float | None) -> None:
        if self._plan.has_outdated_stops(self._journal.metadata):
            self._journal.append_entries(StopResetEntry())
        cross_device_keys = self._find_cross_device_rows(self._plan.find_missing_steps(self._journal))
        retry_steps = find_steps_to_retry(self._plan, self._journal, provenance.compute_device_id(self._experiment))
        modes = {step.mode for step in self._find_pending_steps(retry_steps)}
        modes.update(key.mode for key in cross_device_keys)
        failures = find_preflight_failures(self._experiment, modes)
        modes -= failures.keys()
        if modes:
            provenance.record_start(self._journal, self._experiment, modes, self._plan.shard)
            if cross_device_keys:
                self._journal.append_entries(*(InvalidationEntry(**key._asdict()) for key in cross_device_keys))
        record_launch_failures(self._plan, self._journal, failures)
        if not modes:
            return
        pending_steps = self._find_pending_steps(retry_steps)
        missing_passes = filter_steps(self._plan.passes, lambda step: step in pending_steps and step.mode in modes)
        deadline_s = self._reserve_greedy_pass_time(budget_deadline_s)

        pending_modes = {step.mode for step in iterate_steps(missing_passes)}
        memory_shares = estimate_memory_shares(
            self._experiment, [name for name in self._experiment.modes if name in pending_modes]
        )

        async def run_rounds(context: CollectionContext) -> None:
            await RoundRunner(context, missing_passes, memory_shares, deadline_s).run_rounds()

        # The runner estimates the time of each round.
        run_with_servers(
            run_rounds,
            self._plan,
            self._journal,
            request_count=len(self._plan.requests),
            log_directory=self._log_directory,
            work=WorkEstimate(sum(map(len, missing_passes)), 0.0, 0),
            deadline_s=deadline_s,
        )

    def _find_pending_steps(self, retry_steps: set[Step]) -> set[Step]:
        return retry_steps.union(iterate_steps(self._plan.find_missing_steps(self._journal, retry_launches=True)))

    def _reserve_greedy_pass_time(self, deadline_s: float | None) -> float | None:
        """Return the deadline for timing, which leaves a part of the budget for comparing the sampled requests."""
        if deadline_s is None:
            return None
        requests = self._plan.requests
        sampled_share = sum(is_sampled_request(request, self._experiment) for request in requests) / len(requests)
        return deadline_s - GREEDY_PASS_BUDGET_SHARE * sampled_share * (deadline_s - monotonic())

    def _find_cross_device_rows(self, missing_passes: Passes) -> list[RowKey]:
        """Return the rows of the requests that another device measured in only some modes.

        All modes of a request must be measured on one device. A newly added mode does not make a request incomplete.
        """
        started_modes = self._journal.metadata.get_modes()
        incomplete_keys = set()
        for step in iterate_steps(missing_passes):
            if step.mode in started_modes:
                incomplete_keys.add(self._plan.get_row_key(step).pairing_key)
        device = provenance.compute_device_id(self._experiment)
        return [
            key
            for key, row in self._journal.rows.items()
            if key.pairing_key in incomplete_keys and row.device != device
        ]

    def _select_complete_rows(self) -> list[RowKey]:
        """Return the rows of the requests that have no missing step, or that the table already has timed rows for."""
        missing_passes = self._plan.find_missing_steps(self._journal)
        incomplete_keys = {self._plan.get_row_key(step).pairing_key for step in iterate_steps(missing_passes)}
        if incomplete_keys and self._journal.is_unedited_table(self._out):
            timed_rows = read_traces(self._out).dropna(subset="latency_ms")
            incomplete_keys -= {key.pairing_key for key in list_row_keys(timed_rows)}
        return [key for key in self._journal.rows if key.pairing_key not in incomplete_keys]

    def _write_outputs(self, keys: Collection[RowKey]) -> None:
        """Write the table of the rows `keys`, and its metadata. Write nothing if `keys` is empty."""
        if not keys:
            return
        # Measuring can take hours, during which the user may edit or create these files.
        check_table_unedited(self._out, self._journal.is_unedited_table, self._force)
        check_metadata_output(self._out, (), self._force)
        table = build_scored_table(self._journal, keys, self._plan.all_requests, self._experiment)
        if self._journal.is_unedited_table(self._out):
            table = restore_removed_scores(table, self._plan.all_requests, self._out, self._journal)
        write_recorded_table(table, self._out, self._record_table_digest)
        write_scored_metadata(self._journal.metadata, self._out)

    def _record_table_digest(self, digest: str) -> None:
        if digest not in self._journal.table_digests:
            self._journal.append_entries(TableEntry(digest=digest, scorer_version=SCORER_VERSION))


@contextmanager
def _open_collector(plan: CollectionPlan, out: Path, force: bool | None) -> Iterator[_Collector]:
    """Check the output files, lock the journal of `out`, and yield a collector if `plan` can resume it."""
    inputs = plan.experiment.input_paths
    check_resumable_table(out, inputs)
    check_journal_output(get_journal_path(out), inputs)
    check_metadata_output(out, inputs, force)
    with open_journal(out) as journal:
        check_resumable(plan, journal, out)
        wait_until_engines_exit(_get_log_directory(out))
        yield _Collector(plan, journal, out, force)
