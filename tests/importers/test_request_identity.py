"""Check the importers on files whose requests have no prompt: SGLang's, and AIPerf's without conversation ids."""

import gzip
import json
import math

import pytest

import rrlab
from rrlab.workflows.import_traces import import_traces

SGLANG_SUMMARY = {
    "backend": "sglang",
    "request_rate": math.inf,
    "max_concurrency": 4,
    "completed": 2,
    "total_output_tokens_retokenized": 5,
}
SGLANG_RUN = SGLANG_SUMMARY | {
    "input_lens": [30, 40, 50],
    "output_lens": [2, 3, 0],
    "ttfts": [0.05, 0.06, 0.0],
    "itls": [[0.01], [0.01, 0.02], []],
    "generated_texts": ["a b", "c d e", ""],
    "errors": ["", "", "Bad Request"],
}


@pytest.fixture
def import_records(tmp_path):
    """Return a function that imports one compressed JSON Lines file for each mode."""

    def import_modes(**records_by_mode):
        mode_files = []
        for mode, records in records_by_mode.items():
            path = tmp_path / f"{mode}.jsonl.gz"
            path.write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
            mode_files.append((mode, path))
        return import_traces(mode_files, tmp_path / "traces.csv")

    return import_modes


def make_aiperf_record(index, unit="ms", **metadata):
    return {
        "metadata": {"conversation_id": None, "turn_index": 0, "request_start_ns": 10**9 * (index + 1), **metadata},
        "metrics": {
            "request_latency": {"value": 500, "unit": unit},
            "input_sequence_length": {"value": 100 + index, "unit": "tokens"},
        },
    }


def test_sglang_latency_is_sum_of_token_times(import_records):
    table = import_records(a=[SGLANG_RUN]).table
    assert table.latency_ms.dropna().tolist() == [60, 90]
    assert table.status.tolist() == ["ok", "ok", "error"]


@pytest.mark.parametrize(("rate", "expected_load"), [(math.inf, "4"), (2.0, "poisson-2-max4"), ("trace", "recorded")])
def test_sglang_load_is_read(import_records, rate, expected_load):
    assert set(import_records(a=[SGLANG_RUN | {"request_rate": rate}]).table["load"]) == {expected_load}


def test_sglang_without_streaming_has_no_first_token_time(import_records):
    assert "ttft_ms" not in import_records(a=[SGLANG_RUN | {"itls": [[], [], []]}]).table


def test_sglang_summary_is_rejected(import_records):
    with pytest.raises(rrlab.InputError, match="add --output-details"):
        import_records(a=[SGLANG_SUMMARY])


@pytest.mark.parametrize(("stated_mean_ms", "expected_note_count"), [(76, 0), (150, 1)])
def test_sglang_latencies_are_checked_against_summary(import_records, stated_mean_ms, expected_note_count):
    assert len(import_records(a=[SGLANG_RUN | {"mean_e2e_latency_ms": stated_mean_ms}]).notes) == expected_note_count


def test_appended_runs_are_noted(import_records):
    assert "2 runs have the same load" in import_records(a=[SGLANG_RUN, SGLANG_RUN]).notes[0]


def test_appended_run_of_other_dataset_is_rejected(import_records):
    with pytest.raises(rrlab.InputError, match="30 prompt tokens in one run and 31 in another"):
        import_records(a=[SGLANG_RUN, SGLANG_RUN | {"input_lens": [31, 40, 50]}])


def test_vllm_ramp_up_is_not_an_unlimited_load(import_records):
    run = {key: value for key, value in SGLANG_RUN.items() if key != "total_output_tokens_retokenized"}
    run |= {"num_prompts": 3, "ramp_up_strategy": "linear", "ramp_up_start_rps": 1, "ramp_up_end_rps": 8}
    assert set(import_records(a=[run]).table["load"]) == {"linear-ramp-1-to-8-max4"}


@pytest.mark.parametrize("has_session_numbers", [True, False])
def test_aiperf_requests_without_conversation_id_are_paired_in_start_order(import_records, has_session_numbers):
    records = [make_aiperf_record(index, session_num=index if has_session_numbers else None) for index in range(3)]
    table = import_records(a=records, b=records[::-1]).table
    assert table.groupby("request_id").prompt_tokens.agg(list).tolist() == [[100, 100], [101, 101], [102, 102]]


def test_aiperf_requests_without_conversation_id_need_equal_lengths(import_records):
    with pytest.raises(rrlab.InputError, match="100 prompt tokens in one and 101 in the other"):
        import_records(a=[make_aiperf_record(0)], b=[make_aiperf_record(1)])


def test_aiperf_seconds_are_converted(import_records):
    assert import_records(a=[make_aiperf_record(0, "s")]).table.latency_ms.tolist() == [500_000]


def test_aiperf_unknown_unit_is_rejected(import_records):
    with pytest.raises(rrlab.InputError, match="has the unit 'min'"):
        import_records(a=[make_aiperf_record(0, "min")])


def test_llmservingsim_null_id_is_rejected(import_records):
    with pytest.raises(rrlab.InputError, match="a request_id is null"):
        import_records(a=[{"request_id": None, "queued_ts": 1}])
