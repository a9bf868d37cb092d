"""Format numbers, names and tables as text. An unmeasured value (None) becomes an empty string."""

import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple


class TextTable(NamedTuple):
    """A table of formatted cells. The first cell of a row is its name."""

    headers: list[str]
    rows: list[list[str]]


def format_ratio(value: float | None, interval: Sequence[float] | None = None) -> str:
    """Format a ratio as "1.25x", or as "1.25x (1.10 to 1.40)" with an `interval`."""
    if value is None:
        return ""
    if interval:
        return f"{value:.2f}x ({interval[0]:.2f} to {interval[1]:.2f})"
    return f"{value:.2f}x"


def format_labeled_ratio(value: float | None, interval: Sequence[float] | None) -> str:
    """Format a ratio for a sentence, as "1.25x (95% interval 1.10 to 1.40)"."""
    if value is None:
        return "unmeasured"
    if interval:
        return f"{value:.2f}x (95% interval {interval[0]:.2f} to {interval[1]:.2f})"
    return format_ratio(value)


def format_number(value: float | None) -> str:
    """Format `value` with three significant digits and at most four decimals, or from 100 as a whole number."""
    if value is None:
        return ""
    if abs(value) >= 99.95 or value == 0:
        return f"{value:,.0f}"
    decimal_count = min(2 - math.floor(math.log10(abs(value))), 4)
    return f"{value:.{decimal_count}f}"


def format_points(value: float | None) -> str:
    """Format a difference in percentage points with its sign and one decimal."""
    if value is None:
        return ""
    return f"{value:+z.1f}"


def format_percent(share: float | None) -> str:
    """Format `share` as a whole percentage. Only exactly 0 and 1 are shown as 0% and 100%."""
    if share is None:
        return ""
    if 0 < share < 0.005:
        return "<1%"
    if 0.995 < share < 1:
        return ">99%"
    return f"{share:.0%}"


def format_share(share: float | None) -> str:
    """Format a small `share`, such as token disagreement, as a percentage with at most two decimals."""
    if share is None:
        return ""
    return f"{round(100 * share, 2):z.3g}%"


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun` in the singular or the regular plural."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def join_names(names: Sequence[str], max_count: int = 6) -> str:
    """Join `names` as "a, b and c", replacing those beyond `max_count` by their number."""
    items = list(names[:max_count])
    if len(names) > max_count:
        items.append(f"{len(names) - max_count} more")
    if len(items) <= 1:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def join_sentences(*sentences: str) -> str:
    """Join the non-empty `sentences` with spaces."""
    return " ".join(sentence for sentence in sentences if sentence)


def wrap_sentence(sentence: str, width: int, bullet: str = "") -> str:
    """Wrap `sentence` after `bullet`, keeping its indentation and line breaks. No word, path or option is split."""
    lines = []
    for line in sentence.splitlines():
        indent = " " * (len(bullet) + len(line) - len(line.lstrip()))
        wrapper = textwrap.TextWrapper(width, bullet, indent, break_long_words=False, break_on_hyphens=False)
        lines.append(wrapper.fill(line))
        bullet = " " * len(bullet)
    return "\n".join(lines)


def format_additional_requests(scored_count: int | None, unscored_count: int | None) -> str:
    """Say how many more requests would decide a quality test. Return "" if either count is None or both are 0."""
    if scored_count is None or unscored_count is None:
        return ""
    amounts = []
    if scored_count:
        amounts.append(f"{scored_count:,} more scored requests")
    if unscored_count:
        amounts.append(f"{unscored_count:,} more unscored requests")
    if not amounts:
        return ""
    return f"About {join_names(amounts)} would decide the test, if they show the same loss."


def drop_blank_columns(table: TextTable) -> TextTable:
    """Return `table` without the columns in which every cell is empty."""
    indices = [index for index in range(len(table.headers)) if any(row[index] for row in table.rows)]
    return TextTable(
        [table.headers[index] for index in indices], [[row[index] for index in indices] for row in table.rows]
    )
