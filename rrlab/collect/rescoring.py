"""Scoring of a journal's stored outputs against the current workload."""

from pathlib import Path

import pandas as pd

from rrlab.collect.journal import read_journal
from rrlab.collect.journal_file import get_journal_path, has_journal
from rrlab.collect.outputs import check_metadata_output, write_scored_metadata
from rrlab.collect.provenance import check_experiment_unchanged
from rrlab.collect.scoring import build_scored_table, restore_removed_scores
from rrlab.config.experiment import Experiment
from rrlab.errors import InputError
from rrlab.storage.protection import check_output
from rrlab.traces.io import get_table_format, read_traces, write_traces
from rrlab.traces.metadata import get_metadata_path
from rrlab.workloads.loading import load_whole_workload


def rescore_traces(experiment: Experiment, traces: Path, out: Path, *, force: bool = False) -> pd.DataFrame:
    """Score the outputs in the journal of `traces` again, write the table and its metadata to `out`, and return it.

    Raises:
        StorageError: `out` or its metadata file is an input, or would replace a file without `force`.
        InputError: The journal is missing, empty or malformed, or `experiment` differs from what it measured.
    """
    journal_path = get_journal_path(traces)
    if not has_journal(traces):
        cause = "not a journal" if journal_path.exists() else "not found"
        raise InputError(
            f"{journal_path}: {cause}, and only a journal holds the outputs; for merged traces, rescore its shards"
        )
    inputs = [*experiment.input_paths, traces, journal_path, get_metadata_path(traces)]
    check_output(out, inputs=inputs, force=force)
    check_metadata_output(out, inputs, force)
    get_table_format(out)

    requests = load_whole_workload(experiment.workload)
    journal = read_journal(traces)
    check_experiment_unchanged(journal, experiment, requests)
    if not journal.rows:
        raise InputError(f"{journal_path}: holds no rows; collect them first")
    table = build_scored_table(journal, journal.rows, requests, experiment)
    write_traces(restore_removed_scores(table, requests, traces, journal), out)
    write_scored_metadata(journal.metadata, out)
    return read_traces(out)
