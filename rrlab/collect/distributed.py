"""A collection distributed over a Ray cluster, one shard for each set of GPUs or node."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import time

import pandas as pd

from rrlab.collect import progress
from rrlab.collect.collector import collect_traces
from rrlab.collect.journal_entries import (
    DISTRIBUTED_ENTRY_ADAPTER,
    ShardCountEntry,
    TableEntry,
    read_entries,
    serialize_entry,
)
from rrlab.collect.journal_file import (
    JournalWriter,
    check_journal_output,
    get_journal_path,
    has_journal,
    open_journal_writer,
)
from rrlab.collect.merging import merge_traces
from rrlab.collect.outputs import (
    check_metadata_output,
    check_resumable_table,
    check_table_unedited,
    write_recorded_table,
)
from rrlab.collect.shards import Shard, list_shards
from rrlab.config.experiment import Experiment, read_experiment
from rrlab.engines.launch import count_required_gpus, make_mode_error
from rrlab.errors import ExecutorError, InputError
from rrlab.executors import RayExecutor, connect_ray_cluster
from rrlab.storage.hashing import hash_file
from rrlab.storage.protection import check_output
from rrlab.traces.io import get_table_format, read_traces
from rrlab.traces.metadata import COLLECTION_FORMAT_VERSION, write_metadata
from rrlab.workloads.loading import load_workload

THREAD_COUNT_VARIABLE = "OMP_NUM_THREADS"


@dataclass(frozen=True)
class ShardPlacement:
    """How many shards can run without disturbing each other, and the Ray options that reserve resources for one."""

    shard_count: int
    ray_options: dict[str, float]


def plan_shard_placement(experiment: Experiment, node_resources: list[dict[str, float]]) -> ShardPlacement:
    """Give each shard the GPUs that its largest mode needs, or else a whole node.

    Raises:
        InputError: A mode cannot be distributed, or no node has the resources for a shard.
    """
    _check_modes_distributable(experiment)
    gpu_counts = [int(resources.get("GPU", 0)) for resources in node_resources]
    if any(gpu_counts):
        required_gpus, mode_name = max((count_required_gpus(mode), name) for name, mode in experiment.modes.items())
        if required_gpus > max(gpu_counts):
            cause = f"needs {required_gpus} GPUs, and no node has more than {max(gpu_counts)}"
            raise make_mode_error(experiment, mode_name, cause)
        if any(mode.url for mode in experiment.modes.values()):
            # A node has one server at the `url`, so it runs one shard, which takes all of its GPUs.
            return ShardPlacement(gpu_counts.count(max(gpu_counts)), {"num_gpus": max(gpu_counts), "num_cpus": 0})
        shard_count = sum(gpu_count // required_gpus for gpu_count in gpu_counts)
        return ShardPlacement(shard_count, {"num_gpus": required_gpus, "num_cpus": 0})

    cpu_counts = [resources.get("CPU", 0) for resources in node_resources]
    max_cpu_count = max(cpu_counts)
    if max_cpu_count == 0:
        raise ExecutorError("--ray: no node of the cluster offers a CPU")
    # Only the largest nodes are used, because Ray could schedule two smaller jobs on one of them.
    return ShardPlacement(cpu_counts.count(max_cpu_count), {"num_cpus": max_cpu_count})


def _check_gpu_node_running(executor: RayExecutor) -> None:
    """Refuse a cluster whose GPU nodes are scaled to zero, where the collection would run on the head node's CPUs."""
    if not any(resources.get("GPU") for resources in executor.node_resources) and executor.can_add_gpu_nodes():
        raise ExecutorError(
            "--ray: the cluster autoscales and has no GPU node running; start the nodes to collect on first, "
            "with `min_workers` or ray.autoscaler.sdk.request_resources"
        )


def _check_modes_distributable(experiment: Experiment) -> None:
    for name, mode in experiment.modes.items():
        if not mode.is_local:
            cause = "every shard would time the same server at once; collect without --ray"
            raise make_mode_error(experiment, name, cause)
        if "CUDA_VISIBLE_DEVICES" in mode.env:
            cause = "Ray assigns each shard its GPUs; remove CUDA_VISIBLE_DEVICES from `env`"
            raise make_mode_error(experiment, name, cause)


class _DistributedJournal:
    """The shard count of a distributed collection, and the digests of the merged tables that it has written."""

    def __init__(self, path: Path, writer: JournalWriter) -> None:
        self._writer = writer
        self._shard_count: int | None = None
        self._table_digests: set[str] = set()
        for _, entry in read_entries(path, DISTRIBUTED_ENTRY_ADAPTER):
            if isinstance(entry, TableEntry):
                self._table_digests.add(entry.digest)
            elif self._shard_count is None:
                self._shard_count = entry.shards

    def is_unedited_table(self, path: Path) -> bool:
        return hash_file(path) in self._table_digests

    def ensure_shard_count(self, default_count: int) -> int:
        """Return the recorded shard count, which a resumed collection keeps on any cluster, or record the default."""
        if self._shard_count is None:
            entry = ShardCountEntry(format=COLLECTION_FORMAT_VERSION, shards=default_count)
            self._writer.append_lines([serialize_entry(entry)])
            self._shard_count = default_count
        return self._shard_count

    def record_table_digest(self, digest: str) -> None:
        self._writer.append_lines([serialize_entry(TableEntry(digest=digest))])
        self._table_digests.add(digest)


