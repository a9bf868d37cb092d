"""Format ablations as LaTeX tables, sections of the report, and tables for the console."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path

from rrlab.ablation.registry import SEEDS_ABLATION
from rrlab.ablation.results import ALL_SEEDS, AblationResult, AblationRow
from rrlab.evaluate.policy import BEST_STATIC_POLICY
from rrlab.quality.result import QualityStatus
from rrlab.report.ablation_figure import build_ablation_figure, format_setting, list_measures
from rrlab.report.console import print_lines, print_table
from rrlab.report.figures import format_label, render_svg, save_pdf
from rrlab.report.formatting import TextTable, format_number, format_percent, join_names, join_sentences
from rrlab.report.latex import format_latex_table
from rrlab.report.measures import MEASURE_DEFINITIONS, SPEEDUP, Measure, format_interval, format_ratio_cell
from rrlab.report.result_summary import ResultSummary
from rrlab.report.run_page import AblationSection
from rrlab.storage.atomic import write_text

type _CellFormatter = Callable[[AblationRow], str]

STATUS_MARKS = {QualityStatus.UNPROVEN: "*", QualityStatus.UNMEASURED: "*", QualityStatus.VIOLATED: "**"}
SETTING_WIDTH = 28  # in characters
POLICY_HEADER_WIDTH = 12
# Each setting of these ablations has its own traces, and so its own loads.
LOAD_ABLATIONS = ("experiment", "traces")


def write_ablations(ablations: Sequence[AblationResult], load_sentence: str, directory: Path) -> list[AblationSection]:
    """Write NAME.tex and NAME.pdf for each of `ablations` into `directory`, and return their report sections.

    Args:
        ablations: The results.
        load_sentence: Names the loads that the figures of the unchanged run are means over, if there are several.
        directory: An existing directory.
    """
    sections = []
    for ablation in ablations:
        has_own_loads = ablation.name in LOAD_ABLATIONS or any(row.deployment for row in ablation.rows)
        caption = join_sentences(
            ablation.caption,
            _describe_denominator(ablation),
            _describe_best_single_mode(ablation),
            "" if has_own_loads else load_sentence,
            *(MEASURE_DEFINITIONS.get(measure, "") for measure in list_measures(ablation)),
            _describe_status_marks(ablation),
            _describe_uncertainty(ablation),
            _describe_seed_spread(ablation, ablations),
        )
        headers = [ablation.title, "", *ablation.policies]
        row_groups = _build_row_groups(ablation)
        write_text(directory / f"{ablation.name}.tex", _format_latex(ablation, row_groups, caption))
        figure = build_ablation_figure([ablation])
        svg = render_svg(figure)
        save_pdf(figure, directory / f"{ablation.name}.pdf")
        table = TextTable(headers, [row for group in row_groups for row in group])
        sections.append(AblationSection(ablation.title, caption, svg, table))
    return sections


def summarize_ablations(ablations: Sequence[AblationResult]) -> ResultSummary:
    """Return what the Python result of `ablations` displays."""
    sentences = [
        describe(ablation) for describe in (_describe_denominator, _describe_uncertainty) for ablation in ablations
    ]
    return ResultSummary(
        headline=f"Ablations: {join_names([ablation.name for ablation in ablations], len(ablations))}",
        tables=[_build_long_table(ablation) for ablation in ablations],
        sentences=[sentence for sentence in dict.fromkeys(sentences) if sentence],
    )


def print_ablations(ablations: Sequence[AblationResult]) -> None:
    """Print a table for each of `ablations`, and what its ratios and intervals mean."""
    summary = summarize_ablations(ablations)
    for table in summary.tables:
        print_table(table)
    print_lines("", *summary.sentences)


def _format_latex(ablation: AblationResult, row_groups: Sequence[Sequence[list[str]]], caption: str) -> str:
    """Return the LaTeX table. A long setting continues down its group's rows, so that the table stays narrow."""
    wrapped_groups = []
    for group in row_groups:
        setting_lines = format_label(group[0][0], SETTING_WIDTH).splitlines()
        blank_row = [""] * len(group[0])
        wrapped_groups.append(
            [[line or "", *(row or blank_row)[1:]] for line, row in zip_longest(setting_lines, group)]
        )
    policy_headers = [format_label(policy, POLICY_HEADER_WIDTH) for policy in ablation.policies]
    headers = [ablation.title.replace(", ", ",\n"), "", *policy_headers]
    return format_latex_table(headers, wrapped_groups, caption, ablation.name, text_column_count=2)


