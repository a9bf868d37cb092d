import shutil
import subprocess

import pytest

import rrlab
from rrlab.ablation.registry import ABLATIONS
from rrlab.report.latex import format_latex_table
from tests.support import SPECIAL_CHARACTER_NAMES, compute_crossover_latency, make_traces

ALL_ABLATIONS = """
drop_feature = true
drop_mode = ["long"]
hold_out_task = ["math"]
training_size = [20]
max_drop = [3]
tree_depth = [0, 2]
seeds = [0, 1]
winner_labels = true
output_length = true
library_inference = true
delay_ms = [0, 100]
"""


def write_plan(directory, vary, routers=("tree",)):
    rrlab.write_traces(make_traces(240, compute_crossover_latency).assign(output_tokens=40), directory / "traces.csv")
    options = f'traces = "traces.csv"\nbaseline = "base"\nlossless = ["short", "long"]\nrouters = {list(routers)}'
    (directory / "plan.toml").write_text(f"{options}\n[vary]\n{vary}")
    return directory / "plan.toml"


@pytest.fixture(scope="module")
def full_run(tmp_path_factory):
    """Run every ablation. Return the directory and the result."""
    directory = tmp_path_factory.mktemp("ablations")
    return directory, rrlab.ablate(write_plan(directory, ALL_ABLATIONS, ("tree", "gbm")), out=directory)


@pytest.fixture(scope="module")
def output_directory(full_run):
    directory, _ = full_run
    return directory


@pytest.fixture(scope="module")
def tree_rows(full_run):
    """Return the tree's rows by ablation and setting."""
    _, table = full_run
    return {(row.ablation, row.setting): row for row in table.query("policy == 'tree'").itertuples()}


@pytest.mark.parametrize("name", ABLATIONS)
def test_ablation_has_table_figure_and_section(output_directory, name):
    assert "\\toprule" in (output_directory / f"{name}.tex").read_text()
    assert (output_directory / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    assert f"<h3>{ABLATIONS[name].title}</h3>" in (output_directory / "report.html").read_text()


@pytest.mark.parametrize(
    "variant", [("drop_feature", "task"), ("tree_depth", 2), ("seeds", "1"), ("hold_out_task", "math")]
)
def test_irrelevant_change_keeps_speedup(tree_rows, variant):
    assert tree_rows[variant].speedup == pytest.approx(tree_rows["drop_feature", "none"].speedup, rel=0.05)


@pytest.mark.parametrize("variant", [("drop_feature", "prompt_tokens"), ("drop_mode", "long"), ("tree_depth", 0)])
def test_relevant_change_reduces_speedup(tree_rows, variant):
    assert tree_rows[variant].speedup < 0.8 * tree_rows["drop_feature", "none"].speedup


def test_delay_is_added_to_latency(tree_rows):
    assert tree_rows["delay_ms", 100].latency_ms - tree_rows["delay_ms", 0].latency_ms == pytest.approx(100)


def test_break_even_delay_equals_saved_latency(tree_rows):
    row = tree_rows["delay_ms", 0]
    assert row.break_even_vs_baseline_ms == pytest.approx(row.latency_ms * (row.speedup - 1), abs=0.01)


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ("", "nothing to vary"),
        ("drop_mode = ['base']", "vary.drop_mode: invalid value 'base'"),
        ("training_size = [999]", "at most 192"),
        ("seeds = [1, 1]", "vary.seeds: each value may appear once"),
        ("max_drop = [1, 1.0]", "vary.max_drop: each value may appear once"),
        ("max_drop = [-1]", "vary.max_drop: max_drop: Input should be greater"),
        ("max_drop = 3", "vary.max_drop: expected a list"),
        ("confidense = [0.9]", "vary.confidense: unknown key; did you mean 'confidence'"),
        ("baseline = ['base', 'other']", "vary.baseline = 'other': .* no mode 'other'"),
        ("load = [7]", "vary.load = '7': "),
        ("budget = ['1h']", "vary.budget: cannot be varied"),
    ],
)
def test_invalid_plan_is_refused(tmp_path, vary, message):
    with pytest.raises(rrlab.InputError, match=message):
        rrlab.ablate(write_plan(tmp_path, vary), out=tmp_path, on_variant=pytest.fail)


def test_library_inference_without_supported_router_is_refused(tmp_path):
    with pytest.raises(rrlab.InputError, match=r"vary\.library_inference: needs"):
        rrlab.ablate(write_plan(tmp_path, "library_inference = true", ["rule-tuned"]), out=tmp_path)


def test_ablate_refuses_user_file_before_any_variant(tmp_path):
    (tmp_path / "max_drop.tex").write_text("mine")
    with pytest.raises(rrlab.InputError, match=r"max_drop\.tex: already exists"):
        rrlab.ablate(write_plan(tmp_path, "max_drop = [3]"), out=tmp_path, on_variant=pytest.fail)
    assert (tmp_path / "max_drop.tex").read_text() == "mine"


def test_ablate_deletes_only_its_own_stale_files(output_directory, tmp_path):
    directory = shutil.copytree(output_directory, tmp_path / "paper")
    user_files = {"seeds.tex", "training_size.pdf"}
    for file_name in user_files:
        (directory / file_name).write_text("mine")
    rrlab.ablate(write_plan(tmp_path, "delay_ms = [1]"), out=directory)
    paper_files = {path.name for path in directory.iterdir() if path.suffix in (".tex", ".pdf")}
    assert paper_files == {"delay_ms.tex", "delay_ms.pdf", *user_files}


def test_latex_compiles_tables_with_special_characters(output_directory, require_program, tmp_path):
    require_program("LaTeX", shutil.which("pdflatex"), "install pdflatex and booktabs")
    names = [name for name in SPECIAL_CHARACTER_NAMES if name.isascii()] + ["50% & #1", "[2em]", "\\input{missing}"]
    body = format_latex_table(["Task"], [[[name]] for name in names * 3], "Special_names", "special")
    for path in output_directory.glob("*.tex"):
        body += path.read_text() + "\\clearpage"
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    process = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
