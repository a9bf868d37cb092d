import ast
import runpy

import numpy as np
import pytest

import rrlab
from rrlab.evaluate.overhead import build_route_arguments
from rrlab.workflows.export import export_router
from tests.scenarios import sample_features
from tests.support import SPECIAL_CHARACTER_NAMES, compute_twice_as_fast_latency, make_traces, write_rule_table


@pytest.mark.parametrize("router_name", ["rules.json", "routers/tree.json"])
def test_export_imports_nothing_and_matches_the_router(lossless_run_directory, run_cli, tmp_path, router_name):
    router_path = lossless_run_directory / router_name
    export_path = tmp_path / "router.py"
    assert run_cli("export", router_path, "--to", "python", "--out", export_path).returncode == 0
    nodes = ast.walk(ast.parse(export_path.read_text()))
    assert not [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]

    route = runpy.run_path(export_path)["route"]
    rng = np.random.default_rng(0)
    features = sample_features(2000, rng).mask(rng.random((2000, 6)) < 0.1)
    exported_modes = [route(**arguments, unused=1) for arguments in build_route_arguments(features)]
    assert exported_modes == list(rrlab.load(router_path).route_batch(features))


def test_special_characters_in_names_are_escaped(tmp_path):
    names = [*SPECIAL_CHARACTER_NAMES, '"""\nraise SystemExit', "\rraise SystemExit", "coding: utf-7", "\0"]
    rules = [({"task": [name]}, f"{name}!") for name in names]
    export_router(write_rule_table(tmp_path / "rules.json", "base", *rules), "python", tmp_path / "router.py")
    route = runpy.run_path(tmp_path / "router.py")["route"]
    assert [route(task=name) for name in names] == [f"{name}!" for name in names]


def test_uncertified_router_needs_allow_unproven(tmp_path):
    rrlab.run(traces=make_traces(60, compute_twice_as_fast_latency), baseline="base", routers=["tree"], out=tmp_path)
    router_path = tmp_path / "routers/tree.json"
    export_path = tmp_path / "router.py"
    with pytest.raises(rrlab.InputError, match=r"unmeasured.*--allow-unproven"):
        export_router(router_path, "python", export_path)
    assert not export_path.exists()
    export_router(router_path, "python", export_path, allow_unproven=True)
    assert runpy.run_path(export_path)["route"](task="chat") == "fast"


def test_cost_model_error_names_the_distilled_table(lossless_run_directory, tmp_path):
    with pytest.raises(rrlab.InputError, match=r"table\.json"):
        export_router(lossless_run_directory / "routers/gbm.json", "python", tmp_path / "router.py")
