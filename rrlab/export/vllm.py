"""Export a rule table as a script with one `vllm serve` command."""

import json
import logging
import os
import re
import shlex
from pathlib import Path

from rrlab.config.engine_args import get_flag, parse_flag_groups
from rrlab.config.experiment import Experiment
from rrlab.config.modes import Mode
from rrlab.config.secrets import mask_request_fields
from rrlab.config.speculation import remove_draft_limit, uses_scheduler_plugin
from rrlab.engines.launch import build_command, get_model
from rrlab.engines.vllm import VllmEngine
from rrlab.errors import InputError, format_names
from rrlab.export.base import ExportBundle, ExportFile, format_comment
from rrlab.export.shell import (
    add_required_variables,
    find_key_variables,
    format_command,
    format_plugin_directory,
    format_variable_checks,
)
from rrlab.export.single_engine import plan_engine
from rrlab.export.variables import VariableTable
from rrlab.export.vllm_plugin import export_table_plugin
from rrlab.features.names import TASK
from rrlab.routers.rule_table import RuleTable

logger = logging.getLogger(__name__)

# The first two lines identify a file as an export; see rrlab.storage.signatures.
HEADER = """#!/bin/bash
# The vLLM server of an rrlab rule table. Arguments of this script, such as --port, are passed to it.
set -eu"""
ALTERNATIVE = "Use `rrlab serve`, or `--to launch` with `--to litellm`"


def export_vllm(table: RuleTable, output_path: Path, experiment: Experiment | None) -> ExportBundle:
    """Generate the script and, if `table` chooses speculation by request, the scheduler plug-in."""
    if experiment is None:
        raise InputError("--experiment: name the experiment, which says how each mode is launched")
    try:
        _check_engines(table, experiment)
        plan = plan_engine(table, experiment)
        _check_request_fields(table, experiment)
    except ValueError as error:
        message = f"{experiment.path}: one `vllm serve` command cannot run this rule table: {error}. {ALTERNATIVE}"
        raise InputError(message) from error

    caveats = _list_request_caveats(experiment.modes[table.default])
    plugin_files = []
    if plan.draft_lengths is not None:
        caveats += _list_plugin_caveats(table, experiment)
        plugin_files.append(export_table_plugin(output_path, table, plan.draft_lengths))
    for caveat in caveats:
        logger.warning("%s: %s", output_path, caveat)

    args = _add_served_model_name(plan.args, experiment, table.default)
    mode = experiment.modes[table.default].model_copy(update={"args": args})
    variables = VariableTable()
    lines = [HEADER, *map(format_comment, [*table.describe_decisions(), *caveats])]
    lines += _format_launch(experiment.replace_modes({table.default: mode}), table.default, output_path, variables)
    script = ExportFile(output_path.name, "\n".join(lines) + "\n", is_executable=True, is_source=True)
    return ExportBundle([script, *plugin_files], variables.names)


def _check_engines(table: RuleTable, experiment: Experiment) -> None:
    for mode_name in table.modes:
        if experiment.modes[mode_name].engine != VllmEngine.name:
            raise ValueError(f'mode {mode_name!r} does not have `engine = "{VllmEngine.name}"`')


def _get_baseline(experiment: Experiment) -> Mode:
    return experiment.modes[str(experiment.baseline)]


def _check_request_fields(table: RuleTable, experiment: Experiment) -> None:
    """Reject request fields that are part of a mode. Those that the baseline has too describe the clients' traffic."""
    baseline_fields = remove_draft_limit(_get_baseline(experiment).request)
    default_fields = remove_draft_limit(experiment.modes[table.default].request)
    for mode_name in table.modes:
        fields = remove_draft_limit(experiment.modes[mode_name].request)
        names = [name for name, value in fields.items() if value != baseline_fields.get(name)]
        names += sorted(fields.keys() ^ default_fields.keys())
        if names:
            raise ValueError(
                f"mode {mode_name!r} is defined by {format_names(dict.fromkeys(names))} in `request`, and vLLM "
                "cannot add fields to requests"
            )


def _list_request_caveats(mode: Mode) -> list[str]:
    fields = remove_draft_limit(mode.request)
    if not fields:
        return []
    fields_text = json.dumps(mask_request_fields(fields), default=str)
    return [f"Clients must send the request fields that the experiment was measured with: {fields_text}"]


def _list_plugin_caveats(table: RuleTable, experiment: Experiment) -> list[str]:
    caveats = ["The scheduler plug-in starts only on a version of vLLM in its TESTED_VERSIONS."]
    unmeasured_names = [name for name in table.modes if not uses_scheduler_plugin(experiment.modes[name].args)]
    if unmeasured_names:
        caveats.append(
            f"The latencies of {format_names(unmeasured_names)} were measured without the plug-in, and may be higher "
            "with it. Measure them with the presets 'drafts_on' and 'drafts_off'."
        )
    if TASK in table.features:
        caveats.append('Clients name the task in the request field {"vllm_xargs": {"rrlab_task": NAME}}.')
    return caveats


def _add_served_model_name(args: list[str], experiment: Experiment, mode_name: str) -> list[str]:
    """Return `args` with the name that clients use for the baseline, if the mode would be served under another."""
    if get_flag(args, "served-model-name"):
        return args
    for group in parse_flag_groups(_get_baseline(experiment).args):
        if group.name == "served-model-name":
            return [*args, *group.arguments]
    if get_model(experiment, mode_name) == experiment.model:
        return args
    return [*args, "--served-model-name", experiment.model]


def _format_launch(experiment: Experiment, mode_name: str, output_path: Path, variables: VariableTable) -> list[str]:
    """Return the lines that check the environment and run a mode's command, and add its secrets to `variables`."""
    mode = experiment.modes[mode_name]
    add_required_variables(mode, mode_name, variables)
    for flag, variable_name in find_key_variables(mode).items():
        variables.add_variable(variable_name, None, f"the value of --{flag}")
    words = ["exec", *format_command(experiment, mode_name, variables), '"$@"']

    lines = [*map(format_comment, variables.describe_variables()), *format_variable_checks(variables.names)]
    if uses_scheduler_plugin(mode.args):
        lines.append(format_plugin_directory(output_path))
    if _has_relative_path(experiment, mode_name):
        lines.append(f"cd {shlex.quote(str(experiment.directory.resolve()))}")
    lines.append(" \\\n  ".join(" ".join(group.arguments) for group in parse_flag_groups(words)))
    return lines


def _has_relative_path(experiment: Experiment, mode_name: str) -> bool:
    """Return whether a mode's launch names a file relative to the experiment, and so must run in its directory."""
    texts = [*build_command(experiment, mode_name), *experiment.modes[mode_name].env.values()]
    candidates = [part for text in texts for part in (text, *re.split(r'["=:]', text))]
    relative_paths = [part for part in candidates if part and not part.startswith(os.sep)]
    return any((experiment.directory / path).exists() for path in relative_paths)
