"""Convert the spellings of a request's outcome that other tools use to the values of the `status` column."""

import re

import pandas as pd

from rrlab.errors import format_names
from rrlab.traces.schema import ALLOWED_VALUES
from rrlab.traces.source import TableSource

# Absent on purpose: 0 and 1, which may be a flag or an exit code, and "pass", which may grade the answer.
_SYNONYMS_BY_STATUS = {
    "ok": ("success", "successful", "succeeded", "complete", "completed", "done", "finished", "true"),
    "error": ("err", "errored", "exception", "fail", "failed", "failure", "false"),
    "timeout": ("time out", "timed out", "timedout", "deadline exceeded"),
    "cancelled": ("canceled", "abort", "aborted"),
    "rejected": ("rate limited", "throttled", "overloaded"),
}
_STATUS_BY_SPELLING = {
    spelling: status for status, synonyms in _SYNONYMS_BY_STATUS.items() for spelling in (status, *synonyms)
}
STATUS_BY_HTTP_ERROR = {408: "timeout", 429: "rejected", 499: "cancelled", 503: "rejected", 504: "timeout"}
# pandas writes 200.0 in a column that has blanks.
_HTTP_STATUS_PATTERN = re.compile(r"(http ?)?(?P<code>[245]\d\d)(\.0)?( [a-z ]+)?")


def convert_status(labels: pd.Series, source: TableSource) -> pd.Series:
    """Return the schema's value for each of `labels`, which are text. Blank cells stay blank.

    Raises:
        InputError: If a label is neither a known spelling nor an HTTP status code.
    """
    codes, distinct_labels = pd.factorize(labels)
    distinct_statuses = pd.array([_parse_status(label) for label in distinct_labels], dtype="str")
    statuses = pd.Series(distinct_statuses.take(codes, allow_fill=True), labels.index, name=labels.name)
    source.raise_if_invalid(
        labels.notna() & statuses.isna(),
        labels,
        f"not one of {format_names(ALLOWED_VALUES['status'])}, a synonym such as 'success', or an HTTP status code",
    )
    return statuses


def _parse_status(label: str) -> str | None:
    spelling = re.sub(r"[\s_-]+", " ", label.lower())
    http_match = _HTTP_STATUS_PATTERN.fullmatch(spelling)
    if http_match is None:
        return _STATUS_BY_SPELLING.get(spelling)
    code = int(http_match["code"])
    return "ok" if code < 300 else STATUS_BY_HTTP_ERROR.get(code, "error")
