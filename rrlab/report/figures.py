"""Create figures in one style, and render them as SVG for pages or as PDF for papers."""

import io
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any, Literal

from markupsafe import Markup
from matplotlib import colormaps, rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from rrlab.storage.atomic import atomic_write

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # Mode and task names may contain dollar signs.
    "svg.fonttype": "none",
    "svg.hashsalt": "rrlab",
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    "axes.unicode_minus": False,  # Like a ligature, it makes a PDF embed the font twice, which is slow.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
# Okabe and Ito's palette comes first, because colour-blind readers can distinguish it.
OKABE_ITO_COLORS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6b6b6b", "#b8a900"]
COLORS = OKABE_ITO_COLORS + [to_hex(colormaps["tab20b"](index)) for index in range(0, 20, 2)]
# Modes have a palette of their own, so that a mode is not mistaken for the router of the same colour.
MODE_COLORS = [
    *("#332288", "#88ccee", "#117733", "#ddcc77", "#cc6677", "#44aa99", "#882255", "#999933", "#aa4499", "#ff8c42"),
    *("#7b4b2a", "#b5e655", "#3d7bff", "#ffb3d9", "#111111", "#b39ddb", "#e6194b", "#9e9e9e", "#00565e", "#ffe119"),
]
HIGHLIGHT_COLOR = "#b3261e"
NEUTRAL_COLOR = "#444444"
LIMIT_LINE_STYLE: dict[str, Any] = {
    "color": HIGHLIGHT_COLOR,
    "linestyle": "--",
    "linewidth": 0.8,
    "label": "quality limit",
}
LABEL_WIDTH = 36  # in characters
LEGEND_LABEL_WIDTH = 72
MAX_LABEL_LINES = 3
MAX_INLINE_NAME_LENGTH = 16
LEGEND_FONT_SIZE = 8
LEGEND_CHARACTER_WIDTH_IN = 0.061
LEGEND_HANDLE_WIDTH_IN = 0.48
LEGEND_LINE_HEIGHT_IN = 0.175


@contextmanager
def _apply_style() -> Iterator[None]:
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser draws the text with its own fonts.
        yield


class StyledFigure(Figure):
    """A figure that applies `STYLE` whenever it is saved, and that a notebook displays without pyplot."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with _apply_style():
            super().savefig(*args, **kwargs)

    def _repr_svg_(self) -> str:
        return str(render_svg(self))


@contextmanager
def create_figure(width_in: float, height_in: float) -> Iterator[Figure]:
    """Yield an empty figure. Draw on it inside the block, where `STYLE` applies."""
    with _apply_style():
        yield StyledFigure((width_in, height_in))


def render_svg(figure: Figure) -> Markup:
    """Render `figure` as an <svg> element without a timestamp."""
    buffer = io.StringIO()
    _save_figure(figure, buffer, "svg", {"Date": None, "Creator": None, "Type": None, "Format": None})
    document = buffer.getvalue()
    return Markup(document[document.index("<svg") :])


def save_pdf(figure: Figure, path: Path) -> None:
    """Write `figure` to `path` atomically, without a timestamp."""
    with atomic_write(path) as temporary_path:
        _save_figure(figure, temporary_path, "pdf", {"CreationDate": None, "Creator": "rrlab"})


def _save_figure(figure: Figure, target: Path | io.StringIO, file_format: str, metadata: dict[str, str | None]) -> None:
    """Save `figure`. Its layout takes most of the time, so it is computed once and kept for other formats."""
    with _apply_style(), rc_context({"figure.constrained_layout.use": False}):
        layout_engine = figure.get_layout_engine()
        if isinstance(layout_engine, ConstrainedLayoutEngine):
            for text in figure.findobj(Text):
                text.set_fontfeatures(("-liga",))
            layout_engine.execute(figure)
            figure.set_layout_engine(None)  # With any engine, savefig draws the figure twice.
        figure.savefig(target, format=file_format, metadata=metadata)


def format_label(name: str, width: int = LABEL_WIDTH) -> str:
    """Wrap `name` after punctuation, within `width` characters. Beyond `MAX_LABEL_LINES`, omit the middle."""
    lines = [""]
    for word in re.findall(rf"[^-_+:/ ]{{1,{width - 1}}}[-_+:/ ]?|.", " ".join(name.split())):
        if len(lines[-1] + word.rstrip()) > width:
            lines.append("")
        lines[-1] += word
    lines = [line.strip() for line in lines]
    if len(lines) > MAX_LABEL_LINES:
        lines = [lines[0] + "…", *lines[1 - MAX_LABEL_LINES :]]
    label = "\n".join(lines)
    if label.startswith("_"):  # Matplotlib hides a legend entry that starts with an underscore.
        label = " " + label
    return label


def format_baseline_reference(baseline: str) -> tuple[str, str]:
    """Return the term for the mode `baseline` in an axis label, and a note that defines it if the name is too long."""
    if len(baseline) <= MAX_INLINE_NAME_LENGTH:
        return format_label(baseline).strip(), ""
    return "the baseline", f"The baseline is {baseline}."


def add_legend(figure: Figure, handles: Sequence[Artist], note: str = "", marker_scale: float = 1) -> None:
    """Add a legend of the labelled `handles` below the axes, headed by `note`, and extend `figure` by its height."""
    width_in = figure.get_figwidth()
    labels = [format_label(str(handle.get_label()), LEGEND_LABEL_WIDTH) for handle in handles]
    title = "\n".join(textwrap.wrap(note, int(width_in / LEGEND_CHARACTER_WIDTH_IN)))
    columns = _arrange_legend_columns(labels, width_in)
    line_count = max(sum(len(label.splitlines()) for label in column) for column in columns) + len(title.splitlines())
    figure.set_figheight(figure.get_figheight() + LEGEND_LINE_HEIGHT_IN * line_count)
    figure.legend(
        handles,
        labels,
        loc="outside lower center",
        ncols=len(columns),
        fontsize=LEGEND_FONT_SIZE,
        title=title or None,
        title_fontsize=LEGEND_FONT_SIZE,
        handlelength=2.6,
        markerscale=marker_scale,
        handletextpad=0.5,
        columnspacing=1.2,
    )


def _arrange_legend_columns(labels: list[str], width_in: float) -> list[list[str]]:
    """Split `labels` as Matplotlib does, into the most columns that fit in `width_in`."""
    for column_count in range(len(labels), 1, -1):
        row_count, extra_count = divmod(len(labels), column_count)
        starts = [index * row_count + min(index, extra_count) for index in range(column_count + 1)]
        columns = [labels[start:end] for start, end in pairwise(starts)]
        character_count = sum(max(map(len, "\n".join(column).splitlines()), default=0) for column in columns)
        if character_count * LEGEND_CHARACTER_WIDTH_IN + column_count * LEGEND_HANDLE_WIDTH_IN <= width_in:
            return columns
    return [labels]


def assign_mode_colors(modes: Sequence[str]) -> dict[str, str]:
    """Map each mode to a colour, repeating `MODE_COLORS` if there are more modes."""
    return dict(zip(modes, cycle(MODE_COLORS)))


def set_log_scale(axes: Axes, axis_name: Literal["x", "y"]) -> None:
    """Make one axis logarithmic, with plain numbers as tick labels."""
    if axis_name == "x":
        axes.set_xscale("log")
    else:
        axes.set_yscale("log")
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axis.set_minor_formatter(NullFormatter())
