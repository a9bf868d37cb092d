"""Export a shell script that launches a table's modes, with device shares that let them be resident together."""

import shlex
from pathlib import Path

from rrlab.config.experiment import Experiment
from rrlab.config.servers import group_modes_by_server
from rrlab.config.speculation import uses_scheduler_plugin
from rrlab.engines.memory import MemoryFootprint
from rrlab.engines.memory_plan import DeviceMemory, ModePlan, measure_device_memory, plan_memory, sum_fixed_bytes
from rrlab.engines.process import build_listen_args
from rrlab.errors import InputError, format_names
from rrlab.export.base import ExportBundle, ExportFile, assign_ports, format_comment
from rrlab.export.shell import (
    add_required_variables,
    find_key_variables,
    format_command,
    format_plugin_directory,
    format_variable_checks,
)
from rrlab.export.variables import VariableTable
from rrlab.export.vllm_plugin import export_plugin
from rrlab.hardware.gpu import MB
from rrlab.routers.rule_table import RuleTable

# The first two lines identify a file as an export; see rrlab.storage.signatures.
HEADER = """#!/bin/bash
# The servers of an rrlab rule table. They start one at a time, since each measures the free memory.
# When one of them or this script ends, they all do.
set -eu"""
PROCESS_CONTROL = """trap 'kill $(jobs -p) 2>/dev/null' EXIT
wait_until_ready() {
  until curl -sf --noproxy '*' -o /dev/null "http://127.0.0.1:$1/health"; do kill -0 $!; sleep 1; done
}"""


def export_launch_script(table: RuleTable, output_path: Path, experiment: Experiment | None) -> ExportBundle:
    """Generate a script that starts each server of the table's launched modes on its own port."""
    if experiment is None:
        raise InputError("--experiment: name the experiment, which says how each mode is launched")
    launched_names = [name for name in table.modes if experiment.modes[name].engine]
    if not launched_names:
        raise InputError(
            f"{experiment.path}: {format_names(table.modes)} are given by `url`, so there is nothing to launch"
        )
    device = measure_device_memory(experiment)
    plans = plan_memory(experiment, table.modes, device)
    _check_modes_fit(experiment, plans, device)
    servers = group_modes_by_server(experiment, launched_names)
    ports = assign_ports(table, experiment)
    experiment = experiment.replace_modes({name: plan.mode for name, plan in plans.items()})

    variables = VariableTable()
    for mode_name, *_ in servers.values():
        add_required_variables(experiment.modes[mode_name], mode_name, variables)

    key_variable_names = []
    server_lines = []
    for mode_names in servers.values():
        mode_name = mode_names[0]
        server_lines += ["", format_comment(_describe_memory(mode_names, plans[mode_name].footprint, device))]
        if len(mode_names) > 1:
            server_lines.append(
                format_comment("The client selects one of these modes by sending its `request` fields.")
            )
        for flag, variable_name in find_key_variables(experiment.modes[mode_name]).items():
            server_lines.append(
                format_comment(f"--{flag} is omitted. The engine reads it from {variable_name}: set it.")
            )
            key_variable_names.append(variable_name)
        words = [*format_command(experiment, mode_name, variables), *build_listen_args(ports[mode_name]), "&"]
        server_lines += [" ".join(words), f"wait_until_ready {ports[mode_name]}"]

    lines = [HEADER, *map(format_comment, variables.describe_variables())]
    # All variables are checked first, because a server can take minutes to start.
    lines += [*format_variable_checks(variables.names), PROCESS_CONTROL]
    plugin_files = []
    if any(uses_scheduler_plugin(experiment.modes[mode_name].args) for mode_name in launched_names):
        lines.append(format_plugin_directory(output_path))
        plugin_files.append(export_plugin(output_path))
    lines += [f"cd {shlex.quote(str(experiment.directory.resolve()))}", *server_lines, "", "wait -n", ""]
    script = ExportFile(output_path.name, "\n".join(lines), is_executable=True, is_source=True)
    return ExportBundle([script, *plugin_files], list(dict.fromkeys([*variables.names, *key_variable_names])))


def _check_modes_fit(experiment: Experiment, plans: dict[str, ModePlan], device: DeviceMemory) -> None:
    total_bytes = sum_fixed_bytes(plans)
    if total_bytes > device.limit_bytes:
        raise InputError(
            f"{experiment.path}: {format_names(plans)} need {total_bytes / MB:,.0f} MB together, and the limit is "
            f"{device.limit_bytes / MB:,.0f} MB; set serve.memory_mb to the device's, or let `rrlab serve` switch them"
        )


def _describe_memory(mode_names: list[str], footprint: MemoryFootprint, device: DeviceMemory) -> str:
    device_share = footprint.fixed_bytes / device.total_bytes
    pool_tokens = (footprint.kv_pool_bytes or 0) // footprint.kv_bytes_per_token
    return (
        f"{', '.join(mode_names)}: {footprint.fixed_bytes / MB:,.0f} MB, "
        f"{device_share:.0%} of {device.total_bytes / MB:,.0f} MB, with a KV cache of {pool_tokens:,} tokens"
    )
