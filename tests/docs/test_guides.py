"""Check that the quickstart and the guides work, and print what they show."""

import runpy

from rrlab.workflows.ablation_plan import read_plan
from tests.docs.guides import run_guide


def assert_outputs_are_up_to_date(guide_name, directory):
    results = run_guide(guide_name, directory)
    assert results
    for result in results:
        if not result.is_up_to_date:
            assert result.shown_output == result.actual_output, f"run `make docs` to update `{result.command}`"


def test_quickstart_and_ablation_guide(tmp_path):
    assert_outputs_are_up_to_date("bundled", tmp_path)
    assert {path.name for path in tmp_path.glob("ablations/max_drop.*")} == {"max_drop.tex", "max_drop.pdf"}
    assert read_plan(tmp_path / "own.toml").vary.enabled_names


def test_thresholds_guide(tmp_path):
    assert_outputs_are_up_to_date("thresholds", tmp_path)
    route = runpy.run_path(tmp_path / "router.py")["route"]
    assert [route(task="math", prompt_tokens=count) for count in (400, 401)] == ["speculative", "fp16"]


def test_production_guide(tmp_path):
    assert_outputs_are_up_to_date("production", tmp_path)
