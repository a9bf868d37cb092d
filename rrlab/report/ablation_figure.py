"""Plot ablations: each policy's speed-up at each setting, with energy and quality beside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from rrlab.ablation.results import AblationResult, AblationRow, Setting
from rrlab.report.comparison_figure import LINE_HEIGHT_IN, PAPER_WIDTH_IN, ROW_LABEL_WIDTH
from rrlab.report.figures import (
    LIMIT_LINE_STYLE,
    NEUTRAL_COLOR,
    add_legend,
    create_figure,
    format_baseline_reference,
    format_label,
)
from rrlab.report.formatting import join_sentences
from rrlab.report.measures import (
    ACCURACY,
    DECISION_TIME,
    MEAN_LATENCY,
    P95_LATENCY,
    SPEEDUP,
    Measure,
    list_outcome_measures,
)
from rrlab.report.policy_styles import CERTIFICATION_NOTE, PolicyStyle, assign_policy_styles

GROUP_WIDTH = 0.76  # the share of a setting's band that its policies take
POLICY_HEIGHT_IN = 0.085
MAIN_PANEL_HEIGHT_IN = 2
OTHER_PANEL_HEIGHT_IN = 1.05
MIN_PANEL_HEIGHT_IN = 1.5  # to fit the title of the settings along the y axis
MARKER_SIZE = 4
SEED_MARK_SIZE = 6


@dataclass(frozen=True)
class _Panel:
    """The axes of one measure. Settings run along x if they are numbers, and otherwise down y, where names fit."""

    axes: Axes
    measure: Measure
    is_numeric: bool

    def orient(self, positions: Sequence[float], values: Sequence[float]) -> tuple[Sequence[float], Sequence[float]]:
        """Return the x and y coordinates of `values` at `positions` on the settings' axis."""
        return (positions, values) if self.is_numeric else (values, positions)


def format_setting(setting: Setting) -> str:
    return setting if isinstance(setting, str) else f"{setting:,.10g}"


def list_measures(ablation: AblationResult) -> list[Measure]:
    """List the measures to show, the main one first. A deployment under an arrival rate has only latencies."""
    summaries = ablation.summaries
    if not SPEEDUP.is_measured(summaries):
        return [MEAN_LATENCY, P95_LATENCY]
    measures = [SPEEDUP, *list_outcome_measures(summaries)]
    if ablation.shows_decision_time:
        measures.append(DECISION_TIME)
    return measures


def build_ablation_figure(ablations: Sequence[AblationResult]) -> Figure:
    """Plot each of `ablations` in a row of its own, above one legend."""
    styles = assign_policy_styles(dict.fromkeys(policy for ablation in ablations for policy in ablation.policies))
    heights_in = [_compute_height_in(ablation) for ablation in ablations]
    with create_figure(PAPER_WIDTH_IN, sum(heights_in)) as figure:
        grid = figure.add_gridspec(len(ablations), 1, height_ratios=heights_in)
        for index, ablation in enumerate(ablations):
            _draw_ablation(figure, grid[index], ablation, styles)
        certified_policies = {row.policy for ablation in ablations for row in ablation.rows if row.certified_count}
        handles = [
            style.create_marker([], [], name in certified_policies, label=name) for name, style in styles.items()
        ]
        if any(ACCURACY in list_measures(ablation) for ablation in ablations):
            handles.append(Line2D([], [], **LIMIT_LINE_STYLE))
        if any(ablation.seed_count > 1 for ablation in ablations):
            handles.append(Line2D([], [], linestyle="none", marker="+", color=NEUTRAL_COLOR, label="one training"))
        notes = [note for ablation in ablations for note in _list_notes(ablation)]
        add_legend(figure, handles, join_sentences(CERTIFICATION_NOTE, *dict.fromkeys(notes)))
        return figure


def _is_numeric(ablation: AblationResult) -> bool:
    return not any(isinstance(setting, str) for setting in ablation.settings)


def _format_setting_labels(settings: Sequence[Setting]) -> list[str]:
    return [format_label(format_setting(setting), ROW_LABEL_WIDTH) for setting in settings]


def _compute_height_in(ablation: AblationResult) -> float:
    if _is_numeric(ablation):
        return 0.45 + MAIN_PANEL_HEIGHT_IN + OTHER_PANEL_HEIGHT_IN * (len(list_measures(ablation)) - 1)
    line_count = max(len(label.splitlines()) for label in _format_setting_labels(ablation.settings))
    band_height_in = max(POLICY_HEIGHT_IN * len(ablation.policies), LINE_HEIGHT_IN * (line_count + 0.5))
    return 0.7 + max(band_height_in * len(ablation.settings), MIN_PANEL_HEIGHT_IN)


def _list_notes(ablation: AblationResult) -> list[str]:
    notes = []
    if any(summary.speedup.interval for summary in ablation.summaries):
        notes.append("Bars are 95% intervals.")

    if ablation.seed_count == 1 and notes:
        notes.append("A point is one training, unless + marks show several.")
    if any(row.deployment and row.deployment.is_simulated for row in ablation.rows):
        notes.append("The deployment is simulated.")
    if any(summary.has_partial_coverage for summary in ablation.summaries):
        notes.append("Some policies were timed on only a part of the requests.")
    return [*notes, _format_baseline_reference(ablation)[1]]


