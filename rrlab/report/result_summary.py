"""Format the summary of a Python result as text and as an HTML fragment."""

from collections.abc import Sequence
from dataclasses import dataclass

from rrlab.report.formatting import TextTable, drop_blank_columns, wrap_sentence
from rrlab.report.table_layout import format_table

TEXT_WIDTH = 100


@dataclass(frozen=True)
class ResultSummary:
    """What a result displays, in this order. The row whose first cell is `highlighted_row` is marked."""

    headline: str
    tables: Sequence[TextTable]
    sentences: Sequence[str] = ()
    notes: Sequence[str] = ()
    highlighted_row: str | None = None


def format_summary_text(summary: ResultSummary) -> str:
    """Return `summary` as plain text, with wrapped sentences and aligned tables."""
    blocks = [_wrap_sentences([summary.headline])]
    blocks += ["\n".join(format_table(table, TEXT_WIDTH, summary.highlighted_row)) for table in _list_tables(summary)]
    blocks.append(_wrap_sentences(summary.sentences))
    blocks.append(_wrap_sentences([f"Note: {note}" for note in summary.notes]))
    return "\n\n".join(block for block in blocks if block)


def render_summary_html(summary: ResultSummary) -> str:
    """Return `summary` as an HTML fragment, which takes its style from the notebook."""
    from rrlab.report.html import render_template

    return render_template("result_summary.html", summary=summary, tables=_list_tables(summary))


def _list_tables(summary: ResultSummary) -> list[TextTable]:
    return [drop_blank_columns(table) for table in summary.tables if table.rows]


def _wrap_sentences(sentences: Sequence[str]) -> str:
    return "\n".join(wrap_sentence(sentence, TEXT_WIDTH) for sentence in sentences)
