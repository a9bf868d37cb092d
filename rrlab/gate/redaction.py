"""Remove secrets from the error text in a candidate's measurements, which may quote a server or its log."""

import os
from dataclasses import replace

from rrlab.config.experiment import Experiment
from rrlab.config.secrets import redact_text
from rrlab.engines.launch import list_mode_secrets
from rrlab.gate.records import CandidateResult, GateCandidates, GateRecord
from rrlab.serve.auth import API_KEY_VARIABLE


def redact_record(record: GateRecord, experiment: Experiment) -> GateRecord:
    """Return `record` with every secret of `experiment` removed from its candidates' errors."""
    secret_values = _list_experiment_secrets(experiment)
    candidates = GateCandidates(
        primary=_redact_candidate(record.candidates.primary, secret_values),
        fallback=_redact_candidate(record.candidates.fallback, secret_values),
    )
    return replace(record, candidates=candidates)


def _list_experiment_secrets(experiment: Experiment) -> list[str]:
    secret_values = []
    key_variables = [experiment.serve.api_key_env or API_KEY_VARIABLE]
    for mode_name, mode in experiment.modes.items():
        secret_values += list_mode_secrets(experiment, mode_name)
        if mode.api_key_env:
            key_variables.append(mode.api_key_env)
    return secret_values + [os.environ[name].strip() for name in key_variables if name in os.environ]


def _redact_candidate(candidate: CandidateResult, secret_values: list[str]) -> CandidateResult:
    if candidate.readings.error is None:
        return candidate
    error = redact_text(candidate.readings.error, secret_values)
    return replace(candidate, readings=replace(candidate.readings, error=error))
