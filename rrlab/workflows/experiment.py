"""Load an experiment file for a command."""

from rrlab.config.experiment import Experiment, ExperimentSource, read_experiment
from rrlab.config.modes import Mode
from rrlab.config.presets import PRESET_ENGINE
from rrlab.engines.registry import get_engine
from rrlab.errors import InputError


def load_experiment(source: ExperimentSource) -> Experiment:
    """Read an experiment file or its content, and check each launched mode against the engine registry.

    Raises:
        InputError: The file is invalid, or a mode names an unknown engine or a feature that its engine lacks.
    """
    experiment = read_experiment(source)
    for mode_name, mode in experiment.modes.items():
        try:
            _check_engine_support(mode)
        except InputError as error:
            raise InputError(f"{experiment.path}: modes.{mode_name}: {error}") from error
    return experiment


def _check_engine_support(mode: Mode) -> None:
    if mode.engine is None:
        return
    engine = get_engine(mode.engine)
    if mode.preset and engine.name != PRESET_ENGINE:
        raise InputError(f'presets go with `engine = "{PRESET_ENGINE}"`, and the engine is {engine.name!r}')
    if mode.switch == "sleep" and engine.sleep_api is None:
        raise InputError(f'`switch`: the engine {engine.name!r} cannot sleep; use `switch = "restart"`')
