"""Plot policies: their choices over two features, and speed against memory."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rrlab.evaluate.memory_tradeoff import MemoryTradeoff
from rrlab.learn.trainers.registry import TABLE_ROUTER
from rrlab.report.figures import (
    HIGHLIGHT_COLOR,
    NEUTRAL_COLOR,
    add_legend,
    assign_mode_colors,
    create_figure,
    format_baseline_reference,
    format_label,
    set_log_scale,
)
from rrlab.report.policy_styles import CERTIFICATION_NOTE, POLICY_STYLES, format_policy_label

FIGURE_WIDTH_IN = 9
TITLE_CHARACTERS = 90  # across all panels
MAX_PLOTTED_REQUESTS = 600
# An axis is logarithmic if its largest value exceeds its smallest by more than this factor.
LOG_SCALE_RATIO = 15
MAX_BAND_COUNT = 5
JITTER = 0.35  # of the distance between bands


def build_choices_figure(
    features: pd.DataFrame, choices_by_policy: Mapping[str, np.ndarray], modes: Sequence[str]
) -> Figure:
    """Plot a sample of requests over the two columns of `features`, coloured by mode, with one panel per policy."""
    x_name, y_name = features.columns
    complete_indices = np.flatnonzero(features.notna().all(axis="columns"))
    sample_indices = np.random.default_rng(0).permutation(complete_indices)[:MAX_PLOTTED_REQUESTS]
    x = features[x_name].to_numpy()[sample_indices]
    y = features[y_name].to_numpy()[sample_indices]
    colors = assign_mode_colors(modes)
    sampled_modes = {name: np.array(modes)[choices[sample_indices]] for name, choices in choices_by_policy.items()}
    with create_figure(FIGURE_WIDTH_IN, 3) as figure:
        panels = figure.subplots(1, len(choices_by_policy), sharex=True, sharey=True, squeeze=False)[0]
        x_positions = _configure_feature_axis(panels[0], "x", x)
        y_positions = _configure_feature_axis(panels[0], "y", y)
        for axes, (name, chosen_modes) in zip(panels, sampled_modes.items(), strict=True):
            # The points are drawn in random order, so that no mode systematically hides another.
            axes.scatter(x_positions, y_positions, s=12, c=[colors[mode] for mode in chosen_modes], linewidths=0)
            axes.set_title(format_label(format_policy_label(name), TITLE_CHARACTERS // len(panels)), fontsize=9)
            axes.set_xlabel(format_label(x_name))
        panels[0].set_ylabel(format_label(y_name))
        handles = [
            Line2D([], [], linestyle="none", marker="o", color=color, label=mode)
            for mode, color in colors.items()
            if any(mode in chosen_modes for chosen_modes in sampled_modes.values())
        ]
        if handles:
            add_legend(figure, handles, f"The mode chosen for {len(x):,} of the {len(features):,} requests.")
        return figure


def _configure_feature_axis(axes: Axes, axis_name: Literal["x", "y"], values: np.ndarray) -> np.ndarray:
    """Scale one axis for `values`, and return their positions. A few distinct values each get a band, with jitter."""
    levels, level_indices = np.unique(values, return_inverse=True)
    if len(levels) <= MAX_BAND_COUNT:
        axis = axes.xaxis if axis_name == "x" else axes.yaxis
        axis.set_ticks(range(len(levels)), [f"{level:,g}" for level in levels])
        return level_indices + np.random.default_rng(ord(axis_name)).uniform(-JITTER, JITTER, len(values))
    if levels[-1] > LOG_SCALE_RATIO * levels[0] > 0:
        set_log_scale(axes, axis_name)
    return values


def build_memory_figure(tradeoff: MemoryTradeoff, baseline_name: str) -> Figure:
    """Plot the table's speed-up at each memory limit, and the simulated speed-up with mode switching."""
    style = POLICY_STYLES[TABLE_ROUTER]
    baseline, baseline_note = format_baseline_reference(baseline_name)
    with create_figure(FIGURE_WIDTH_IN, 2.7) as figure:
        axes = figure.subplots()
        for point in tradeoff.curve:
            if point.speedup.value is None:
                continue
            size_mb = point.budget_mb or point.used_mb
            if point.speedup.interval:
                axes.plot([size_mb, size_mb], point.speedup.interval, color=style.color, linewidth=0.8)
            axes.add_line(style.create_marker([size_mb], [point.speedup.value], point.is_certified))
        handles = [style.create_marker([], [], is_certified=True, label="rule table, with its modes resident")]
        if tradeoff.switching.speedup:
            label = "switching modes (simulated)"
            handles += axes.plot(tradeoff.budget_mb, tradeoff.switching.speedup, "x", color=NEUTRAL_COLOR, label=label)
        handles.append(
            axes.axvline(tradeoff.budget_mb, color=HIGHLIGHT_COLOR, linestyle="--", linewidth=0.8, label="your limit")
        )
        axes.autoscale_view()
        axes.set(xlabel="memory limit, MB", ylabel=f"speed-up over {baseline}")
        add_legend(figure, handles, f"{CERTIFICATION_NOTE} Bars are 95% intervals. {baseline_note}")
        return figure
