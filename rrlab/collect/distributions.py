"""The lossy modes of an experiment, grouped by output distribution."""

from rrlab.config.experiment import Experiment
from rrlab.engines.distribution import label_distributions


def group_lossy_modes(experiment: Experiment) -> list[list[str]]:
    """Return the modes of each lossy output distribution, in the order of the experiment file."""
    safe_modes = {experiment.baseline, *experiment.lossless_modes}
    modes_by_label: dict[str, list[str]] = {}
    for mode, label in label_distributions(experiment).items():
        if mode not in safe_modes:
            modes_by_label.setdefault(label, []).append(mode)
    return list(modes_by_label.values())


def label_shared_distributions(experiment: Experiment) -> dict[str, str]:
    """Return the `distribution` column's value for each lossy mode that shares its distribution with another."""
    return {mode: modes[0] for modes in group_lossy_modes(experiment) if len(modes) > 1 for mode in modes}