def _format_baseline_reference(ablation: AblationResult) -> tuple[str, str]:
    if ablation.baseline is None:
        return "its baseline", "Each setting has its own baseline."
    return format_baseline_reference(ablation.baseline)


def _draw_ablation(figure: Figure, cell: SubplotSpec, ablation: AblationResult, styles: dict[str, PolicyStyle]) -> None:
    measures = list_measures(ablation)
    is_numeric = _is_numeric(ablation)
    ratios = [MAIN_PANEL_HEIGHT_IN, *[OTHER_PANEL_HEIGHT_IN] * (len(measures) - 1)]
    if is_numeric:
        grid = cell.subgridspec(len(measures), 1, height_ratios=ratios)
    else:
        grid = cell.subgridspec(1, len(measures), width_ratios=ratios)
    panels = [_Panel(figure.add_subplot(grid[index]), measure, is_numeric) for index, measure in enumerate(measures)]
    settings = sorted(ablation.settings) if is_numeric else ablation.settings
    policies = ablation.policies
    baseline, _ = _format_baseline_reference(ablation)
    for panel in panels:
        for policy_index, policy in enumerate(policies):
            offset = (policy_index - (len(policies) - 1) / 2) * GROUP_WIDTH / len(policies)
            rows = {settings.index(row.setting) + offset: row for row in ablation.rows if row.policy == policy}
            _draw_policy(panel, dict(sorted(rows.items())), styles[policy])
        if panel.measure is ACCURACY:
            _draw_accuracy_limits(panel, [next(iter(ablation.get_rows(setting).values())) for setting in settings])
        _configure_axes(panel, len(settings), baseline)

    labels = _format_setting_labels(settings)
    if is_numeric:
        panels[-1].axes.set_xticks(range(len(settings)), labels)
        panels[-1].axes.set_xlabel(ablation.title)
    else:
        panels[0].axes.set_yticks(range(len(settings)), labels)
        panels[0].axes.set_ylabel(ablation.title)


def _draw_policy(panel: _Panel, rows_by_position: dict[float, AblationRow], style: PolicyStyle) -> None:
    """Draw one policy's values. A line joins only neighbouring settings that are both certified, or both not."""
    axes = panel.axes
    points = []
    for position, row in rows_by_position.items():
        value = panel.measure.get_value(row.summary)
        if value is None:
            continue
        points.append((position, value, row.summary.is_certified))
        if interval := panel.measure.get_interval(row.summary):
            axes.plot(*panel.orient([position, position], interval), color=style.color, linewidth=0.9)
        if len(row.observations) > 1:
            _draw_trainings(panel, position, row, style)
        x, y = panel.orient([position], [value])
        axes.add_line(style.create_marker(x, y, row.summary.is_certified, MARKER_SIZE))
    if not panel.is_numeric:
        return
    for (position, value, is_certified), (next_position, next_value, is_next_certified) in pairwise(points):
        if is_certified == is_next_certified and round(next_position - position) == 1:
            linestyle = "-" if is_certified else ":"
            axes.plot([position, next_position], [value, next_value], linestyle, color=style.color, linewidth=0.6)


def _draw_trainings(panel: _Panel, position: float, row: AblationRow, style: PolicyStyle) -> None:
    values = [panel.measure.get_value(observation.summary) for observation in row.observations]
    measured_values = [value for value in values if value is not None]
    x, y = panel.orient([position] * len(measured_values), measured_values)
    panel.axes.plot(x, y, "+", color=style.color, markersize=SEED_MARK_SIZE, markeredgewidth=0.6)


def _draw_accuracy_limits(panel: _Panel, rows: Sequence[AblationRow]) -> None:
    """Draw the limit of each setting across its band. `rows` has one row of each setting."""
    for position, row in enumerate(rows):
        limit_pp = -row.observations[0].max_drop_pp
        panel.axes.plot(*panel.orient([position - 0.5, position + 0.5], [limit_pp, limit_pp]), **LIMIT_LINE_STYLE)


def _configure_axes(panel: _Panel, setting_count: int, baseline: str) -> None:
    axes = panel.axes
    measure = panel.measure
    setting_axis, value_axis = (axes.xaxis, axes.yaxis) if panel.is_numeric else (axes.yaxis, axes.xaxis)
    draw_band, draw_level = (axes.axvspan, axes.axhline) if panel.is_numeric else (axes.axhspan, axes.axvline)
    for position in range(1, setting_count, 2):
        draw_band(position - 0.5, position + 0.5, color="#f3f3f3", linewidth=0, zorder=0)
    if measure.baseline_value is not None:
        draw_level(measure.baseline_value, color="#999999", linewidth=0.6, zorder=1)
    else:
        axes.update_datalim([(0, 0)])
    axes.margins(0.1)
    axes.tick_params(labelsize=8)
    setting_axis.set_ticks([])
    value_axis.set_major_locator(MaxNLocator(5 if measure is SPEEDUP else 3, steps=[1, 2, 5, 10]))
    value_axis.set_label_text(measure.axis_label.format(baseline=baseline), fontsize=8)
    if panel.is_numeric:
        axes.set_xlim(-0.5, setting_count - 0.5)
    else:
        axes.set_ylim(setting_count - 0.5, -0.5)
