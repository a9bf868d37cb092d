"""Generate requests of given prompt and output lengths, from random filler words."""

import random
from pathlib import Path

from rrlab.config.workload import ShapeConfig
from rrlab.errors import InputError
from rrlab.traces.arrivals import read_arrivals
from rrlab.workloads.requests import Request

# Each word is one token in common tokenizers.
FILLER_WORDS = (
    "time", "year", "people", "way", "day", "man", "thing", "life", "world", "school", "state", "family", "group",
    "country", "problem", "hand", "part", "place", "case", "week", "company", "system", "program", "question", "work",
    "number", "night", "point", "home", "water", "room", "area", "money", "story", "fact", "month", "book",
)  # fmt: skip
REQUESTS_PER_PREFIX = 4
# The length of a system prompt that almost all requests share. The next block identifies a conversation.
SHARED_PREFIX_TOKENS = 512
LENGTH_COLUMNS = ("arrival_s", "prompt_tokens", "output_tokens")
MAX_TOTAL_PROMPT_TOKENS = 50_000_000


def _sample_words(seed: object, word_count: int) -> list[str]:
    return random.Random(str(seed)).choices(FILLER_WORDS, k=word_count)


def _build_request(
    request_id: str, words: list[str], output_tokens: int, *, task: str | None, group: str | None
) -> Request:
    return Request.model_validate(
        {
            "request_id": request_id,
            "messages": [{"role": "user", "content": " ".join(words)}],
            "max_tokens": max(output_tokens, 1),
            "task": task,
            "group": group,
            "ignore_eos": True,
        }
    )


def generate_from_shape(shape: ShapeConfig, seed: int) -> list[Request]:
    """Generate the requests of `shape`. If it has a prefix, each `REQUESTS_PER_PREFIX` of them share one.

    Raises:
        InputError: If the prefix is not shorter than the prompt, or the prompts exceed `MAX_TOTAL_PROMPT_TOKENS`.
    """
    if shape.prefix >= shape.prompt:
        raise InputError(f"shape {shape.task!r}: prefix ({shape.prefix}) must be less than prompt ({shape.prompt})")
    total_tokens = shape.count * shape.prompt
    if total_tokens > MAX_TOTAL_PROMPT_TOKENS:
        raise InputError(
            f"shape {shape.task!r}: count x prompt must be at most {MAX_TOTAL_PROMPT_TOKENS:,} tokens, "
            f"got {total_tokens:,}"
        )
    requests = []
    for index in range(shape.count):
        request_id = f"{shape.task}-{index}"
        prefix_id = f"{shape.task}-prefix-{index // REQUESTS_PER_PREFIX}"
        words = _sample_words((seed, prefix_id), shape.prefix)
        words += _sample_words((seed, request_id), shape.prompt - shape.prefix)
        group = prefix_id if shape.prefix else None
        requests.append(_build_request(request_id, words, shape.output, task=shape.task, group=group))
    return requests


def generate_from_arrivals(path: Path, limit: int | None, columns: dict[str, str] | None = None) -> list[Request]:
    """Generate requests with the lengths in the first `limit` rows of the arrivals file at `path`, in its order.

    Requests share a prefix where the file's `hash_ids` do. `columns` maps `LENGTH_COLUMNS` to the file's headers.

    Raises:
        InputError: If the file is invalid, or its prompts exceed `MAX_TOTAL_PROMPT_TOKENS`.
    """
    arrivals = read_arrivals(path, ["prompt_tokens", "output_tokens"], columns or None, "workload.columns")
    table = arrivals.table[:limit]
    if table.prompt_tokens.sum() > MAX_TOTAL_PROMPT_TOKENS:
        raise InputError(f"{path}: holds more than {MAX_TOTAL_PROMPT_TOKENS:,} prompt tokens; set `workload.limit`")
    requests = []
    first_chat_ids: dict[object, object] = {}
    for index, row in enumerate(table.to_dict("records")):
        request_id = f"{path.stem}-{index}"
        prompt_tokens = int(row["prompt_tokens"])
        block_ids = row["hash_ids"] if isinstance(row.get("hash_ids"), list) else []
        words = [word for block_id in block_ids for word in _sample_words(block_id, arrivals.block_tokens)]
        words = words[:prompt_tokens]
        words += _sample_words(request_id, prompt_tokens - len(words))
        group = None
        if "chat_id" in row:
            first_chat_ids[row["chat_id"]] = first_chat_ids.get(row.get("parent_chat_id"), row["chat_id"])
            group = f"{path.stem}-chat-{first_chat_ids[row['chat_id']]}"
        elif conversation_block_ids := block_ids[SHARED_PREFIX_TOKENS // arrivals.block_tokens :]:
            group = f"{path.stem}-block-{conversation_block_ids[0]}"
        requests.append(_build_request(request_id, words, int(row["output_tokens"]), task=None, group=group))
    return requests
