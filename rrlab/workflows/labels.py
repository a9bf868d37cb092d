"""Apply `--rename-mode` and `--rename-task` to resolved traces, and check the case of their labels."""

from dataclasses import replace

from rrlab.errors import InputError, format_names
from rrlab.features.names import TASK
from rrlab.traces.renaming import check_distinct_labels, list_labels
from rrlab.traces.validation import rename_traces
from rrlab.workflows.options import ValidatedOptions
from rrlab.workflows.trace_resolution import ResolvedTraces


def apply_renames(resolved: ResolvedTraces, options: ValidatedOptions) -> ResolvedTraces:
    """Return `resolved` with the new names of `options` in its table and metadata.

    Raises:
        InputError: A renamed mode or task is not in the table, or the experiment defines a renamed mode.
    """
    experiment = resolved.sources.experiment
    defined_modes = [mode for mode in options.rename_modes if experiment and mode in experiment.modes]
    if defined_modes:
        raise InputError(
            f"--rename-mode: the experiment defines {format_names(defined_modes)}, and would measure it under that "
            "name; give only --traces and --baseline, without the experiment"
        )
    table = rename_traces(resolved.table, options.rename_modes, options.rename_tasks)
    return replace(resolved, table=table, metadata=resolved.metadata.rename_modes(options.rename_modes))


def check_label_case(resolved: ResolvedTraces) -> None:
    """Raise an InputError if two modes or two tasks differ only in letter case."""
    source_name = resolved.table.attrs["source"].name
    modes = list_labels(resolved.table, "mode")
    tasks = list_labels(resolved.table, TASK)
    if not resolved.metadata.get_modes().keys() >= set(modes):  # collected modes were defined one by one
        check_distinct_labels(modes, "mode", source_name)
    check_distinct_labels(tasks, TASK, source_name)
