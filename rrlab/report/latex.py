"""Format text and tables as LaTeX."""

from collections.abc import Sequence

type Row = Sequence[str]

MAX_PAGE_ROWS = 36
_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "µ": r"$\mu$",
        "±": r"$\pm$",
        # After a row's closing \\, LaTeX would read a bracket or a star as that command's argument.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }
)


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text` literally, on one line."""
    return " ".join(text.split()).translate(_ESCAPES)


def format_latex_table(
    headers: Sequence[str], row_groups: Sequence[Sequence[Row]], caption: str, label: str, text_column_count: int = 1
) -> str:
    """Return a `table*` environment labelled tab:`label`, continued in further ones if it is longer than a page.

    It needs the booktabs package. If the document also loads graphicx, a table wider than the text is scaled to fit.

    Args:
        headers: The column headers. A line break in one is kept.
        row_groups: The rows, in groups that are separated by a space and never split.
        caption: The caption, as plain text.
        label: The label, without "tab:".
        text_column_count: The number of leading columns that are aligned left.
    """
    alignments = "l" * text_column_count + "r" * (len(headers) - text_column_count)
    header_cells = [_format_header(header, alignment) for header, alignment in zip(headers, alignments, strict=True)]
    lines = []
    for page_index, page_groups in enumerate(_paginate(row_groups)):
        if page_index:
            caption_line = rf"\caption{{Table~\ref{{tab:{label}}}, continued.}}"
        else:
            caption_line = rf"\caption{{{escape_latex(caption)}}}\label{{tab:{label}}}"
        lines += [
            # rrlab.storage.signatures recognises the file by this line.
            r"\begin{table*}% Written by rrlab.",
            r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
            caption_line + r"\smallskip",
            rf"\sbox0{{\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            " & ".join(header_cells) + r" \\",
            r"\midrule",
            "\n\\addlinespace\n".join("\n".join(map(_format_row, group)) for group in page_groups),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
            r"\makebox[\linewidth]{\usebox0}",
            r"\end{table*}",
        ]
    return "\n".join(lines) + "\n"


def _paginate(row_groups: Sequence[Sequence[Row]]) -> list[list[Sequence[Row]]]:
    pages: list[list[Sequence[Row]]] = [[]]
    for group in row_groups:
        if pages[-1] and sum(map(len, pages[-1])) + len(group) > MAX_PAGE_ROWS:
            pages.append([])
        pages[-1].append(group)
    return pages


def _format_header(header: str, alignment: str) -> str:
    lines = [escape_latex(line) for line in header.split("\n")]
    if len(lines) == 1:
        return lines[0]
    return rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{r'\\'.join(lines)}\end{{tabular}}"


def _format_row(cells: Sequence[str]) -> str:
    return " & ".join(escape_latex(cell) for cell in cells) + r" \\"
