"""Turn the values of one option of `run` into the variants of an ablation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from rrlab.ablation.registry import OPTION_TITLES, Ablation
from rrlab.ablation.results import DeploymentChoice, Observation, Setting
from rrlab.ablation.variants import Observations, Variant, evaluate_variant, observe_policies
from rrlab.deploy.demand import DeploymentOptions, resolve_target
from rrlab.deploy.placement import Hardware
from rrlab.deploy.plan import DeploymentPlan
from rrlab.deploy.planner import evaluate_and_plan
from rrlab.errors import InputError
from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.policy import DEPLOYMENT_POLICY
from rrlab.evaluate.ratios import Ratio
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.evaluate.summary import PolicySummary
from rrlab.learn.config import TrainingConfig
from rrlab.quality.result import QualityResult
from rrlab.stats.intervals import MIN_GROUPS
from rrlab.traces.matrix import Matrix
from rrlab.workflows.ablation_plan import AblationPlan
from rrlab.workflows.deployment import describe_hardware, read_deployment_options
from rrlab.workflows.inputs import PreparedInputs, prepare_inputs
from rrlab.workflows.options import DEPLOYMENT_OPTION_NAMES

# These options change what is deployed, and no policy's own figures.
DEPLOYMENT_OPTIONS = (*DEPLOYMENT_OPTION_NAMES, "arrivals_columns")


@dataclass(frozen=True)
class OptionSetting:
    """The inputs of a run in which one option has one value. `is_unchanged` if the plan's own run has that value."""

    inputs: PreparedInputs
    deployment_options: DeploymentOptions
    is_unchanged: bool


def prepare_option_ablation(
    plan: AblationPlan, name: str, output_directory: Path | None
) -> tuple[Ablation, dict[Setting, OptionSetting]]:
    """Read and check the inputs of each value of the option `name`, and return them with their ablation.

    Raises:
        InputError: A value is invalid for the traces. The message names it.
    """
    settings = {}
    base_value = getattr(plan.options, name)
    for index, (setting, options) in enumerate(plan.varied_options[name].items()):
        value = getattr(options, name)
        is_unchanged = value is base_value or (isinstance(value, str | float | int | Path) and value == base_value)
        directory = output_directory
        if output_directory and name == "experiment" and not is_unchanged:
            directory = output_directory / f"experiment-{index + 1}"  # Each experiment collects its own traces.
        try:
            inputs = prepare_inputs(options, directory)
            inputs.require_groups(MIN_GROUPS, "an ablation")
            deployment_options = read_deployment_options(options)
            if name in DEPLOYMENT_OPTIONS:  # This refuses an unknown load before any training.
                resolve_target(PolicyScorer(inputs.matrix, inputs.config), deployment_options)
        except InputError as error:
            raise InputError(f"{plan.source}: vary.{name} = {setting!r}: {error}") from error
        settings[setting] = OptionSetting(inputs, deployment_options, is_unchanged)

    title = OPTION_TITLES.get(name, name)
    if name in DEPLOYMENT_OPTIONS:
        caption = f"What a run deploys at each value of the option {name}."
        return Ablation(partial(_generate_deployments, reports_policies=name == "load"), title, caption), settings
    return Ablation(_generate_trainings, title, f"Routers trained at each value of the option {name}."), settings


def _generate_trainings(base: EvaluationResult, settings: Mapping[Setting, OptionSetting]) -> Iterator[Variant]:
    for setting, option_setting in settings.items():
        inputs = option_setting.inputs
        if option_setting.is_unchanged:
            yield Variant(setting, observe_policies(base))
        else:
            config = replace(inputs.config, seed=base.config.seed)
            yield Variant(setting, partial(evaluate_variant, inputs.matrix, config, inputs.rule_quality))


def _generate_deployments(
    base: EvaluationResult, settings: Mapping[Setting, OptionSetting], reports_policies: bool
) -> Iterator[Variant]:
    for setting, option_setting in settings.items():
        inputs = option_setting.inputs
        job = partial(
            _evaluate_deployment,
            inputs.matrix,
            replace(inputs.config, seed=base.config.seed),
            inputs.rule_quality,
            table=inputs.resolved.table,
            options=option_setting.deployment_options,
            hardware=describe_hardware(inputs.resolved.metadata, inputs.resolved.sources.experiment),
            reports_policies=reports_policies,
        )
        yield Variant(setting, job)


def _evaluate_deployment(
    matrix: Matrix,
    config: TrainingConfig,
    rule_quality: QualityResult | None,
    *,
    table: pd.DataFrame,
    options: DeploymentOptions,
    hardware: Hardware,
    reports_policies: bool,
) -> Observations:
    """Return the deployment and, with `reports_policies`, each policy's figures under the same measured load."""
    evaluation, plan = evaluate_and_plan(matrix, config, table, options, hardware, rule_quality)
    observations = observe_policies(evaluation, load_name=plan.target.load.name) if reports_policies else {}
    choice = DeploymentChoice(plan.placement.value, ", ".join(plan.modes), plan.figures.simulated)
    summary = _summarize_deployment(evaluation, plan)
    observations[DEPLOYMENT_POLICY] = Observation(summary, config.seed, config.budget.max_drop_pp, deployment=choice)
    return observations


def _summarize_deployment(evaluation: EvaluationResult, plan: DeploymentPlan) -> PolicySummary:
    """Return the figures under the plan's target. Only a measured load has speed-ups."""
    figures = plan.figures
    summary = PolicySummary(
        latency_ms=figures.latency_ms,
        p95_ms=figures.p95_ms,
        ttft_p95_ms=figures.ttft_p95_ms,
        tpot_p95_ms=figures.tpot_p95_ms,
        energy_j=figures.energy_j,
        baseline=evaluation.baseline_name,
        best_static="",
        quality=evaluation.export.policy.quality.quality,
    )
    if not plan.target.is_measured:
        return summary
    verdict = next(verdict for verdict in plan.verdicts if verdict.load == plan.target.load)
    return replace(
        summary, speedup=Ratio(verdict.speedup), gain_vs_static=Ratio(verdict.gain), best_static=verdict.best_mode
    )
