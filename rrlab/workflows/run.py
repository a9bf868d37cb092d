"""`rrlab run`: train routers, score every policy, and write a report and a rule table."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Unpack

import pandas as pd
from markupsafe import Markup
from matplotlib.figure import Figure

from rrlab.collect.journal_file import has_journal
from rrlab.collect.outcome import CollectionOutcome
from rrlab.config.experiment import ExperimentSource
from rrlab.deploy.demand import DeploymentOptions
from rrlab.deploy.plan import DeploymentPlan
from rrlab.deploy.planner import evaluate_and_plan
from rrlab.errors import InputError
from rrlab.evaluate.breakdown import RunBreakdown, compute_breakdown
from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.findings import compute_findings
from rrlab.evaluate.memory_tradeoff import MemoryTradeoff, compute_memory_tradeoff
from rrlab.evaluate.policy import STATIC_PREFIX
from rrlab.evaluate.summary import build_policy_frame
from rrlab.learn.trainers.registry import SAVED_ROUTER_NAMES, TABLE_ROUTER, UNCERTIFIED_TABLE_ROUTER
from rrlab.process_pool import run_jobs_in_parallel
from rrlab.progress import track_items
from rrlab.report.comparison_figure import build_comparison_figure
from rrlab.report.figures import render_svg
from rrlab.report.paper import PAPER_FILES, write_paper_figure, write_paper_tables
from rrlab.report.policy_table import build_compact_policy_table
from rrlab.report.result_summary import ResultSummary
from rrlab.report.run_page import AblationSection, build_run_figures, render_run_page
from rrlab.report.run_summary import RunSummary, build_run_summary
from rrlab.routers.base import Router
from rrlab.routers.rule_table import RuleTable
from rrlab.storage.atomic import write_json, write_text
from rrlab.storage.output_directory import OutputDirectory
from rrlab.storage.readers import PathLike
from rrlab.traces.delimited import format_csv_cells, write_csv
from rrlab.workflows.deployment import describe_hardware, read_deployment_options
from rrlab.workflows.inputs import PreparedInputs, list_input_paths, prepare_inputs
from rrlab.workflows.keywords import RunOptions, expand_run_options
from rrlab.workflows.options import ValidatedOptions, parse_options
from rrlab.workflows.result import ResultDict
from rrlab.workflows.trace_resolution import InputSources, locate_sources

logger = logging.getLogger(__name__)

RESULTS_FORMAT_VERSION = 1
DECISIONS_FILE = "decisions.csv"
POLICIES_FILE = "policies.csv"
RULES_FILE = "rules.json"
REPORT_FILE = "report.html"
RESULTS_FILE = "results.json"
DECISION_SLICE_SIZE = 2**16
MAX_SAMPLE_MODES = 3
MAX_SAMPLE_PAIRS = 2  # for each mode


@dataclass(frozen=True)
class RunResult:
    """A run's scored policies, what to deploy, and its answer. `memory` is None without a memory limit."""

    inputs: PreparedInputs
    evaluation: EvaluationResult
    plan: DeploymentPlan
    memory: MemoryTradeoff | None
    summary: RunSummary

    def to_dict(self) -> dict[str, Any]:
        """Return the content of results.json."""
        evaluation = self.evaluation
        matrix = evaluation.matrix
        config = evaluation.config
        return {
            "format": RESULTS_FORMAT_VERSION,
            "baseline": evaluation.baseline_name,
            "exported": evaluation.exported_name,
            "deployment": self.plan.to_dict(),
            "answer": self.summary.answer,
            "notes": self.summary.notes,
            "requests": len(matrix),
            "groups": matrix.group_count,
            "unpaired_rows": matrix.unpaired_rows,
            "baseline_self_similarity": matrix.self_similarity,
            "settings": {
                "features": [*config.features, *config.derived_features],
                "lossless": list(config.lossless),
                **asdict(config.objective),
                **asdict(config.budget),
                "allow_unproven": config.allow_unproven,
                "seed": config.seed,
                "params": config.hyperparameters.model_dump(),
            },
            "memory": self.memory.to_dict() if self.memory else None,
            "policies": {name: metrics.to_dict() for name, metrics in evaluation.metrics.items()},
        }

    def build_exported_table(self) -> RuleTable:
        """Return the content of rules.json."""
        evaluation = self.evaluation
        return self.inputs.attach_metadata(evaluation.exported_table, evaluation.export.policy.quality)

    def build_trained_routers(self) -> dict[str, Router]:
        """Return the content of routers/, by name."""
        return {
            name: self.inputs.attach_metadata(trained.router, trained.quality)
            for name, trained in self.evaluation.trained.items()
            if name in SAVED_ROUTER_NAMES
        }

    @cached_property
    def breakdown(self) -> RunBreakdown:
        return compute_breakdown(self.evaluation)

    @cached_property
    def report_figures(self) -> dict[str, Figure]:
        """Return the figures that report.html and paper/ share, so that each is built and laid out once."""
        return build_run_figures(self.evaluation, self.plan, self.breakdown, self.memory)

    def render_page(
        self,
        ablations: Sequence[AblationSection] = (),
        diff_sample: Markup | None = None,
        plots: Mapping[str, Markup] | None = None,
    ) -> str:
        """Return the content of report.html, with a section for each of `ablations` and for `diff_sample`.

        `plots` are `report_figures` as SVG elements, if they are already rendered.
        """
        if plots is None:
            plots = {name: render_svg(figure) for name, figure in self.report_figures.items()}
        return render_run_page(
            self.evaluation, self.summary, self.breakdown, plots, self.memory, ablations, diff_sample
        )


