"""The trace columns that compare each output with the baseline's."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

from rrlab.collect.journal import Journal
from rrlab.collect.journal_entries import AnswerKey, GenerationEntry, RowKey
from rrlab.collect.stored_outputs import OutputIndex
from rrlab.config.experiment import Experiment
from rrlab.errors import InputError
from rrlab.features.tokenizer import load_tokenizer
from rrlab.workloads.disagreement import TokenCounts, Tokenize
from rrlab.workloads.similarity import compute_similarity

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    """The comparison in one row. Either value is None where the outputs cannot give it."""

    similarity: float | None
    counts: TokenCounts | None


type Comparisons = dict[RowKey | AnswerKey, Comparison]


def load_output_tokenizer(experiment: Experiment) -> Tokenize | None:
    """Return the tokenizer of `experiment`, or None if it has none or that is unavailable on this machine."""
    if experiment.tokenizer is None:
        return None
    try:
        encode = load_tokenizer(experiment.tokenizer, experiment.directory)
    except InputError as error:
        logger.warning("%s. compared_tokens is estimated from characters instead.", error)
        return None
    special_token_count = len(encode("", None))

    @cache
    def tokenize(text: str) -> str:
        # A server can stream half of a surrogate pair, which the tokenizer rejects.
        return encode(text.encode(errors="replace").decode(), None)[special_token_count:]

    return tokenize


def compare_entries(entries: Iterable[GenerationEntry], index: OutputIndex, journal: Journal) -> Comparisons:
    """Return the comparison of each of `entries` that has one, by its key."""
    comparisons: Comparisons = {}
    for entry in entries:
        pair = index.find_pair(entry)
        if pair is not None and pair.is_successful:
            similarity = compute_similarity(pair.candidate.output, pair.reference.output)
            comparisons[entry.key] = Comparison(similarity, index.count_tokens(pair))
    return comparisons | _select_forced_comparisons(comparisons, journal)


def _select_forced_comparisons(comparisons: Comparisons, journal: Journal) -> Comparisons:
    """Return the teacher-forced comparisons of each mode whose disagreement is higher with them.

    Teacher forcing runs only the prefill kernels, and a free-running comparison ends at the first difference, so
    either can miss what the other finds.
    """
    forced_by_mode: dict[str, Comparisons] = {}
    for key, comparison in comparisons.items():
        entry = journal.forced_comparisons.get((key.request_id, key.mode))
        if comparison.counts and entry and entry.compared_tokens and entry.disagreeing_tokens is not None:
            counts = TokenCounts(entry.compared_tokens, entry.disagreeing_tokens)
            forced_by_mode.setdefault(key.mode, {})[key] = replace(comparison, counts=counts)

    selected: Comparisons = {}
    for forced in forced_by_mode.values():
        if _compute_disagreement(forced.values()) > _compute_disagreement(comparisons[key] for key in forced):
            selected |= forced
    return selected


def _compute_disagreement(comparisons: Iterable[Comparison]) -> float:
    all_counts = [comparison.counts for comparison in comparisons if comparison.counts]
    compared_tokens = sum(counts.compared_tokens for counts in all_counts)
    return sum(counts.disagreeing_tokens for counts in all_counts) / max(compared_tokens, 1)
