"""Read the parts of a chat completion stream in which OpenAI-compatible servers differ."""

import math
from typing import Any, NamedTuple

# OpenAI's name for the finish reasons of TGI, Together and Mistral, and of the APIs that proxies pass through.
_FINISH_REASON_ALIASES = {
    **dict.fromkeys(("eos", "eos_token", "stop_sequence", "end_turn", "complete"), "stop"),
    **dict.fromkeys(("max_tokens", "model_length", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("function_call", "tool_call", "tool_use"), "tool_calls"),
    **dict.fromkeys(("content_filtered", "guardrail_intervened", "safety", "sensitive", "refusal"), "content_filter"),
}
_REASONING_PART_TYPES = ("thinking", "reasoning")


class Usage(NamedTuple):
    """The token counts of one response. A count that was not reported is None."""

    prompt_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None


def normalize_finish_reason(finish_reason: str) -> str:
    """Return OpenAI's name for `finish_reason`, or `finish_reason` in lowercase if it has none."""
    finish_reason = finish_reason.lower()
    return _FINISH_REASON_ALIASES.get(finish_reason, finish_reason)


def split_content_parts(parts: list[Any]) -> tuple[str, str]:
    """Return the text and the reasoning of a `content` that is a list, as Mistral and Databricks send it."""
    text = ""
    reasoning = ""
    for part in parts:
        if isinstance(part, dict) and part.get("type") in _REASONING_PART_TYPES:
            reasoning += join_text_parts(part)
        else:
            text += join_text_parts(part)
    return text, reasoning


def join_text_parts(parts: object) -> str:
    """Return the text of a string, a content part, or a list of them."""
    if isinstance(parts, list):
        return "".join(map(join_text_parts, parts))
    if isinstance(parts, dict):
        return join_text_parts(parts.get("text") or parts.get("thinking") or parts.get("summary"))
    return parts if isinstance(parts, str) else ""


def parse_usage(usage: dict[str, Any]) -> Usage:
    """Return the counts in `usage`. Some servers send -1, or 0 for both the prompt and the output, for "unknown"."""
    prompt_tokens = _find_count(usage.get("prompt_tokens"), usage.get("input_tokens"))
    output_tokens = _find_count(usage.get("completion_tokens"), usage.get("output_tokens"))
    if not prompt_tokens and not output_tokens:
        return Usage(None, None, None)
    prompt_details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    cached_tokens = _find_count(
        prompt_details.get("cached_tokens"),
        usage.get("prompt_cache_hit_tokens"),
        usage.get("cached_tokens"),
        usage.get("cache_read_input_tokens"),
    )
    # Some servers count reasoning in total_tokens, but not in completion_tokens.
    reasoning_tokens = _find_count((usage.get("completion_tokens_details") or {}).get("reasoning_tokens"))
    if prompt_tokens and output_tokens is not None and reasoning_tokens:
        generated_tokens = output_tokens + reasoning_tokens
        if usage.get("total_tokens") == prompt_tokens + generated_tokens:
            output_tokens = generated_tokens
    return Usage(prompt_tokens or None, output_tokens, cached_tokens)


def parse_measurement(value: object) -> float | None:
    """Return a reported count or duration, or None unless it is a finite number of at least 0."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return value
    return None


def _find_count(*values: object) -> int | None:
    """Return the first of `values` that is a valid count."""
    for value in values:
        count = parse_measurement(value)
        if count is not None:
            return int(count)
    return None
