"""Extract the number that a text gives as its answer.

LaTeX is parsed by latex2sympy2_extended, which is math-verify's parser. math-verify's own extraction is not used: it
passes text to `eval`, relies on SIGALRM to stop, and misses "-$5" and numbers in Chinese text.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import regex

from rrlab.workloads.answer_text import extract_boxed_text, unwrap_text_commands
from rrlab.workloads.numerals import SIGN, normalize_numerals

# These limits bound the time to parse and evaluate an expression, so that no timeout is needed.
MAX_EXPRESSION_CHARS = 80
MAX_EXPRESSION_BRACKETS = 8
MAX_EXPRESSION_POWERS = 2
SCALES = {
    "%": 0.01,
    "percent": 0.01,
    "thousand": 1e3,
    "million": 1e6,
    "billion": 1e9,
    "trillion": 1e12,
    "lakh": 1e5,
    "crore": 1e7,
    "万": 1e4,
    "亿": 1e8,
}
# These count only in this letter case, and directly after the number.
ABBREVIATED_SCALES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "bn": 1e9}

_DECIMAL = r"(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?"
_ARGUMENT = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_EXPONENT = r"\^(?:-?\d{1,3}(?!\d)|\{[-+]?\d{1,3}(?:[./]\d{1,3})?\})(?!\s*\^)"
_CONSTANT = rf"(?:\\frac[ ]*{_ARGUMENT}[ ]*{_ARGUMENT}|\\sqrt(?:\[\d\])?[ ]*{_ARGUMENT}|\\pi\b)"
_PRODUCT = rf"(?:(?:{_DECIMAL}|{_CONSTANT})(?:\^{_ARGUMENT})?(?:[ ]?{_CONSTANT})*)"
# The first two branches skip the exponent of a unit, as in m^2, subscripts and dates.
_QUANTITY_PATTERN = regex.compile(
    rf"""(?:\^|(?<=[\p{{L}}}}])_)(?:-?\d+|{_ARGUMENT})(*SKIP)(*FAIL)
    |\d++(?:/\d+){{2,}}(*SKIP)(*FAIL)
    |(?P<sign>{SIGN}|\b(?i:negative)[ ])?
    (?:(?P<whole>\d+)[ ]+(?=\d+/\d))?
    (?P<expression>{_PRODUCT}
        (?:[ ]?/[ ]?{_PRODUCT})?
        (?:[ ]*\\times[ ]*10{_EXPONENT})?
    )
    (?:[ ]?\\?(?P<scale>(?i:{"|".join(SCALES)}))(?![a-z])|(?P<abbreviation>{"|".join(ABBREVIATED_SCALES)})\b)?""",
    regex.VERBOSE,
)
_LATEX_SPELLINGS = (
    (regex.compile(r"\\[dtc]frac"), r"\\frac"),
    (regex.compile(r"\\(?:left|right|displaystyle)\b|\^\{?\\circ\}?"), ""),
    (regex.compile(r"π"), r"\\pi "),
    (regex.compile(r"√(\d+)"), r"\\sqrt{\1}"),
    (regex.compile(r"[\u00d7·]|\\cdot\b|(?<=\d ?)[x*](?= ?10\^)"), r"\\times "),
    (regex.compile(r"\\frac *(\d) *(\d)"), r"\\frac{\1}{\2}"),
    (regex.compile(r"\\sqrt *(\d)"), r"\\sqrt{\1}"),
    (regex.compile(r"\^(-?\d+)"), r"^{\1}"),
)
_PLAIN_FRACTION_PATTERN = regex.compile(rf"({_DECIMAL})(?: ?/ ?({_DECIMAL}))?")
_ARITHMETIC_PATTERN = regex.compile(rf"(?:{_EXPONENT}|[\d.+\-*/(){{}}\[\] ]|\\(?:frac|sqrt|pi|times|div)(?![a-z]))++")
_OPERATOR_PATTERN = regex.compile(r"[+*<>]|(?<!\p{L})-|-(?!\p{L})|\\(?:times|div|pm|[lg]eq?)\b")
# A function, a factorial, a repeating decimal or a variable. Any other letter after a number is its unit.
_FORMULA_PATTERN = regex.compile(r"\\(?:log|ln|exp|(?:arc)?(?:sin|cos|tan)|overline|infty)(?![a-z])|\d(?:!|[ixyz]\b)")
_EQUALS_PATTERN = regex.compile(r"[=≈]|\\approx")
_MARKUP = r"[ *_`\"\p{Sc}\\(]*"
_LINE_BREAKS = r"[ *]*\n[\s*_`\p{Sc}\\(\[]*"
_LONE_NUMBER = r"(?=-?\d[\d./]*[ *_`$%\\)\]]*$)"
# Each of these matches the position at which a declared answer starts.
_DECLARATION_PATTERN = regex.compile(
    rf"""^\#{{4}}{_MARKUP}(?=\S+[ ]*$)
    |(?i:final[ ]answer)[*:]*(?:[ ]is:?)?{_LINE_BREAKS}(?!\d+[.)][ ])
    |(?i:answer)[*:]*(?:[ ]is:?)?{_LINE_BREAKS}{_LONE_NUMBER}  # More than a number may be the start of the working.
    |(?i:answer[*"]*(?:[ ]is:?|:)(?:[ ](?:approximately|about|therefore|thus))?|答案[是为:]+){_MARKUP}""",
    regex.MULTILINE | regex.VERBOSE,
)
_LEADING_NUMBER_PATTERN = regex.compile(rf"\s*{_MARKUP}{_LONE_NUMBER}(?=.*\n\s*[*#( ]*\p{{L}})", regex.MULTILINE)
_BOLD_PATTERN = regex.compile(r"(?<=\S +)\*\*[\p{Sc}\\]*(?=-?\d[^*:]*\*\*)")
_CALCULATION_PATTERN = regex.compile(
    r"[ *]*(?:[-+/x] *\d|\\times|\\div)|(?:(?!\b(?:because|since)\b).)*?(?:=|≈|\\approx)"
)


@dataclass(frozen=True)
class Quantity:
    """A number, and the factor of a following word or symbol in `SCALES`."""

    value: float
    scale: float = 1.0

    def is_equal(self, other: Quantity) -> bool:
        """Return whether the numbers are equal. One side may omit its scale, so 50% equals both 0.5 and 50."""
        if 1 in (self.scale, other.scale) and math.isclose(self.value, other.value, rel_tol=1e-12):
            return True
        return math.isclose(self.value * self.scale, other.value * other.scale, rel_tol=1e-12)


def extract_final_quantity(text: str) -> Quantity | None:
    """Return the boxed number in `text`, else the declared one, else the last. Return None if that has no value."""
    text = normalize_numerals(text)
    for pattern, replacement in _LATEX_SPELLINGS:
        text = pattern.sub(replacement, text)
    boxed_text = extract_boxed_text(text)
    text = unwrap_text_commands(boxed_text or text)
    if boxed_text:
        return _parse_box(text)
    matches = list(_QUANTITY_PATTERN.finditer(text))
    if not matches:
        return None
    return _parse_quantity(_find_declared_match(text, matches) or matches[-1])


def _parse_box(boxed_text: str) -> Quantity | None:
    """Return the value of a box that holds one number with any unit, or arithmetic. A list or a formula has none."""
    result_text = _EQUALS_PATTERN.split(boxed_text)[-1].strip()
    matches = list(_QUANTITY_PATTERN.finditer(result_text))
    if _FORMULA_PATTERN.search(result_text):
        return None
    if len(matches) == 1:
        remainder = result_text[: matches[0].start()] + result_text[matches[0].end() :]
        if not _OPERATOR_PATTERN.search(regex.sub(_EXPONENT, "", remainder)):
            return _parse_quantity(matches[0])
    value = _evaluate_latex(result_text)
    return None if value is None else Quantity(value)


def _find_declared_match(text: str, matches: list[regex.Match[str]]) -> regex.Match[str] | None:
    """Return the number after the last "answer is", else one alone on the first line, else the last line's bold one."""
    start_offsets = [declaration.end() for declaration in _DECLARATION_PATTERN.finditer(text)][-1:]
    leading_number = _LEADING_NUMBER_PATTERN.match(text)
    if leading_number and not start_offsets:
        start_offsets.append(leading_number.end())
    last_line_offset = text.rfind("\n", 0, matches[-1].start()) + 1
    bold_offsets = [bold.end() for bold in _BOLD_PATTERN.finditer(text, last_line_offset)]
    if len(bold_offsets) == 1:
        start_offsets.append(bold_offsets[0])
    match_by_offset = {match.start(): match for match in matches}
    for offset in start_offsets:
        match = match_by_offset.get(offset)
        if match and not _CALCULATION_PATTERN.match(text, match.end()):
            return match
    return None


def _parse_quantity(match: regex.Match[str]) -> Quantity | None:
    fraction = _PLAIN_FRACTION_PATTERN.fullmatch(match["expression"])
    if fraction:
        denominator = float(fraction[2] or 1)
        value = float(fraction[1]) / denominator if denominator else None
    else:
        value = _evaluate_latex(match["expression"])
    if value is None or not math.isfinite(value):
        return None
    value += float(match["whole"] or 0)
    scale = SCALES[match["scale"].casefold()] if match["scale"] else ABBREVIATED_SCALES.get(match["abbreviation"], 1.0)
    return Quantity(-value if match["sign"] else value, scale)


@lru_cache(maxsize=4096)
def _evaluate_latex(expression: str) -> float | None:
    """Return the value of `expression`, or None unless it is arithmetic on constants, within the size limits."""
    is_small = (
        len(expression) <= MAX_EXPRESSION_CHARS
        and sum(map(expression.count, "({[")) <= MAX_EXPRESSION_BRACKETS
        and expression.count("^") <= MAX_EXPRESSION_POWERS
    )
    # Two numbers with only a space between them are a list, which the parser would multiply or add.
    if not is_small or not _ARITHMETIC_PATTERN.fullmatch(expression) or regex.search(r"\d +\d|\*\*", expression):
        return None
    from latex2sympy2_extended import latex2sympy

    try:
        value = float(latex2sympy(expression, normalization_config=None))
    except Exception:  # the parser raises the base class for a syntax error
        return None
    return value if math.isfinite(value) else None
