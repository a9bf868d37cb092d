"""Draw an unbiased sample of output pairs for labelling, and record the labels in the journal.

Equal outputs count as no loss without a label. That is unbiased only if they are chosen in the same way as the pairs
that differ. So a sample is a prefix of one fixed pseudo-random order of the groups, the journal records it before it
is scored, and it becomes evidence whole or not at all. A larger sample extends a smaller one, which the anytime-valid
test allows; a choice of seeds would allow drawing samples until one passes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rrlab.collect.journal import Journal, WritableJournal
from rrlab.collect.journal_entries import LabelEntry, LabelSampleEntry
from rrlab.collect.labels import compute_label_drop, select_current_labels
from rrlab.diff.label_file import BlindPair, PairScores, read_label_file, write_label_file
from rrlab.diff.pairs import ModeDiff, PairView
from rrlab.errors import InputError, format_names
from rrlab.storage.hashing import hash_value
from rrlab.traces.schema import OutputDefect

SAMPLE_SEED = "rrlab diff"
MAX_QUOTED_IDS = 3


@dataclass(frozen=True)
class LabelExport:
    """A sample of `sampled_count` of `population_count` requests. `path` is written if any pair needs a label."""

    path: Path
    population_count: int
    sampled_count: int
    unlabeled_count: int


@dataclass(frozen=True)
class LabelImport:
    """A recorded sample. `stale_count` further pairs were dropped, because an output changed after it was drawn."""

    mode: str
    request_count: int
    worse_count: int
    better_count: int
    stale_count: int


def export_label_sample(journal: WritableJournal, diff: ModeDiff, path: Path, sample_size: int | None) -> LabelExport:
    """Sample whole groups of `diff`, and write the pairs that differ and have no label to `path`.

    If there is no such pair, the sample is recorded as evidence at once.

    Args:
        journal: The journal that `diff` was read from.
        diff: The outputs of the mode to label.
        path: The label file.
        sample_size: The minimum number of requests, equal ones included, or None for all.

    Raises:
        InputError: No request of `diff` can be labelled.
    """
    population = [pair for pair in diff.pairs if _can_label(pair)]
    if not population:
        raise InputError(
            f"{journal.path}: mode {diff.mode!r} has nothing to label; each of its requests has a right answer, an "
            "empty baseline output, or has left the workload"
        )
    pairs = _sample_groups(population, sample_size)
    pair_digests = {pair.request_id: pair.digest for pair in pairs}
    sample_id = hash_value([diff.mode, pair_digests])
    labels = _get_current_labels(journal, diff)
    unrecorded_pairs = [pair for pair in pairs if pair.request_id not in labels]
    blind_pairs = [_build_blind_pair(sample_id, pair) for pair in unrecorded_pairs if not pair.is_equal]
    if blind_pairs:
        if sample_id not in journal.label_samples:
            journal.append_entries(LabelSampleEntry(mode=diff.mode, sample_id=sample_id, pair_digests=pair_digests))
        write_label_file(blind_pairs, path)
    else:
        journal.append_entries(*(_build_label(sample_id, pair, None) for pair in unrecorded_pairs))
    return LabelExport(path, len(population), len(pairs), len(blind_pairs))


def import_labels(journal: WritableJournal, diffs: Mapping[str, ModeDiff], path: Path) -> LabelImport:
    """Record the sample that the file `path` scores. Its scores replace earlier labels of the same pairs.

    Raises:
        InputError: The file is invalid, is not of one sample in `journal`, or lacks one of its pairs.
    """
    scores_by_id = read_label_file(path)
    sample = _find_sample(journal, set(scores_by_id), path)
    if sample.mode not in diffs:
        raise InputError(f"{path}: scores mode {sample.mode!r}, of which {journal.path} no longer has outputs")
    diff = diffs[sample.mode]
    pairs = [pair for pair in diff.pairs if sample.pair_digests.get(pair.request_id) == pair.digest]
    earlier_labels = _get_current_labels(journal, diff)
    labels = []
    missing_ids = []
    for pair in pairs:
        pair_id = _compute_pair_id(sample.sample_id, pair.request_id)
        if pair_id in scores_by_id or pair.is_equal:
            labels.append(_build_label(sample.sample_id, pair, scores_by_id.get(pair_id)))
        elif pair.request_id in earlier_labels:
            labels.append(earlier_labels[pair.request_id])
        else:
            missing_ids.append(pair_id)
    if missing_ids:
        raise InputError(
            f"{path}: lacks {len(missing_ids):,} of the pairs that it was written with, such as "
            f"{format_names(missing_ids[:MAX_QUOTED_IDS])}. A partly scored sample is biased; score every row, or "
            "write a smaller --sample"
        )
    journal.append_entries(*(label for label in labels if label != earlier_labels.get(label.request_id)))
    drops = [compute_label_drop(label) for label in labels]
    return LabelImport(
        mode=sample.mode,
        request_count=len(labels),
        worse_count=sum(drop > 0 for drop in drops),
        better_count=sum(drop < 0 for drop in drops),
        stale_count=len(sample.pair_digests) - len(pairs),
    )


def _can_label(pair: PairView) -> bool:
    """Decide by the request and the baseline's output only, since the mode's output must not affect the sample."""
    if pair.request is None or pair.request.answer is not None:
        return False
    return pair.stored.baseline.defect != OutputDefect.EMPTY


def _sample_groups(pairs: list[PairView], sample_size: int | None) -> list[PairView]:
    pairs_by_group: dict[str, list[PairView]] = {}
    for pair in pairs:
        pairs_by_group.setdefault(pair.group, []).append(pair)
    sample: list[PairView] = []
    for group in sorted(pairs_by_group, key=lambda name: hash_value([SAMPLE_SEED, name])):
        if sample_size is not None and len(sample) >= sample_size:
            break
        sample += pairs_by_group[group]
    return sample


def _get_current_labels(journal: Journal, diff: ModeDiff) -> dict[str, LabelEntry]:
    labels = select_current_labels(journal.labels, (pair.stored for pair in diff.pairs))
    return {label.request_id: label for label in labels}


def _compute_pair_id(sample_id: str, request_id: str) -> str:
    # The letter keeps a spreadsheet from reading an ID such as 12e45 as a number.
    return "p" + hash_value([sample_id, request_id])


def _is_baseline_first(sample_id: str, request_id: str) -> bool:
    return int(hash_value(["side", sample_id, request_id]), 16) % 2 == 0


def _build_blind_pair(sample_id: str, pair: PairView) -> BlindPair:
    outputs = [pair.baseline.text, pair.mode.text]
    if not _is_baseline_first(sample_id, pair.request_id):
        outputs.reverse()
    return BlindPair(_compute_pair_id(sample_id, pair.request_id), pair.prompt or "", *outputs)


def _build_label(sample_id: str, pair: PairView, scores: PairScores | None) -> LabelEntry:
    """Return the label of `pair`. `scores` is None if its outputs are equal."""
    baseline_score = None
    score = None
    if scores is not None:
        is_baseline_first = _is_baseline_first(sample_id, pair.request_id)
        baseline_score = scores.score_a if is_baseline_first else scores.score_b
        score = scores.score_b if is_baseline_first else scores.score_a
    return LabelEntry(
        request_id=pair.request_id,
        mode=pair.stored.mode,
        baseline_digest=pair.stored.baseline.digest,
        output_digest=pair.stored.candidate.digest,
        baseline_score=baseline_score,
        score=score,
    )


def _find_sample(journal: Journal, pair_ids: set[str], path: Path) -> LabelSampleEntry:
    for sample in journal.label_samples.values():
        sample_pair_ids = {_compute_pair_id(sample.sample_id, request_id) for request_id in sample.pair_digests}
        if pair_ids.isdisjoint(sample_pair_ids):
            continue
        unknown_ids = sorted(pair_ids - sample_pair_ids)
        if unknown_ids:
            raise InputError(
                f"{path}: pair_id {format_names(unknown_ids[:MAX_QUOTED_IDS])} is not of the same sample as the other "
                "rows; restore the ID, and keep each sample in its own file"
            )
        return sample
    raise InputError(f"{path}: has no pair_id that {journal.path} records; give the traces that it was written from")