class RunResultDict(ResultDict):
    """The result of `run`: the content of results.json."""

    _exports_table = True

    def __init__(self, result: RunResult) -> None:
        super().__init__(result.to_dict())
        self._result = result

    @cached_property
    def router(self) -> RuleTable:
        """Return the exported rule table with its verdict, as `rrlab.load` reads it from rules.json."""
        return self._result.build_exported_table()

    @cached_property
    def routers(self) -> dict[str, Router]:
        """Return each trained router by name, as `rrlab.load` reads it from routers/. Plug-ins are omitted."""
        return self._result.build_trained_routers()

    def to_frame(self) -> pd.DataFrame:
        """Return the content of policies.csv, unrounded and indexed by `policy`."""
        return build_policy_frame(self._result.evaluation)

    def plot(self) -> Figure:
        """Plot the hand-written rule, the learned routers and the best single mode side by side."""
        return build_comparison_figure(self._result.evaluation)

    def _build_summary(self) -> ResultSummary:
        summary = self._result.summary
        evaluation = self._result.evaluation
        headline = " ".join([*summary.alerts, summary.headline])
        table = build_compact_policy_table(evaluation.metrics)
        return ResultSummary(headline, [table], summary.sentences, summary.notes, evaluation.exported_name)


@expand_run_options()
def run(
    experiment: ExperimentSource | None = None,
    *,
    out: PathLike | None = "out",
    force: bool = False,
    **options: Unpack[RunOptions],
) -> RunResultDict:
    """Train routers, score every policy, and export a rule table.

    Args:
        experiment: An experiment, as a file or a dict. Its missing measurements are collected first, followed by
            untimed evidence for the lossy modes that would change the export. It supplies the defaults of `traces`,
            `baseline`, `lossless` and `rule`. Without it or `traces`, the bundled experiment is used.
        out: The directory for report.html, rules.json, results.json, policies.csv, decisions.csv, routers/ and paper/.
            With None, nothing is written, and newly collected measurements are discarded.
        force: Replace files in `out` that rrlab did not write. An input is never replaced.

    Returns:
        The content of results.json, with the exported rule table as `.router`.

    Raises:
        InputError: An input is invalid, collection fails, or an output would replace a protected file.
    """
    validated_options = parse_options({"experiment": experiment, **options})
    output_directory = None if out is None else Path(out)
    return RunResultDict(execute_run(validated_options, output_directory, force))


def execute_run(options: ValidatedOptions, output_directory: Path | None, force: bool = False) -> RunResult:
    """Do the work of `run` with validated options. Protected outputs are refused before collecting or training."""
    sources = locate_sources(options, output_directory)
    deployment_options = read_deployment_options(options)
    if output_directory is None:
        inputs, outcome = _collect_inputs(options, sources, None)
        return analyze_inputs(inputs, deployment_options, outcome)
    input_paths = list_input_paths(options, output_directory)
    output = OutputDirectory(output_directory, "run", _list_output_files(options), inputs=input_paths, force=force)
    inputs, outcome = _collect_inputs(options, sources, output_directory)
    result = analyze_inputs(inputs, deployment_options, outcome)
    diff_sample = _render_diff_sample(sources, result.evaluation)
    # A router or figure from an earlier run would be mistaken for one of this run.
    with output.stage(
        stale_patterns=[*_map_router_files(SAVED_ROUTER_NAMES).values(), *PAPER_FILES]
    ) as staging_directory:
        _write_results(staging_directory, result, diff_sample)
    return result


def analyze_inputs(
    inputs: PreparedInputs, deployment_options: DeploymentOptions, outcome: CollectionOutcome | None = None
) -> RunResult:
    """Train and score every policy on `inputs`, choose the deployment, and summarise that and `outcome`."""
    outcome = outcome or CollectionOutcome()
    config = inputs.config
    hardware = describe_hardware(inputs.resolved.metadata, inputs.resolved.sources.experiment)
    evaluation, plan = evaluate_and_plan(
        inputs.matrix, config, inputs.resolved.table, deployment_options, hardware, inputs.rule_quality
    )
    memory = None
    if config.memory_mb and evaluation.trained and deployment_options.gpu_count == 1:
        memory = compute_memory_tradeoff(inputs.matrix, config, config.memory_mb, inputs.load_times_s)
    findings = compute_findings(
        plan.evaluation, memory, routing_evaluation=plan.routing_evaluation, rule_evaluation=evaluation
    )
    summary = build_run_summary(plan, findings, inputs.warnings, inputs.notes, outcome)
    return RunResult(inputs, evaluation, plan, memory, summary)


