"""Plot speed-up against load: the single modes as measured, and the deployments as simulated."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import LineStyleType

from rrlab.deploy.plan import DeploymentPlan, SpeedupCurves
from rrlab.deploy.plan_builder import EXPORT_LABEL, IDLE_ONLY_LABEL, UNGUARDED_LABEL
from rrlab.evaluate.policy import DEPLOYMENT_POLICY, STATIC_PREFIX
from rrlab.learn.trainers.registry import TABLE_ROUTER
from rrlab.report.figures import (
    HIGHLIGHT_COLOR,
    add_legend,
    assign_mode_colors,
    create_figure,
    format_label,
    set_log_scale,
)
from rrlab.report.policy_styles import CERTIFICATION_NOTE, POLICY_STYLES, PolicyStyle

TABLE_STYLES: dict[str, tuple[PolicyStyle, LineStyleType]] = {
    EXPORT_LABEL: (POLICY_STYLES[DEPLOYMENT_POLICY], "-"),
    UNGUARDED_LABEL: (POLICY_STYLES[TABLE_ROUTER], "--"),
    IDLE_ONLY_LABEL: (POLICY_STYLES[TABLE_ROUTER], ":"),
}
MODE_MARKERS = "os^vD"
MAX_TICK_COUNT = 12
Y_LABEL_WIDTH = 34


def build_load_figure(plan: DeploymentPlan) -> Figure | None:
    """Plot a panel for the measured loads if there are several, and one for the simulated rates if there are any."""
    has_measured_panel = len(plan.verdicts) > 1
    simulated = plan.simulated_curves
    has_simulated_panel = bool(simulated and simulated.positions and len(simulated.speedups) > 1)
    if not has_measured_panel and not has_simulated_panel:
        return None
    lines: dict[str, Line2D] = {}
    with create_figure(9, 2.9 * (has_measured_panel + has_simulated_panel)) as figure:
        panels = list(figure.subplots(has_measured_panel + has_simulated_panel, 1, squeeze=False)[:, 0])
        if has_measured_panel:
            axes = panels[0]
            curves = plan.measured_curves
            lines |= _draw_curves(axes, curves, plan)
            stride = 1 + len(plan.verdicts) // MAX_TICK_COUNT
            names = [format_label(verdict.load.name) for verdict in plan.verdicts]
            axes.set_xticks(curves.positions[::stride], names[::stride])
            axes.set(xlabel="load", title="Measured: each mode that may be deployed, alone on the GPU")
        if simulated and has_simulated_panel:
            axes = panels[-1]
            lines |= _draw_curves(axes, simulated, plan)
            set_log_scale(axes, "x")
            axes.set_xticks(simulated.positions, [f"{rate:.2g}" for rate in simulated.positions])
            axes.set(xlabel="requests a second", title="Simulated: as deployed, under Poisson arrivals")
        add_legend(figure, list(lines.values()), CERTIFICATION_NOTE)
        return figure


def _draw_curves(axes: Axes, curves: SpeedupCurves, plan: DeploymentPlan) -> dict[str, Line2D]:
    """Draw `curves` and their crossovers, and return the lines by label."""
    modes = plan.evaluation.matrix.modes
    colors = assign_mode_colors(modes)
    lines = {}
    for label, speedups in curves.speedups.items():
        if label in modes:
            style = PolicyStyle(colors[label], MODE_MARKERS[modes.index(label) % len(MODE_MARKERS)])
            linestyle: LineStyleType = "-"
        else:
            style, linestyle = TABLE_STYLES[label]
        line = style.create_marker(curves.positions, np.array(speedups, float), _is_certified(plan, label), label=label)
        line.set_linestyle(linestyle)
        lines[label] = axes.add_line(line)
    if curves.crossovers:
        positions = [crossover.position for crossover in curves.crossovers]
        heights = [crossover.speedup for crossover in curves.crossovers]
        (lines["crossover"],) = axes.plot(positions, heights, "x", color=HIGHLIGHT_COLOR, zorder=4, label="crossover")
    axes.autoscale_view()
    axes.set_ylabel(f"speed-up over\n{format_label(curves.reference_mode, Y_LABEL_WIDTH)}")
    return lines


def _is_certified(plan: DeploymentPlan, label: str) -> bool:
    """Return whether the mode or table of the curve `label` is certified."""
    evaluation = plan.evaluation
    if label in evaluation.matrix.modes:
        return evaluation.policies[STATIC_PREFIX + label].quality.is_certified
    if label == EXPORT_LABEL:
        return evaluation.export.policy.quality.is_certified
    candidate = plan.routing_evaluation.learned_candidate or plan.routing_evaluation.export
    return candidate.policy.quality.is_certified
