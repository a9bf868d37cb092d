"""Check the workflows on unmodified third-party measurements."""

import json

import pytest

import rrlab
from tests.support import ROOT, write_rule_table

EARLIER_RULE_PATH = ROOT / "experiments/rules/requestrouter-earlier.json"
FINAL_RULE_PATH = ROOT / "experiments/rules/requestrouter-final.json"


def test_evaluate_reproduces_published_speedups(reference_directory, run_cli, tmp_path):
    traces_path = reference_directory / "published/requestrouter-serving.csv"
    constant_rule_path = write_rule_table(tmp_path / "constant.json", "gptq_prefix")
    published_speedups = {EARLIER_RULE_PATH: 2.06, FINAL_RULE_PATH: 2.39, constant_rule_path: 2.51}
    for rule_path, expected in published_speedups.items():
        process = run_cli("evaluate", rule_path, "--traces", traces_path, "--baseline", "fp16", "--json")
        assert round(json.loads(process.stdout)["mean_speedup"], 2) == expected


def test_published_accuracy_is_unproven_and_flags_gpqa(reference_directory):
    traces_path = reference_directory / "published/requestrouter-benchmarks.csv"
    record = rrlab.evaluate_router(FINAL_RULE_PATH, traces=traces_path, baseline="fp16")
    assert record["score_delta_pp"] == pytest.approx(0.2)
    assert record["score_delta_by_task_pp"]["gpqa"] == pytest.approx(-4)
    assert record["quality"] == "unproven"
    assert record["flagged_tasks"] == ["gpqa"]


def test_gain_on_few_groups_of_heaviest_load_is_exported_if_all_loads_confirm_it(reference_directory):
    path = reference_directory / "traces/l20-speculation.csv"
    lossless = ["dspark7", "dspark7-adaptive", "eagle3-5"]
    results = rrlab.run(traces=path, baseline="nospec", lossless=lossless, routers=["table"], out=None)
    assert results["exported"] == "static:dspark7-adaptive"


def test_q8_is_certified_and_q4_is_not(reference_directory, tmp_path):
    results = rrlab.run(traces=reference_directory / "traces/quantization-study.csv", baseline="fp16", out=tmp_path)
    assert results["policies"]["static:q8_0"]["quality"] == "certified"
    assert results["policies"]["static:q4_K_M"]["quality"] != "certified"
    assert results["exported"] == "static:q8_0"


@pytest.mark.parametrize("name", ["requestrouter-a100", "requestrouter-a100-smoke"])
def test_traces_without_scores_export_baseline_and_name_remedy(reference_directory, tmp_path, name):
    results = rrlab.run(traces=reference_directory / f"traces/{name}.csv", baseline="fp16_baseline", out=tmp_path)
    assert results["exported"] == "static:fp16_baseline"
    assert results["unpaired_rows"] > 0  # The batching mode ran at a concurrency that the baseline did not.
    assert any("--allow-unproven" in sentence for sentence in results["answer"])
    assert results["answer"][0] in (tmp_path / "report.html").read_text()


def test_partially_measured_mode_serves_only_measured_tasks(reference_directory, tmp_path):
    traces = rrlab.read_traces(reference_directory / "traces/spec-bench.csv")
    results = rrlab.run(traces=traces, baseline="vanilla", lossless=["eagle", "draft_68m"], out=tmp_path)
    router = rrlab.load(tmp_path / "routers/table.json")
    assert results["exported"] == "static:draft_68m"
    assert results["policies"]["static:eagle"]["coverage"] == pytest.approx(164 / 480)
    assert router.route(task="translation") == "eagle"
    assert router.route(task="rag") != "eagle"


def test_one_table_has_same_verdict_in_run_and_evaluate(reference_directory, tmp_path):
    options = {"traces": reference_directory / "traces/quantization-study.csv", "baseline": "fp16"}
    rule_path = write_rule_table(tmp_path / "q8.json", "q8_0")
    results = rrlab.run(**options, rule=rule_path, routers=["tree"], out=tmp_path / "out")
    records = [results["policies"][name] for name in ("static:q8_0", "rule")]
    records.append(rrlab.evaluate_router(rule_path, **options))
    assert len({(record["quality"], record["drop_bound_pp"]) for record in records}) == 1
    exported_record = rrlab.evaluate_router(tmp_path / "out/rules.json", **options)
    assert exported_record["drop_bound_pp"] == results["policies"][results["exported"]]["drop_bound_pp"]


def test_single_mode_that_lacks_one_load_is_not_replaced_by_two_engines(reference_directory):
    lossless = ["bf16+dflash", "bf16+eager", "bf16+dflash+eager"]
    traces = reference_directory / "traces/l4-speculation-fp8.csv"
    results = rrlab.run(traces=traces, baseline="bf16", lossless=lossless, routers=["tree"], out=None)
    assert results["deployment"]["modes"] == ["bf16+dflash+eager"]
    assert results["deployment"]["load"] == "64"


def test_one_lossy_mode_serves_requests_without_a_task(reference_directory, tmp_path):
    traces = reference_directory / "traces/quantization-study.csv"
    rrlab.run(traces=traces, baseline="fp16", routers=["tree"], out=tmp_path)
    assert rrlab.load(tmp_path / "rules.json").modes == ("q8_0",)
