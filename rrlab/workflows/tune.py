"""`rrlab tune`: search a rule table's thresholds and modes, or a learner's hyperparameters."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Unpack

import pandas as pd
from optuna.storages import BaseStorage, InMemoryStorage

from rrlab.config.experiment import ExperimentSource
from rrlab.deploy.demand import DeploymentOptions
from rrlab.errors import InputError, format_names
from rrlab.evaluate.seen_requests import encode_seen_requests
from rrlab.executors import open_executor
from rrlab.learn.trainers.registry import RULE_TUNED_ROUTER, TUNABLE_ROUTER_NAMES
from rrlab.report.tuning import describe_deployed_gains, describe_tuned_table, format_untested_rules
from rrlab.report.tuning_page import render_tuning_page
from rrlab.stats.intervals import MIN_GROUPS
from rrlab.storage.atomic import write_json, write_text
from rrlab.storage.output_directory import OutputDirectory
from rrlab.storage.protection import check_output
from rrlab.storage.readers import PathLike, wrap_os_errors
from rrlab.traces.delimited import write_csv
from rrlab.tuning.constraints import Bound
from rrlab.tuning.holdout import split_holdout
from rrlab.tuning.hyperparameters import DEFAULT_LEARNER_TRIALS, tune_hyperparameters
from rrlab.tuning.results import RuleTuningResult, TuningResult
from rrlab.tuning.rule_tuning import (
    DEFAULT_RULE_TRIALS,
    MAX_FRONT_TABLES,
    RuleSearchOptions,
    format_front_file_name,
    tune_rule_table,
)
from rrlab.tuning.search import StudyRunner, is_study_log
from rrlab.tuning.study_id import compute_study_id
from rrlab.tuning.study_storage import open_study_storage
from rrlab.workflows.deployment import read_deployment_options
from rrlab.workflows.inputs import PreparedInputs, list_input_paths, prepare_inputs
from rrlab.workflows.keywords import RunOptions, expand_run_options
from rrlab.workflows.options import ValidatedOptions, parse_options
from rrlab.workflows.shared_gpu_tuning import SharedGpuTuning
from rrlab.workflows.tuning_result import TuningResultDict

STUDY_LOG_NAME = "study.log"
FRONT_COLUMNS = [
    "file",
    "latency_ms",
    "speedup",
    "energy_ratio",
    "score_delta_pp",
    "similarity",
    "quality",
    "disagreement",
]


@dataclass(frozen=True)
class _TuningTargets:
    """What one invocation tunes."""

    has_rule: bool
    rule_options: RuleSearchOptions
    learner_names: list[str]

    @property
    def file_names(self) -> list[str]:
        """Return the files that the invocation may write, apart from study.log."""
        names = ["tune.json", "report.html"]
        if self.has_rule:
            names += ["tuned.json", "sensitivity.csv"]
        if self.rule_options.has_front:
            names += ["front.csv", *(format_front_file_name(index + 1) for index in range(MAX_FRONT_TABLES))]
        if self.learner_names:
            names.append("params.json")
        return names

    @property
    def stale_patterns(self) -> list[str]:
        """Return the files that would describe an earlier table than the new tuned.json."""
        return ["sensitivity.csv", "front.csv", format_front_file_name("*")] if self.has_rule else []


@expand_run_options(omit=("gpus",))
def tune(
    experiment: ExperimentSource | None = None,
    *,
    out: PathLike | None = "out/tune",
    trials: int | None = None,
    freeze: str | Sequence[str] | None = None,
    bounds: Mapping[str, Bound] | Sequence[str] | None = None,
    front: bool = False,
    ray: str | None = None,
    force: bool = False,
    **options: Unpack[RunOptions],
) -> TuningResultDict:
    """Tune a rule table's thresholds and modes, or the hyperparameters of learners.

    The search sees 70% of the requests, and its result is scored on the rest. A rule table's parameters have names such
    as "rule1.prompt_tokens.max", "rule1.mode" and "default.mode". In `freeze` and `bounds`, a leading part such as
    "rule1", or a glob such as "*.mode", selects several.

    Args:
        experiment: An experiment, as a file or a dict. Its missing traces are collected first. Without it or
            `traces`, the bundled experiment is used.
        out: The directory for the results, or None to write nothing. A study in its study.log resumes if the traces
            and options are the same.
        trials: The total number of trials in each study, including those of earlier runs. The default is 200 for a
            rule table and 30 for a learner.
        freeze: The parameters that keep their value.
        bounds: For a threshold, its (low, high), either of which may be None. For a mode, the list of permitted modes.
        front: Also search the rule table's Pareto front of latency, energy and quality.
        ray: The address of a Ray cluster to run the trials on. The default is this machine's cores.
        force: Replace files in `out` that this command did not write. It does not apply to study.log.
        rule: The rule table to tune: a file, a dict or a loaded router. The default has RequestRouter's structure.
        routers: The learners to tune instead (tree, gbm, mlp or table), or as well if it includes "rule-tuned".

    Returns:
        The content of tune.json, with `to_frame()`, `plot()`, `router` and `studies`.

    Raises:
        InputError: An input or option is invalid, or a file in `out` is protected.
    """
    validated = parse_options({"experiment": experiment, **options})
    return execute_tuning(
        validated, out=out, trials=trials, freeze=freeze, bounds=bounds, front=front, ray=ray, force=force
    )


def execute_tuning(
    validated: ValidatedOptions,
    *,
    out: PathLike | None,
    trials: int | None,
    freeze: str | Sequence[str] | None,
    bounds: Mapping[str, Bound] | Sequence[str] | None,
    front: bool,
    ray: str | None,
    force: bool,
) -> TuningResultDict:
    """Do what `tune` does, for options that are already validated."""
    if trials is not None and trials < 1:
        raise InputError(f"options: trials: must be at least 1, got {trials}")
    patterns = [freeze] if isinstance(freeze, str) else freeze or []
    targets = _select_targets(validated.routers or [], RuleSearchOptions(front, patterns, _list_bounds(bounds or {})))
    if validated.gpus > 1:
        raise InputError(f"options: gpus: tune simulates one GPU, got {validated.gpus}; give the load of one")
    deployment_options = read_deployment_options(validated)
    output = None
    if out is not None:
        input_paths = list_input_paths(validated, Path(out))
        output = OutputDirectory(out, "tune", targets.file_names, inputs=input_paths, force=force)
        check_output(output.path / STUDY_LOG_NAME, inputs=input_paths, is_own=is_study_log)

    inputs = prepare_inputs(validated, None if output is None else output.path)
    inputs.require_groups(MIN_GROUPS, "tuning")
    if output is None:
        storage: BaseStorage = InMemoryStorage()
        return TuningResultDict(
            _run_studies(inputs, targets, deployment_options, storage, trials, ray), inputs, storage
        )
    log_path = output.path / STUDY_LOG_NAME
    with wrap_os_errors(log_path):
        storage = open_study_storage(log_path)
        result = _run_studies(inputs, targets, deployment_options, storage, trials, ray)
    with output.stage(targets.stale_patterns) as staging_directory:
        _write_result(staging_directory, result, inputs)
    return TuningResultDict(result, inputs, storage)


def _list_bounds(bounds: Mapping[str, Bound] | Sequence[str]) -> list[tuple[str, Bound]]:
    """Return (pattern, bound) pairs, from a mapping or from the command line's NAME=VALUE texts."""
    if isinstance(bounds, Mapping):
        return list(bounds.items())
    pairs: list[tuple[str, Bound]] = []
    for text in bounds:
        pattern, separator, bound = text.partition("=")
        if not separator:
            raise InputError(f"options: bounds: expected NAME=LOW:HIGH or NAME=MODE,MODE, got {text!r}")
        pairs.append((pattern, bound))
    return pairs


