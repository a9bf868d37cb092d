"""Format the differences between a mode's outputs and the baseline's, for the terminal and for report.html."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from markupsafe import Markup
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rrlab.diff.labeling import LabelExport, LabelImport
from rrlab.diff.pairs import ModeDiff, PairView
from rrlab.diff.text import ELLIPSIS, escape_control_characters, truncate_middle
from rrlab.report.formatting import format_count
from rrlab.report.html import render_template

DIVERGENCE_MARKER = ">>>"
END_OF_OUTPUT = "[end]"
MAX_PROMPT_CHARS = 240
MAX_PREFIX_CHARS = 60
MAX_SUFFIX_CHARS = 200
MAX_WIDTH = 160


@dataclass(frozen=True)
class _PairExcerpt:
    """The escaped text of one pair. Each output is `prefix`, which they share, followed by its own suffix."""

    title: str
    prompt: str | None
    prefix: str
    baseline_suffix: str
    mode_suffix: str


def format_diffs(diffs: Sequence[ModeDiff], *, max_pairs: int, width: int, is_full: bool = False) -> list[str]:
    """Return the lines that show the worst `max_pairs` of each of `diffs` side by side, none wider than `width`."""
    console = Console(width=min(width, MAX_WIDTH), color_system=None, force_terminal=False, force_jupyter=False)
    with console.capture() as capture:
        for diff in diffs:
            console.print(Text(_describe_diff(diff)))
            console.print()
            for pair in diff.differing_pairs[:max_pairs]:
                excerpt = _build_excerpt(pair, is_full)
                console.print(Text(excerpt.title))
                if excerpt.prompt is not None:
                    console.print(Text(f"Prompt: {excerpt.prompt}"))
                console.print(_build_pair_table(diff, excerpt))
                console.print()
        console.print(Text(" ".join(_list_notes(diffs, max_pairs))))
    return [line.rstrip() for line in capture.get().rstrip().splitlines()]


def render_diff_sample(diffs: Sequence[ModeDiff], max_pairs: int) -> Markup:
    """Render the worst `max_pairs` of each of `diffs` as an HTML fragment."""
    sections = [
        (diff, _describe_diff(diff), [_build_excerpt(pair) for pair in diff.differing_pairs[:max_pairs]])
        for diff in diffs
    ]
    return Markup(render_template("diff_sample.html", sections=sections))


def format_label_export(export: LabelExport) -> list[str]:
    """Return the lines that describe a sample that was drawn for labelling."""
    lines = [
        f"Sampled {format_count(export.sampled_count, 'request')} of {export.population_count:,} without a right "
        f"answer; {export.unlabeled_count:,} differ and need a label."
    ]
    if export.unlabeled_count:
        lines.append(f"Pairs: {export.path}")
        lines.append("Fill in score_a and score_b in every row, from 0 (wrong) to 1 (right).")
        lines.append(f"Then run this command with --labels {export.path} in place of --out.")
    else:
        lines.append("No file is needed: the sample is recorded as accuracy evidence.")
    return lines


def format_label_import(result: LabelImport) -> list[str]:
    """Return the lines that describe the labels that were read."""
    lines = [
        f"{_escape_line(result.mode)}: recorded {format_count(result.request_count, 'request')} as accuracy evidence. "
        f"It is worse on {result.worse_count:,} and better on {result.better_count:,}."
    ]
    if result.stale_count:
        lines.append(f"Dropped {format_count(result.stale_count, 'pair')} whose output has changed since the sample.")
    return lines


def _list_notes(diffs: Sequence[ModeDiff], max_pairs: int) -> Iterator[str]:
    differing_pairs = [pair for diff in diffs for pair in diff.differing_pairs]
    if not differing_pairs or not max_pairs:
        return
    yield f"{DIVERGENCE_MARKER} marks the first difference."
    if any(len(diff.differing_pairs) > max_pairs for diff in diffs):
        yield "--limit shows more pairs."
    if all(pair.prompt is None for pair in differing_pairs):
        yield "The journal holds no prompts; give the experiment file to see them."


def _describe_diff(diff: ModeDiff) -> str:
    differing_pairs = diff.differing_pairs
    description = (
        f"{diff.mode} differs from {diff.baseline} in {len(differing_pairs):,} of "
        f"{format_count(len(diff.pairs), 'output')}"
    )
    if differing_pairs:
        lost_count = sum(pair.score_drop > 0 for pair in differing_pairs)
        defect_count = sum(pair.has_new_defect for pair in differing_pairs)
        description += f": {lost_count:,} with a lower score, {defect_count:,} with a defect"
    return _escape_line(f"{description}.")


def _describe_pair(pair: PairView) -> str:
    facts = []
    if pair.baseline.score is not None and pair.mode.score is not None:
        facts.append(f"score {pair.baseline.score:g} -> {pair.mode.score:g}")
    if pair.mode.defect:
        facts.append(pair.mode.defect)
    if pair.baseline.defect:
        facts.append(f"baseline {pair.baseline.defect}")
    facts.append(f"differs at character {pair.common_prefix_chars + 1:,}")
    return f"{pair.request_id}: {', '.join(facts)}"


def _build_excerpt(pair: PairView, is_full: bool = False) -> _PairExcerpt:
    prefix_chars = pair.common_prefix_chars
    prefix = pair.baseline.text[:prefix_chars]
    if not is_full and prefix_chars > MAX_PREFIX_CHARS:
        prefix = ELLIPSIS + prefix[-MAX_PREFIX_CHARS:]
    prompt = None
    if pair.prompt is not None:
        prompt = _escape_line(truncate_middle(pair.prompt, None if is_full else MAX_PROMPT_CHARS))
    max_suffix_chars = None if is_full else MAX_SUFFIX_CHARS
    return _PairExcerpt(
        title=_escape_line(_describe_pair(pair)),
        prompt=prompt,
        prefix=_escape_line(prefix),
        baseline_suffix=_format_suffix(pair.baseline.text[prefix_chars:], max_suffix_chars),
        mode_suffix=_format_suffix(pair.mode.text[prefix_chars:], max_suffix_chars),
    )


def _format_suffix(suffix: str, max_chars: int | None) -> str:
    return _escape_line(truncate_middle(suffix, max_chars)) or END_OF_OUTPUT


def _escape_line(text: str) -> str:
    """Escape line feeds and tabs too, so that a difference in them is visible."""
    return escape_control_characters(text).replace("\n", r"\n").replace("\t", r"\t")


def _build_pair_table(diff: ModeDiff, excerpt: _PairExcerpt) -> Table:
    table = Table(box=box.ASCII, show_edge=False, pad_edge=False, expand=True)
    for name in (diff.baseline, diff.mode):
        table.add_column(Text(_escape_line(name)), ratio=1, overflow="fold")
    suffixes = (excerpt.baseline_suffix, excerpt.mode_suffix)
    table.add_row(*(Text(excerpt.prefix + DIVERGENCE_MARKER + suffix) for suffix in suffixes))
    return table
