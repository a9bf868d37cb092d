"""Give each policy one colour and marker in every figure. A filled marker is certified, and a hollow one is not."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass

from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from rrlab.evaluate.policy import (
    BEST_STATIC_POLICY,
    DEPLOYMENT_POLICY,
    FAILOVER_POLICY,
    ORACLE_POLICY,
    RULE_POLICY,
    STATIC_PREFIX,
    shorten_policy_name,
)
from rrlab.learn.trainers.registry import RULE_TUNED_ROUTER, TABLE_ROUTER, UNCERTIFIED_TABLE_ROUTER
from rrlab.report.figures import NEUTRAL_COLOR
from rrlab.report.formatting import format_percent

CERTIFICATION_NOTE = "Filled points are certified; hollow points are not."


@dataclass(frozen=True)
class PolicyStyle:
    """The colour and the Matplotlib marker of one policy."""

    color: str
    marker: str

    def create_marker(self, x: ArrayLike, y: ArrayLike, is_certified: bool, size: float = 5, label: str = "") -> Line2D:
        """Return unconnected points at `x` and `y`, which are filled if `is_certified`."""
        return Line2D(
            x,
            y,
            linestyle="none",
            linewidth=1.2,
            marker=self.marker,
            color=self.color,
            markerfacecolor=self.color if is_certified else "white",
            markeredgewidth=1,
            markersize=size,
            zorder=3,
            label=label,
        )


SINGLE_MODE_STYLE = PolicyStyle(NEUTRAL_COLOR, "o")
# The first colours are Okabe and Ito's, which colour-blind readers can distinguish.
POLICY_STYLES = {
    BEST_STATIC_POLICY: SINGLE_MODE_STYLE,
    RULE_POLICY: PolicyStyle("#d55e00", "s"),
    RULE_TUNED_ROUTER: PolicyStyle("#e69f00", "p"),
    "tree": PolicyStyle("#009e73", "^"),
    "gbm": PolicyStyle("#cc79a7", "v"),
    "mlp": PolicyStyle("#a39500", "<"),
    TABLE_ROUTER: PolicyStyle("#0072b2", "D"),
    UNCERTIFIED_TABLE_ROUTER: PolicyStyle("#56b4e9", "d"),
    DEPLOYMENT_POLICY: PolicyStyle("#000000", "h"),
    FAILOVER_POLICY: PolicyStyle("#5b3a1a", "H"),
    ORACLE_POLICY: PolicyStyle("#888888", "*"),
}
OTHER_STYLES = [
    PolicyStyle(color, marker)
    for marker in "PX>"
    for color in ("#6a3d9a", "#a65628", "#17a5b5", "#e7298a", "#637939", "#393b79", "#843c39")
]


def assign_policy_styles(names: Iterable[str]) -> dict[str, PolicyStyle]:
    """Return the style of each of `names`. A plug-in's follows from its name, unless an earlier one has that style."""
    styles: dict[str, PolicyStyle] = {}
    for name in names:
        if name.startswith(STATIC_PREFIX):
            styles[name] = SINGLE_MODE_STYLE
        elif name in POLICY_STYLES:
            styles[name] = POLICY_STYLES[name]
        else:
            start = zlib.crc32(shorten_policy_name(name).encode()) % len(OTHER_STYLES)
            candidates = OTHER_STYLES[start:] + OTHER_STYLES[:start]
            styles[name] = next((style for style in candidates if style not in styles.values()), candidates[0])
    return styles


def format_policy_label(name: str, coverage: float | None = None) -> str:
    """Return `name`, marked if it is the oracle or if its figures rest on a `coverage` below 1."""
    if name == ORACLE_POLICY:
        return f"{name} (hindsight)"
    if coverage is not None and coverage < 1:
        return f"{name} (timed on {format_percent(coverage)})"
    return name