def _select_targets(router_names: list[str], rule_options: RuleSearchOptions) -> _TuningTargets:
    learner_names = [name for name in dict.fromkeys(router_names) if name != RULE_TUNED_ROUTER]
    untunable_names = [name for name in learner_names if name not in TUNABLE_ROUTER_NAMES]
    if untunable_names:
        raise InputError(
            f"options: routers: {format_names(untunable_names)} has no hyperparameters to tune; "
            f"choose from {format_names(TUNABLE_ROUTER_NAMES)}"
        )
    has_rule = rule_options.has_front or not learner_names or RULE_TUNED_ROUTER in router_names
    if not has_rule and (rule_options.freeze or rule_options.bounds):
        raise InputError(f"options: freeze and bounds apply to a rule table; add the router {RULE_TUNED_ROUTER!r}")
    return _TuningTargets(has_rule, rule_options, learner_names)


def _run_studies(
    inputs: PreparedInputs,
    targets: _TuningTargets,
    deployment_options: DeploymentOptions,
    storage: BaseStorage,
    trial_count: int | None,
    ray_address: str | None,
) -> TuningResult:
    config = inputs.config
    split = split_holdout(inputs.matrix, config)
    shared_gpu = SharedGpuTuning(inputs, split, deployment_options)
    study_id = compute_study_id(inputs.matrix, config)
    with open_executor(ray_address, config.has_user_plugins) as executor:
        rule_runner = StudyRunner(storage, study_id, trial_count or DEFAULT_RULE_TRIALS, config.seed, executor)
        learner_runner = replace(rule_runner, trial_count=trial_count or DEFAULT_LEARNER_TRIALS)
        rule = None
        if targets.has_rule:
            rule = tune_rule_table(
                split, config, rule_runner, targets.rule_options, inputs.rule_quality, shared_gpu.choose_thresholds
            )
        learners = [tune_hyperparameters(name, split, config, learner_runner) for name in targets.learner_names]
    notes = [*inputs.warnings, *inputs.notes]
    if rule is not None and rule.untested_rule_numbers:
        notes.append(format_untested_rules(rule))
    if rule is not None and rule.keeps_initial_table:
        notes.append("Your rule table is kept: it is certified, and the search's best one was worse.")
    if rule is not None and config.rule_saw_requests:
        notes.append(
            "The given rule table was chosen on these requests, so certifying a mix of modes that is tuned from it "
            "takes fresh requests."
        )
    deployed_gains = [] if rule is None else shared_gpu.predict_gains(rule.tuned_table)
    if rule is not None:
        notes += describe_tuned_table(rule, config.budget)
        notes += describe_deployed_gains(rule, deployed_gains)
    return TuningResult(
        len(split.test_scorer.matrix), notes, rule, learners, deployed_gains or [], rule_runner.study_names
    )


