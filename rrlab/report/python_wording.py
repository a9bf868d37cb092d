"""Reword a summary for a Python caller, who gives keywords and may have written no file."""

import re
from collections.abc import Collection
from dataclasses import replace

from rrlab.report.result_summary import ResultSummary

_FLAG_PATTERN = re.compile(r"(?<![\w-])--([a-z][a-z0-9-]*[a-z0-9])")
_EXPORT_FILE_PATTERN = re.compile(r"(?<![\w./\\-])rules\.json\b")
# A flag that is repeated on the command line is one keyword, in the plural.
_KEYWORD_BY_FLAG = {"feature": "features", "router": "routers", "column": "columns", "rename-mode": "rename_modes"}


def reword_summary(summary: ResultSummary, keywords: Collection[str], exports_table: bool) -> ResultSummary:
    """Return `summary` with each flag that has a keyword in `keywords` replaced by that keyword.

    With `exports_table`, "rules.json" becomes "`.router`", which holds the same table.
    """

    def replace_flag(match: re.Match[str]) -> str:
        keyword = _KEYWORD_BY_FLAG.get(match[1], match[1].replace("-", "_"))
        return f"`{keyword}=`" if keyword in keywords else match[0]

    def reword_text(text: str) -> str:
        text = _FLAG_PATTERN.sub(replace_flag, text)
        return _EXPORT_FILE_PATTERN.sub("`.router`", text) if exports_table else text

    return replace(
        summary,
        headline=reword_text(summary.headline),
        sentences=[reword_text(sentence) for sentence in summary.sentences],
        notes=[reword_text(note) for note in summary.notes],
    )