def _collect_inputs(
    options: ValidatedOptions, sources: InputSources, output_directory: Path | None
) -> tuple[PreparedInputs, CollectionOutcome]:
    if options.experiment is None:
        return prepare_inputs(options, output_directory), CollectionOutcome()
    from rrlab.workflows.evidence import collect_run_inputs  # This imports the HTTP client.

    return collect_run_inputs(options, sources, output_directory)


def _render_diff_sample(sources: InputSources, evaluation: EvaluationResult) -> Markup | None:
    """Render the worst outputs of the exported and then the fastest lossy modes, if a journal holds any."""
    if not isinstance(sources.traces, Path) or not has_journal(sources.traces):
        return None
    from rrlab.report.diff import render_diff_sample
    from rrlab.workflows.diff import DiffSources, read_diffs

    try:
        diffs = read_diffs(DiffSources(sources.experiment, sources.traces, evaluation.baseline_name))
    except InputError as error:
        logger.warning("The report has no sample of differing outputs: %s", error)
        return None

    def rank_mode(mode: str) -> tuple[bool, float]:
        speedup = evaluation.metrics[STATIC_PREFIX + mode].speedup.value or 0
        return mode not in evaluation.exported_table.modes, -speedup

    lossy_modes = [mode for mode in evaluation.matrix.modes if mode not in evaluation.config.lossless]
    modes = sorted((mode for mode in lossy_modes if mode in diffs and diffs[mode].differing_pairs), key=rank_mode)
    if not modes:
        return None
    return render_diff_sample([diffs[mode] for mode in modes[:MAX_SAMPLE_MODES]], MAX_SAMPLE_PAIRS)


def _map_router_files(router_names: Iterable[str]) -> dict[str, str]:
    """Map each router to its path in the output directory. Plug-ins have no file format, and are omitted."""
    return {name: f"routers/{name}.json" for name in router_names if name in SAVED_ROUTER_NAMES}


def _list_output_files(options: ValidatedOptions) -> list[str]:
    """List the files that a run with `options` may write."""
    router_names = [*options.router_names, TABLE_ROUTER]
    if not options.allow_unproven:
        router_names.append(UNCERTIFIED_TABLE_ROUTER)
    router_files = _map_router_files(router_names).values()
    return [DECISIONS_FILE, *router_files, RULES_FILE, REPORT_FILE, RESULTS_FILE, POLICIES_FILE, *PAPER_FILES]


def _write_results(directory: Path, result: RunResult, diff_sample: Markup | None) -> None:
    evaluation = result.evaluation
    routers = result.build_trained_routers()
    for name, relative_path in _map_router_files(routers).items():
        routers[name].save(directory / relative_path)
    result.build_exported_table().save(directory / RULES_FILE)
    write_csv([build_policy_frame(evaluation).round(4).reset_index()], directory / POLICIES_FILE)
    write_paper_tables(directory, evaluation)
    figures = result.report_figures
    jobs: list[Callable[[], Any]] = [
        partial(_write_decisions, evaluation, directory / DECISIONS_FILE),
        lambda: write_paper_figure(directory, "policies", build_comparison_figure(evaluation)),
        *(partial(_render_figure, directory, name, figure) for name, figure in figures.items()),
    ]
    with closing(run_jobs_in_parallel(jobs)) as results:
        _, _, *plots = track_items(results, "Writing results", len(jobs))
    page = result.render_page(diff_sample=diff_sample, plots=dict(zip(figures, plots, strict=True)))
    write_text(directory / REPORT_FILE, page)
    write_json(directory / RESULTS_FILE, result.to_dict())


def _render_figure(directory: Path, name: str, figure: Figure) -> Markup:
    """Return `figure` as an SVG element, and write its PDF file if the paper has one."""
    svg = render_svg(figure)
    write_paper_figure(directory, name, figure)
    return svg


def _write_decisions(evaluation: EvaluationResult, path: Path) -> None:
    """Write one row for each policy and request. Each distinct cell is formatted once."""
    matrix = evaluation.matrix
    mode_cells = format_csv_cells(pd.Series(matrix.modes))
    policy_cells = format_csv_cells(pd.Series(list(evaluation.policies)))
    line_starts = (format_csv_cells(matrix.keys["request_id"]) + "," + format_csv_cells(matrix.keys["load"])).array
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write("request_id,load,policy,mode\n")
        for policy_cell, policy in zip(policy_cells, evaluation.policies.values(), strict=True):
            line_ends = (f",{policy_cell}," + mode_cells + "\n").array
            for start in range(0, len(matrix), DECISION_SLICE_SIZE):
                rows = slice(start, start + DECISION_SLICE_SIZE)
                file.write("".join((line_starts[rows] + line_ends.take(policy.choices[rows])).to_numpy(object)))
