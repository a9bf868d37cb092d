"""Test that requests with the same prompt are one group."""

import pytest

from rrlab.collect.shards import Shard
from rrlab.workloads.grouping import group_repeated_prompts, merge_groups
from rrlab.workloads.requests import Request


@pytest.mark.parametrize(
    ("prompts", "groups", "expected_groups"),
    [
        ("xyx", [None, None, None], ["x", None, "x"]),
        ("xyx", ["a", "b", "c"], ["a", "b", "a"]),
        ("xx", [None, "a"], ["a", "a"]),
        ("xyyzx", ["a", "b", "c", "c", "c"], ["a"] * 5),
    ],
    ids=["ungrouped", "different-groups", "one-grouped", "transitive"],
)
def test_groups_with_a_common_prompt_are_merged(prompts, groups, expected_groups):
    assert merge_groups(prompts, groups) == expected_groups


def test_merging_moves_no_request_to_another_shard():
    messages = [{"role": "user", "content": "same"}]
    requests = [Request(request_id=name, group=name, messages=messages, max_tokens=1) for name in "abcdefgh"]
    merged_requests = group_repeated_prompts(requests)
    assert {request.group for request in merged_requests} == {"a"}
    expected_ids = [request.request_id for request in Shard(1, 2).select_requests(requests)]
    assert [request.request_id for request in Shard(1, 2).select_requests(merged_requests)] == expected_ids
