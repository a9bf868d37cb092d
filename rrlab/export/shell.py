"""Format a mode's launch as shell text, with references to variables in place of its secrets."""

import shlex
from collections.abc import Container, Iterable
from pathlib import Path

from rrlab.config.engine_args import parse_flags, remove_flags
from rrlab.config.experiment import Experiment
from rrlab.config.modes import Mode
from rrlab.config.secrets import KEY_FLAGS, externalize_arguments, split_environment
from rrlab.config.speculation import uses_scheduler_plugin
from rrlab.engines.launch import VARIABLE_REFERENCE_PATTERN, build_command
from rrlab.engines.plugin_environment import PLUGIN_VARIABLES
from rrlab.engines.registry import get_engine
from rrlab.export.variables import VariableTable
from rrlab.export.vllm_plugin import get_plugin_directory_name


def add_required_variables(mode: Mode, mode_name: str, variables: VariableTable) -> None:
    """Add the `required_env` of `mode` to `variables`. Call it before `format_command`, to keep their names."""
    for variable_name in mode.required_env:
        variables.add_variable(variable_name, None, f"`required_env` of mode {mode_name!r}")


def find_key_variables(mode: Mode) -> dict[str, str]:
    """Return the variable that replaces each flag of `mode` that takes a key."""
    flags = parse_flags(mode.args)
    return {flag: name for flag, name in get_engine(mode.engine).key_variables.items() if flag in flags}


def format_variable_checks(names: Iterable[str]) -> list[str]:
    """Return lines that end the script if one of the variables `names` is unset or empty."""
    return [f': "${{{name}:?must be set}}"' for name in names]


def format_plugin_directory(output_path: Path) -> str:
    """Return the line that sets `plugin_directory` in the script `output_path`. It must precede any `cd`."""
    directory_name = shlex.quote(get_plugin_directory_name(output_path))
    return f'plugin_directory="$(dirname "$(realpath "$0")")"/{directory_name}'


def format_command(experiment: Experiment, mode_name: str, variables: VariableTable) -> list[str]:
    """Return the quoted words of a mode's command, without --host and --port, and add its secrets to `variables`.

    The command of a mode with the scheduler plug-in needs the line from `format_plugin_directory`.
    """
    mode = experiment.modes[mode_name]
    executable, *arguments = build_command(experiment, mode_name)
    words = _format_environment(mode, mode_name, experiment.directory, variables)
    words.append(shlex.quote(executable))
    return words + _format_arguments(arguments, mode, mode_name, variables)


def _format_environment(mode: Mode, mode_name: str, directory: Path, variables: VariableTable) -> list[str]:
    has_plugin = uses_scheduler_plugin(mode.args)
    env = PLUGIN_VARIABLES | mode.env if has_plugin else mode.env
    harmless_settings, _ = split_environment(env)
    values = {}
    for name, value in env.items():
        if name in harmless_settings:
            values[name] = shlex.quote(value)
        else:
            variable_name = variables.add_variable(name, value, f"`env.{name}` of mode {mode_name!r}")
            values[name] = _format_reference(variable_name)
    if has_plugin:
        other_paths = f":{values['PYTHONPATH']}" if "PYTHONPATH" in values else '"${PYTHONPATH:+:$PYTHONPATH}"'
        values["PYTHONPATH"] = _format_reference("plugin_directory") + other_paths
    if mode.executable and "/" in mode.executable:
        # The engine was measured with the tools of its own environment; see `build_environment`.
        tool_directory = (directory / mode.executable).resolve().parent
        values["PATH"] = f"{values.get('PATH', _format_reference('PATH'))}:{shlex.quote(str(tool_directory))}"
    if not values:
        return []
    return ["env", *(shlex.quote(f"{name}=") + value for name, value in values.items())]


def _format_arguments(arguments: list[str], mode: Mode, mode_name: str, variables: VariableTable) -> list[str]:
    arguments = remove_flags(arguments, KEY_FLAGS)
    public_arguments, preferred_names = externalize_arguments(arguments)
    remaining_names = iter(preferred_names)
    words = []
    for argument, public_argument in zip(arguments, public_arguments, strict=True):
        if public_argument == argument:
            words.append(_quote_argument(argument, mode.required_env))
            continue
        preferred_name = next(remaining_names)
        flag_prefix = public_argument.removesuffix(f"${{{preferred_name}}}")
        description = f"the value that it replaces in the command of mode {mode_name!r}"
        variable_name = variables.add_variable(preferred_name, argument.removeprefix(flag_prefix), description)
        words.append(_quote_argument(f"{flag_prefix}${{{variable_name}}}", [variable_name]))
    return words


def _quote_argument(argument: str, variable_names: Container[str]) -> str:
    """Quote `argument` so that the shell expands only the `${NAME}` references to `variable_names`."""
    word = ""
    literal_start = 0
    for match in VARIABLE_REFERENCE_PATTERN.finditer(argument):
        if match[1] in variable_names:
            if match.start() > literal_start:
                word += shlex.quote(argument[literal_start : match.start()])
            word += _format_reference(match[1])
            literal_start = match.end()
    if literal_start < len(argument) or not word:
        word += shlex.quote(argument[literal_start:])
    return word


def _format_reference(variable_name: str) -> str:
    return f'"${{{variable_name}}}"'
