"""Check the importers and the pairing against files that the real tools wrote."""

import json
import shutil
from pathlib import Path

import pytest

import rrlab
from rrlab.importers import registry
from rrlab.importers.base import ImportedFile, ImportedRequest
from rrlab.workflows.import_traces import import_traces

FORMATS_DIRECTORY = Path(__file__).with_name("formats")
METRIC = "exact_match,word"


def list_mode_files(*patterns):
    return [(mode, next((FORMATS_DIRECTORY / mode).glob(pattern))) for pattern in patterns for mode in ("q8", "q4")]


def read_vllm_bench_result():
    return json.loads((FORMATS_DIRECTORY / "q4/bench.json").read_text())


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "traces.csv"


@pytest.fixture(scope="module")
def tables_by_timing_file(run_cli, tmp_path_factory):
    """Run `rrlab import` on the scores and on each kind of timing file that stores prompts."""
    tables = {}
    for file_name in ("profile_export.jsonl", "benchmarks.json"):
        path = tmp_path_factory.mktemp("import") / "traces.csv"
        arguments = [f"{mode}={input_path}" for mode, input_path in list_mode_files(file_name, "samples_*")]
        process = run_cli("import", *arguments, "--metric", METRIC, "--out", path)
        assert process.returncode == 0, process.stderr
        tables[file_name] = rrlab.read_traces(path)
    return tables


@pytest.fixture(params=["profile_export.jsonl", "benchmarks.json"])
def scored_table(request, tables_by_timing_file):
    return tables_by_timing_file[request.param]


def test_timings_are_paired_by_prompt(scored_table):
    assert len(scored_table) == 8
    assert scored_table.request_id.nunique() == 4


@pytest.mark.parametrize(("file_name", "expected_load"), [("profile_export.jsonl", "2"), ("benchmarks.json", "1")])
def test_load_is_read_from_file(tables_by_timing_file, file_name, expected_load):
    assert set(tables_by_timing_file[file_name]["load"]) == {expected_load}


def test_request_columns_are_imported(scored_table):
    assert set(scored_table.max_tokens) == {12}
    assert (scored_table.ttft_ms < scored_table.latency_ms).all()


def test_scores_are_joined_by_prompt(scored_table):
    correctly_answered_prompt = "Which city is the capital of France? Answer in one word."
    assert set(scored_table.task) == {"facts"}
    assert scored_table.groupby("mode").score.mean().tolist() == [0.5, 0.5]  # as the harness printed
    assert scored_table.score[scored_table.prompt_chars == len(correctly_answered_prompt)].all()


def test_run_accepts_imported_table(scored_table):
    results = rrlab.run(traces=scored_table, baseline="q8", out=None)
    assert results["policies"]["static:q4"]["coverage"] == 1


@pytest.fixture(scope="module")
def vllm_import(tmp_path_factory):
    path = tmp_path_factory.mktemp("import") / "traces.csv"
    return import_traces(list_mode_files("bench.json", "samples_*"), path, baseline="q8", metrics=[METRIC])


def test_vllm_bench_rows_agree_with_its_summary(vllm_import):
    summary = read_vllm_bench_result()
    rows = vllm_import.table[vllm_import.table["mode"] == "q4"]
    assert rows.ttft_ms.mean() == pytest.approx(summary["mean_ttft_ms"], abs=0.01)
    assert rows.output_tokens.sum() == summary["total_output_tokens"]


def test_vllm_bench_error_sets_status(vllm_import):
    assert vllm_import.table.status.value_counts().to_dict() == {"ok": 7, "error": 1}


def test_similarity_is_computed_where_both_modes_succeeded(vllm_import):
    table = vllm_import.table
    assert table.similarity[table["mode"] == "q4"].count() == 3


def test_tokens_are_compared_where_both_modes_succeeded(vllm_import):
    rows = vllm_import.table.query("mode == 'q4' and status == 'ok'").dropna(subset="compared_tokens")
    assert rows.disagreeing_tokens.tolist() == [1, 1, 1]
    assert rows.compared_tokens.between(1, rows.output_tokens).all()


@pytest.mark.parametrize(("temperature", "has_counts"), [(0, True), (0.7, False)])
def test_only_greedy_outputs_are_compared(tmp_path, output_path, temperature, has_counts):
    mode_files = []
    for mode, source_path in list_mode_files("benchmarks.json"):
        report = json.loads(source_path.read_text())
        for request in report["benchmarks"][0]["requests"]["successful"]:
            arguments = json.loads(request["request_args"])
            arguments["body"]["temperature"] = temperature
            request["request_args"] = json.dumps(arguments)
        path = tmp_path / f"{mode}.json"
        path.write_text(json.dumps(report))
        mode_files.append((mode, path))
    assert ("compared_tokens" in import_traces(mode_files, output_path, baseline="q8").table) == has_counts


