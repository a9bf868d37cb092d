"""`rrlab collect`, and the collection of missing measurements on behalf of other commands."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from rrlab.collect import collector
from rrlab.collect.distributed import collect_on_ray
from rrlab.collect.dry_run import DryRun, plan_dry_run
from rrlab.collect.journal_file import get_journal_path, has_journal
from rrlab.collect.shards import Shard, parse_shard
from rrlab.collect.status import needs_measurements
from rrlab.collect.table_summary import TableSummary, summarize_table
from rrlab.config.arguments import validate_arguments
from rrlab.config.duration import parse_duration_s
from rrlab.config.experiment import DICT_EXPERIMENT_PATH, Experiment, ExperimentSource, get_bundled_experiment_path
from rrlab.errors import InputError
from rrlab.storage.hashing import hash_file
from rrlab.storage.readers import PathLike, wrap_os_errors
from rrlab.traces.metadata import get_metadata_path, is_metadata_file
from rrlab.workflows.experiment import load_experiment

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CollectOptions:
    """The options of `rrlab collect`.

    Attributes:
        experiment: The experiment file, or its content.
        out: The trace table. It defaults to the experiment's `traces`, except for a shard.
        budget: The time limit, such as "2h".
        top_up: The modes from which to collect only untimed answers.
        shard: The shard to measure, as "I/N".
        ray: The address of a Ray cluster, or "auto".
        force: Whether to replace a table or metadata file that rrlab did not write, or that was edited.
    """

    experiment: ExperimentSource
    out: Path | None = None
    budget: str | float | None = None
    top_up: Sequence[str] = ()
    shard: str | None = None
    ray: str | None = None
    force: bool = False


@validate_arguments
def collect_traces(
    experiment: ExperimentSource | None = None,
    *,
    out: PathLike | None = None,
    budget: str | float | None = None,
    top_up: Sequence[str] = (),
    shard: str | None = None,
    ray: str | None = None,
    force: bool = False,
) -> pd.DataFrame:
    """Measure every request of an experiment in every mode, and return the trace table.

    Only what the trace table lacks is measured, so an interrupted collection resumes.

    Args:
        experiment: An experiment, as a file or a dict. Without it, the bundled experiment is used, whose traces are
            complete: they are returned, and nothing is measured.
        out: The trace table to write or resume. Default: the experiment's `traces`. Without either, nothing is kept
            on disk, and the collection cannot resume.
        budget: The time budget, as in "90m", or in seconds.
        top_up: Collect only untimed answers, as evidence on quality, from these modes and the baseline.
        shard: The part of the workload to measure, as "I/N". It needs `out`.
        ray: The address of a Ray cluster to measure on, as "HOST:PORT" or "auto". It needs an experiment file.
        force: Replace a trace table or metadata file that rrlab did not write, or that was edited.

    Returns:
        The whole trace table, as `read_traces` returns it.

    Raises:
        InputError: An argument or the experiment is invalid, an output is protected, or a server or worker fails.
    """
    source = get_bundled_experiment_path() if experiment is None else experiment
    options = CollectOptions(source, None if out is None else Path(out), budget, top_up, shard, ray, force)
    loaded_experiment = load_experiment(source)
    if out is not None or shard is not None or loaded_experiment.traces:
        return _collect_table(loaded_experiment, options)
    with TemporaryDirectory(prefix="rrlab-") as directory:
        return _collect_table(loaded_experiment, replace(options, out=Path(directory, "traces.csv")))


def run_collection(options: CollectOptions) -> TableSummary:
    """Measure what the trace table lacks, in this process or on a Ray cluster, and summarize the whole table.

    Raises:
        InputError: An option or input is invalid, an output is protected, or a server or worker fails.
    """
    experiment = load_experiment(options.experiment)
    table = _collect_table(experiment, options)
    return summarize_table(_select_output_path(experiment, options), table)


def _collect_table(experiment: Experiment, options: CollectOptions) -> pd.DataFrame:
    budget_s = _parse_budget_s(options)
    shard = _parse_shard_option(options)
    out = _select_output_path(experiment, options)
    if not options.ray:
        return collector.collect_traces(
            experiment, out, budget_s=budget_s, top_up=options.top_up, shard=shard, force=options.force
        )
    if experiment.path == DICT_EXPERIMENT_PATH:
        raise InputError("ray: each worker reads the experiment, so it must be a file and not a dict")
    return collect_on_ray(experiment, out, options.ray, budget_s=budget_s, top_up=options.top_up, force=options.force)


def _select_output_path(experiment: Experiment, options: CollectOptions) -> Path:
    if options.out is not None:
        return options.out
    if options.shard is not None or experiment.traces is None:
        raise InputError("--out: name the trace table to write")
    return experiment.traces


def preview_collection(options: CollectOptions) -> DryRun:
    """Return what `run_collection` would launch and measure. No server is contacted and no file is written.

    Raises:
        InputError: An option or input is invalid.
    """
    experiment = load_experiment(options.experiment)
    # The budget does not affect the dry run, but an invalid one should be reported by it.
    _parse_budget_s(options)
    return plan_dry_run(experiment, _parse_shard_option(options))


def _parse_budget_s(options: CollectOptions) -> float | None:
    return None if options.budget is None else parse_duration_s(options.budget)


def _parse_shard_option(options: CollectOptions) -> Shard | None:
    if options.shard is None:
        return None
    shard = parse_shard(options.shard)
    if options.ray:
        raise InputError("give either --shard or --ray, which makes its own shards")
    return shard


def update_traces(experiment: Experiment, traces: Path, budget_s: float | None) -> None:
    """Measure what the trace table `traces` lacks, in place, for at most `budget_s`.

    The table is the calling command's input, so that command's --force never replaces an edited or unrelated one.

    Raises:
        InputError: The table cannot be resumed, or a server fails.
    """
    # An existing table has the quality evidence that `run` or `collect` chose for it.
    collector.collect_traces(experiment, traces, budget_s=budget_s, answer_untimed=not traces.exists())


@contextmanager
def use_temporary_traces(experiment: Experiment, traces: Path, budget_s: float | None) -> Iterator[Path]:
    """Yield the path of up-to-date traces, without writing outside a temporary directory.

    The path is `traces` itself if `update_traces` would not change it. Otherwise it is an updated copy, with its
    journal and metadata beside it, which is deleted when the block ends. `traces` need not exist.

    Raises:
        InputError: The table cannot be resumed, or a server fails.
    """
    if needs_measurements(experiment, traces, budget_s):
        warn_of_discarded_measurements(traces)
    elif traces.exists() and not has_journal(traces):
        yield traces
        return

    # Even with nothing to measure, the journal's outputs are scored against the current workload.
    with TemporaryDirectory(prefix="rrlab-") as directory:
        temporary_traces = Path(directory, traces.name)
        copy_collection(traces, temporary_traces)
        collector.collect_traces(experiment, temporary_traces, budget_s=budget_s, answer_untimed=not traces.exists())
        yield traces if _is_same_collection(traces, temporary_traces) else temporary_traces


def warn_of_discarded_measurements(traces: Path) -> None:
    """Log that the measurements which `traces` lacks go to a temporary copy."""
    logger.warning(
        "%s lacks measurements. They are collected in a temporary directory and will not be kept, because `out` "
        "is None; give an output directory to keep them.",
        traces,
    )


def copy_collection(source: Path, destination: Path) -> None:
    """Copy whichever of the table `source`, its metadata and its journal exist, skipping unrelated files."""
    with wrap_os_errors(source):
        if source.exists():
            shutil.copyfile(source, destination)
        if _has_metadata(source):
            shutil.copyfile(get_metadata_path(source), get_metadata_path(destination))
        # The journal is copied last, so that it recognises the copied table even if a collection is running.
        if has_journal(source):
            shutil.copyfile(get_journal_path(source), get_journal_path(destination))


def _has_metadata(traces: Path) -> bool:
    return is_metadata_file(get_metadata_path(traces))


def _is_same_collection(original: Path, copy: Path) -> bool:
    if not original.exists() or _has_metadata(original) != _has_metadata(copy):
        return False
    return hash_file(original) == hash_file(copy)
