"""The requests and steps of a collection, and which of them a journal lacks."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from rrlab.collect.journal import Journal
from rrlab.collect.journal_entries import RowKey
from rrlab.collect.rounds import shuffle_requests
from rrlab.collect.schedule import Passes, Step, build_passes, filter_steps
from rrlab.collect.shards import Shard
from rrlab.collect.sharing import get_process_names
from rrlab.config.experiment import Experiment
from rrlab.errors import InputError
from rrlab.loadgen.patterns import Load, build_loads
from rrlab.storage.hashing import hash_value
from rrlab.traces.matrix_builder import MAX_TASKS
from rrlab.traces.metadata import CollectionMetadata
from rrlab.workloads.loading import load_whole_workload
from rrlab.workloads.requests import Request

# Below this number of requests, successive halving would save too little to be the default.
MIN_DEFAULT_HALVING_REQUESTS = 500


@dataclass(frozen=True)
class CollectionPlan:
    """Everything that a complete collection of `experiment`, or of one `shard` of it, measures.

    Attributes:
        requests: The requests that may be timed, in the order of timing.
        all_requests: Those, followed by the requests beyond `workload.limit`.
        uses_halving: Whether successive halving may drop modes.
        stop_scope: A digest of what its decisions depend on. All shards have the same one.
    """

    experiment: Experiment
    shard: Shard | None
    requests: list[Request]
    all_requests: list[Request]
    loads: list[Load]
    passes: Passes
    uses_halving: bool
    stop_scope: str

    @property
    def baseline(self) -> str:
        return str(self.experiment.baseline)

    @property
    def can_settle_loads(self) -> bool:
        """Whether timing may end early, on a random sample. An open-loop load needs the workload whole and in order."""
        return self.uses_halving and all(load.is_closed_loop for load in self.loads)

    def count_launches(self, modes: Iterable[str]) -> int:
        """Return the number of processes that rrlab launches to serve `modes`."""
        process_names = get_process_names(self.experiment)
        return len({process_names[mode] for mode in modes if not self.experiment.modes[mode].url})

    def has_outdated_stops(self, metadata: CollectionMetadata) -> bool:
        """Return whether `metadata` has a drop or a settled load that does not hold for this experiment."""
        records = [*metadata.drops, *metadata.settled_loads]
        return any(not self.uses_halving or record.scope not in (None, self.stop_scope) for record in records)

    def get_timed_counts(self, metadata: CollectionMetadata) -> dict[str, int]:
        """Return how many of `requests` are to be timed under each load, by load name."""
        timed_counts = {load.name: len(self.requests) for load in self.loads}
        if self.can_settle_loads and not self.has_outdated_stops(metadata):
            # Merged shards have a record each.
            for record in metadata.settled_loads:
                timed_counts[record.load] = min(record.request_count, timed_counts.get(record.load, 0))
        return timed_counts

    def list_skipped_requests(self, metadata: CollectionMetadata) -> list[Request]:
        """Return those of `requests` that are not timed, because every load was settled before them."""
        timed_counts = self.get_timed_counts(metadata)
        return self.requests[max(timed_counts[load.name] for load in self.loads) :]

    def get_row_key(self, step: Step) -> RowKey:
        """Return the key of the row that `step` produces."""
        request = self.requests[step.request_index]
        return RowKey(request.request_id, step.mode, step.repeat, step.load.name)

    def is_step_required(self, step: Step, timed_count: int, journal: Journal) -> bool:
        """Return whether `step` is among the first `timed_count` requests, or pairs with a row of the baseline."""
        return step.request_index < timed_count or self.get_row_key(replace(step, mode=self.baseline)) in journal.rows

    def find_missing_steps(self, journal: Journal, *, retry_launches: bool = False) -> Passes:
        """Return the steps that have no row in `journal`, except those of dropped modes and settled loads.

        A mode that could not be launched is included with `retry_launches`.
        """
        dropped_modes = set(() if self.has_outdated_stops(journal.metadata) else journal.metadata.get_dropped_modes())
        if not retry_launches:
            dropped_modes.update(journal.metadata.get_launch_failures().keys() - {self.baseline})
        timed_counts = self.get_timed_counts(journal.metadata)

        def is_missing(step: Step) -> bool:
            if step.mode in dropped_modes or self.get_row_key(step) in journal.rows:
                return False
            return self.is_step_required(step, timed_counts[step.load.name], journal)

        return filter_steps(self.passes, is_missing)


def plan_collection(experiment: Experiment, shard: Shard | None = None) -> CollectionPlan:
    """Load the workload of `experiment`, restrict it to `shard`, and schedule its steps.

    Raises:
        InputError: The workload or a replay file is invalid, there are too many tasks, or `shard` holds no request.
    """
    all_requests = load_whole_workload(experiment.workload)
    task_count = len({request.task for request in all_requests if request.task})
    if task_count > MAX_TASKS:
        raise InputError(
            f"{experiment.path}: workload: `task` has {task_count:,} different values, and the limit is {MAX_TASKS:,}"
        )
    requests = all_requests[: experiment.workload.limit]
    request_labels = [(request.request_id, request.task, request.group) for request in requests]
    if shard:
        all_requests = shard.select_requests(all_requests)
        requests = shard.select_requests(requests)
        if not requests:
            raise InputError(f"--shard {shard}: holds none of the workload's groups; use fewer shards")
    loads = build_loads(experiment.collect, len(requests))
    uses_halving = _should_use_halving(experiment, loads, len(requests))
    passes = build_passes(experiment, requests, loads)
    lossless_claims = {name: mode.lossless for name, mode in experiment.modes.items()}
    stop_scope = hash_value([sorted(load.name for load in loads), experiment.baseline, lossless_claims, request_labels])
    plan = CollectionPlan(experiment, shard, requests, all_requests, loads, passes, uses_halving, stop_scope)
    return _shuffle_plan(plan) if plan.can_settle_loads else plan


def _should_use_halving(experiment: Experiment, loads: list[Load], request_count: int) -> bool:
    if experiment.collect.halving is not None:
        return experiment.collect.halving
    # An open-loop load keeps the workload's order, in which the first requests may be unlike the rest.
    if not all(load.is_closed_loop for load in loads):
        return False
    if experiment.has_grid:
        return True
    # Repeats and a single mode serve other purposes than a ranking.
    is_ranking = len(experiment.modes) > 1 and experiment.collect.repeats == 1
    return is_ranking and request_count >= MIN_DEFAULT_HALVING_REQUESTS


def _shuffle_plan(plan: CollectionPlan) -> CollectionPlan:
    """Return `plan` in an order in which stopping early leaves a random sample, even of a sorted workload."""
    requests = shuffle_requests(plan.requests)
    return replace(
        plan,
        requests=requests,
        all_requests=requests + plan.all_requests[len(requests) :],
        passes=build_passes(plan.experiment, requests, plan.loads),
    )
