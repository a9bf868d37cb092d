"""`rrlab rescore`."""

from pathlib import Path

from rrlab.collect.rescoring import rescore_traces
from rrlab.collect.table_summary import TableSummary, summarize_table
from rrlab.workflows.experiment import load_experiment


def rescore_table(experiment: Path, traces: Path, out: Path, *, force: bool = False) -> TableSummary:
    """Score the outputs in the journal of `traces` against the workload of the file `experiment`, into `out`.

    Raises:
        InputError: An input is missing or malformed, the experiment differs from what the journal measured, or an
            output is protected.
    """
    table = rescore_traces(load_experiment(experiment), traces, out, force=force)
    return summarize_table(out, table)
