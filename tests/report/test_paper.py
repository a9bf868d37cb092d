"""Check policies.csv, paper/ and the figures of a run."""

import html
import json
import re
import shutil
import subprocess
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex

from rrlab.ablation.results import AblationResult, AblationRow, Observation
from rrlab.evaluate.ratios import Ratio
from rrlab.evaluate.summary import PolicySummary
from rrlab.quality.result import QualityStatus
from rrlab.report.ablation_figure import build_ablation_figure
from rrlab.report.comparison_figure import build_comparison_figure
from rrlab.report.figures import assign_mode_colors, format_label
from rrlab.report.policy_styles import POLICY_STYLES, assign_policy_styles
from rrlab.workflows.options import parse_options
from rrlab.workflows.run import execute_run
from tests.support import make_traces

MODES = [f"llama-3.1-8b-instruct-w4a16_gptq+eagle3-speculation-variant-{index:02}" for index in range(14)]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("paper")


@pytest.fixture(scope="module")
def result(output_directory):
    """Run on noisy traces of 14 modes with long names, so that cross-fitted and saved routers disagree."""

    def compute_latency(features):
        latency_ms = dict.fromkeys(MODES, 200.0)
        return latency_ms | {MODES[1]: 50 + features.prompt_tokens / 20, MODES[2]: 150 - features.prompt_tokens / 20}

    traces = make_traces(100, compute_latency, noise=0.15)
    traces = traces.assign(energy_j=traces.latency_ms / 10, max_tokens=traces.groupby("request_id").ngroup() % 9 + 1)
    rule = {"format": 1, "kind": "rules", "default": MODES[1], "rules": []}
    options = {"traces": traces, "baseline": MODES[0], "lossless": MODES[1:3], "rule": rule, "routers": ["tree"]}
    return execute_run(parse_options(options), output_directory)


@pytest.fixture(scope="module")
def decisions(result, output_directory):
    return pd.read_csv(output_directory / "decisions.csv", dtype=str)


def list_markers(figure, policy):
    marker = POLICY_STYLES[policy].marker
    return [line for axes in figure.axes for line in axes.lines if line.get_marker() == marker]


@pytest.mark.parametrize("column", ["latency_ms", "speedup", "gain_vs_static", "energy_ratio", "overhead_us"])
def test_policies_csv_matches_results_json(result, output_directory, column):
    records = json.loads((output_directory / "results.json").read_text())["policies"]
    table = pd.read_csv(output_directory / "policies.csv", index_col="policy")
    expected = {name: record[column] for name, record in records.items()}
    assert table[column].to_dict() == pytest.approx(expected, abs=1e-4)


def test_paper_files_compile_within_text_width(result, output_directory, require_program, tmp_path):
    require_program("LaTeX", shutil.which("pdflatex"), "install pdflatex and booktabs")
    shutil.copytree(output_directory / "paper", tmp_path, dirs_exist_ok=True)
    body = r"\input{policies}\input{modes}"
    body += "".join(rf"\par\noindent\includegraphics[width=\linewidth]{{{name}}}" for name in ("policies", "tradeoff"))
    (tmp_path / "main.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{body}\end{{document}}"
    )
    process = subprocess.run(["pdflatex", "-halt-on-error", "main.tex"], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    assert "too large" not in process.stdout


def test_choice_bars_agree_with_decisions_csv(result, output_directory, decisions):
    section = (output_directory / "report.html").read_text().split('<section id="choices">')[1].split("</table>")[0]
    policies = re.findall(r'<th class="text">(.*?)</th>', section)
    tasks = result.evaluation.matrix.features.task.to_numpy()
    rows = re.findall(r'<th scope="row">(.*?)</th>(.*?)</tr>', section, re.DOTALL)
    assert len(rows) == 2
    for task, cells in rows:
        for policy, cell in zip(policies, cells.split("<td>")[1:], strict=True):
            shown = {
                html.unescape(mode): int(count) for count, mode in re.findall(r'flex: (\d+);.*?title="(.*?): ', cell)
            }
            assert shown == Counter(decisions["mode"][decisions.policy == policy].to_numpy()[tasks == task])


def test_choice_figure_agrees_with_decisions_csv(result, decisions):
    colors = assign_mode_colors(MODES)
    for axes, policy in zip(result.report_figures["choices"].axes, result.breakdown.choices_by_policy, strict=True):
        shown = Counter(map(to_hex, axes.collections[0].get_facecolors()))
        assert shown == Counter(decisions["mode"][decisions.policy == policy].map(colors))


@pytest.mark.parametrize("policy", ["rule", "tree", "table"])
def test_router_keeps_its_colour_in_every_figure(result, policy):
    for figure in (build_comparison_figure(result.evaluation), result.report_figures["tradeoff"]):
        assert POLICY_STYLES[policy].color in {line.get_color() for line in list_markers(figure, policy)}


def test_figures_name_the_baseline(result):
    for figure in (build_comparison_figure(result.evaluation), result.report_figures["tradeoff"]):
        assert MODES[0] in "".join(figure.legends[0].get_title().get_text().split())


def test_legend_of_long_names_fits_figure(result):
    figure = result.report_figures["tradeoff"]
    figure.draw_without_rendering()
    legend_box = figure.legends[0].get_window_extent()
    assert 0 <= legend_box.x0 < legend_box.x1 <= figure.bbox.x1
    assert legend_box.y1 < min(axes.bbox.y0 for axes in figure.axes)


def test_long_names_keep_distinct_labels_and_colours():
    assert len({format_label(mode, 20) for mode in MODES}) == len(set(assign_mode_colors(MODES).values())) == 14


def test_plugin_keeps_its_style_with_or_without_its_module():
    assert assign_policy_styles(["tree", "mine:forest"])["mine:forest"] == assign_policy_styles(["forest"])["forest"]


@pytest.fixture(scope="module")
def limit_figure():
    """Plot a tree that is fast and uncertified at a strict limit, and slower and certified at a looser one."""
    rows = []
    for limit_pp, speedup, quality in [(0.5, 2, QualityStatus.UNPROVEN), (3, 1.4, QualityStatus.CERTIFIED)]:
        summary = PolicySummary(speedup=Ratio(speedup), baseline="base", best_static="base", quality=quality)
        rows.append(AblationRow(limit_pp, "tree", [Observation(summary, 0, limit_pp)]))
    return build_ablation_figure([AblationResult("max_drop", "Limit", "", rows)])


def test_ablation_figure_fills_only_certified_points(limit_figure):
    face_colors = [line.get_markerfacecolor() for line in list_markers(limit_figure, "tree")]
    assert face_colors == ["white", POLICY_STYLES["tree"].color]


def test_ablation_figure_does_not_join_certified_and_uncertified_points(limit_figure):
    assert not any(np.array_equal(line.get_ydata(), [2, 1.4]) for line in limit_figure.axes[0].lines)