def _describe_denominator(ablation: AblationResult) -> str:
    if not SPEEDUP.is_measured(ablation.summaries):
        return "A blank latency could not be simulated."
    if ablation.baseline is None:
        return "Each speed-up is over the baseline of its own setting."
    return f"Speed-ups are over the baseline, {ablation.baseline}."


def _describe_best_single_mode(ablation: AblationResult) -> str:
    settings_by_mode = defaultdict(list)
    for row in ablation.rows:
        if row.policy == BEST_STATIC_POLICY:
            settings_by_mode[row.summary.best_static].append(format_setting(row.setting))
    if not settings_by_mode:
        return ""
    usual_mode = max(settings_by_mode, key=lambda mode: len(settings_by_mode[mode]))
    exceptions = [
        f"{mode} at {join_names(settings, len(settings))}"
        for mode, settings in settings_by_mode.items()
        if mode != usual_mode
    ]
    sentence = f"The best single mode is the best certified one: {usual_mode}"
    return f"{sentence}, but {'; '.join(exceptions)}." if exceptions else f"{sentence}."


def _describe_status_marks(ablation: AblationResult) -> str:
    marks = {STATUS_MARKS.get(summary.quality) for summary in ablation.summaries}
    if marks == {None}:
        return "The quality of every policy is certified."
    return join_sentences(
        "* marks quality that is not certified." if "*" in marks else "",
        "** marks quality that is shown to be over its limit." if "**" in marks else "",
    )


def _describe_uncertainty(ablation: AblationResult) -> str:
    if not any(summary.speedup.interval for summary in ablation.summaries):
        return ""
    if ablation.seed_count == 1:
        return "A 95% interval for one training covers the sampling of requests, and not the variation between seeds."
    subject = f"The setting '{ALL_SEEDS}' is a mean" if ablation.name == SEEDS_ABLATION else "Each value is a mean"
    rows = [row for row in ablation.rows if ablation.name != SEEDS_ABLATION or row.setting == ALL_SEEDS]
    partial_policies = list(dict.fromkeys(row.policy for row in rows if len(row.observations) < ablation.seed_count))
    return join_sentences(
        f"{subject} over {ablation.seed_count} seeds, with the worst quality verdict among them. The 95% interval of "
        "that mean covers the sampling of requests and of seeds; the SD and the range show how single trainings vary.",
        f"Only some seeds produce {join_names(partial_policies)}; the mean is over those." if partial_policies else "",
    )


def _describe_seed_spread(ablation: AblationResult, ablations: Sequence[AblationResult]) -> str:
    """For an ablation with one training per setting, quote the largest spread in the plan's ablation over seeds."""
    if ablation.seed_count > 1 or not SPEEDUP.is_measured(ablation.summaries):
        return ""
    rows = [row for other in ablations if other.name == SEEDS_ABLATION for row in other.rows]
    deviations = [row.speedup_sd for row in rows if row.speedup_sd is not None and row.policy in ablation.policies]
    if not deviations:
        return ""
    return f"In the unchanged run, a speed-up's SD over seeds was up to {max(deviations):.2f}."


def _format_measure(measure: Measure, row: AblationRow) -> str:
    return measure.format_cell(row.summary)


def _format_marked_measure(measure: Measure, row: AblationRow) -> str:
    text = measure.format_cell(row.summary)
    return text + STATUS_MARKS.get(row.summary.quality, "") if text else ""


def _format_sd(row: AblationRow) -> str:
    return "" if row.speedup_sd is None else f"{row.speedup_sd:.2f}"


