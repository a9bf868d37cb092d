"""The `gate` command: choose between two candidates, and keep the record of every decision."""

from rrlab.config.experiment import Experiment
from rrlab.config.gate import GateConfig
from rrlab.errors import InputError
from rrlab.gate.configuration import find_changed_parts, snapshot_configuration
from rrlab.gate.history import append_record, check_history_output, read_records
from rrlab.gate.records import GateStatus
from rrlab.gate.redaction import redact_record
from rrlab.gate.runner import run_trials
from rrlab.report.gate import render_worksheet
from rrlab.storage.atomic import write_text
from rrlab.storage.output_directory import OutputDirectory
from rrlab.storage.readers import PathLike
from rrlab.workflows.experiment import load_experiment
from rrlab.workloads.loading import load_workload
from rrlab.workloads.requests import Request

HISTORY_NAME = "decisions.jsonl"
WORKSHEET_NAME = "worksheet.html"


def run_gate(
    experiment_path: PathLike, *, out: PathLike = "out/gate", measure: bool = True, force: bool = False
) -> GateStatus:
    """Append a decision to decisions.jsonl, and write worksheet.html.

    Args:
        experiment_path: An experiment file with a `[gate]` table.
        out: The output directory.
        measure: If false, measure nothing and only check whether the last decision is stale.
        force: Whether to replace a worksheet.html that rrlab did not write. It never applies to decisions.jsonl.

    Returns:
        The last decision, with the parts of the configuration that have changed since it was made.

    Raises:
        InputError: The experiment is invalid, or `measure` is false and there is no decision.
        StorageError: An output file is protected.
    """
    experiment = load_experiment(experiment_path)
    config = experiment.gate
    if config is None:
        raise InputError(f"{experiment.path}: gate: this section is required, with `gate.primary` and `gate.fallback`")
    output_directory = OutputDirectory(out, "gate", [WORKSHEET_NAME], inputs=experiment.input_paths, force=force)
    history_path = output_directory.path / HISTORY_NAME
    if measure:
        check_history_output(history_path, experiment.input_paths)
    records = [redact_record(record, experiment) for record in read_records(history_path)]
    if not measure and not records:
        raise InputError(f"{history_path}: holds no decision yet; run the gate without --status first")

    requests = _load_gate_requests(experiment, config)
    configuration = snapshot_configuration(experiment, config, requests)
    if measure:
        record = run_trials(experiment, config, requests, configuration, output_directory)
        append_record(history_path, record)
        records.append(record)

    statuses = [GateStatus(record, find_changed_parts(record.configuration, configuration)) for record in records]
    with output_directory.stage() as staging_directory:
        write_text(staging_directory / WORKSHEET_NAME, render_worksheet(statuses, experiment.note))
    return statuses[-1]


def _load_gate_requests(experiment: Experiment, config: GateConfig) -> list[Request]:
    requests = load_workload(experiment.workload)
    if len(requests) < config.requests:
        raise InputError(
            f"{experiment.path}: gate.requests is {config.requests}, and the workload has only {len(requests)}; "
            "lower it, or add requests"
        )
    return requests[: config.requests]
