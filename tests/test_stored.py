"""Files of each format version that users may have stored. Each must open whole in every later release."""

import os
import runpy
import shutil
import time
from pathlib import Path

import optuna
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

import rrlab
from rrlab.capacity.profile import read_profile
from rrlab.collect.rescoring import rescore_traces
from rrlab.gate.history import read_records
from rrlab.gate.records import GateStatus
from rrlab.report.gate import render_worksheet
from rrlab.traces.metadata import read_metadata
from rrlab.workflows.export import export_router
from tests.collect.support import write_experiment

TRACE_OPTIONS = {"traces": "crossover.csv", "baseline": "base", "lossless": ["short", "long"], "rule": "my-rule.json"}


@pytest.fixture
def stored_directory(tmp_path):
    # A checkout does not keep modification times, so neither does the copy.
    return shutil.copytree(Path(__file__).with_name("stored") / "1", tmp_path / "1", copy_function=shutil.copy)


@pytest.fixture
def project_directory(stored_directory, monkeypatch):
    monkeypatch.chdir(stored_directory / "project")
    return stored_directory / "project"


def count_trials_by_study(log_path):
    summaries = optuna.get_all_study_summaries(JournalStorage(JournalFileBackend(str(log_path))), False)
    return {summary.study_name: summary.n_trials for summary in summaries}


@pytest.mark.parametrize("name", ["rules.json", "gbm.json", "mlp.json"])
def test_router_loads(stored_directory, name):
    router = rrlab.load(stored_directory / name)
    assert [router.route(task="chat", prompt_tokens=count) for count in (300, 1500)] == ["short", "long"]
    assert router.about["quality"] == "certified"


def test_journal_reproduces_its_table(stored_directory):
    traces_path = stored_directory / "traces.csv"
    experiment = write_experiment(stored_directory, "http://127.0.0.1:1/v1", 2)
    table = rrlab.read_traces(traces_path)
    rescored_table = rescore_traces(experiment, traces_path, stored_directory / "rescored.csv")
    assert len(table) == 4
    assert rescored_table[table.columns].equals(table)


def test_trace_metadata_loads(stored_directory):
    [start] = read_metadata(stored_directory / "traces.csv").starts
    assert list(start.modes) == ["a", "b"]


def test_profile_loads(stored_directory):
    profile = read_profile(stored_directory / "profile.json")
    assert round(profile.step_ms, 1) == 21.9
    assert profile.kv_tokens == 41408
    assert profile.calibration.requests == 300


def test_decision_record_loads(stored_directory):
    statuses = [GateStatus(record, []) for record in read_records(stored_directory / "decisions.jsonl")]
    worksheet = render_worksheet(statuses, None)
    assert "Use f16, which passes." in worksheet
    assert "32,976" in worksheet


def test_run_reproduces_and_replaces_stored_results(project_directory):
    expected_decisions = Path("run/decisions.csv").read_text()
    expected_rules = rrlab.load("run/rules.json").to_dict()
    rrlab.run(**TRACE_OPTIONS, routers=["tree", "rule-tuned"], out="run")
    assert Path("run/decisions.csv").read_text() == expected_decisions
    assert rrlab.load("run/routers/table.json").to_dict() == expected_rules
    busy_rule, *idle_rules = rrlab.load("run/rules.json").to_dict()["rules"]
    assert busy_rule["when"] == {"concurrency": {"min": 2}}
    assert idle_rules == expected_rules["rules"]


def test_run_deletes_only_stale_routers_of_stored_results(project_directory):
    shutil.copy("run/routers/tree.json", "run/routers/mlp.json")
    rrlab.run(**TRACE_OPTIONS, routers=["tree"], out="run")
    assert sorted(path.stem for path in Path("run/routers").iterdir()) == ["mlp", "table", "tree"]


def test_run_refuses_stored_result_that_was_edited_later(project_directory):
    edit_time_s = time.time() + 3600
    os.utime("run/rules.json", (edit_time_s, edit_time_s))
    with pytest.raises(rrlab.InputError, match=r"rules\.json: already exists"):
        rrlab.run(**TRACE_OPTIONS, out="run")


def test_tuning_studies_resume(project_directory):
    log_path = project_directory / "tune/study.log"
    stored_counts = count_trials_by_study(log_path)
    rrlab.tune(**TRACE_OPTIONS, routers=["rule-tuned", "tree"], front=True, trials=10, out="tune")
    assert list(stored_counts.values()) == [8, 8, 8]
    assert count_trials_by_study(log_path) == dict.fromkeys(stored_counts, 10)


def test_ablate_replaces_stored_results(project_directory):
    Path("plan.toml").write_text(Path("plan.toml").read_text().replace("tree_depth = [1]", "delay_ms = [1]"))
    shutil.copy("ablate/tree_depth.pdf", "ablate/seeds.pdf")
    rrlab.ablate("plan.toml", out="ablate")
    assert sorted(path.stem for path in Path("ablate").glob("*.pdf")) == ["delay_ms", "seeds"]


def test_pools_replaces_stored_results(project_directory):
    expected_rules = rrlab.load("pools/rules.json").to_dict()
    rrlab.pools("arrivals.csv", profiles=["../profile.json"], max_ttft_ms=1000, max_tbt_ms=100, out="pools")
    assert rrlab.load("pools/rules.json").to_dict() == expected_rules


def test_exported_router_decides(project_directory):
    route = runpy.run_path("export/router.py")["route"]
    assert [route(prompt_tokens=count) for count in (100, 300)] == ["short", "base"]


@pytest.mark.parametrize(
    ("target", "name"), [("python", "router.py"), ("litellm", "rrlab_hook.py"), ("launch", "launch.sh")]
)
def test_export_replaces_stored_export(project_directory, target, name):
    Path("new.json").write_text('{"format": 1, "kind": "rules", "default": "base", "rules": []}')
    export_router("new.json", target, Path("export", name), "servers.toml")
    assert "short" not in Path("export", name).read_text().split()
