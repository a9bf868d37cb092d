"""The pool of untimed quality evidence: the requests of the workload that have not been timed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rrlab.collect.distributions import group_lossy_modes
from rrlab.collect.journal import Journal
from rrlab.collect.journal_entries import AnswerKey
from rrlab.collect.plan import CollectionPlan
from rrlab.storage.hashing import hash_value
from rrlab.workloads.requests import Request


class RequestCounts(NamedTuple):
    """Numbers of requests with and without a reference answer."""

    scored: int
    unscored: int


def count_requests(requests: Iterable[Request]) -> RequestCounts:
    """Count the scored and the unscored `requests`."""
    scored_flags = [request.answer is not None for request in requests]
    return RequestCounts(sum(scored_flags), scored_flags.count(False))


class EvidencePool:
    """The requests without a timed row in `journal`, and the answers of `modes` and the baseline that they lack."""

    def __init__(self, plan: CollectionPlan, journal: Journal, modes: Sequence[str]) -> None:
        self._plan = plan
        self._journal = journal
        distribution_by_mode = {mode: members for members in group_lossy_modes(plan.experiment) for mode in members}
        self._equivalent_modes = {mode: distribution_by_mode.get(mode, [mode]) for mode in [plan.baseline, *modes]}

    def list_missing_answers(self, request: Request) -> list[AnswerKey]:
        """Return the answers that `request` lacks. An answer serves every mode of its output distribution."""
        return [
            AnswerKey(request.request_id, mode)
            for mode, equivalent_modes in self._equivalent_modes.items()
            if not any(AnswerKey(request.request_id, other) in self._journal.answers for other in equivalent_modes)
        ]

    def list_remaining_requests(self) -> list[Request]:
        """Return the untimed requests that lack an answer, in workload order."""
        timed_ids = {key.request_id for key in self._journal.rows}
        return [
            request
            for request in self._plan.all_requests
            if request.request_id not in timed_ids and self.list_missing_answers(request)
        ]

    def count_skipped_requests(self) -> RequestCounts:
        """Count the remaining requests that must be answered for as much evidence as the full grid would have."""
        timed_ids = {key.request_id for key in self._journal.rows}
        skipped_ids = {request.request_id for request in self._plan.list_skipped_requests(self._journal.metadata)}
        grid_ids = timed_ids | skipped_ids
        extra = count_requests(request for request in self._plan.all_requests if request.request_id not in grid_ids)
        remaining = count_requests(self.list_remaining_requests())
        return RequestCounts(max(remaining.scored - extra.scored, 0), max(remaining.unscored - extra.unscored, 0))

    def select_requests(self, scored_count: int | None, unscored_count: int | None) -> list[Request]:
        """Return the next whole groups of remaining requests, until each count is reached. None means all.

        The groups are ordered by a hash of their names. Any first part is thus a random sample of the pool, even if
        the workload is sorted, and an interrupted selection is continued by the next one.
        """
        requests_by_group: dict[str, list[Request]] = {}
        for request in self.list_remaining_requests():
            requests_by_group.setdefault(request.group or request.request_id, []).append(request)

        selected_requests = []
        selected = RequestCounts(0, 0)
        # The prefix makes the order independent of the shards, which hash the same names.
        for group in sorted(requests_by_group, key=lambda name: hash_value(["evidence", name])):
            counts = count_requests(requests_by_group[group])
            needs_scored = scored_count is None or selected.scored < scored_count
            needs_unscored = unscored_count is None or selected.unscored < unscored_count
            if (counts.scored and needs_scored) or (counts.unscored and needs_unscored):
                selected_requests += requests_by_group[group]
                selected = RequestCounts(selected.scored + counts.scored, selected.unscored + counts.unscored)
        return selected_requests


def find_replacement_answers(plan: CollectionPlan, journal: Journal) -> list[AnswerKey]:
    """Return the missing answers for the requests that are not timed because every load was settled before them.

    The baseline answers, the fastest safe mode, and the fastest mode of each lossy output distribution that has one.
    """
    untimed_requests = plan.list_skipped_requests(journal.metadata)
    if not untimed_requests:
        return []
    unusable_modes = {*journal.metadata.get_dropped_modes(), *journal.metadata.get_launch_failures()}
    # The usable modes were timed on the same requests, so their totals are comparable.
    total_latency_ms: dict[str, float] = {}
    for row in journal.rows.values():
        if row.mode not in unusable_modes:
            total_latency_ms[row.mode] = total_latency_ms.get(row.mode, 0) + row.latency_ms
    modes = []
    for distribution in [[plan.baseline, *plan.experiment.lossless_modes], *group_lossy_modes(plan.experiment)]:
        usable_modes = [mode for mode in distribution if mode in total_latency_ms]
        if usable_modes:
            modes.append(min(usable_modes, key=total_latency_ms.__getitem__))
    if set(modes) <= {plan.baseline}:
        return []
    pool = EvidencePool(plan, journal, modes)
    untimed_ids = {request.request_id for request in untimed_requests}
    requests = [request for request in pool.list_remaining_requests() if request.request_id in untimed_ids]
    return [key for request in requests for key in pool.list_missing_answers(request)]
