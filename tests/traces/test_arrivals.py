"""Check reading files of arrivals."""

import json

import pytest

import rrlab
from rrlab.traces.arrivals import read_arrivals


@pytest.fixture
def path_with_failures(tmp_path):
    path = tmp_path / "arrivals.csv"
    path.write_text("arrival_s,output_tokens,latency_ms,status\n12,5,90,ok\n10,3,40,timeout\n11,,20,error\n")
    return path


def test_arrivals_are_sorted_and_start_at_zero(path_with_failures):
    assert read_arrivals(path_with_failures).table["arrival_s"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("required_column", "expected_failed_count"), [("output_tokens", 1), ("latency_ms", 2)])
def test_failures_without_required_value_are_dropped(path_with_failures, required_column, expected_failed_count):
    arrivals = read_arrivals(path_with_failures, [required_column])
    assert arrivals.failed_count == expected_failed_count
    assert len(arrivals.table) == 3 - expected_failed_count


LENGTH_COLUMNS = ["prompt_tokens", "output_tokens"]
MOONCAKE_FIELDS = {"input_length": 600, "output_length": 20, "hash_ids": [0, 1]}
SMALL_BLOCK_FIELDS = {"input_length": 40, "output_length": 20, "hash_ids": [0, 1, 2]}
BAILIAN_FIELDS = {"chat_id": 1, "parent_chat_id": -1, "type": "text", "turn": 1, **SMALL_BLOCK_FIELDS}
BURSTGPT_FILES = {
    "first release": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "3,ChatGPT,300,40,340,API log\n9,ChatGPT,0,0,0,API log\n21,GPT-4,150,90,240,Conversation log\n",
    "with sessions": "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "3.0,,4,ChatGPT,300,40,340,API log\n9.0,,0,GPT-4,7,0,7,API log\n21.0,s1,5,GPT-4,150,90,240,Conversation log\n",
}


def write_json_lines(directory, fields, timestamps=(0, 61_000)):
    path = directory / "arrivals.jsonl"
    path.write_text("".join(json.dumps({"timestamp": timestamp, **fields}) + "\n" for timestamp in timestamps))
    return path


def write_csv(directory, text):
    path = directory / "arrivals.csv"
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("fields", "expected_s", "expected_block_tokens"), [(MOONCAKE_FIELDS, 61, 512), (BAILIAN_FIELDS, 61_000, 16)]
)
def test_format_determines_time_unit_and_block_size(tmp_path, fields, expected_s, expected_block_tokens):
    arrivals = read_arrivals(write_json_lines(tmp_path, fields), LENGTH_COLUMNS)
    assert arrivals.table["arrival_s"].tolist() == [0, expected_s]
    assert arrivals.block_tokens == expected_block_tokens


@pytest.mark.parametrize("fields", [SMALL_BLOCK_FIELDS, {"input_length": 40, "output_length": 20}])
def test_timestamp_of_unknown_unit_is_rejected(tmp_path, fields):
    with pytest.raises(rrlab.InputError, match="--column arrival_s=timestamp:s or arrival_s=timestamp:ms"):
        read_arrivals(write_json_lines(tmp_path, fields))


def test_column_mapping_overrides_published_unit(tmp_path):
    arrivals = read_arrivals(write_json_lines(tmp_path, BAILIAN_FIELDS), columns={"arrival_s": "timestamp:ms"})
    assert arrivals.table["arrival_s"].tolist() == [0, 61]


@pytest.mark.parametrize("release", BURSTGPT_FILES)
def test_burstgpt_failures_are_not_read_as_empty_responses(tmp_path, release):
    arrivals = read_arrivals(write_csv(tmp_path, BURSTGPT_FILES[release]), LENGTH_COLUMNS)
    assert arrivals.table[["arrival_s", *LENGTH_COLUMNS]].to_numpy().tolist() == [[0, 300, 40], [18, 150, 90]]
    assert arrivals.failed_count == 1


def test_mapped_column_may_hold_dates(tmp_path):
    path = write_csv(tmp_path, "created\n2025-01-01T01:00:02.5+01:00\n2025-01-01T00:00:00Z\n")
    assert read_arrivals(path, columns={"arrival_s": "created"}).table["arrival_s"].tolist() == [0, 2.5]


def test_thousands_points_are_rejected_beside_fractional_timestamps(tmp_path):
    path = write_csv(tmp_path, "TIMESTAMP;ContextTokens;GeneratedTokens\n2023-11-16 18:17:03.97;4.808;10\n")
    with pytest.raises(rrlab.InputError, match="the point may separate thousands"):
        read_arrivals(path)


def test_synonym_of_ok_is_not_a_failure(tmp_path):
    path = write_csv(tmp_path, "arrival_s,latency_ms,status\n0,5,success\n1,5,200\n2,5,500\n")
    assert read_arrivals(path, ["latency_ms"]).failed_count == 1


def test_missing_key_in_json_lines_suggests_mapping(tmp_path):
    with pytest.raises(rrlab.InputError, match="Map one with --column prompt_tokens=HEADER"):
        read_arrivals(write_json_lines(tmp_path, {"arrival_s": 0}), LENGTH_COLUMNS)


def test_simulate_and_calibrate_apply_column_mapping(tmp_path):
    profile = {"mode": "a", "step_ms": 10, "prefill_token_ms": 0.05, "decode_seq_ms": 0.1, "context_token_ms": 0}
    limits = {"max_seqs": 64, "max_batch_tokens": 2048}
    (tmp_path / "a.json").write_text(json.dumps(profile | limits))
    path = write_csv(tmp_path, "t,in,out\n" + "".join(f"{index * 500},{index * 90 + 9},9\n" for index in range(12)))
    columns = {"arrival_s": "t:ms", "prompt_tokens": "in", "output_tokens": "out"}
    table, _ = rrlab.simulate(path, profiles=[tmp_path / "a.json"], columns=columns)
    assert table["arrival_s"].iloc[1] == 0.5

    table.assign(e2e=table.pop("latency_ms") / 1000).to_csv(path, index=False)
    assert rrlab.calibrate(path, columns={"latency_ms": "e2e:s"}, **limits).step_ms > 1
