"""Drop the modes that cannot be launched, so that the others are measured. A resumed collection tries them again."""

import logging
from collections.abc import Collection, Mapping

from rrlab.collect.journal import WritableJournal
from rrlab.collect.plan import CollectionPlan
from rrlab.collect.schedule import iterate_steps
from rrlab.config.experiment import Experiment
from rrlab.engines.launch import get_mode_error_cause
from rrlab.engines.preflight import run_preflight
from rrlab.errors import InputError
from rrlab.traces.metadata import LaunchFailureRecord

logger = logging.getLogger(__name__)


def is_droppable(experiment: Experiment, mode_name: str) -> bool:
    """Return whether a collection continues without a mode that does not start. A server at a `url` is required."""
    return mode_name != experiment.baseline and experiment.modes[mode_name].engine is not None


def find_preflight_failures(experiment: Experiment, mode_names: Collection[str]) -> dict[str, InputError]:
    """Return the error of each of `mode_names` that cannot be launched, or raise it if the mode is not droppable."""
    failures = {}
    for mode_name in experiment.modes:
        if mode_name not in mode_names:
            continue
        try:
            run_preflight(experiment, mode_name)
        except InputError as error:
            if not is_droppable(experiment, mode_name):
                raise
            failures[mode_name] = error
    return failures


def record_launch_failures(plan: CollectionPlan, journal: WritableJournal, failures: Mapping[str, InputError]) -> None:
    """Log each of `failures`, and append it to `journal` unless the mode has all of its rows."""
    if not failures:
        return
    incomplete_modes = {step.mode for step in iterate_steps(plan.find_missing_steps(journal, retry_launches=True))}
    recorded_causes = journal.metadata.get_launch_failures()
    for mode_name, error in failures.items():
        cause = get_mode_error_cause(plan.experiment, mode_name, error)
        logger.warning("Continuing without mode %r, which cannot be launched: %s", mode_name, cause)
        if mode_name in incomplete_modes and recorded_causes.get(mode_name) != cause:
            journal.append_entries(LaunchFailureRecord(mode=mode_name, cause=cause))
