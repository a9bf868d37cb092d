"""Render the report.html of a run: one file that works offline."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup
from matplotlib.figure import Figure

from rrlab.deploy.plan import DeploymentPlan
from rrlab.evaluate.breakdown import RuleTableRole, RuleTableUsage, RunBreakdown
from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.memory_tradeoff import MemoryTradeoff
from rrlab.evaluate.summary import summarize_policies
from rrlab.learn.trainers.registry import UNCERTIFIED_TABLE_ROUTER
from rrlab.report.figures import assign_mode_colors
from rrlab.report.formatting import TextTable, format_number, format_ratio
from rrlab.report.html import render_template
from rrlab.report.load_figure import build_load_figure
from rrlab.report.paper import describe_best_single_modes, describe_interval_scope
from rrlab.report.policy_figures import build_choices_figure, build_memory_figure
from rrlab.report.policy_table import build_policy_table, format_flagged_tasks
from rrlab.report.run_summary import RunSummary
from rrlab.report.tradeoff_figure import build_tradeoff_figure
from rrlab.routers.conditions import describe_conditions

RULE_TABLE_TITLES = {
    RuleTableRole.EXPORTED: "rules.json, the exported rule table",
    RuleTableRole.UNCERTIFIED: f"routers/{UNCERTIFIED_TABLE_ROUTER}.json, the uncertified rule table",
    RuleTableRole.HAND_WRITTEN: "The hand-written rule",
}
FASTER_RGB = "0,114,178"
SLOWER_RGB = "213,94,0"
# A heatmap cell reaches its maximum opacity at this speed-up or slowdown.
SATURATION_RATIO = 4
MAX_OPACITY = 0.6


@dataclass(frozen=True)
class AblationSection:
    """One ablation, as a section of the report. `figure` is an SVG element."""

    title: str
    caption: str
    figure: Markup
    table: TextTable


@dataclass(frozen=True)
class _RuleRow:
    condition: str
    mode: str
    note: str | None
    share: float


def build_run_figures(
    evaluation: EvaluationResult, plan: DeploymentPlan, breakdown: RunBreakdown, memory: MemoryTradeoff | None
) -> dict[str, Figure]:
    """Return the figures of the report that apply to this run, by name."""
    matrix = evaluation.matrix
    baseline = evaluation.baseline_name
    figures = {
        "tradeoff": build_tradeoff_figure(
            evaluation.metrics, baseline, evaluation.exported_name, evaluation.config.budget
        )
    }
    if load_figure := build_load_figure(plan):
        figures["loads"] = load_figure
    if len(breakdown.top_numeric_features) == 2:
        features = matrix.features[breakdown.top_numeric_features]
        figures["choices"] = build_choices_figure(features, breakdown.choices_by_policy, matrix.modes)
    if memory:
        figures["memory"] = build_memory_figure(memory, baseline)
    return figures


def render_run_page(
    evaluation: EvaluationResult,
    summary: RunSummary,
    breakdown: RunBreakdown,
    plots: Mapping[str, Markup],
    memory: MemoryTradeoff | None = None,
    ablations: Sequence[AblationSection] = (),
    diff_sample: Markup | None = None,
) -> str:
    """Render the report of a run as an HTML document, with a section for each optional argument that is given.

    `plots` are the figures of `build_run_figures`, as SVG elements.
    """
    matrix = evaluation.matrix
    metrics = evaluation.metrics
    return render_template(
        "run.html",
        summary=summary,
        matrix=matrix,
        plots=plots,
        baseline_name=evaluation.baseline_name,
        best_mode_sentence=describe_best_single_modes(summarize_policies(evaluation)),
        interval_sentence=describe_interval_scope(evaluation),
        exported_name=evaluation.exported_name,
        exported_metrics=evaluation.exported_metrics,
        policy_table=build_policy_table(metrics),
        flagged_tasks={name: format_flagged_tasks(entry) for name, entry in metrics.items() if entry.flagged_tasks},
        breakdown=breakdown,
        format_heatmap_color=_format_heatmap_color,
        colors=assign_mode_colors(matrix.modes),
        rule_tables={RULE_TABLE_TITLES[usage.role]: _build_rule_rows(usage) for usage in breakdown.rule_tables},
        memory_table=_build_memory_table(memory, evaluation.baseline_name) if memory else None,
        ablations=ablations,
        diff_sample=diff_sample,
    )


def _format_heatmap_color(speedup: float | None) -> str:
    """Return the CSS colour of a heatmap cell: blue if faster, orange if slower, with opacity on a log scale."""
    if speedup is None:
        return "none"
    saturation = min(abs(math.log(speedup)) / math.log(SATURATION_RATIO), 1)
    rgb = FASTER_RGB if speedup > 1 else SLOWER_RGB
    return f"rgba({rgb},{MAX_OPACITY * saturation:.2f})"


def _build_rule_rows(usage: RuleTableUsage) -> list[_RuleRow]:
    table = usage.table
    conditions = [describe_conditions(rule.when) for rule in table.rules]
    conditions.append("otherwise" if table.rules else "always")
    return [
        _RuleRow(condition, rule.mode, rule.note, share)
        for condition, rule, share in zip(conditions, table.rules_with_default, usage.shares, strict=True)
    ]


def _build_memory_table(memory: MemoryTradeoff, baseline_name: str) -> TextTable:
    rows = [
        [
            format_number(point.budget_mb) or "none",
            format_number(point.used_mb),
            ", ".join(point.modes),
            format_ratio(point.speedup.value, point.speedup.interval),
            "certified" if point.is_certified else "not certified",
        ]
        for point in memory.curve
    ]
    return TextTable(["Limit, MB", "Used, MB", "Modes", f"Speed-up over {baseline_name}", "Quality"], rows)
