from dataclasses import replace

import numpy as np
import pytest

from rrlab.deploy.demand import DeploymentOptions
from rrlab.quality.budget import QualityBudget, QualityLimit
from rrlab.quality.output_checks import OutputCheck
from rrlab.quality.result import QualityResult, QualityStatus
from rrlab.report.console import print_lines, print_policy_table, print_table
from rrlab.report.formatting import TextTable
from rrlab.report.run_summary import print_run_summary
from rrlab.report.verdicts import describe_verdict
from rrlab.workflows.run import analyze_inputs
from tests.support import build_inputs, make_traces

WIDTH = 80
LONG_MODES = [f"qwen3-32b-w4a16_gptq_marlin_prefix_cache_ngram_{index:02}" for index in range(14)]
NUMBERS = ["12.34x (10.01 to 15.67)", "1,234,567", "-0.0125", "1,025 to 32,768", "+12.5%", "1e-05"]


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", str(WIDTH))


@pytest.fixture(scope="module")
def long_name_run():
    def compute_latency(features):
        return {mode: np.full(len(features), 90_000 / (1 + index)) for index, mode in enumerate(LONG_MODES)}

    traces = make_traces(60, compute_latency)
    inputs = build_inputs(traces, baseline=LONG_MODES[0], lossless=LONG_MODES[1:3], routers=["tree"])
    return analyze_inputs(inputs, DeploymentOptions())


@pytest.fixture
def create_metrics(long_name_run):
    def create_with_quality(status, **fields):
        metrics = long_name_run.evaluation.exported_metrics
        quality = QualityResult(status, **fields)
        return replace(metrics, quality=quality, uses_lossy_mode=True, score_delta_pp=0.3, disagreement=0.035)

    return create_with_quality


def read_fitting_output(capsys):
    output = capsys.readouterr().out
    assert max(map(len, output.splitlines())) <= WIDTH
    return output


@pytest.mark.parametrize("column_count", [1, 6, 14])
@pytest.mark.parametrize("key_count", [1, 2])
def test_table_keeps_every_number_whole(capsys, column_count, key_count):
    cells = (NUMBERS * 3)[:column_count]
    headers = [*["Mode"] * key_count, *["A tenth of short prompts get long outputs"] * column_count]
    print_table(TextTable(headers, [[LONG_MODES[0], mode][-key_count:] + cells for mode in LONG_MODES]))
    output = read_fitting_output(capsys)
    for cell in cells:
        assert output.count(cell) == len(LONG_MODES) * cells.count(cell)


def test_each_part_of_a_wide_table_identifies_its_rows(capsys):
    print_table(TextTable(["Path", "Mode", *NUMBERS * 2], [["warm", mode, *NUMBERS * 2] for mode in ("fp16", "int8")]))
    parts = read_fitting_output(capsys).split("\n\n")
    assert len(parts) > 1
    assert all("warm  fp16" in part and "warm  int8" in part for part in parts)


def test_sentence_wraps_without_splitting_an_option_or_reading_markup(capsys):
    print_lines("[bold]give --allow-unproven " * 20)
    assert read_fitting_output(capsys).split() == ["[bold]give", "--allow-unproven"] * 20


def test_run_summary_fits_and_gives_speed_and_quality_first(capsys, long_name_run):
    print_run_summary(long_name_run.summary, long_name_run.evaluation)
    lines = read_fitting_output(capsys).splitlines()
    assert lines[0].startswith("Deploy")
    assert lines.index("Speed") < lines.index("Quality") < lines.index("Alternatives") < lines.index("Every policy")


def test_verdict_and_its_reason_share_a_line(capsys, create_metrics):
    metrics = create_metrics(
        QualityStatus.VIOLATED,
        deciding_limit=QualityLimit.DEGENERATE_OUTPUT,
        failed_check=OutputCheck.INVALID_TOOL_CALL,
    )
    print_policy_table(dict.fromkeys(LONG_MODES, metrics))
    assert read_fitting_output(capsys).count("violated  invalid tool call check") == len(LONG_MODES)


def test_unproven_verdict_names_the_lower_default_disagreement_limit(create_metrics):
    metrics = create_metrics(
        QualityStatus.UNPROVEN,
        deciding_limit=QualityLimit.DISAGREEMENT,
        disagreement_bound=0.0418,
        disagreement_limit=0.05,
    )
    assert "2% until the mode's accuracy is certified" in describe_verdict(metrics, QualityBudget())
    assert "--max-disagreement 0.05:" in describe_verdict(metrics, QualityBudget(max_disagreement=0.05))


def test_verdict_without_a_bound_says_that_the_policy_was_selected_on_the_evidence(create_metrics):
    metrics = create_metrics(QualityStatus.UNPROVEN, deciding_limit=QualityLimit.DROP)
    assert "selected on these same requests" in describe_verdict(metrics, QualityBudget())


@pytest.mark.parametrize(("drop_pp", "phrase"), [(-0.52, "rose by 0.52"), (0.52, "fell by 0.52"), (0, "not change")])
def test_certificate_gives_the_direction_of_the_tested_change(create_metrics, drop_pp, phrase):
    metrics = create_metrics(QualityStatus.CERTIFIED, drop_bound_pp=1.27, tested_drop_pp=drop_pp)
    assert phrase in describe_verdict(metrics, QualityBudget())
