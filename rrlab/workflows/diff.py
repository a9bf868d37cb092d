"""`rrlab diff`: show where the modes' outputs differ from the baseline's, and exchange pairs for labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rrlab.collect.collector import collect_traces
from rrlab.collect.journal import Journal, open_journal, read_journal
from rrlab.collect.journal_file import get_journal_path, has_journal
from rrlab.collect.outputs import check_table_unedited
from rrlab.collect.provenance import check_experiment_unchanged
from rrlab.config.experiment import Experiment
from rrlab.diff.label_file import check_label_output
from rrlab.diff.labeling import LabelExport, LabelImport, export_label_sample, import_labels
from rrlab.diff.pairs import ModeDiff, compare_stored_outputs
from rrlab.errors import InputError, format_names
from rrlab.traces.io import read_traces
from rrlab.traces.metadata import get_metadata_path
from rrlab.workflows.options import parse_options
from rrlab.workflows.trace_resolution import locate_sources
from rrlab.workloads.loading import load_whole_workload

DEFAULT_RUN_DIRECTORY = Path("out")


@dataclass(frozen=True)
class DiffOptions:
    """The inputs of `rrlab diff`.

    Attributes:
        experiment: The experiment file, which supplies the prompts and the defaults of `traces` and `baseline`.
        traces: A collected table, with its journal beside it. By default, where `rrlab run` keeps it.
        baseline: The mode that the others are compared with.
        mode: The one mode to compare, or None for all.
    """

    experiment: Path | None = None
    traces: Path | None = None
    baseline: str | None = None
    mode: str | None = None


@dataclass(frozen=True)
class DiffSources:
    """A table that has a journal, and the experiment and baseline to read it with."""

    experiment: Experiment | None
    traces: Path
    baseline: str | None


def diff_outputs(options: DiffOptions) -> list[ModeDiff]:
    """Compare the stored outputs of each mode with the baseline's. No server is contacted and nothing is written.

    Raises:
        InputError: An input is missing or invalid, or has no outputs to compare.
    """
    sources = _locate_journal(options)
    return _select_diffs(read_diffs(sources), options.mode, sources.traces)


def read_diffs(sources: DiffSources) -> dict[str, ModeDiff]:
    """Return the comparison with the baseline of each mode in the journal of `sources.traces`.

    Raises:
        InputError: An input is invalid, or the experiment differs from what the journal measured.
    """
    return _compare_outputs(sources, read_journal(sources.traces))


def export_pairs(options: DiffOptions, out: Path, sample_size: int | None) -> LabelExport:
    """Write a random sample of one mode's differing outputs to `out`, for a person or a judge to score.

    Raises:
        InputError: An input is missing or invalid, the mode is ambiguous, or `out` is protected.
    """
    sources = _locate_journal(options)
    experiment = _require_experiment(options, sources)
    check_label_output(out, [*experiment.input_paths, sources.traces, get_metadata_path(sources.traces)])
    with open_journal(sources.traces) as journal:
        check_table_unedited(sources.traces, journal.is_unedited_table, force=None)
        diffs = _select_diffs(_compare_outputs(sources, journal), options.mode, sources.traces)
        if len(diffs) > 1:
            raise InputError(f"--mode: name the mode to label, one of {format_names(diff.mode for diff in diffs)}")
        export = export_label_sample(journal, diffs[0], out, sample_size)
    if not export.unlabeled_count:
        _rewrite_table(experiment, sources.traces)
    return export


def record_labels(options: DiffOptions, labels: Path) -> LabelImport:
    """Record the scores in the file `labels` in the journal, and write them into the trace table.

    Raises:
        InputError: An input is missing or invalid, a pair is not scored, or the table was edited.
    """
    sources = _locate_journal(options)
    experiment = _require_experiment(options, sources)
    with open_journal(sources.traces) as journal:
        check_table_unedited(sources.traces, journal.is_unedited_table, force=None)
        result = import_labels(journal, _compare_outputs(sources, journal), labels)
    _rewrite_table(experiment, sources.traces)
    return result


def _locate_journal(options: DiffOptions) -> DiffSources:
    values = {"experiment": options.experiment, "traces": options.traces, "baseline": options.baseline}
    sources = locate_sources(parse_options(values), DEFAULT_RUN_DIRECTORY)
    traces = sources.traces
    assert isinstance(traces, Path)
    if not has_journal(traces):
        raise InputError(
            f"{get_journal_path(traces)}: no journal, and only a journal holds the outputs; give an experiment that "
            "rrlab has collected, and its traces with --traces"
        )
    return DiffSources(sources.experiment, traces, sources.baseline)


def _require_experiment(options: DiffOptions, sources: DiffSources) -> Experiment:
    experiment = sources.experiment
    if options.experiment is None or experiment is None:
        raise InputError("labelling needs the prompts; give the experiment file")
    if sources.baseline != experiment.baseline:
        raise InputError(f"--baseline: labels compare with the experiment's baseline, {experiment.baseline!r}")
    return experiment


def _compare_outputs(sources: DiffSources, journal: Journal) -> dict[str, ModeDiff]:
    modes = sorted(journal.get_measured_modes())
    if sources.baseline is None or sources.baseline not in modes:
        raise InputError(f"{journal.path}: give the experiment file, or a --baseline among {format_names(modes)}")
    requests = []
    if sources.experiment:
        requests = load_whole_workload(sources.experiment.workload)
        check_experiment_unchanged(journal, sources.experiment, requests)
    return compare_stored_outputs(journal, read_traces(sources.traces), sources.baseline, requests)


def _select_diffs(diffs: Mapping[str, ModeDiff], mode: str | None, traces: Path) -> list[ModeDiff]:
    if not diffs:
        raise InputError(f"{traces}: no request has a greedy output from both the baseline and another mode")
    if mode is None:
        return list(diffs.values())
    if mode not in diffs:
        raise InputError(f"--mode: {traces} has no outputs of {mode!r} to compare; choose from {format_names(diffs)}")
    return [diffs[mode]]


def _rewrite_table(experiment: Experiment, traces: Path) -> None:
    collect_traces(experiment, traces, budget_s=0)