def test_scores_without_timed_prompt_become_separate_rows(vllm_import):
    table = vllm_import.table
    timed_rows = table.dropna(subset="status")
    assert len(table) == 16
    assert len(timed_rows) == 8
    assert timed_rows.score.isna().all()
    assert set(table["load"]) == {"2"}
    assert "bench.json holds no prompts" in vllm_import.notes[-1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_lens": [1, 2, 3, 4]}, "prompt tokens in one and 1 in the other.*same dataset, --seed"),
        ({"max_concurrency": 8}, "its load is '2', and .* is '8'"),
        ({"ttfts": [1]}, "not as vllm bench serve writes it"),
    ],
)
def test_unpairable_files_are_rejected_with_cause(tmp_path, output_path, changes, message):
    edited_path = tmp_path / "bench.json"
    edited_path.write_text(json.dumps(read_vllm_bench_result() | changes))
    with pytest.raises(rrlab.InputError, match=message):
        import_traces([("q8", FORMATS_DIRECTORY / "q8/bench.json"), ("q4", edited_path)], output_path)
    assert not output_path.exists()


def test_aiperf_without_inputs_file_is_rejected(tmp_path, output_path):
    mode_files = []
    for mode, path in list_mode_files("profile_export.jsonl"):
        mode_files.append((mode, shutil.copy(path, tmp_path / f"{mode}.jsonl")))
    with pytest.raises(rrlab.InputError, match=r"shares no request.*inputs\.json"):
        import_traces(mode_files, output_path)


def test_ambiguous_metric_is_rejected(output_path):
    with pytest.raises(rrlab.InputError, match="--metric from 'exact_match,whole', 'exact_match,word'"):
        import_traces(list_mode_files("samples_*"), output_path, metrics=["exact_match"])


def test_scores_of_untimed_mode_are_rejected(output_path):
    scores_path = next(FORMATS_DIRECTORY.glob("q8/samples_*"))
    with pytest.raises(rrlab.InputError, match="scores mode 'Q8', and the timings are of 'q8', 'q4'"):
        import_traces([*list_mode_files("bench.json"), ("Q8", scores_path)], output_path, metrics=[METRIC])


def test_import_command_rejects_file_without_mode(run_cli, output_path):
    assert "as in fp16=x.json" in run_cli("import", "x.json", "--out", output_path).stderr


def test_existing_output_is_replaced_only_with_force(output_path):
    output_path.write_text("user data")
    with pytest.raises(rrlab.InputError, match="--force"):
        import_traces(list_mode_files("bench.json"), output_path)
    assert output_path.read_text() == "user data"
    import_traces(list_mode_files("bench.json"), output_path, force=True)
    assert len(rrlab.read_traces(output_path)) == 8


def test_force_does_not_replace_input(tmp_path):
    input_path = shutil.copy(FORMATS_DIRECTORY / "q8/profile_export.jsonl", tmp_path / "export.jsonl")
    with pytest.raises(rrlab.InputError, match="is an input"):
        import_traces([("q8", input_path)], input_path, force=True)


class ExampleImporter:
    tool_name = "Example"
    file_description = "Example's timings.jsonl"

    def can_read(self, first_record):
        return "elapsed_ms" in first_record

    def read_file(self, records, path, metrics):
        requests = [ImportedRequest({"latency_ms": record["elapsed_ms"]}, record["prompt"]) for record in records]
        return ImportedFile(requests, "Use the same prompts")


@pytest.fixture
def example_importer(monkeypatch):
    monkeypatch.setattr(registry, "IMPORTERS", [*registry.IMPORTERS, ExampleImporter()])


def test_registered_importer_is_used(example_importer, tmp_path, output_path):
    path = tmp_path / "timings.jsonl"
    path.write_text('{"prompt": "Hi", "elapsed_ms": 12}\n')
    assert import_traces([("a", path)], output_path).table.latency_ms.tolist() == [12]


def test_unknown_load_is_blank(example_importer, tmp_path, output_path):
    path = tmp_path / "timings.jsonl"
    path.write_text('{"prompt": "Hi", "elapsed_ms": 12}\n')
    import_traces([("a", path)], output_path)
    assert "nan" not in output_path.read_text()


def test_unsupported_file_error_lists_registered_formats(example_importer, tmp_path, output_path):
    path = tmp_path / "other.json"
    path.write_text("{}")
    with pytest.raises(rrlab.InputError, match=r"AIPerf's profile_export\.jsonl.*Example's timings\.jsonl"):
        import_traces([("a", path)], output_path)


@pytest.fixture
def import_reference_file(reference_directory, output_path):
    return lambda name: import_traces([("a", reference_directory / "formats" / name)], output_path).table


def test_aiperf_prerelease_format(import_reference_file):
    table = import_reference_file("aiperf-prerelease-profile_export.jsonl")
    assert table.status.value_counts().to_dict() == {"ok": 19, "cancelled": 11}
    assert table.set_index("latency_ms").loc[7936.968, ["ttft_ms", "output_tokens"]].tolist() == [1680.544, 193]


def test_aiperf_documented_format(import_reference_file):
    assert import_reference_file("aiperf-docs-profile_export.jsonl").ttft_ms.iloc[0] == 255.887


def test_guidellm_0_6_format(import_reference_file):
    row = import_reference_file("guidellm-0.6-report.json").iloc[0]
    assert row[["prompt_tokens", "max_tokens", "ttft_ms"]].tolist() == [2998, 56, 1353.104]


def test_guidellm_report_without_requests_is_rejected(import_reference_file):
    with pytest.raises(rrlab.InputError, match="request lists are empty"):
        import_reference_file("guidellm-0.8-report.json")


def test_lm_eval_file_with_one_score_needs_no_metric(import_reference_file):
    assert import_reference_file("lm-eval-samples.jsonl").score.tolist() == [0] * 10
