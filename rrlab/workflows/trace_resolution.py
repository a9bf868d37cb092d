"""Locate the experiment, rule table and traces that the options name, collect what is missing, and read them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from rrlab.config.duration import parse_duration_s
from rrlab.config.experiment import Experiment, get_bundled_experiment_path
from rrlab.errors import InputError
from rrlab.routers.io import read_rule_table
from rrlab.routers.rule_table import RuleTable
from rrlab.traces.io import read_traces
from rrlab.traces.metadata import CollectionMetadata, read_metadata
from rrlab.workflows.options import ValidatedOptions

DEFAULT_TRACES_NAME = "traces.csv"


@dataclass(frozen=True)
class InputSources:
    """Where a command's inputs come from, after the experiment has filled in what the options omit."""

    experiment: Experiment | None
    traces: Path | pd.DataFrame
    rule: Path | RuleTable | None
    baseline: str | None

    @property
    def rule_path(self) -> Path | None:
        """Return the file of the hand-written rule table, unless there is none or it was given as an object."""
        return self.rule if isinstance(self.rule, Path) else None


@dataclass(frozen=True)
class ResolvedTraces:
    """The trace table to work on, and the inputs that accompany it."""

    sources: InputSources
    rule: RuleTable | None
    table: pd.DataFrame
    metadata: CollectionMetadata  # empty unless rrlab collected the table
    stale_request_count: int  # requests removed from `table` because the workload no longer has them


def locate_sources(options: ValidatedOptions, output_directory: Path | None) -> InputSources:
    """Read the experiment, if there is one, and resolve the other inputs against it without reading them.

    Without an experiment or traces, the bundled experiment is used. An experiment that names no traces keeps them in
    `output_directory`, or beside its file if that is None.
    """
    if options.experiment is None and options.traces is not None:
        return InputSources(None, options.traces, options.rule, options.baseline)
    # The engine registry is slow to import, and scoring a trace table alone does not need it.
    from rrlab.workflows.experiment import load_experiment

    experiment = load_experiment(get_bundled_experiment_path() if options.experiment is None else options.experiment)
    traces = options.traces
    if traces is None:
        traces = experiment.traces or (output_directory or experiment.directory) / DEFAULT_TRACES_NAME
    return InputSources(experiment, traces, options.rule or experiment.rule, options.baseline or experiment.baseline)


def resolve_traces(options: ValidatedOptions, output_directory: Path | None) -> ResolvedTraces:
    """Read the traces. If `options.experiment` is given, first measure what they lack, which may take hours.

    Args:
        options: The command's options.
        output_directory: None measures into a temporary copy of the traces, so that nothing is written.

    Raises:
        InputError: An input is missing or invalid, or collection fails.
    """
    sources = locate_sources(options, output_directory)
    # The rule table is read first, so that an error in it is reported before any measurement.
    rule = read_rule(sources)
    traces = sources.traces
    if not isinstance(traces, Path):
        return ResolvedTraces(sources, rule, read_traces(traces, options.columns), CollectionMetadata(), 0)
    if options.experiment is None or sources.experiment is None:
        return ResolvedTraces(sources, rule, read_traces(traces, options.columns), read_metadata(traces), 0)

    budget_s = None if options.budget is None else parse_duration_s(options.budget)
    with _collect_missing(sources.experiment, traces, budget_s, output_directory) as updated_path:
        return read_experiment_traces(sources, rule, updated_path, options.columns)


def read_rule(sources: InputSources) -> RuleTable | None:
    """Read the hand-written rule table of `sources`, if there is one."""
    return read_rule_table(sources.rule) if sources.rule else None


def read_experiment_traces(
    sources: InputSources, rule: RuleTable | None, traces: Path, columns: Mapping[str, str]
) -> ResolvedTraces:
    """Read the rows of `traces` that belong to `sources.experiment`. `traces` may be a copy of `sources.traces`.

    Raises:
        InputError: The table is invalid, or has none of the workload's requests.
    """
    assert sources.experiment is not None
    table = read_traces(traces, columns)
    current_mask = _mask_current_requests(table, traces, sources.experiment)
    if not current_mask.any():
        raise InputError(
            f"{sources.traces}: holds none of the workload's requests; omit the experiment to report on it"
        )
    stale_request_count = table.request_id[~current_mask].nunique()
    return ResolvedTraces(sources, rule, table[current_mask], read_metadata(traces), stale_request_count)


@contextmanager
def _collect_missing(
    experiment: Experiment, traces: Path, budget_s: float | None, output_directory: Path | None
) -> Iterator[Path]:
    """Yield the path of the updated table: `traces`, or without an `output_directory` possibly a temporary copy."""
    from rrlab.workflows.collect import update_traces, use_temporary_traces  # These import the HTTP client.

    if output_directory is not None:
        update_traces(experiment, traces, budget_s)
        yield traces
    else:
        with use_temporary_traces(experiment, traces, budget_s) as updated_path:
            yield updated_path


def _mask_current_requests(table: pd.DataFrame, traces: Path, experiment: Experiment) -> pd.Series:
    """Mark the rows that belong to the experiment. A collected table retains requests removed from the workload."""
    from rrlab.collect.journal_file import get_journal_path
    from rrlab.workloads.loading import load_whole_workload

    if not get_journal_path(traces).exists():
        return pd.Series(True, table.index)
    return table.request_id.isin([request.request_id for request in load_whole_workload(experiment.workload)])