def _format_range(row: AblationRow) -> str:
    return "" if row.speedup_sd is None else f"{min(row.speedups):.2f} to {max(row.speedups):.2f}"


def _format_certified_count(row: AblationRow) -> str:
    return f"{row.certified_count} of {len(row.observations)}"


def _format_coverage(row: AblationRow) -> str:
    return format_percent(row.summary.coverage) if row.summary.has_partial_coverage else ""


def _format_placement(row: AblationRow) -> str:
    if row.deployment is None:
        return ""
    return f"{row.deployment.placement} (simulated)" if row.deployment.is_simulated else row.deployment.placement


def _format_modes(row: AblationRow) -> str:
    return row.deployment.modes if row.deployment else ""


def _format_break_even(delay_ms: float | None) -> str:
    if delay_ms is None:
        return ""
    return format_number(delay_ms) if delay_ms > 0 else "slower"


def _build_row_groups(ablation: AblationResult) -> list[list[list[str]]]:
    """Return a group of rows for each setting, with a row for each quantity and a column for each policy."""
    main_measure, *other_measures = list_measures(ablation)
    groups = []
    for setting in ablation.settings:
        rows = ablation.get_rows(setting)
        formatters: dict[str, _CellFormatter] = {
            main_measure.name: partial(_format_marked_measure, main_measure),
            "95% interval": lambda row: format_interval(row.summary.speedup),
            "SD over seeds": _format_sd,
            "range over seeds": _format_range,
            **{measure.name: partial(_format_measure, measure) for measure in other_measures},
            "timed on": _format_coverage,
            "placement": _format_placement,
        }
        if any(len(row.observations) > 1 for row in rows.values()):
            formatters["seeds certified"] = _format_certified_count
        if len(ablation.policies) == 1:
            formatters["modes"] = _format_modes
        cells_by_name = {
            name: [format_cell(rows[policy]) if policy in rows else "" for policy in ablation.policies]
            for name, format_cell in formatters.items()
        }
        groups.append(_label_rows(format_setting(setting), cells_by_name))
    return groups + _build_break_even_groups(ablation)


def _build_break_even_groups(ablation: AblationResult) -> list[list[list[str]]]:
    rows = ablation.get_rows(ablation.settings[0])
    break_evens = [rows[policy].break_even if policy in rows else None for policy in ablation.policies]
    if not any(break_evens):
        return []
    cells_by_name = {
        "with the baseline": [_format_break_even(entry.vs_baseline_ms) if entry else "" for entry in break_evens],
        "with the best mode": [_format_break_even(entry.vs_static_ms) if entry else "" for entry in break_evens],
    }
    return [_label_rows("break-even, ms", cells_by_name)]


def _label_rows(label: str, cells_by_name: dict[str, list[str]]) -> list[list[str]]:
    """Return a row for each entry that has a value, or else for the first. The first row starts with `label`."""
    names = [name for name, cells in cells_by_name.items() if any(cells)] or list(cells_by_name)[:1]
    return [[label if name == names[0] else "", name, *cells_by_name[name]] for name in names]


def _build_long_table(ablation: AblationResult) -> TextTable:
    """Return a row for each setting and policy, which is narrow enough for a terminal."""
    formatters: dict[str, _CellFormatter] = {
        "Policy": lambda row: row.policy,
        "Speed-up": lambda row: format_ratio_cell(row.summary.speedup),
        "SD": _format_sd,
    }
    for measure in list_measures(ablation):
        if measure is not SPEEDUP:
            formatters[measure.header] = partial(_format_measure, measure)
    formatters |= {"Timed on": _format_coverage, "Placement": _format_placement}
    formatters["Quality"] = lambda row: row.summary.quality.value
    rows = []
    for setting in ablation.settings:
        for index, row in enumerate(ablation.get_rows(setting).values()):
            label = "" if index else format_setting(setting)
            rows.append([label, *(format_cell(row) for format_cell in formatters.values())])
    return TextTable([ablation.title, *formatters], rows)
