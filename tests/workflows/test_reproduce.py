import json

import pandas as pd
import pytest

import rrlab
from rrlab.config.experiment import read_experiment
from rrlab.workflows.reproduce import reproduce_study
from rrlab.workloads.loading import load_workload
from tests.support import ROOT

EXPERIMENT_PATH = ROOT / "experiments/study-cpu.toml"
# The rule halves the latency of the fair baseline, fp16, but the single mode gptq_prefix quarters it.
LATENCY_MS_BY_MODE = {
    "fp16_eager": 30_000,
    "fp16": 20_000,
    "int8": 15_000,
    "gptq": 10_000,
    "speculative": 10_000,
    "gptq_prefix": 5_000,
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Return study.json for traces in which each mode has a constant latency. No experiment is given."""
    directory = tmp_path_factory.mktemp("study")
    rows = [
        {"request_id": request.request_id, "mode": mode, "task": request.task, "latency_ms": latency_ms}
        for request in load_workload(read_experiment(EXPERIMENT_PATH).workload)
        for mode, latency_ms in LATENCY_MS_BY_MODE.items()
    ]
    rrlab.write_traces(pd.DataFrame(rows).assign(max_tokens=128), directory / "traces.csv")
    reproduce_study(traces=directory / "traces.csv", lossless=["fp16_eager", "speculative"], out=directory)
    return json.loads((directory / "study.json").read_text())


def test_corrections_reduce_rule_speedup(study):
    speedups = [correction["rule"] for correction in study["corrections"][:-1]]
    assert speedups == pytest.approx([3, 3, 2, 2, 2, 2, 0.5], rel=0.01)


def test_corrections_reduce_learned_speedup(study):
    speedups = [correction["learned"] for correction in study["corrections"]]
    assert speedups == pytest.approx([6, 6, 4, 4, 4, 4, 1, 1], rel=0.01)


def test_rule_of_unmeasured_quality_has_no_certified_speedup(study):
    assert study["corrections"][-1]["rule"] is None


def test_figure_pairs_claim_with_measurement(study):
    assert {"figure": "Oracle: speed-up", "claimed": 2.41, "reproduced": 6} in study["figures"]


def test_unmeasured_figure_is_null(study):
    assert {"figure": "Earlier rule: energy ratio", "claimed": 0.48, "reproduced": None} in study["figures"]


def test_reproduce_refuses_user_file_before_collecting(tmp_path):
    (tmp_path / "study.json").write_text("{}")
    with pytest.raises(rrlab.InputError, match=r"study\.json: already exists"):
        reproduce_study(EXPERIMENT_PATH, traces=tmp_path / "traces.csv", out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["study.json"]


@pytest.mark.parametrize("name", ["study", "study-cpu"])
def test_protocol_has_study_modes_and_declares_substitutions(name):
    experiment = read_experiment(ROOT / f"experiments/{name}.toml")
    assert set(experiment.modes) == set(LATENCY_MS_BY_MODE)
    assert "Substitutions" in experiment.note


def test_corrections_name_their_denominators(study):
    references = [correction["reference"] for correction in study["corrections"]]
    assert references == ["fp16_eager"] * 2 + ["fp16"] * 4 + ["gptq_prefix", "speculative"]


def test_reproduce_without_experiment_or_traces_is_refused(tmp_path):
    with pytest.raises(rrlab.InputError, match="give --traces, or an experiment"):
        reproduce_study(out=tmp_path)


def test_missing_modes_are_listed_with_remedy(tmp_path):
    rows = [{"request_id": "r", "mode": "fp16", "task": "gsm8k", "latency_ms": 1}]
    with pytest.raises(rrlab.InputError, match=r"lacks the modes 'speculative'.*--rename-mode"):
        reproduce_study(traces=pd.DataFrame(rows), out=tmp_path)


@pytest.fixture(scope="module")
def a100_study(reference_directory, tmp_path_factory):
    """Return the reproduction on the study's own measurements, which have other names."""
    return reproduce_study(
        traces=reference_directory / "traces/requestrouter-a100.csv",
        rename_modes={
            "fp16_baseline": "fp16_eager",
            "int8_quant": "int8",
            "gptq_4bit": "gptq",
            "speculative_decoding": "speculative",
        },
        rename_tasks={f"{task}_eval": task for task in ("gsm8k", "mmlu_pro", "truthfulqa", "gpqa", "mlu")},
        out=tmp_path_factory.mktemp("a100"),
    )


def test_shipped_rules_run_on_renamed_a100_traces(a100_study):
    figures = {figure.figure: figure.reproduced for figure in a100_study.figures}
    assert 1 < figures["Earlier rule: speed-up"] < figures["Final rule: speed-up"]


def test_too_few_groups_leave_learned_figures_blank_with_note(tmp_path):
    rows = [
        {"request_id": f"r{index}", "mode": mode, "task": "gsm8k", "latency_ms": latency_ms}
        for index in range(3)
        for mode, latency_ms in LATENCY_MS_BY_MODE.items()
    ]
    reproduction = reproduce_study(traces=pd.DataFrame(rows), out=tmp_path)
    assert [correction.learned for correction in reproduction.corrections[3:]] == [None] * 5
    assert any("needs 20 independent groups" in note for note in reproduction.notes)


def test_single_baseline_leaves_its_correction_blank(a100_study):
    assert a100_study.corrections[2].rule is None


def test_untimed_choices_are_reported(a100_study):
    assert any(note.startswith("The earlier rule's figures omit") for note in a100_study.notes)
