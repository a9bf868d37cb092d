"""The `verify` command: test a router's predicted gain on unseen requests and live servers."""

import asyncio
from pathlib import Path

import pandas as pd

from rrlab.config.base import validate_model
from rrlab.config.experiment import Experiment
from rrlab.deploy.options import VerificationOptions
from rrlab.deploy.prediction import GainPredictor
from rrlab.deploy.results import VerificationResult
from rrlab.deploy.unseen_requests import select_unseen_requests
from rrlab.deploy.verification import VerificationRun
from rrlab.engines.launch import check_launchable
from rrlab.errors import InputError, format_names
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.report.verification import render_verification_page
from rrlab.routers.base import Router
from rrlab.routers.io import read_production_router
from rrlab.serve.certificate import CertificateCoverage
from rrlab.storage.atomic import write_json, write_text
from rrlab.storage.output_directory import OutputDirectory
from rrlab.storage.readers import PathLike
from rrlab.traces.io import read_traces, write_traces
from rrlab.traces.metadata import read_metadata
from rrlab.workflows.deployment import describe_hardware
from rrlab.workflows.experiment import load_experiment
from rrlab.workflows.inputs import prepare_inputs
from rrlab.workflows.options import parse_options

RESULT_NAME = "verify.json"
REPLAY_NAME = "replay.csv"
REPORT_NAME = "report.html"


def verify_router(
    experiment: PathLike, *, out: PathLike = "out/verify", force: bool = False, **options: object
) -> VerificationResult:
    """Replay unseen requests through the gateway and through the best single mode.

    Args:
        experiment: The experiment file, which defines the modes' servers.
        out: The directory for verify.json, replay.csv, report.html and the raw logs.
        force: Whether to replace files in `out` that this command did not write.
        **options: The fields of `VerificationOptions`. A value of None is ignored.

    Raises:
        InputError: An option or an input file is invalid, or too few requests are unseen.
        StorageError: An output file is protected.
        EngineError: A server did not start, or all requests of a side failed.
    """
    set_options = {name: value for name, value in options.items() if value is not None}
    validated_options = validate_model(VerificationOptions, set_options, "options")
    return _run_verification(load_experiment(experiment), validated_options, Path(out), force)


def _run_verification(
    experiment: Experiment, options: VerificationOptions, output_path: Path, force: bool
) -> VerificationResult:
    traces_path = options.traces or experiment.traces
    if not traces_path:
        raise InputError("--traces: name the traces that the router was trained on, for the prediction")
    input_paths = [*experiment.input_paths, traces_path, options.router, options.workload]
    file_names = [RESULT_NAME, REPLAY_NAME, REPORT_NAME]
    output_directory = OutputDirectory(output_path, "verify", file_names, inputs=input_paths, force=force)

    router = read_production_router(options.router, options.allow_unproven)
    CertificateCoverage(router, experiment).check_modes(options.router, options.allow_unproven)
    traces = read_traces(
        traces_path, options.columns, rename_modes=options.rename_modes, rename_tasks=options.rename_tasks
    )
    requests = select_unseen_requests(experiment, options, traces)
    load_name = options.build_load(len(requests)).name
    predictor = _create_predictor(experiment, router, traces_path, traces)
    prediction = predictor.predict_gain(router, str(options.router), load_name, options.build_demand(len(requests)))
    if prediction.best_static_mode not in experiment.modes:
        raise InputError(
            f"{traces_path}: its best single mode is {prediction.best_static_mode!r}; "
            f"{experiment.path} has {format_names(experiment.modes)}"
        )
    check_launchable(experiment, prediction.best_static_mode)  # It is launched only after the first routed phase.

    run = VerificationRun(experiment, options, router, prediction, requests, output_directory.create_run_directory())
    result = asyncio.run(run.run())
    with output_directory.stage() as staging_directory:
        write_traces(run.build_replay_table(), staging_directory / REPLAY_NAME)
        write_json(staging_directory / RESULT_NAME, result.to_dict())
        write_text(staging_directory / REPORT_NAME, render_verification_page(result))
    return result


def _create_predictor(experiment: Experiment, router: Router, traces_path: Path, traces: pd.DataFrame) -> GainPredictor:
    """Return a predictor for `traces` with the quality budget that `router` was trained under."""
    metadata = router.metadata
    lossless_modes = {*experiment.lossless_modes, *metadata.lossless}
    scoring_options = parse_options(
        {
            "traces": traces,
            "baseline": experiment.baseline,
            "lossless": [mode_name for mode_name in traces["mode"].unique() if mode_name in lossless_modes],
            "max_drop": metadata.max_drop_pp,
            "min_similarity": None if metadata.min_similarity_given is False else metadata.min_similarity,
            "max_disagreement": metadata.max_disagreement,
            "confidence": metadata.confidence,
            "per_task": metadata.per_task,
        }
    )
    inputs = prepare_inputs(scoring_options, None, [router])
    hardware = describe_hardware(read_metadata(traces_path), experiment)
    return GainPredictor(PolicyScorer(inputs.matrix, inputs.config), inputs.resolved.table, hardware)
