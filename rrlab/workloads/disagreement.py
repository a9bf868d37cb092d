"""Compare two free-running greedy outputs, for the columns `compared_tokens` and `disagreeing_tokens`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rrlab.workloads.outputs import Output

type Tokenize = Callable[[str], Sequence[object]]

# The length of a token of English text. It is used only if neither output has a token count.
DEFAULT_CHARS_PER_TOKEN = 4


class TokenCounts(NamedTuple):
    """The positions at which two modes had the same context, and those at which they chose different tokens."""

    compared_tokens: int
    disagreeing_tokens: int


def compare_outputs(output: Output, baseline_output: Output, tokenize: Tokenize | None = None) -> TokenCounts:
    """Count the tokens up to and including the first difference. Later tokens have different contexts.

    Reasoning is compared too. Two outputs without an answer compare no tokens, because they could not show harm.

    Args:
        output: A mode's greedy output.
        baseline_output: The baseline's greedy output for the same request.
        tokenize: The model's tokenizer. Without it, tokens are estimated from characters and `token_count`.
    """
    if output.is_empty and baseline_output.is_empty:
        return TokenCounts(0, 0)
    text = output.generated_text
    baseline_text = baseline_output.generated_text
    shared_chars = count_shared_prefix(text, baseline_text)
    is_prefix = shared_chars == min(len(text), len(baseline_text))
    # Two outputs that reach `max_tokens` can end at different characters, but one that stops earlier chose to stop.
    is_equal = is_prefix and (text == baseline_text or (output.is_cut_off and baseline_output.is_cut_off))

    if tokenize is not None:
        shared_tokens = count_shared_prefix(tokenize(text), tokenize(baseline_text))
        # The end-of-sequence token is in `usage`, but not in the text.
        has_end_token = not baseline_output.is_cut_off and (baseline_output.token_count or 0) > shared_tokens
        if text == baseline_text and has_end_token:
            shared_tokens += 1
    else:
        shared_tokens = _estimate_token_count(shared_chars, baseline_output, output)
    if is_equal and output.is_empty == baseline_output.is_empty:
        return TokenCounts(max(shared_tokens, 1), 0)
    return TokenCounts(shared_tokens + 1, 1)


def count_shared_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the number of leading characters or tokens that `first` and `second` have in common."""
    if first == second:
        return len(first)
    differing_indices = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing_indices, min(len(first), len(second)))


def _estimate_token_count(char_count: int, *outputs: Output) -> int:
    """Estimate the whole tokens in `char_count` characters, at the rate of the first of `outputs` that has one."""
    for output in outputs:
        text_length = len(output.generated_text)
        if output.token_count and text_length:
            # A token has at least one byte. A higher `usage` includes reasoning that was not recorded.
            token_count = min(output.token_count, len(output.generated_text.encode(errors="replace")))
            return int(char_count * token_count // text_length)
    return char_count // DEFAULT_CHARS_PER_TOKEN
