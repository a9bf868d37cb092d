"""`rrlab ablate`: run the ablations in a plan, and write tables and figures for a paper."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from rrlab.ablation.config import resolve_ablations
from rrlab.ablation.registry import ABLATIONS, Ablation
from rrlab.ablation.results import AblationResult
from rrlab.ablation.runner import run_ablations
from rrlab.config.arguments import validate_arguments
from rrlab.errors import InputError, format_names
from rrlab.evaluate.evaluation import evaluate_policies
from rrlab.executors import open_executor
from rrlab.progress import report_progress
from rrlab.report.ablation import summarize_ablations, write_ablations
from rrlab.report.ablation_figure import build_ablation_figure
from rrlab.report.paper import describe_loads
from rrlab.report.result_summary import ResultSummary
from rrlab.routers.base import Router
from rrlab.stats.intervals import MIN_GROUPS
from rrlab.storage.atomic import write_text
from rrlab.storage.output_directory import OutputDirectory
from rrlab.storage.readers import PathLike
from rrlab.traces.delimited import write_csv
from rrlab.workflows.ablation_plan import AblationPlan, read_plan
from rrlab.workflows.deployment import read_deployment_options
from rrlab.workflows.inputs import PreparedInputs, list_input_paths, prepare_inputs
from rrlab.workflows.option_ablation import prepare_option_ablation
from rrlab.workflows.options import ValidatedOptions
from rrlab.workflows.result import ResultFrame
from rrlab.workflows.run import RunResult, analyze_inputs


@dataclass(frozen=True)
class PlanResult:
    """The unchanged run of a plan, and its ablations."""

    inputs: PreparedInputs
    base: RunResult
    ablations: list[AblationResult]

    def to_frame(self) -> pd.DataFrame:
        """Return the content of ablations.csv, unrounded. NaN means unmeasured."""
        rows = [{"ablation": ablation.name, **row.to_dict()} for ablation in self.ablations for row in ablation.rows]
        frame = pd.DataFrame(rows)
        return frame.astype({column: float for column in frame if frame[column].isna().all()})


class AblationFrame(ResultFrame):
    """Hold the result of `rrlab.ablate`: a DataFrame with one row for each ablation, setting and policy."""

    _metadata = ["_result"]

    def __init__(self, result: PlanResult) -> None:
        super().__init__(result.to_frame())
        self._result = result

    @property
    def router(self) -> Router:
        """Return the rule table that the unchanged run exports, with its verdict."""
        evaluation = self._result.base.evaluation
        return self._result.inputs.attach_metadata(evaluation.exported_table, evaluation.export.policy.quality)

    def plot_ablation(self, name: str) -> Figure:
        """Return the figure of the ablation `name`, a key of `vary`. `plot()` draws all of them in one figure."""
        ablations = {ablation.name: ablation for ablation in self._result.ablations}
        if name not in ablations:
            raise InputError(f"the plan has no ablation {name!r}; choose from {format_names(ablations)}")
        return build_ablation_figure([ablations[name]])

    def _create_figure(self) -> Figure:
        return build_ablation_figure(self._result.ablations)

    def _build_summary(self) -> ResultSummary:
        return summarize_ablations(self._result.ablations)


@validate_arguments
def ablate(
    plan: PathLike | Mapping[str, Any],
    *,
    out: PathLike | None = "out/ablations",
    ray: str | None = None,
    on_variant: Callable[[str], object] | None = None,
    force: bool = False,
) -> AblationFrame:
    """Change one thing about a run at a time, and compare the routers with the rule and the best single mode.

    Args:
        plan: A TOML file or a dict with the options of `rrlab.run`, and under `vary` the ablations, or any of those
            options with a list of values. Its key `repeats` trains each variant with that many seeds. In a dict,
            `traces` may be a DataFrame, and `rule` a dict or a loaded router.
        out: The directory for ablations.csv, report.html, and each ablation's LaTeX table and PDF figure. With None,
            nothing is written.
        ray: The address of a Ray cluster to train on. The default is this machine's cores.
        on_variant: Called with "ablation: setting" after each variant, once for each seed.
        force: Replace files in `out` that this command did not write.

    Returns:
        The content of ablations.csv, unrounded: one row for each ablation, setting and policy. The DataFrame also has
        `plot()`, `plot_ablation(name)`, `to_frame()` and `router`.

    Raises:
        InputError: `plan` or a file that it names is invalid, or a file in `out` is protected.
    """
    return AblationFrame(execute_plan(plan, None if out is None else Path(out), ray, on_variant, force))


def execute_plan(
    plan_source: PathLike | Mapping[str, Any],
    output_directory: Path | None,
    ray: str | None,
    on_variant: Callable[[str], object] | None = None,
    force: bool = False,
) -> PlanResult:
    """Do the work of `ablate`. Invalid values and protected outputs are refused before any training."""
    plan = read_plan(plan_source)
    if output_directory is None:
        return _run_plan(plan, None, ray, on_variant)
    all_options = [plan.options, *(options for values in plan.varied_options.values() for options in values.values())]
    input_paths = [
        plan.path,
        *(path for options in all_options for path in list_input_paths(options, output_directory)),
    ]
    file_names = ["ablations.csv", "report.html", *_list_paper_files(plan.vary.enabled_names)]
    output = OutputDirectory(output_directory, "ablate", file_names, inputs=input_paths, force=force)

    result = _run_plan(plan, output_directory, ray, on_variant)
    report_progress("Writing the report")
    with output.stage(_list_paper_files([*ABLATIONS, *ValidatedOptions.model_fields])) as staging_directory:
        sections = write_ablations(result.ablations, describe_loads(result.base.evaluation), staging_directory)
        write_csv([result.to_frame().round(4)], staging_directory / "ablations.csv")
        write_text(staging_directory / "report.html", result.base.render_page(sections))
    return result


def _run_plan(
    plan: AblationPlan, output_directory: Path | None, ray: str | None, on_variant: Callable[[str], object] | None
) -> PlanResult:
    inputs = prepare_inputs(plan.options, output_directory)
    inputs.require_groups(MIN_GROUPS, "an ablation")
    vary = resolve_ablations(plan.vary, inputs.matrix, inputs.config, plan.source)
    if not vary.enabled_names:
        raise InputError(f"{plan.source}: vary: nothing to vary; give an option of run, or {format_names(ABLATIONS)}")
    ablations: dict[str, tuple[Ablation, Any]] = {}
    configs = [inputs.config]
    for name in vary.enabled_names:
        if name in ABLATIONS:
            ablations[name] = ABLATIONS[name], getattr(vary, name)
        else:
            ablations[name] = prepare_option_ablation(plan, name, output_directory)
            configs += [setting.inputs.config for setting in ablations[name][1].values()]

    with open_executor(ray, any(config.has_user_plugins for config in configs)) as executor:
        base = analyze_inputs(inputs, read_deployment_options(plan.options))
        bases = [base.evaluation]
        for seed in range(inputs.config.seed + 1, inputs.config.seed + plan.repeats):
            config = replace(inputs.config, seed=seed)
            bases.append(evaluate_policies(inputs.matrix, config, rule_quality=inputs.rule_quality))
        return PlanResult(inputs, base, run_ablations(bases, ablations, executor, on_variant))


def _list_paper_files(ablation_names: Iterable[str]) -> list[str]:
    return [f"{name}.{suffix}" for name in ablation_names for suffix in ("tex", "pdf")]
