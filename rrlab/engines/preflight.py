"""Find out before any launch whether an engine would refuse a mode."""

import os
from pathlib import Path

from rrlab.config.experiment import Experiment
from rrlab.engines.base import LaunchSettings
from rrlab.engines.launch import (
    build_environment,
    check_launchable,
    expand_variables,
    find_executable,
    get_model,
    make_mode_error,
)
from rrlab.engines.registry import get_engine
from rrlab.errors import InputError


def run_preflight(experiment: Experiment, mode_name: str) -> list[str]:
    """Check a mode's variables, executable, checkpoint and settings against this machine.

    Returns:
        A sentence for each check that was impossible.

    Raises:
        InputError: The launch would fail.
    """
    check_launchable(experiment, mode_name)
    mode = experiment.modes[mode_name]
    if mode.engine is None:
        return []
    executable_path = find_executable(experiment, mode_name)
    settings = LaunchSettings(
        model=expand_variables(get_model(experiment, mode_name), mode),
        args=[expand_variables(argument, mode) for argument in mode.args],
        env=build_environment(executable_path, os.environ | mode.env),
        executable_path=Path(executable_path),
        directory=experiment.directory,
    )
    try:
        return get_engine(mode.engine).check_launch(settings)
    except InputError as error:
        raise make_mode_error(experiment, mode_name, str(error)) from None  # The cause is not redacted.
