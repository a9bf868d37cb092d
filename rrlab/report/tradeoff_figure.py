"""Plot each policy's speed-up against the quality limits that it was tested on, and against energy."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import StrMethodFormatter

from rrlab.evaluate.metrics import PolicyMetrics
from rrlab.evaluate.policy import STATIC_PREFIX
from rrlab.quality.budget import QualityBudget, QualityLimit
from rrlab.report.figures import HIGHLIGHT_COLOR, LIMIT_LINE_STYLE, add_legend, create_figure, format_baseline_reference
from rrlab.report.formatting import join_sentences
from rrlab.report.policy_styles import (
    CERTIFICATION_NOTE,
    PolicyStyle,
    assign_policy_styles,
    format_policy_label,
)

OVERLAP_DISTANCE = 0.05  # as a share of the axes
TWO_LIMITS_NOTE = "The higher disagreement limit applies to modes whose accuracy is certified."
# Disagreement is drawn on a logarithmic scale above this percentage, because a broken mode is far over the limit.
LINEAR_DISAGREEMENT_PERCENT = 5
DISAGREEMENT_TICKS_PERCENT = [0, 1, 2, 3, 4, 5, 10, 20, 50, 100]

type _ValueGetter = Callable[[PolicyMetrics], float | None]


@dataclass(frozen=True)
class _Panel:
    """A vertical axis. `title` has a field for the baseline's name. `limit` is the quality limit that it shows."""

    title: str
    get_value: _ValueGetter
    get_bound: _ValueGetter = lambda metrics: None
    limit: QualityLimit | None = None


@dataclass(frozen=True)
class _PointStyle:
    """How one policy is drawn in every panel. A single mode has a `number`, because names would overlap at a tie."""

    label: str
    policy_style: PolicyStyle
    is_certified: bool
    number: int | None = None

    def create_marker(self, x: list[float], y: list[float]) -> Line2D:
        marker = self.policy_style.create_marker(
            x, y, self.is_certified, size=10 if self.number else 7, label=self.label
        )
        if self.number:
            marker.set_zorder(2.5)
        elif not self.is_certified:
            marker.set_markerfacecolor("none")  # Routers often tie, and must not hide one another.
        return marker


def _scale(value: float | None, factor: float) -> float | None:
    return None if value is None else factor * value


def _get_disagreement_percent(metrics: PolicyMetrics) -> float | None:
    return _scale(metrics.disagreement, 100) if metrics.uses_lossy_mode else 0.0


ENERGY_PANEL = _Panel("energy over that of {baseline}", lambda metrics: metrics.energy_ratio)
# In order of preference, for policies that were tested on no limit.
PANELS = [
    _Panel(
        "accuracy against {baseline}, points",
        lambda metrics: metrics.score_delta_pp,
        lambda metrics: _scale(metrics.quality.drop_bound_pp, -1),
        QualityLimit.DROP,
    ),
    _Panel(
        "token disagreement with {baseline}, %",
        _get_disagreement_percent,
        lambda metrics: _scale(metrics.quality.disagreement_bound, 100),
        QualityLimit.DISAGREEMENT,
    ),
    _Panel(
        "similarity to the output of {baseline}",
        lambda metrics: metrics.similarity,
        lambda metrics: metrics.quality.similarity_bound,
        QualityLimit.SIMILARITY,
    ),
    ENERGY_PANEL,
    _Panel("p95 latency, ms", lambda metrics: metrics.p95_ms),
]


def build_tradeoff_figure(
    metrics: Mapping[str, PolicyMetrics],
    baseline_name: str,
    exported_name: str | None = None,
    budget: QualityBudget | None = None,
) -> Figure:
    """Plot each policy's speed-up against each limit that some policy was tested on, and against energy if measured.

    Args:
        metrics: The policies by name. Those without a speed-up are omitted.
        baseline_name: The mode that `metrics` compare with.
        exported_name: The policy to mark as exported, if any.
        budget: The limits to draw, if any.
    """
    metrics = {name: entry for name, entry in metrics.items() if entry.speedup.value is not None}
    panels = _select_panels(list(metrics.values()))
    if ENERGY_PANEL not in panels and any(entry.energy_ratio is not None for entry in metrics.values()):
        panels = [*panels, ENERGY_PANEL]
    styles = _assign_styles(metrics)
    baseline, baseline_note = format_baseline_reference(baseline_name)
    with create_figure(9, 3.7) as figure:
        all_axes = figure.subplots(1, len(panels), sharex=True, squeeze=False)[0]
        for axes, panel in zip(all_axes, panels, strict=True):
            for name, entry in metrics.items():
                _draw_policy(axes, panel, entry, styles[name], is_exported=name == exported_name)
            if budget:
                for limit in _list_limit_values(panel, metrics, budget):
                    axes.axhline(limit, **LIMIT_LINE_STYLE)
            _configure_axes(axes, panel, baseline)
            _label_overlapping_modes(axes, panel, metrics, styles)
            # The bounds are drawn last, so that a wide one is clipped and does not stretch the axis.
            for name, entry in metrics.items():
                _draw_bound(axes, panel, entry, styles[name].policy_style.color)
        handles = {style.label: style.create_marker([], []) for style in styles.values()}
        for axes in all_axes:
            axes_handles, labels = axes.get_legend_handles_labels()
            for label, handle in zip(labels, axes_handles, strict=True):
                handles.setdefault(label, handle)
        if handles:
            limits = {entry.quality.disagreement_limit for entry in metrics.values()} - {None}
            limits_note = TWO_LIMITS_NOTE if budget and len(limits) > 1 else ""
            note = join_sentences(CERTIFICATION_NOTE, limits_note, baseline_note)
            add_legend(figure, list(handles.values()), note, marker_scale=0.7)
        return figure


