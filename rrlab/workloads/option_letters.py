"""Extract the multiple-choice option that an output selects."""

import unicodedata
from string import ascii_uppercase

import regex

from rrlab.workloads.answer_text import extract_boxed_text, unwrap_text_commands

_ANSWER_WORDS = (
    "answer", "antwort", "respuesta", "resposta", "réponse", "risposta", "jawaban", "cevap", "đáp án", "ответ",
    "الإجابة", "उत्तर", "答案", "答え", "正解", "정답",
)  # fmt: skip
_COPULAS = (
    "is",
    "would be",
    "should be",
    "must be",
    "ist",
    "es",
    "est",
    "é",
    "è",
    "adalah",
    "là",
    "是",
    "为",
    "は",
    "은",
)

_START = r"(?<![\p{Latin}\d'\u2019°\\])"
_END = r"(?![\p{Latin}\p{M}\d'\u2019]|\.\p{L}\.)"
_CONNECTIVE = r" (?:is|because|since|as|and|or|which|but|seems|fits|matches)\b"
_CAPITAL = rf"(?P<letter>[A-Z]){_END}"
# "A" and "I" before a word are English, unless that word cannot follow an article or a pronoun.
_UNAMBIGUOUS_CAPITAL = rf"(?:(?![AI] [a-z])|(?=.{_CONNECTIVE})){_CAPITAL}"
# A lowercase or non-Latin letter can be a word or a variable, so it must end its clause.
_ISOLATED_LETTER = rf"(?P<letter>\p{{Cased}}){_END}(?= *(?:[.,:;)\]\n。\"]|\Z)|{_CONNECTIVE})"
_ANY_LETTER = rf"(?:{_UNAMBIGUOUS_CAPITAL}|{_ISOLATED_LETTER})"
_ANSWER = (
    rf"(?<!(?i:if|whether) the )(?i:{'|'.join(_ANSWER_WORDS)}|(?:correct|right|best) (?:option|choice|statement))"
    r"(?: to th(?:e|is) question)?[\"']?"
)
_COPULA = rf"(?i:{'|'.join(_COPULAS)})(?:,? (?:therefore|thus|clearly|actually|(?:most )?likely),?)?"
_OPENING = r"[\s(\[\"']*(?i:(?:option|choice|letter) \(?)?"

_DECLARED_PATTERN = regex.compile(
    rf"{_ANSWER} ?{_COPULA}{_OPENING}{_START}{_CAPITAL}"
    rf"|{_ANSWER} ?(?:{_COPULA} ?:?|:){_OPENING}{_START}{_ANY_LETTER}"
    rf"|(?i:answer) *\n{_OPENING}{_START}{_UNAMBIGUOUS_CAPITAL}(?![^\n]*\n\W*[A-Z][.):])"  # a heading, but no list
)
_BOXED_PATTERN = regex.compile(rf"{_OPENING}{_ANY_LETTER}(?! *=)")
_LEADING_PATTERN = regex.compile(r"\W*(?P<letter>\p{L})(?:\W*\Z| *\n|[.):]\s)")
_CHOICE_PHRASE = (
    r"I(?: would| will|'d|'ll)? (?:choose|pick|select|go with)|(?:corresponds to|matches) (?=option|choice)"
)
_CONCLUDED_PATTERN = regex.compile(
    rf"\b(?:{_CHOICE_PHRASE}){_OPENING}{_START}{_UNAMBIGUOUS_CAPITAL}"
    rf"|\b(?i:thus|so|therefore|hence),?(?: it is| it's)?{_OPENING}{_START}{_CAPITAL}\W*\Z"
)
_ENDORSED_PATTERN = regex.compile(
    rf"{_START}{_CAPITAL}\)? is (?:correct|the answer|the (?:correct|right|best) (?:answer|option|choice))\b(?! only)"
)
_MENTIONED_PATTERN = regex.compile(
    rf"(?<!(?i:not|n't) \(?(?i:option )?){_START}(?:{_UNAMBIGUOUS_CAPITAL}|(?<=(?i:option|choice) ){_CAPITAL}"
    rf"|(?<=(?i:option|choice) \(?| \(){_ISOLATED_LETTER})(?!\)? is (?:not|wrong|incorrect)\b)"
)
_LABEL_PATTERN = regex.compile(r"(?<!\w)([A-Z])[.):]\s")
_MARKUP_PATTERN = regex.compile(r"[*_`$]|\\[()\[\]]")


def count_lettered_options(prompt: str) -> int:
    """Return the number of options in `prompt` that are labelled consecutively from A, as in "A.", "A)" or "A:"."""
    option_count = 0
    for letter in _LABEL_PATTERN.findall(prompt):
        if ascii_uppercase.index(letter) == option_count:
            option_count += 1
    return option_count


def extract_option_letter(output: str) -> str | None:
    """Return the boxed letter in `output`, else the last declared or concluded one, else the first named."""
    text = _MARKUP_PATTERN.sub("", unicodedata.normalize("NFKC", output))
    boxed_text = unwrap_text_commands(extract_boxed_text(text) or "")
    text = unwrap_text_commands(text)
    declarations = list(_DECLARED_PATTERN.finditer(text))
    conclusions = list(_CONCLUDED_PATTERN.finditer(text))
    match = (
        _LEADING_PATTERN.match(boxed_text)
        or _BOXED_PATTERN.match(boxed_text)
        or (declarations[-1] if declarations else None)
        or _ENDORSED_PATTERN.search(text)
        or (conclusions[-1] if conclusions else None)
        or _LEADING_PATTERN.match(text)
        or _MENTIONED_PATTERN.search(text)
    )
    return match["letter"].upper() if match else None
