"""Derive a mode's command line and endpoint from the experiment, and check that the mode can be launched."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from rrlab.config.engine_args import get_flag
from rrlab.config.experiment import Experiment
from rrlab.config.modes import Mode
from rrlab.config.secrets import list_secret_values, redact_text
from rrlab.engines.client import Endpoint
from rrlab.engines.process import LOOPBACK_HOST
from rrlab.engines.registry import get_engine
from rrlab.errors import InputError, format_names

VARIABLE_REFERENCE_PATTERN = re.compile(r"\$\{(\w+)\}")


def make_mode_error(
    experiment: Experiment, mode_name: str, cause: str, error_type: type[InputError] = InputError
) -> InputError:
    """Return an `error_type` that names the experiment file and the mode, with the mode's secrets redacted."""
    redacted_cause = redact_text(cause, list_mode_secrets(experiment, mode_name))
    return error_type(_format_error_prefix(experiment, mode_name) + redacted_cause)


def get_mode_error_cause(experiment: Experiment, mode_name: str, error: InputError) -> str:
    """Return the redacted cause that `make_mode_error` put into `error`."""
    return str(error).removeprefix(_format_error_prefix(experiment, mode_name))


def _format_error_prefix(experiment: Experiment, mode_name: str) -> str:
    return f"{experiment.path}: mode {mode_name!r}: "


def list_mode_secrets(experiment: Experiment, mode_name: str) -> list[str]:
    """Return the values in a mode's settings and required variables that must not appear in error text."""
    mode = experiment.modes[mode_name]
    required_values = {name: os.environ[name] for name in mode.required_env if os.environ.get(name)}
    arguments = [expand_variables(argument, mode) for argument in (get_model(experiment, mode_name), *mode.args)]
    return [*list_secret_values(mode.env, arguments, mode.request), *list_secret_values(required_values, [], {})]


def get_model(experiment: Experiment, mode_name: str) -> str:
    """Return a mode's model as the experiment file states it, with `${NAME}` unexpanded."""
    return experiment.modes[mode_name].model or experiment.model


def expand_variables(text: str, mode: Mode) -> str:
    """Replace each `${NAME}` in `text` whose NAME is in `mode.required_env` and is set. Never store the result."""

    def expand_reference(match: re.Match[str]) -> str:
        if match[1] in mode.required_env:
            return os.environ.get(match[1]) or match[0]
        return match[0]

    return VARIABLE_REFERENCE_PATTERN.sub(expand_reference, text)


def check_required_env(experiment: Experiment, mode_name: str) -> None:
    """Raise an InputError that names each variable in a mode's `required_env` that is unset or empty."""
    missing_names = [name for name in experiment.modes[mode_name].required_env if not os.environ.get(name)]
    if missing_names:
        cause = f"required_env: {format_names(missing_names)} must be set in the environment"
        raise make_mode_error(experiment, mode_name, cause)


def check_launchable(experiment: Experiment, mode_name: str) -> None:
    """Raise an InputError if a mode lacks a required variable, its executable or its model file."""
    mode = experiment.modes[mode_name]
    check_required_env(experiment, mode_name)
    if mode.engine is None:
        return
    find_executable(experiment, mode_name)
    model = expand_variables(get_model(experiment, mode_name), mode)
    try:
        get_engine(mode.engine).check_model(model, experiment.directory)
    except InputError as error:
        raise make_mode_error(experiment, mode_name, str(error)) from None  # The cause is not redacted.


def find_executable(experiment: Experiment, mode_name: str) -> str:
    """Return the absolute path of a launched mode's program, or raise an InputError if it cannot be found."""
    mode = experiment.modes[mode_name]
    executable = mode.executable or get_engine(mode.engine).executable
    if os.sep in executable:
        executable_path = shutil.which(experiment.directory.resolve() / executable)
    else:
        executable_path = shutil.which(executable, path=mode.env.get("PATH")) or shutil.which(executable)
    if not executable_path:
        cause = f"cannot find {executable!r}; put it on PATH or set the mode's `executable`"
        raise make_mode_error(experiment, mode_name, cause)
    return str(Path(executable_path).absolute())


def build_environment(executable_path: str, env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` with the directory of `executable_path` at the end of PATH.

    An engine runs tools from its own virtual environment, such as ninja, which need not be activated.
    """
    tool_directory = Path(executable_path).resolve().parent
    return {**env, "PATH": f"{env.get('PATH', os.defpath)}{os.pathsep}{tool_directory}"}


def build_command(experiment: Experiment, mode_name: str) -> list[str]:
    """Return a launched mode's command without --host and --port. `${NAME}` is unexpanded, and nothing is masked."""
    mode = experiment.modes[mode_name]
    engine = get_engine(mode.engine)
    return [mode.executable or engine.executable, *engine.build_arguments(get_model(experiment, mode_name), mode.args)]


def get_served_model_name(experiment: Experiment, mode_name: str) -> str:
    """Return the `model` field that a mode's server expects in a request, with `${NAME}` unexpanded."""
    served_names = get_flag(experiment.modes[mode_name].args, "served-model-name") or ""
    return served_names.partition(" ")[0] or get_model(experiment, mode_name)


def build_endpoint(experiment: Experiment, mode_name: str, port: int | None = None) -> Endpoint:
    """Return the endpoint of a mode's server. `port` is where a launched mode listens.

    Raises:
        InputError: The variable in `api_key_env`, or one in `required_env`, is not set.
    """
    mode = experiment.modes[mode_name]
    check_required_env(experiment, mode_name)
    api_key = None
    if mode.api_key_env:
        api_key = os.environ.get(mode.api_key_env, "").strip()
        if not api_key:
            raise make_mode_error(experiment, mode_name, f"the environment variable {mode.api_key_env} is not set")
    return Endpoint(
        url=mode.url or f"http://{LOOPBACK_HOST}:{port}/v1",
        model=expand_variables(get_served_model_name(experiment, mode_name), mode),
        request_fields=mode.request,
        api_key=api_key,
        secret_values=tuple(list_mode_secrets(experiment, mode_name)),
    )


def count_required_gpus(mode: Mode) -> int:
    """Return the number of GPUs that `mode` needs. A mode with a `url` counts as one."""
    return get_engine(mode.engine).count_gpus(mode.args) if mode.engine else 1


def supports_teacher_forcing(experiment: Experiment, mode_name: str) -> bool:
    """Return whether `Server.compare_forced_output` can succeed. The lossy settings behind a `url` are unknown."""
    mode = experiment.modes[mode_name]
    return mode.engine is not None and get_engine(mode.engine).supports_teacher_forcing(mode.args)


def read_engine_version(experiment: Experiment, mode_name: str) -> str | None:
    """Return the version of a launched mode's engine, or None if the mode has a `url` or no version is reported."""
    if experiment.modes[mode_name].engine is None:
        return None
    return read_executable_version(find_executable(experiment, mode_name))


def read_executable_version(executable_path: str) -> str | None:
    """Run `executable_path --version`, and return the version in its output, if there is one."""
    process = subprocess.run([executable_path, "--version"], capture_output=True, text=True, check=False)
    for line in (process.stdout + process.stderr).splitlines():
        if line[:1].isdigit() or line.startswith("version:"):
            return line.removeprefix("version:").strip()
    return None
