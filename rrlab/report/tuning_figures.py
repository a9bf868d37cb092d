"""Draw why each threshold has its tuned value, and how the metrics changed."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from rrlab.report.figures import (
    COLORS,
    HIGHLIGHT_COLOR,
    add_legend,
    assign_mode_colors,
    create_figure,
    format_label,
    set_log_scale,
)
from rrlab.report.tuning import format_metric_label, format_objective_label, format_threshold_value
from rrlab.tuning.changes import METRIC_DEFINITIONS
from rrlab.tuning.objective_units import ObjectiveMetric
from rrlab.tuning.results import ThresholdResult, TuningResult

FIGURE_WIDTH_IN = 10
ROW_HEIGHT_IN = 3.1
MAX_PLOTTED_THRESHOLDS = 12
MIN_LOG_SCALE_RATIO = 20  # of the highest value on an axis to the lowest
MAX_LOG_SCALE_MEDIAN = 0.25  # as a share of the highest value
TITLE_WIDTH = 80
MARK_COLOR = "#1c2024"
MUTED_COLOR = "#767676"
EXCLUDED_COLOR = "#e1e5e9"
FALLBACK_LABEL = "the later rules"


def build_tuning_figure(result: TuningResult) -> Figure:
    """Return the figure of the thresholds or, if there is none, that of the changes."""
    rule = result.rule
    if rule is None or not rule.thresholds:
        return _build_change_figure(result)
    return build_threshold_figure(select_plotted_thresholds(rule.thresholds), rule.comparison.objective)


def select_plotted_thresholds(thresholds: Sequence[ThresholdResult]) -> list[ThresholdResult]:
    """Return at most MAX_PLOTTED_THRESHOLDS of `thresholds` in their order, preferring those that moved."""
    ranked = sorted(thresholds, key=lambda threshold: threshold.sensitivity.before == threshold.sensitivity.after)
    names = {threshold.name for threshold in ranked[:MAX_PLOTTED_THRESHOLDS]}
    return [threshold for threshold in thresholds if threshold.name in names]


def build_threshold_figure(thresholds: Sequence[ThresholdResult], objective: ObjectiveMetric) -> Figure:
    """Return one row for each threshold: each mode's cost along its feature, and the table's cost as it moves."""
    colors = assign_mode_colors(list(thresholds[0].cost_curves.mode_costs))
    with create_figure(FIGURE_WIDTH_IN, ROW_HEIGHT_IN * len(thresholds)) as figure:
        rows = figure.subplots(len(thresholds), 2, squeeze=False, width_ratios=[3, 2])
        for threshold, (cost_axes, sensitivity_axes) in zip(thresholds, rows, strict=True):
            _draw_cost_curves(cost_axes, threshold, colors)
            _draw_sensitivity(sensitivity_axes, threshold)
            for axes in (cost_axes, sensitivity_axes):
                axes.set_ylabel(format_objective_label(objective))
                _mark_values(axes, threshold)
            sensitivity_axes.legend(fontsize="small", frameon=True, edgecolor="none", framealpha=0.85)
        handles = [Line2D([], [], color=color, label=mode) for mode, color in colors.items()]
        if any(len(threshold.cost_curves.fallback_modes) > 1 for threshold in thresholds):
            handles.append(Line2D([], [], color=MARK_COLOR, linestyle="--", label=FALLBACK_LABEL))
        add_legend(figure, handles)
        return figure


def _draw_cost_curves(axes: Axes, threshold: ThresholdResult, colors: dict[str, str]) -> None:
    curves = threshold.cost_curves
    axes.set_xlabel(format_label(threshold.sensitivity.feature))
    if not curves.feature_values.size:
        axes.set_title(f"{threshold.name}\nNo timed request reaches this rule", loc="left", fontsize="medium")
        axes.set_yticks([])
        return
    for mode, costs in curves.mode_costs.items():
        axes.plot(curves.feature_values, costs, ".-", color=colors[mode], linewidth=0.9, markersize=2.5, alpha=0.55)
    fallback_name = curves.fallback_modes[0] if len(curves.fallback_modes) == 1 else FALLBACK_LABEL
    fallback_color = colors[fallback_name] if len(curves.fallback_modes) == 1 else MARK_COLOR
    axes.plot(curves.feature_values, curves.fallback_costs, "s--", color=fallback_color, linewidth=2.2, markersize=4)
    rule_costs = curves.mode_costs[curves.rule_mode]
    axes.plot(curves.feature_values, rule_costs, "o-", color=colors[curves.rule_mode], linewidth=2.2, markersize=4)
    key = textwrap.fill(f"Bold: {curves.rule_mode} (this rule). Dashed: {fallback_name} (otherwise).", TITLE_WIDTH)
    axes.set_title(f"{threshold.name}\n{key}", loc="left", fontsize="medium")
    all_costs = np.array(list(curves.mode_costs.values()))
    if _needs_log_scale(all_costs[~np.isnan(all_costs)]):
        set_log_scale(axes, "y")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))


def _draw_sensitivity(axes: Axes, threshold: ThresholdResult) -> None:
    costs = threshold.sensitivity.objective_by_value
    axes.plot(list(costs), list(costs.values()), ".-", color=MUTED_COLOR, markersize=3)
    axes.set_title("The whole rule table, on held-out requests", loc="left", fontsize="medium")
    axes.set_xlabel(f"threshold on {format_label(threshold.sensitivity.feature)}")


def _mark_values(axes: Axes, threshold: ThresholdResult) -> None:
    """Draw the old value, the new one and the crossover, and shade the values that the user's bound excludes."""
    curve = threshold.sensitivity
    marks = [("old", curve.before, MUTED_COLOR, ":", 1.6), ("new", curve.after, MARK_COLOR, "-", 1.2)]
    for name, value, color, style, width in marks:
        axes.axvline(
            value, color=color, linestyle=style, linewidth=width, label=f"{name}: {format_threshold_value(value)}"
        )
    crossover = threshold.cost_curves.crossover
    if crossover is not None:
        label = f"crossover: {format_threshold_value(crossover)}"
        transform = axes.get_xaxis_transform()
        axes.plot(
            crossover,
            0,
            "^",
            color=HIGHLIGHT_COLOR,
            markersize=9,
            transform=transform,
            clip_on=False,
            label=label,
            zorder=5,
        )
    values = np.array([curve.before, curve.after, *curve.objective_by_value])
    if _needs_log_scale(values):
        set_log_scale(axes, "x")
    elif (values % 1 == 0).all():
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    left, right = axes.get_xlim()
    low, high = threshold.interval
    if low == high:
        return
    spans = [span for span in ((left, min(low, right)), (max(high, left), right)) if span[0] < span[1]]
    for index, span in enumerate(spans):
        axes.axvspan(*span, color=EXCLUDED_COLOR, zorder=0, label=None if index else "outside your bound")
    axes.set_xlim(left, right)


