"""Sample real, varied English for the benchmarks that tokenize."""

from functools import cache
from pydoc_data.topics import topics

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PHRASE_WORD_COUNT = 10


@cache
def load_words():
    """Return the words of the Python language reference, which every installation has: prose, code and numbers."""
    return " ".join(topics.values()).split()


def sample_text(word_count, rng):
    """Return `word_count` words in phrases from random positions, so that no two texts are equal."""
    words = load_words()
    sampled_words = []
    while len(sampled_words) < word_count:
        start = rng.randrange(len(words) - PHRASE_WORD_COUNT)
        sampled_words += words[start : start + PHRASE_WORD_COUNT]
    return " ".join(sampled_words[:word_count])


def sample_messages(word_counts, rng):
    """Return a message for each of `word_counts`. The roles alternate, and the last is the user's."""
    return [
        {"role": "user" if (len(word_counts) - index) % 2 else "assistant", "content": sample_text(word_count, rng)}
        for index, word_count in enumerate(word_counts)
    ]