def _select_panels(policies: list[PolicyMetrics]) -> list[_Panel]:
    """Return the panel of each limit that was tested, or else the first for which two policies have a value."""
    tested_panels = [panel for panel in PANELS if any(_is_tested(panel, policy) for policy in policies)]
    if tested_panels:
        return tested_panels
    has_disagreement = any(policy.disagreement is not None for policy in policies)
    for panel in PANELS:
        if panel.limit is QualityLimit.DISAGREEMENT and not has_disagreement:
            continue
        if sum(panel.get_value(policy) is not None for policy in policies) > 1:
            return [panel]
    return PANELS[-1:]


def _is_tested(panel: _Panel, policy: PolicyMetrics) -> bool:
    if panel.limit is None:
        return False
    return panel.get_bound(policy) is not None or policy.quality.deciding_limit is panel.limit


def _list_limit_values(panel: _Panel, metrics: Mapping[str, PolicyMetrics], budget: QualityBudget) -> set[float]:
    match panel.limit:
        case QualityLimit.DROP:
            return {-budget.max_drop_pp}
        case QualityLimit.DISAGREEMENT:  # By default it differs between modes.
            limits = [entry.quality.disagreement_limit for entry in metrics.values()]
            return {100 * limit for limit in limits if limit is not None}
        case QualityLimit.SIMILARITY:
            return {budget.min_similarity}
    return set()


def _assign_styles(metrics: Mapping[str, PolicyMetrics]) -> dict[str, _PointStyle]:
    policy_styles = assign_policy_styles(metrics)
    static_names = [name for name in metrics if name.startswith(STATIC_PREFIX)]
    styles = {}
    for name, entry in metrics.items():
        label = format_policy_label(name.removeprefix(STATIC_PREFIX) if name in static_names else name, entry.coverage)
        number = static_names.index(name) + 1 if name in static_names else None
        if number:
            label = f"{number}: {label}"
        styles[name] = _PointStyle(label, policy_styles[name], entry.quality.is_certified, number)
    return styles


def _draw_policy(axes: Axes, panel: _Panel, metrics: PolicyMetrics, style: _PointStyle, is_exported: bool) -> None:
    x = metrics.speedup.value or 0
    y = panel.get_value(metrics)
    if y is None:
        return
    if metrics.speedup.interval:
        axes.plot(metrics.speedup.interval, [y, y], color=style.policy_style.color, linewidth=0.8, alpha=0.5)
    axes.add_line(style.create_marker([x], [y]))
    if style.number:
        text_color = "white" if style.is_certified else "black"
        axes.text(
            x, y, str(style.number), ha="center", va="center_baseline", fontsize=6.5, color=text_color, zorder=2.5
        )
    if is_exported:
        axes.plot(x, y, "s", markersize=14, markerfacecolor="none", color=HIGHLIGHT_COLOR, label="exported")
    if metrics.quality.failed_check:
        axes.plot(x, y, "x", markersize=14, color=HIGHLIGHT_COLOR, label="fails an output check")


def _label_overlapping_modes(
    axes: Axes, panel: _Panel, metrics: Mapping[str, PolicyMetrics], styles: Mapping[str, _PointStyle]
) -> None:
    """List the numbers of single modes whose markers hide one another, above those markers."""
    points = {}
    for name, entry in metrics.items():
        y = panel.get_value(entry)
        if styles[name].number and y is not None:
            points[styles[name].number] = (entry.speedup.value or 0, y)
    axes.get_xlim()  # This applies the pending autoscaling, which the transform needs.
    to_axes_fraction = (axes.transScale + axes.transLimits).transform
    positions = {number: to_axes_fraction(point) for number, point in points.items()}
    while positions:
        top_number, top_position = max(positions.items(), key=lambda item: item[1][1])
        numbers = [number for number in positions if math.dist(positions[number], top_position) < OVERLAP_DISTANCE]
        if len(numbers) > 1:
            text = ",".join(map(str, numbers))
            axes.annotate(text, points[top_number], (0, 8), textcoords="offset points", ha="center", fontsize=6.5)
        for number in numbers:
            del positions[number]


def _draw_bound(axes: Axes, panel: _Panel, metrics: PolicyMetrics, color: str) -> None:
    """Draw a whisker from the policy's point to its confidence bound."""
    x = metrics.speedup.value or 0
    y = panel.get_value(metrics)
    bound = panel.get_bound(metrics)
    if y is not None and bound is not None:
        axes.plot([x, x], [y, bound], color=color, linewidth=0.8, marker="_", markevery=[1], scaley=False)


def _configure_axes(axes: Axes, panel: _Panel, baseline: str) -> None:
    axes.set(xlabel=f"speed-up over {baseline}", ylabel=panel.title.format(baseline=baseline))
    if panel.limit is QualityLimit.DISAGREEMENT and axes.dataLim.y1 > 2 * LINEAR_DISAGREEMENT_PERCENT:
        axes.set_yscale("symlog", linthresh=LINEAR_DISAGREEMENT_PERCENT, linscale=1.5)
        axes.set_yticks([tick for tick in DISAGREEMENT_TICKS_PERCENT if tick <= axes.dataLim.y1])
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.margins(0.1, 0.15)
    axes.set_ylim(axes.get_ylim())
