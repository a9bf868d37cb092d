"""Execute the example notebook, and render each cell's value as Jupyter would."""

import ast
import json

from matplotlib.figure import Figure

from tests.support import ROOT

CELLS = json.loads((ROOT / "examples/study.ipynb").read_text())["cells"]
CODE_CELLS = [cell for cell in CELLS if cell["cell_type"] == "code"]


def execute_cell(cell, namespace):
    """Execute a cell that ends in an expression, and return the expression's value."""
    *statements, last_statement = ast.parse("".join(cell["source"])).body
    exec(compile(ast.Module(statements), cell["id"], "exec"), namespace)
    return eval(compile(ast.Expression(last_statement.value), cell["id"], "eval"), namespace)


def render_value(value):
    if isinstance(value, Figure):
        return value._repr_svg_()
    return getattr(value, "_repr_html_", value.__repr__)()


def test_notebook_stores_no_output():
    assert not [cell["id"] for cell in CODE_CELLS if cell["outputs"] or cell["execution_count"]]


def test_notebook_runs_a_study_and_writes_only_the_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for cell in CODE_CELLS:
        value = execute_cell(cell, namespace)
        assert render_value(value)
    assert value in namespace["result"].router.modes
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["router.py"]
