"""Run resumable Optuna studies that are stored in one journal file."""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import process_time

import optuna
from optuna.samplers import NSGAIISampler, TPESampler
from optuna.storages import BaseStorage
from optuna.trial import BaseTrial, FixedTrial, TrialState
from pydantic import BaseModel, ValidationError

from rrlab.executors import Executor, LocalExecutor, ProcessExecutor
from rrlab.progress import report_progress, track_items
from rrlab.storage.readers import wrap_os_errors

TRIAL_BATCH_SIZE = 8  # independent of the number of workers, so that a seed gives the same study on any executor
MIN_FORKED_TRIAL_S = 0.05  # for shorter trials, starting the workers of a batch takes longer than it saves
STUDY_NAME_PATTERN = re.compile(r".+-[0-9a-f]{16}")

type TrialParameters = dict[str, str | float]
type TrialObjective = Callable[[BaseTrial], Sequence[float]]


@dataclass(frozen=True)
class StudyRunner:
    """Runs the studies of one tuning job."""

    storage: BaseStorage
    study_id: str  # from `compute_study_id`
    trial_count: int  # for each study, including the trials of earlier runs
    seed: int
    executor: Executor
    # The stored name of each study that was run. Copies from `dataclasses.replace` share it.
    study_names: dict[str, str] = field(default_factory=dict)

    def minimize_objective(
        self,
        name: str,
        objective: TrialObjective,
        initial_points: Sequence[TrialParameters],
        metric_names: Sequence[str] = (),
    ) -> list[TrialParameters]:
        """Run or resume the study `name`.

        Args:
            name: The study's name within this job.
            objective: Returns one or more values to minimise. It must suggest the same parameters in every trial.
            initial_points: Parameters to try first. At least one is required.
            metric_names: The name of each value of `objective`, for the axes of Optuna's plots.

        Returns:
            The parameters of the Pareto-optimal trials, sorted by their values. Of equal trials, the first is kept.
        """
        # One evaluation gives the parameter distributions and the number of objectives.
        probe = FixedTrial(initial_points[0])
        report_progress(f"Tuning {name}")
        start_s = process_time()
        objective_count = len(objective(probe))
        executor = self._select_executor(trial_s=process_time() - start_s)
        study = self._load_study(name, objective_count)
        existing_trials = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.WAITING])
        completed_count = sum(trial.state == TrialState.COMPLETE for trial in existing_trials)
        enqueued_points = [trial.system_attrs.get("fixed_params") for trial in existing_trials]
        with warnings.catch_warnings(category=optuna.exceptions.ExperimentalWarning, action="ignore"):
            if metric_names and study.metric_names is None:
                study.set_metric_names(list(metric_names))
            seed = self.seed + completed_count  # A resumed study must not repeat its first draws.
            if objective_count == 1:
                study.sampler = TPESampler(seed=seed, constant_liar=True)
            else:
                study.sampler = NSGAIISampler(seed=seed)
            for point in initial_points:
                if point not in enqueued_points:
                    study.enqueue_trial(point)
            for first_index in range(completed_count, self.trial_count, TRIAL_BATCH_SIZE):
                batch_size = min(TRIAL_BATCH_SIZE, self.trial_count - first_index)
                trials = [study.ask(probe.distributions) for _ in range(batch_size)]
                jobs = [partial(objective, FixedTrial(trial.params)) for trial in trials]
                with closing(executor.run_jobs(jobs)) as results:
                    tracked_results = track_items(results, f"Tuning {name}", self.trial_count, first_index)
                    for trial, values in zip(trials, tracked_results, strict=True):
                        study.tell(trial, values)
        parameters_by_values = {tuple(trial.values): trial.params for trial in reversed(study.best_trials)}
        return [parameters_by_values[values] for values in sorted(parameters_by_values)]

    def has_parameter(self, name: str, parameter_name: str) -> bool:
        """Return whether the study `name` is stored, and has a trial with `parameter_name`."""
        try:
            study = optuna.load_study(study_name=self._format_study_name(name), storage=self.storage)
        except KeyError:
            return False
        return any(
            parameter_name in trial.params or parameter_name in trial.system_attrs.get("fixed_params", ())
            for trial in study.get_trials(deepcopy=False)
        )

    def _format_study_name(self, name: str) -> str:
        return f"{name}-{self.study_id}"

    def _load_study(self, name: str, objective_count: int) -> optuna.Study:
        """Load or create the study, and fail the trials that an interrupted run left running."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(
            storage=self.storage,
            study_name=self._format_study_name(name),
            directions=["minimize"] * objective_count,
            load_if_exists=True,
        )
        self.study_names[name] = study.study_name
        for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            study.tell(trial.number, state=TrialState.FAIL)
        return study

    def _select_executor(self, trial_s: float) -> Executor:
        if isinstance(self.executor, ProcessExecutor) and trial_s < MIN_FORKED_TRIAL_S:
            return LocalExecutor()
        return self.executor


class _CreateStudyOperation(BaseModel):
    """The first line of an Optuna journal."""

    op_code: int
    study_name: str


def is_study_log(path: Path) -> bool:
    """Return whether `path` is a journal that a StudyRunner started. Optuna creates the file empty."""
    with wrap_os_errors(path), path.open("rb") as file:
        first_line = file.readline(4096)
    if not first_line:
        return True
    try:
        operation = _CreateStudyOperation.model_validate_json(first_line)
    except ValidationError:
        return False
    return STUDY_NAME_PATTERN.fullmatch(operation.study_name) is not None
