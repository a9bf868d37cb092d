import json

import pytest

from rrlab.config.workload import WorkloadConfig
from rrlab.features.extraction import LengthMeter
from rrlab.workloads.fixed_length import generate_from_arrivals
from rrlab.workloads.loading import load_workload


def get_prompt_words(request):
    return request.messages[-1]["content"].split()


@pytest.fixture(scope="module")
def shape_requests():
    shapes = [
        {"task": "a", "count": 8, "prompt": 50, "output": 7, "prefix": 40},
        {"task": "b", "count": 4, "prompt": 9, "output": 3},
    ]
    return load_workload(WorkloadConfig(shapes=shapes))


@pytest.fixture(scope="module")
def mooncake_requests(reference_directory):
    return load_workload(WorkloadConfig(lengths=reference_directory / "arrivals/mooncake-conversation.jsonl", limit=2))


def test_sources_are_interleaved_evenly(shape_requests):
    assert [request.task for request in shape_requests[:6]] == list("abaaba")


def test_shape_fixes_prompt_and_output_length(shape_requests):
    body = shape_requests[0].build_body()
    assert len(get_prompt_words(shape_requests[0])) == 50
    assert body["max_tokens"] == 7
    assert body["ignore_eos"] is True


def test_requests_with_shared_prefix_form_group(shape_requests):
    assert get_prompt_words(shape_requests[0])[:40] == get_prompt_words(shape_requests[2])[:40]
    assert shape_requests[0].group == shape_requests[2].group != shape_requests[-1].group


def test_requests_have_lengths_of_arrivals_file(mooncake_requests):
    lengths = [(len(get_prompt_words(request)), request.max_tokens) for request in mooncake_requests]
    assert lengths == [(6758, 500), (7322, 490)]


def test_mooncake_block_hashes_become_shared_prefixes(mooncake_requests):
    first, second = mooncake_requests
    meter = LengthMeter()
    meter.measure_prompt(first.messages)
    prefix_chars = meter.measure_prompt(second.messages)["prefix_chars"]
    assert len(second.messages[-1]["content"][:prefix_chars].split()) in (512, 513, 514)


def test_bailian_turns_share_their_blocks_and_group(tmp_path):
    chats = [(0, -1, [1, 2]), (1, -1, [1, 3]), (2, 0, [1, 2, 4])]
    rows = [
        {"chat_id": chat_id, "parent_chat_id": parent_id, "timestamp": chat_id, "hash_ids": block_ids}
        | {"input_length": 16 * len(block_ids), "output_length": 4}
        for chat_id, parent_id, block_ids in chats
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    first, second, third = generate_from_arrivals(tmp_path / "a.jsonl", None)
    words, other_words = (request.messages[0]["content"].split() for request in (first, second))
    assert words[:16] == other_words[:16]
    assert words[16:] != other_words[16:]
    assert first.group == third.group != second.group


def test_workload_columns_apply_to_lengths(tmp_path):
    (tmp_path / "a.csv").write_text("t,in,out\n0,3,4\n")
    columns = {"arrival_s": "t:ms", "prompt_tokens": "in", "output_tokens": "out"}
    [request] = load_workload(WorkloadConfig(lengths=tmp_path / "a.csv", columns=columns))
    assert request.max_tokens == 4
