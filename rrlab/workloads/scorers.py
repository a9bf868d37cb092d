"""Score an output against the reference answer, from 0 to 1. A new scorer needs an entry in `SCORERS`."""

from collections.abc import Callable
from functools import lru_cache
from string import ascii_uppercase

import regex

from rrlab.workloads.answer_text import extract_boxed_text, unwrap_text_commands
from rrlab.workloads.numerals import SIGN, normalize_numerals
from rrlab.workloads.option_letters import extract_option_letter
from rrlab.workloads.quantities import extract_final_quantity

type Scorer = Callable[[str, str], float]

# Increment this when a scorer's results change, so that a table never holds the scores of two versions.
SCORER_VERSION = 2

# In these scripts a character with its marks is a word: they have no spaces, or, in Korean, none before a particle.
_UNSPACED_LETTER = r"[[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Line_Break=SA}ー]&&[\p{L}\p{N}]]"
_SPACED_LETTER = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED_LETTER}]"
_WORD_PATTERN = regex.compile(
    rf"{_UNSPACED_LETTER}\p{{M}}*|(?:{SIGN})?\d++(?:(?:[.,]\d+)++|(?!_*{_SPACED_LETTER}))"
    rf"|[cf](?:\+\+|#)|{_SPACED_LETTER}(?:\p{{M}}|_*{_SPACED_LETTER})*",
    regex.VERSION1,
)
# Joiners, the vowel points of Arabic and Hebrew, the tatweel, and the dot that case folding leaves of a Turkish İ.
_OPTIONAL_MARK_PATTERN = regex.compile(
    r"[\u00ad\u200c-\u200f\u2060\u0640\u064b-\u0652\u0670\u0591-\u05bd\u05c1\u05c2]|(?<=i)\u0307"
)
_ZERO_FRACTION_PATTERN = regex.compile(r"(?<=(?<![\w.])\d+)\.00?(?!\.?\d)")
_OPERATOR_PATTERN = regex.compile(r"[+^]|(?<=\w ?)(?:[<>]=?|[≤≥≠])(?= ?[-\w])")
_DECLARATION_PATTERN = regex.compile(r"(?ri)\banswer[*\"]*(?: is\b|:)")
_NEGATION_PATTERN = regex.compile(r"(?r) (?:not|\w+n t)(?: an?)?\Z")


def split_words(text: str) -> list[str]:
    """Split `text` into case-folded words and numbers. A text that has only symbols is split at whitespace."""
    normalized_text = _OPTIONAL_MARK_PATTERN.sub("", normalize_numerals(text).casefold())
    normalized_text = _ZERO_FRACTION_PATTERN.sub("", normalized_text)
    chunks = normalized_text.split()
    words = []
    for chunk in chunks:
        if chunk.isascii() and (chunk.isalpha() or chunk.isdigit()):  # The pattern would match all of it, more slowly.
            words.append(chunk)
        else:
            words += _WORD_PATTERN.findall(chunk)
    return words or chunks


def _get_final_text(output: str) -> str:
    """Return the boxed part of `output`, or all of it if it has no box."""
    return unwrap_text_commands(extract_boxed_text(output) or output)


@lru_cache(maxsize=1024)
def _pad_words(text: str) -> str:
    """Return the words of `text` with a space on each side, so that a substring search matches whole words."""
    return f" {' '.join(split_words(text))} "


def score_exact(output: str, answer: str) -> float:
    """Return 1 if `output`, or its box, has the words and operators of `answer`, ignoring case and punctuation."""
    output = _get_final_text(output)
    answer = _get_final_text(answer)
    operators = _OPERATOR_PATTERN.findall(normalize_numerals(output))
    has_same_operators = operators == _OPERATOR_PATTERN.findall(normalize_numerals(answer))
    return float(has_same_operators and split_words(output) == split_words(answer))


def score_contains(output: str, answer: str) -> float:
    """Return 1 if `answer` occurs in `output` as whole words."""
    if answer in ("A", "I"):  # Most English sentences contain these as words.
        return score_letter(output, answer)
    return float(_pad_words(answer) in _pad_words(output))


def score_numeric(output: str, answer: str) -> float:
    """Return 1 if the final number in `output` equals the final number in `answer`, or its box holds `answer`."""
    if "".join(_get_final_text(output).split()) == "".join(_get_final_text(answer).split()):
        return 1.0
    quantity = extract_final_quantity(output)
    expected_quantity = extract_final_quantity(answer)
    return float(quantity is not None and expected_quantity is not None and quantity.is_equal(expected_quantity))


def score_letter(output: str, answer: str) -> float:
    """Return 1 if the multiple-choice option that `output` selects is the letter `answer`."""
    return float(extract_option_letter(output) == answer.upper())


def score_first_choice(output: str, answer: str, choices: list[str]) -> float:
    """Return 1 if `answer` is the first of `choices` in the box, else after the last "answer is", else in `output`.

    Listing every choice therefore gains nothing.
    """
    if "".join(sorted(choices)).upper() == ascii_uppercase[: len(choices)]:
        return score_letter(output, answer)
    text = _get_final_text(output)
    declaration = _DECLARATION_PATTERN.search(text)
    declared_choice = _find_first_choice(text[declaration.end() :], choices) if declaration else None
    return float((declared_choice or _find_first_choice(text, choices)) == answer)


def _find_first_choice(text: str, choices: list[str]) -> str | None:
    """Return the first of `choices` that `text` names without a preceding "not". The longest of a tie wins."""
    padded_text = _pad_words(text)
    mentions = [
        (match.start(), -len(choice), choice)
        for choice in choices
        for match in regex.finditer(regex.escape(_pad_words(choice)), padded_text, overlapped=True)
        if not _NEGATION_PATTERN.match(padded_text, endpos=match.start())
    ]
    return min(mentions)[-1] if mentions else None


def score_rouge_l(output: str, answer: str) -> float:
    """Return the F1 of the longest common subsequence of words, computed bit-parallel (Crochemore et al., 2001)."""
    if output == answer:
        return 1.0
    output_words = split_words(output)
    answer_words = split_words(answer)
    if not output_words or not answer_words:
        return float(output_words == answer_words)

    position_masks: dict[str, int] = {}
    for index, word in enumerate(output_words):
        position_masks[word] = position_masks.get(word, 0) | 1 << index
    full_mask = (1 << len(output_words)) - 1
    row = full_mask
    for word in answer_words:
        matches = row & position_masks.get(word, 0)
        row = ((row + matches) | (row - matches)) & full_mask
    subsequence_length = len(output_words) - row.bit_count()
    return 2 * subsequence_length / (len(output_words) + len(answer_words))


SCORERS: dict[str, Scorer] = {
    "contains": score_contains,
    "exact": score_exact,
    "letter": score_letter,
    "numeric": score_numeric,
    "rouge_l": score_rouge_l,
}
DEFAULT_SCORER = "contains"
