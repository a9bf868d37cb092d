"""Rewrite the numerals of any script, locale or LaTeX source in one notation, such as -1234.5."""

import unicodedata

import regex

# A hyphen after one of these is a range, a subtraction or part of a name, and not a sign.
SIGN = r"(?<![\d\p{Cased})\]}%-])-"

_SUPERSCRIPT_PATTERN = regex.compile(r"[⁺⁻]?[⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION_PATTERN = regex.compile(r"[¼-¾⅐-⅞]")
_NON_ASCII_DIGIT_PATTERN = regex.compile(r"[^\P{Nd}0-9]")
_SYMBOLS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2044": "/", "\u066b": ".", "\u066c": ",", "\u066a": "%"})
_LATEX_SEPARATOR_PATTERN = regex.compile(r"\{([,.])\}|\\!")
_LATEX_SPACE_PATTERN = regex.compile(r"\\[,;: ]")
_SIGNED_CURRENCY_PATTERN = regex.compile(rf"{SIGN}(?:[A-Z]{{1,2}}(?=\$))?\\?\p{{Sc}} ?(?=\.?\d)")
_GROUPED_NUMBER_PATTERN = regex.compile(
    r"""(?=\d+[ ,.'\u2019]\d)  # This is implied below, and lets the search skip other text quickly.
    (?<![\d.]|\d,)(?:
        (?P<integer>[1-9]\d{0,2}(?:,\d{3})+ | [1-9]\d?(?:,\d\d)+,\d{3})(?:\.(?P<fraction>\d+))?  # 1,234.5 and 1,20,000
      | (?P<integer>[1-9]\d{0,2}(?:[ '\u2019]\d{3})+)(?:[.,](?P<fraction>\d+))?  # 1 234,5 and 1'234.5
      | (?P<integer>[1-9]\d{0,2}(?:\.\d{3})+),(?P<fraction>\d+)  # 1.234,5
      | (?P<integer>[1-9]\d{0,2}(?:\.\d{3}){2,})(?!\.\d)  # 1.234.567
      | (?<![(\[]|\\\{)(?P<integer>\d+),(?P<fraction>\d+)(?!\.\d)  # 3,5, but not the pair (3,5)
    )(?!,?\d)""",
    regex.VERBOSE,
)


def normalize_numerals(text: str) -> str:
    """Return `text` in NFKC, with ASCII digits and signs, decimal points, and no thousands separators."""
    if not text.isascii():
        text = _normalize_characters(text)
    text = _LATEX_SEPARATOR_PATTERN.sub(r"\1", text)
    text = _LATEX_SPACE_PATTERN.sub(" ", text)
    text = _SIGNED_CURRENCY_PATTERN.sub("-", text)
    return _GROUPED_NUMBER_PATTERN.sub(_format_grouped_number, text)


def _normalize_characters(text: str) -> str:
    # NFKC alone would turn 2² into 22, and 1½ into 11/2.
    text = _SUPERSCRIPT_PATTERN.sub(r"^{\g<0>}", text)
    text = _VULGAR_FRACTION_PATTERN.sub(r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text.replace("\uff0c", ", ")).translate(_SYMBOLS)
    return _NON_ASCII_DIGIT_PATTERN.sub(lambda digit: str(unicodedata.decimal(digit[0], 0)), text)


def _format_grouped_number(number: regex.Match[str]) -> str:
    grouped_integer, fraction = number.groups()
    integer = "".join(filter(str.isdigit, grouped_integer))
    return f"{integer}.{fraction}" if fraction else integer
