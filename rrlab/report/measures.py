"""Define the measures that the tables and figures for papers show, each with its label and format."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from rrlab.evaluate.ratios import Ratio
from rrlab.evaluate.summary import PolicySummary
from rrlab.report.formatting import format_number, format_points, format_ratio


@dataclass(frozen=True)
class Measure:
    """One quantity of a policy.

    Attributes:
        name: Its name in a table, whose caption names the baseline.
        axis_label: Its name in a figure, with a field for the baseline's name.
        get_value: Returns the quantity, or None if it is unmeasured.
        format_value: Formats a measured value.
        baseline_value: The baseline's own value, at which a figure draws a line.
        get_interval: Returns its 95% interval, if it has one.
    """

    name: str
    axis_label: str
    get_value: Callable[[PolicySummary], float | None]
    format_value: Callable[[float], str] = format_number
    baseline_value: float | None = None
    get_interval: Callable[[PolicySummary], tuple[float, float] | None] = lambda summary: None

    @property
    def header(self) -> str:
        """Return `name` with a capital letter, unless it starts with a symbol such as p95."""
        return self.name.capitalize() if self.name[1].isalpha() else self.name

    def format_cell(self, summary: PolicySummary) -> str:
        """Return the formatted value of `summary`, or "" if it is unmeasured."""
        value = self.get_value(summary)
        return "" if value is None else self.format_value(value)

    def is_measured(self, summaries: Collection[PolicySummary]) -> bool:
        """Return whether any of `summaries` has a value."""
        return any(self.get_value(summary) is not None for summary in summaries)


SPEEDUP = Measure(
    "speed-up",
    "speed-up over\n{baseline}",
    lambda summary: summary.speedup.value,
    format_ratio,
    baseline_value=1,
    get_interval=lambda summary: summary.speedup.interval,
)
MEAN_LATENCY = Measure("mean, ms", "mean latency, ms", lambda summary: summary.latency_ms)
P95_LATENCY = Measure("p95, ms", "p95 latency, ms", lambda summary: summary.p95_ms)
ENERGY = Measure(
    "energy", "energy over\nthat of\n{baseline}", lambda summary: summary.energy_ratio, format_ratio, baseline_value=1
)
ACCURACY = Measure(
    "accuracy, points",
    "accuracy,\npoints above\n{baseline}",
    lambda summary: summary.score_delta_pp,
    format_points,
    baseline_value=0,
)
DISAGREEMENT = Measure(
    "disagreement, %",
    "% of tokens\nthat differ from\n{baseline}",
    lambda summary: None if summary.disagreement is None else 100 * summary.disagreement,
    "{:.1f}".format,
    baseline_value=0,
)
SIMILARITY = Measure(
    "similarity", "similarity to\n{baseline}", lambda summary: summary.similarity, "{:.2f}".format, baseline_value=1
)
DECISION_TIME = Measure("decision, µs", "decision time, µs", lambda summary: summary.overhead_us or None)

MEASURE_DEFINITIONS = {
    ENERGY: "Energy is a multiple of the baseline's.",
    ACCURACY: "Accuracy is the change from the baseline's, in percentage points.",
    DISAGREEMENT: "Disagreement is the share of tokens that differ from the baseline's, on unscored requests.",
    SIMILARITY: "Similarity is to the baseline's output.",
}


def list_outcome_measures(summaries: Collection[PolicySummary]) -> list[Measure]:
    """List the measures of energy and quality that `summaries` have. Similarity stands in for token disagreement."""
    fidelity = DISAGREEMENT if DISAGREEMENT.is_measured(summaries) else SIMILARITY
    return [measure for measure in (ENERGY, ACCURACY, fidelity) if measure.is_measured(summaries)]


def format_interval(ratio: Ratio) -> str:
    """Format the interval of `ratio` as "[1.10, 1.40]", or return "" if it has none."""
    if ratio.interval is None:
        return ""
    low, high = ratio.interval
    return f"[{low:.2f}, {high:.2f}]"


def format_ratio_cell(ratio: Ratio) -> str:
    """Format `ratio` as "1.25x [1.10, 1.40]", without what it lacks."""
    return f"{format_ratio(ratio.value)} {format_interval(ratio)}".strip()
