"""Write the comparison of a run for a paper: LaTeX tables and PDF figures."""

from collections.abc import Mapping
from itertools import groupby
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.policy import ORACLE_POLICY, RULE_POLICY, STATIC_PREFIX
from rrlab.evaluate.summary import PolicySummary, summarize_policies
from rrlab.report.comparison_figure import select_compared_policies
from rrlab.report.figures import save_pdf
from rrlab.report.formatting import TextTable, drop_blank_columns, join_names, join_sentences
from rrlab.report.latex import format_latex_table
from rrlab.report.measures import (
    DECISION_TIME,
    MEAN_LATENCY,
    MEASURE_DEFINITIONS,
    P95_LATENCY,
    Measure,
    format_ratio_cell,
    list_outcome_measures,
)
from rrlab.report.policy_styles import format_policy_label
from rrlab.storage.atomic import write_text

PAPER_DIRECTORY = "paper"
PAPER_FIGURES = ("policies", "tradeoff", "loads", "memory")
PAPER_FILES = (
    *(f"{PAPER_DIRECTORY}/{name}.tex" for name in ("policies", "modes")),
    *(f"{PAPER_DIRECTORY}/{name}.pdf" for name in PAPER_FIGURES),
)


def write_paper_tables(directory: Path, evaluation: EvaluationResult) -> None:
    """Write the LaTeX tables of `PAPER_FILES` under `directory`."""
    paper_directory = directory / PAPER_DIRECTORY
    write_text(paper_directory / "policies.tex", _format_policies_table(evaluation))
    write_text(paper_directory / "modes.tex", _format_modes_table(evaluation))


def write_paper_figure(directory: Path, name: str, figure: Figure) -> None:
    """Write `figure` as a PDF file under `directory`, if `name` is one of `PAPER_FIGURES`."""
    if name in PAPER_FIGURES:
        save_pdf(figure, directory / PAPER_DIRECTORY / f"{name}.pdf")


def describe_best_single_modes(summaries: Mapping[str, PolicySummary]) -> str:
    """Name the mode that the `gain_vs_static` of a certified policy, and of any other, is relative to."""
    modes = {summary.is_certified: summary.best_static for summary in summaries.values()}
    if len(set(modes.values())) == 1:
        return f"The best single mode is {next(iter(modes.values()))}."
    return (
        f"For a certified policy, the best single mode is the best certified one, {modes[True]}; for any other it is "
        f"{modes[False]}, the best whose observed loss is within the quality limit."
    )


def describe_interval_scope(evaluation: EvaluationResult) -> str:
    """Say which variation the intervals of `evaluation` cover, and which they omit."""
    sentence = "The 95% intervals hold for all policies at once, and cover the sampling of requests"
    if not evaluation.trained:
        return f"{sentence}."
    return (
        f"{sentence} for one training (seed {evaluation.config.seed}). "
        "They omit the variation between trainings, which an ablation over seeds measures."
    )


def describe_loads(evaluation: EvaluationResult) -> str:
    """Name the loads that the figures of `evaluation` are means over, or return "" if there is only one."""
    names = [load.name for load in evaluation.scorer.loads]
    return f"Figures are means over the loads {join_names(names)}." if len(names) > 1 else ""


def _format_policies_table(evaluation: EvaluationResult) -> str:
    summaries = select_compared_policies(evaluation)
    table = _build_table("Policy", summaries, has_gains=True)

    def classify_row(row_index: int) -> tuple[bool, ...]:
        name = list(summaries)[row_index]
        return name.startswith(STATIC_PREFIX), name == RULE_POLICY, name == ORACLE_POLICY

    row_groups = [
        [table.rows[index] for index in indices] for _, indices in groupby(range(len(table.rows)), classify_row)
    ]
    caption = join_sentences(
        _describe_traces("Routing policies", evaluation),
        describe_best_single_modes(summaries),
        *(MEASURE_DEFINITIONS[measure] for measure in list_outcome_measures(summaries.values())),
        "Latency includes the decision, and trained routers are scored on groups that they were not trained on.",
        "The oracle picks each request's cheapest mode in hindsight, whatever its quality.",
        describe_interval_scope(evaluation),
    )
    return format_latex_table(table.headers, row_groups, caption, "policies")


def _format_modes_table(evaluation: EvaluationResult) -> str:
    summaries = summarize_policies(evaluation)
    modes = {mode: summaries[STATIC_PREFIX + mode] for mode in evaluation.matrix.modes}
    table = _build_table("Mode", modes, has_gains=False)
    caption = join_sentences(
        _describe_traces("Single modes", evaluation),
        *(MEASURE_DEFINITIONS[measure] for measure in list_outcome_measures(modes.values())),
        "Brackets hold 95% intervals.",
    )
    return format_latex_table(table.headers, [table.rows], caption, "modes")


def _describe_traces(subject: str, evaluation: EvaluationResult) -> str:
    matrix = evaluation.matrix
    is_timed = np.zeros(len(matrix), bool)
    is_timed[matrix.rows.request_index] = True
    timed_count = np.count_nonzero(np.bincount(matrix.request_codes[is_timed]))
    return join_sentences(
        f"{subject} on {timed_count:,} timed requests, with each mode alone on the device.",
        describe_loads(evaluation),
        f"A speed-up is a ratio of mean latencies, and the baseline is {evaluation.baseline_name}.",
    )


def _build_table(name_header: str, summaries: Mapping[str, PolicySummary], has_gains: bool) -> TextTable:
    """Return one row for each of `summaries`, without the columns that are unmeasured."""
    outcome_measures = [*list_outcome_measures(summaries.values()), DECISION_TIME]
    rows = []
    for name, summary in summaries.items():
        cells = {name_header: format_policy_label(name, summary.coverage)}
        cells |= {_format_header(measure): measure.format_cell(summary) for measure in (MEAN_LATENCY, P95_LATENCY)}
        cells["Speed-up over\nthe baseline"] = format_ratio_cell(summary.speedup)
        if has_gains:
            cells["Over the best\nsingle mode"] = format_ratio_cell(summary.gain_vs_static)
            cells["Over the\nrule"] = format_ratio_cell(summary.gain_vs_rule)
        cells |= {_format_header(measure): measure.format_cell(summary) for measure in outcome_measures}
        cells["Quality"] = summary.quality.value
        rows.append(cells)
    return drop_blank_columns(TextTable(list(rows[0]), [list(cells.values()) for cells in rows]))


def _format_header(measure: Measure) -> str:
    """Return the measure's header, with its unit on a second line."""
    return measure.header.replace(", ", ",\n")
