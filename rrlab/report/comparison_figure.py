"""Plot the comparison of a run: the single modes to beat, the hand-written rule and the learned routers."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.policy import STATIC_PREFIX
from rrlab.evaluate.summary import PolicySummary, summarize_policies
from rrlab.report.figures import (
    LIMIT_LINE_STYLE,
    add_legend,
    create_figure,
    format_baseline_reference,
    format_label,
    set_log_scale,
)
from rrlab.report.measures import ACCURACY, DECISION_TIME, SPEEDUP, Measure, list_outcome_measures
from rrlab.report.policy_styles import SINGLE_MODE_STYLE, PolicyStyle, assign_policy_styles, format_policy_label

PAPER_WIDTH_IN = 7  # of two columns
LINE_HEIGHT_IN = 0.13
ROW_LABEL_WIDTH = 28
# The decision times are on a logarithmic axis if the longest exceeds the shortest by more than this factor.
LOG_SCALE_RATIO = 30


def select_compared_policies(evaluation: EvaluationResult) -> dict[str, PolicySummary]:
    """Return every router and the oracle, after the baseline, the best single modes and an exported single mode."""
    summaries = summarize_policies(evaluation)
    routers = {name: summary for name, summary in summaries.items() if not name.startswith(STATIC_PREFIX)}
    best_certified_mode = evaluation.matrix.modes[evaluation.scorer.static_policies.best_certified_mode]
    modes = [evaluation.baseline_name, best_certified_mode, *(summary.best_static for summary in routers.values())]
    names = [STATIC_PREFIX + mode for mode in modes]
    if evaluation.exports_single_mode:
        names.append(evaluation.exported_name)
    return {name: summaries[name] for name in names} | routers


def build_comparison_figure(evaluation: EvaluationResult) -> Figure:
    """Plot one row for each compared policy, with a panel each for speed-up, energy, quality and decision time."""
    summaries = select_compared_policies(evaluation)
    styles = assign_policy_styles(summaries)
    measures = [SPEEDUP, *list_outcome_measures(summaries.values())]
    if DECISION_TIME.is_measured(summaries.values()):
        measures.append(DECISION_TIME)
    labels = [
        format_label(format_policy_label(name, summary.coverage), ROW_LABEL_WIDTH)
        for name, summary in summaries.items()
    ]
    row_height_in = LINE_HEIGHT_IN * (0.7 + max(len(label.splitlines()) for label in labels))
    baseline, baseline_note = format_baseline_reference(evaluation.baseline_name)
    with create_figure(PAPER_WIDTH_IN, 0.8 + row_height_in * len(labels)) as figure:
        width_ratios = [1.5 if measure is SPEEDUP else 1 for measure in measures]
        panels = figure.subplots(1, len(measures), squeeze=False, width_ratios=width_ratios)[0]
        handles = [
            SINGLE_MODE_STYLE.create_marker([], [], is_certified=True, label="certified"),
            SINGLE_MODE_STYLE.create_marker([], [], is_certified=False, label="not certified"),
        ]
        for axes, measure in zip(panels, measures, strict=True):
            _draw_measure(axes, measure, summaries, styles)
            axes.set_xlabel(measure.axis_label.format(baseline=baseline), fontsize=8)
            if measure is ACCURACY:
                limit_pp = -evaluation.config.budget.max_drop_pp
                handles.append(axes.axvline(limit_pp, **LIMIT_LINE_STYLE))
        panels[0].set_yticks(range(len(labels)), labels, fontsize=8)
        add_legend(figure, handles, f"Bars are 95% intervals for one training. {baseline_note}")
        return figure


def _draw_measure(
    axes: Axes, measure: Measure, summaries: dict[str, PolicySummary], styles: dict[str, PolicyStyle]
) -> None:
    axes.set_yticks([])
    values = []
    for position, (name, summary) in enumerate(summaries.items()):
        value = measure.get_value(summary)
        if value is None:
            continue
        values.append(value)
        if interval := measure.get_interval(summary):
            axes.plot(interval, [position, position], color=styles[name].color, linewidth=1)
        axes.add_line(styles[name].create_marker([value], [position], summary.is_certified))
    axes.hlines(range(len(summaries)), 0, 1, "#eeeeee", linewidth=0.6, transform=axes.get_yaxis_transform(), zorder=0)
    if measure.baseline_value is not None:
        axes.axvline(measure.baseline_value, color="#999999", linewidth=0.6)
    axes.margins(x=0.12)
    axes.tick_params(labelsize=8)
    if measure is DECISION_TIME and max(values) > LOG_SCALE_RATIO * min(values):
        set_log_scale(axes, "x")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5 if measure is SPEEDUP else 3, steps=[1, 2, 5, 10]))
        if measure is DECISION_TIME:
            axes.set_xlim(0, 1.15 * max(values))
    axes.set_ylim(len(summaries) - 0.5, -0.5)