def _needs_log_scale(values: np.ndarray) -> bool:
    """Return whether `values` are positive, span a wide range, and would crowd the low end of a linear axis."""
    is_wide = values.min() > 0 and values.max() >= MIN_LOG_SCALE_RATIO * values.min()
    return bool(is_wide and np.median(values) < MAX_LOG_SCALE_MEDIAN * values.max())


def _build_change_figure(result: TuningResult) -> Figure:
    labels = []
    percentages = []
    colors = []
    for tuned in result.tuned_routers:
        for change in tuned.comparison.changes:
            if METRIC_DEFINITIONS[change.metric].is_relative and change.change is not None:
                labels.append(f"{tuned.name}: {format_metric_label(change.metric, change.load)}")
                percentages.append(100 * change.change)
                colors.append(HIGHLIGHT_COLOR if change.is_regression else COLORS[0])
    with create_figure(7, 1 + 0.3 * len(labels)) as figure:
        axes = figure.add_subplot()
        axes.bar_label(axes.barh(labels, percentages, color=colors), fmt="{:+z.1f}%", padding=3)
        axes.axvline(0, color=MARK_COLOR, linewidth=0.8)
        limit = 1.3 * max([1, *map(math.fabs, percentages)])
        axes.set(xlim=(-limit, limit), xlabel="change after tuning, % (lower is better)")
        axes.invert_yaxis()
        return figure