def _write_result(directory: Path, result: TuningResult, inputs: PreparedInputs) -> None:
    if result.rule is not None:
        _write_rule_files(directory, result.rule, inputs)
    if result.learners:
        tuned_values = {learner.name: learner.hyperparameters for learner in result.learners}
        write_json(directory / "params.json", inputs.config.hyperparameters.model_dump() | tuned_values)
    seen_requests = {} if result.rule is None else encode_seen_requests(inputs.matrix, result.rule.initial_table)
    write_text(directory / "report.html", render_tuning_page(result, inputs.config.budget, seen_requests))
    write_json(directory / "tune.json", result.to_dict())


def _write_rule_files(directory: Path, rule: RuleTuningResult, inputs: PreparedInputs) -> None:
    inputs.save_router(rule.tuned_table, rule.tuned_quality, directory / "tuned.json")
    sensitivity_rows = [
        {"rule": curve.rule, "feature": curve.feature, "side": curve.side, **asdict(point)}
        for curve in (threshold.sensitivity for threshold in rule.thresholds)
        for point in curve.points
    ]
    if sensitivity_rows:
        write_csv([pd.DataFrame(sensitivity_rows)], directory / "sensitivity.csv")
    for front_table in rule.front:
        inputs.save_router(front_table.table, front_table.quality, directory / front_table.file_name)
    if rule.front:
        front_rows = [front_table.to_dict() for front_table in rule.front]
        write_csv([pd.DataFrame(front_rows)[FRONT_COLUMNS]], directory / "front.csv")
