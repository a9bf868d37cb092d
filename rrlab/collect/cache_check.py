"""Detection of a warm prefix cache on a server that rrlab can neither restart nor isolate with a cache salt."""

from dataclasses import dataclass

from rrlab.collect.journal import Journal
from rrlab.collect.journal_entries import AnswerKey, RowEntry

# A request may report more cached tokens than expected by the larger of these margins.
MIN_MARGIN_TOKENS = 16
MARGIN_PROMPT_SHARE = 0.25


@dataclass(frozen=True)
class UnexpectedCacheHit:
    """A request that reported more cached tokens than other prompts can account for."""

    request_id: str
    cached_tokens: float
    max_cached_tokens: float


def find_unexpected_cache_hit(
    rows: list[RowEntry], journal: Journal, *, may_have_unrecorded_attempts: bool
) -> UnexpectedCacheHit | None:
    """Return the first of `rows` that was served from the cache entry of an earlier attempt, or None.

    Args:
        rows: The rows of one window, not yet in `journal`.
        journal: The source of each request's first row, whose cached tokens are legitimate.
        may_have_unrecorded_attempts: Whether the server may have received requests that have no row in this mode.
    """
    # The maximum over each group is used, because concurrent requests of a group may overtake each other.
    shared_tokens_by_group: dict[tuple[str, str], float] = {}
    for row in rows:
        group_key = _get_group_key(row)
        shared_tokens_by_group[group_key] = max(shared_tokens_by_group.get(group_key, 0), _estimate_prefix_tokens(row))

    for row in rows:
        first_row = journal.first_rows.get((row.request_id, row.mode))
        has_answer = AnswerKey(row.request_id, row.mode) in journal.answers
        if first_row is None and not has_answer and not may_have_unrecorded_attempts:
            continue
        expected_tokens = shared_tokens_by_group[_get_group_key(row)]
        if first_row is not None:
            expected_tokens = max(expected_tokens, first_row.cached_tokens or 0)
        margin_tokens = max(MIN_MARGIN_TOKENS, MARGIN_PROMPT_SHARE * (row.prompt_tokens or 0))
        cached_tokens = row.cached_tokens or 0
        if cached_tokens - expected_tokens > margin_tokens:
            return UnexpectedCacheHit(row.request_id, cached_tokens, expected_tokens + margin_tokens)
    return None


def _get_group_key(row: RowEntry) -> tuple[str, str]:
    if row.group:
        return ("group", row.group)
    return ("request", row.request_id)


def _estimate_prefix_tokens(row: RowEntry) -> float:
    """Estimate how many tokens of the prompt other prompts may have left in the cache."""
    if row.prefix_tokens is not None:
        return row.prefix_tokens
    prefix_share = (row.prefix_chars or 0) / (row.prompt_chars or 1)
    return prefix_share * (row.prompt_tokens or 0)