def collect_on_ray(
    experiment: Experiment,
    out: Path,
    address: str,
    *,
    budget_s: float | None = None,
    top_up: Sequence[str] = (),
    force: bool = False,
) -> pd.DataFrame:
    """Collect shards in the directory `out`.shards on the cluster at `address`, merge them into `out`, and return it.

    The other parameters and the errors are those of `collect_traces`.

    Raises:
        ExecutorError: The cluster is unreachable, or a worker cannot finish its shard.
    """
    deadline_s = None if budget_s is None else time() + budget_s
    suffix = get_table_format(out)
    requests = load_workload(experiment.workload)
    inputs = experiment.input_paths
    shard_directory = out.absolute().with_name(f"{out.name}.shards")
    journal_path = shard_directory / "merged.journal"
    if has_journal(out) or (out.exists() and not shard_directory.exists() and not force):
        raise InputError(f"{out}: was not collected with --ray; resume it without, or collect into a new file")
    check_resumable_table(out, inputs)
    check_metadata_output(out, inputs, force)
    check_journal_output(journal_path, inputs)

    with connect_ray_cluster(address) as executor:
        _check_gpu_node_running(executor)
        placement = plan_shard_placement(experiment, executor.node_resources)
        with open_journal_writer(journal_path) as writer:
            journal = _DistributedJournal(journal_path, writer)
            check_table_unedited(out, journal.is_unedited_table, force)
            shard_paths = {}
            for shard in list_shards(journal.ensure_shard_count(placement.shard_count)):
                if shard.select_requests(requests):
                    shard_paths[shard] = shard_directory / f"{shard.number}-of-{shard.count}{suffix}"
                    _check_shard_outputs(shard_paths[shard], inputs, force)

            log_level = progress.logger.getEffectiveLevel()
            thread_count = os.environ.get(THREAD_COUNT_VARIABLE)
            job = _ShardJob(experiment.path.absolute(), deadline_s, top_up, force, log_level, thread_count)
            jobs = [partial(job.collect_shard, shard, path) for shard, path in shard_paths.items()]
            list(executor.run_jobs(jobs, **placement.ray_options))

            merged = merge_traces(list(shard_paths.values()))
            # Measuring can take hours, during which the user may edit or create these files.
            check_table_unedited(out, journal.is_unedited_table, force)
            check_metadata_output(out, inputs, force)
            write_recorded_table(merged.table, out, journal.record_table_digest)
            write_metadata(merged.metadata, out, sort_keys=True)
    return read_traces(out)


def _check_shard_outputs(path: Path, inputs: Sequence[Path], force: bool) -> None:
    """Check a shard's files before any worker starts. Its worker checks that the table is unedited."""
    check_output(path, inputs=inputs, is_own=has_journal, force=force)
    check_journal_output(get_journal_path(path), inputs)
    check_metadata_output(path, inputs, force)


@dataclass(frozen=True)
class _ShardJob:
    """The arguments sent to every worker. `deadline_s` is a Unix time, because workers share no other clock."""

    experiment_path: Path
    deadline_s: float | None
    top_up: Sequence[str]
    force: bool
    log_level: int
    thread_count: str | None  # the driver's OMP_NUM_THREADS

    def collect_shard(self, shard: Shard, out: Path) -> None:
        if not (self.experiment_path.exists() and out.parent.exists()):
            raise ExecutorError(
                f"--ray: a worker cannot access {self.experiment_path} and {out.parent}; put both on a file system "
                "that all nodes share"
            )
        # Ray numbers the GPUs as NVML does.
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        # Ray sets this to the task's CPU count, at least 1, which would make engines differ from a local collection.
        os.environ.pop(THREAD_COUNT_VARIABLE, None)
        if self.thread_count is not None:
            os.environ[THREAD_COUNT_VARIABLE] = self.thread_count
        budget_s = None if self.deadline_s is None else max(self.deadline_s - time(), 0)
        experiment = read_experiment(self.experiment_path)
        with _forward_progress_logs(self.log_level):
            collect_traces(experiment, out, budget_s=budget_s, top_up=self.top_up, shard=shard, force=self.force)


@contextmanager
def _forward_progress_logs(log_level: int) -> Iterator[None]:
    """Send a worker's progress records at the driver's `log_level` to stderr, which Ray relays to the driver."""
    handler = logging.StreamHandler()
    previous_level = progress.logger.level
    progress.logger.setLevel(log_level)
    progress.logger.addHandler(handler)
    try:
        yield
    finally:
        progress.logger.removeHandler(handler)
        progress.logger.setLevel(previous_level)
