"""Put the requests that have the same prompt into one group, because they are not independent evidence."""

from collections import Counter
from collections.abc import Sequence

from rrlab.storage.hashing import hash_value
from rrlab.workloads.requests import Request


def group_repeated_prompts(requests: list[Request]) -> list[Request]:
    """Return `requests` with the groups merged that have a prompt in common."""
    prompt_hashes = [hash_value(request.messages) for request in requests]
    groups = merge_groups(prompt_hashes, [request.group for request in requests])
    return [
        request if group is None or group == request.group else request.merge_into_group(group)
        for request, group in zip(requests, groups, strict=True)
    ]


def merge_groups(prompt_hashes: Sequence[str], groups: Sequence[str | None]) -> list[str | None]:
    """Return each request's group, after merging all groups that are connected by an equal prompt.

    A merged group has the name of its earliest part. A repeated prompt that is in no group is named by its hash.
    """
    group_by_prompt: dict[str, str] = {}
    for prompt_hash, group in zip(prompt_hashes, groups, strict=True):
        if group is not None:
            group_by_prompt.setdefault(prompt_hash, group)
    for prompt_hash, request_count in Counter(prompt_hashes).items():
        if request_count > 1:
            group_by_prompt.setdefault(prompt_hash, prompt_hash)

    names = list(dict.fromkeys(group_by_prompt.values()) | dict.fromkeys(filter(None, groups)))
    index_by_name = {name: index for index, name in enumerate(names)}
    parents = list(range(len(names)))

    def find_root(name: str) -> int:
        index = index_by_name[name]
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for prompt_hash, group in zip(prompt_hashes, groups, strict=True):
        if group is not None:
            roots = (find_root(group), find_root(group_by_prompt[prompt_hash]))
            parents[max(roots)] = min(roots)
    return [
        names[find_root(group_by_prompt[prompt_hash])] if prompt_hash in group_by_prompt else None
        for prompt_hash in prompt_hashes
    ]
