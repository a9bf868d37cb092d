"""Check the spellings of `status`, renaming, and the messages for letter case and for wide tables."""

import pandas as pd
import pytest

import rrlab
from rrlab.routers.rule_table import Rule, RuleTable
from rrlab.traces.metadata import CollectionMetadata, LaunchRecord
from rrlab.workflows.merge import merge_tables
from tests.support import ROOT

TRACES = pd.DataFrame(
    {"request_id": [1, 1, 2, 2], "mode": ["fp16", "int8"] * 2, "task": "chat", "latency_ms": [400, 200] * 2}
)
RULE = RuleTable([Rule({"task": frozenset({"chat"})}, "int8")], "fp16")
MIXED_CASE_MODES = ["fp16", "int8", "fp16", "INT8"]
EXPECTED_STATUSES = {
    "ok": ["OK", "Success", "completed", "TRUE", "200", "200.0", "200 OK", "HTTP 200"],
    "error": ["FAILED", "failure", "false", "400", "500 Internal Server Error"],
    "timeout": ["timed_out", "Timed out", "DEADLINE_EXCEEDED", "408", "504"],
    "cancelled": ["canceled", "aborted", "499"],
    "rejected": ["rate-limited", "429", "503"],
}


def read_statuses(spellings):
    return rrlab.read_traces(pd.DataFrame({"request_id": spellings, "mode": "a", "latency_ms": 1, "status": spellings}))


def evaluate_speedup(traces, **options):
    speedup = rrlab.evaluate_router(RULE, traces=traces, baseline="fp16", **options)["speedup"]
    return round(speedup)  # it includes the measured time of each decision


@pytest.mark.parametrize("status", EXPECTED_STATUSES)
def test_status_spellings_are_converted(status):
    assert set(read_statuses(EXPECTED_STATUSES[status]).status) == {status}


@pytest.mark.parametrize("spelling", ["0", "1", "pass", "302", "running"])
def test_ambiguous_status_is_rejected(spelling):
    with pytest.raises(rrlab.InputError, match=f"status is '{spelling}', not one of"):
        read_statuses([spelling])


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"mode": MIXED_CASE_MODES}, "--rename-mode INT8=int8"),
        ({"task": ["chat", "chat", "Chat", "Chat"]}, "--rename-task Chat=chat"),
        ({"mode": ["fp16", "INT8"] * 2}, "mode 'int8', .* 'INT8'.*--rename-mode"),
    ],
)
def test_labels_that_differ_only_in_case_are_rejected(changes, advice):
    with pytest.raises(rrlab.InputError, match=advice):
        evaluate_speedup(TRACES.assign(**changes))


@pytest.mark.parametrize(("rule_tasks", "has_warning"), [({"Chat", "code"}, True), ({"Chat", "chat"}, False)])
def test_rule_task_in_other_case_gets_warning(rule_tasks, has_warning):
    rule = RuleTable([Rule({"task": frozenset(rule_tasks)}, "int8")], "fp16")
    notes = rrlab.evaluate_router(rule, traces=TRACES, baseline="fp16")["notes"]
    assert any("--rename-task chat=Chat" in note for note in notes) == has_warning


def test_renaming_merges_spellings():
    traces = TRACES.assign(mode=MIXED_CASE_MODES, task="Chat")
    assert evaluate_speedup(traces, rename_modes={"INT8": "int8"}, rename_tasks=["Chat=chat"]) == 2


def test_renames_are_simultaneous():
    table = rrlab.read_traces(TRACES, rename_modes={"fp16": "int8", "int8": "fp16"})
    assert table["mode"].tolist() == ["int8", "fp16"] * 2


@pytest.mark.parametrize(
    ("renames", "message"),
    [
        ({"int4": "int8"}, "has no mode 'int4'; its modes are 'fp16', 'int8'"),
        ({"int8": "fp16"}, "after --rename-mode, row 2: .*a second row"),
        ({"int8": " "}, "rename_modes.int8"),
        (["int8"], "OLD=NEW"),
        (["int8=a", "int8=b"], "given twice"),
    ],
)
def test_invalid_rename_is_rejected(renames, message):
    with pytest.raises(rrlab.InputError, match=message):
        rrlab.read_traces(TRACES, rename_modes=renames)


def test_merge_renames_modes(tmp_path):
    rrlab.write_traces(TRACES, tmp_path / "t.csv")
    merge_tables([tmp_path / "t.csv"], tmp_path / "out.csv", rename_modes={"int8": "w8"})
    assert set(rrlab.read_traces(tmp_path / "out.csv")["mode"]) == {"fp16", "w8"}


def test_metadata_follows_renamed_mode():
    metadata = CollectionMetadata(launches=[LaunchRecord(mode="int8", load_s=3, memory_mb=1)])
    assert metadata.rename_modes({"int8": "w8"}).get_load_times_s() == {"w8": 3}


def test_explain_warns_of_label_in_other_case(caplog):
    assert RULE.explain(task="CHAT")["rule"] is None
    assert "task 'CHAT' matches no rule, since labels are case-sensitive; give 'chat'" in caplog.text


def test_wide_table_error_gives_working_reshape():
    table = TRACES.pivot(index=["request_id", "task"], columns="mode", values="latency_ms").reset_index()
    with pytest.raises(rrlab.InputError, match="one column for each mode") as error_info:
        rrlab.read_traces(table)
    reshaped_table = eval(str(error_info.value).partition("In pandas: ")[2], {"table": table})
    assert evaluate_speedup(reshaped_table) == 2


@pytest.mark.parametrize("rule_name", ["final", "earlier"])
def test_study_rule_runs_on_study_traces(reference_directory, rule_name):
    record = rrlab.evaluate_router(
        ROOT / f"experiments/rules/requestrouter-{rule_name}.json",
        traces=reference_directory / "traces/requestrouter-a100.csv",
        baseline="fp16",
        rename_modes={
            "fp16_baseline": "fp16",
            "int8_quant": "int8",
            "gptq_4bit": "gptq",
            "speculative_decoding": "speculative",
            "gptq_plus_prefix_caching": "gptq_prefix",
            "int8_plus_continuous_batching": "int8_batching",
        },
        rename_tasks={f"{task}_eval": task for task in ("gsm8k", "mmlu_pro", "truthfulqa", "gpqa", "mlu")},
    )
    assert record["speedup"] > 1
    assert not any("never matches" in note for note in record["notes"])
