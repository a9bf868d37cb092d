"""Run the gate once: measure both candidates and build the record of the decision."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from rrlab.config.experiment import Experiment
from rrlab.config.gate import GateCandidate, GateConfig
from rrlab.engines.launch import build_endpoint, check_launchable
from rrlab.engines.memory_plan import DeviceMemory, plan_memory
from rrlab.features.tokenizer import load_tokenizer
from rrlab.gate.configuration import list_gate_modes
from rrlab.gate.decision import choose_candidate, evaluate_candidate
from rrlab.gate.measurement import measure_candidate
from rrlab.gate.records import FORMAT_VERSION, CandidateResult, GateCandidates, GateRecord, GateSnapshot
from rrlab.gate.redaction import redact_record
from rrlab.serve.auth import read_api_key
from rrlab.storage.output_directory import OutputDirectory
from rrlab.workloads.requests import Request

# Whether a mode fits is a measurement, so the settings are checked against a device on which everything fits.
UNLIMITED_DEVICE = DeviceMemory(limit_bytes=math.inf, total_bytes=2**40)


def run_trials(
    experiment: Experiment,
    config: GateConfig,
    requests: Sequence[Request],
    configuration: GateSnapshot,
    output_directory: OutputDirectory,
) -> GateRecord:
    """Measure both candidates on `requests`, and return the record of the decision, without secrets.

    `configuration` is stored in the record. The raw logs go to a new run directory in `output_directory`.

    Raises:
        InputError: The experiment is misconfigured. A candidate that fails is a result, not an error.
    """
    start_time = datetime.now(UTC)
    _check_settings(experiment, config)
    run_directory = output_directory.create_run_directory()

    def run_trial(candidate: GateCandidate, log_directory: Path) -> CandidateResult:
        measurements = measure_candidate(experiment, candidate, requests, log_directory)
        return evaluate_candidate(config, candidate, measurements)

    candidates = GateCandidates(
        primary=run_trial(config.primary, run_directory / "primary"),
        fallback=run_trial(config.fallback, run_directory / "fallback"),
    )
    record = GateRecord(
        format=FORMAT_VERSION,
        time=start_time.isoformat(timespec="seconds"),
        decision=choose_candidate(candidates),
        candidates=candidates,
        logs=run_directory.relative_to(output_directory.path).as_posix(),
        configuration=configuration,
    )
    return redact_record(record, experiment)


def _check_settings(experiment: Experiment, config: GateConfig) -> None:
    """Raise the configuration errors that would stop the gateway, so that none is recorded as a candidate's failure."""
    read_api_key(experiment)
    if experiment.tokenizer:
        load_tokenizer(experiment.tokenizer, experiment.directory)
    for mode_name in list_gate_modes(config):
        check_launchable(experiment, mode_name)
        build_endpoint(experiment, mode_name)
        plan_memory(experiment, [mode_name], UNLIMITED_DEVICE)
