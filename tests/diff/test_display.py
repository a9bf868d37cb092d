"""Check what `rrlab diff` and the report show."""

import shutil
from pathlib import Path

import pytest
from rich.cells import cell_len

import rrlab
from rrlab.errors import InputError
from rrlab.report.diff import format_diffs
from rrlab.workflows.diff import DiffOptions, diff_outputs, export_pairs
from tests.diff.support import collect_outputs

HOSTILE_OUTPUT = "=1+1 [bold]x[/bold] <script>alert(1)</script> \x1b[2J\r\u202e"
OUTPUTS = [
    ("same", "same"),
    ("one two three", "one two four"),
    ("one two three", "one six"),
    ("one two three", "one two three" + " again" * 40),
    ("The answer is 42.", "The answer is 48."),
    ("text", HOSTILE_OUTPUT),
    ("長い" * 200 + "a", "長い" * 200 + "b"),
]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    def get_fields(index):
        return {"answer": "42", "scorer": "numeric"} if index == 4 else {}

    return collect_outputs(tmp_path_factory.mktemp("diff"), OUTPUTS, get_fields)


@pytest.fixture(scope="module")
def lines(options):
    return format_diffs(diff_outputs(options), max_pairs=10, width=80)


def test_pairs_are_ranked_by_lost_score_then_defect_then_earliest_difference(options):
    (diff,) = diff_outputs(options)
    assert [pair.request_id for pair in diff.differing_pairs] == ["r4", "r3", "r5", "r2", "r1", "r6"]


def test_lines_fit_80_columns(lines):
    assert max(map(cell_len, lines)) <= 80


def test_outputs_are_side_by_side_below_prompt_with_divergence_marked(lines):
    outputs_line = lines[lines.index("Prompt: question 4") + 3]
    assert [cell.strip() for cell in outputs_line.split("|")] == ["The answer is 4>>>2.", "The answer is 4>>>8."]


def test_terminal_shows_markup_and_control_characters_as_text(lines):
    text = "".join(lines)
    assert text.isprintable()
    assert "[bold]x[/bold]" in text
    assert r"\x1b[2J" in text


def test_spreadsheet_cell_is_not_a_formula(options, tmp_path):
    export_pairs(options, tmp_path / "pairs.csv", None)
    text = (tmp_path / "pairs.csv").read_text()
    assert "'=1+1" in text
    assert "\x1b" not in text


def test_report_has_escaped_sample(tmp_path):
    options = collect_outputs(tmp_path, [("text", HOSTILE_OUTPUT)])
    rrlab.run(options.experiment, out=tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    assert "Prompt: question 0" in page
    assert "&lt;script&gt;alert(1)" in page


def test_command_reads_journal_of_first_release(run_cli, tmp_path):
    for path in (Path(__file__).parents[1] / "stored/1").glob("traces.csv*"):
        shutil.copy(path, tmp_path)
    process = run_cli("diff", "--traces", tmp_path / "traces.csv", "--baseline", "a")
    assert process.stdout.startswith("b differs from a in "), process.stderr


def test_table_without_journal_is_refused(tmp_path):
    with pytest.raises(InputError, match="only a journal holds the outputs"):
        diff_outputs(DiffOptions(traces=tmp_path / "t.csv", baseline="a"))


def test_unknown_mode_is_refused(options):
    with pytest.raises(InputError, match="choose from 'b'"):
        diff_outputs(DiffOptions(experiment=options.experiment, mode="x"))
