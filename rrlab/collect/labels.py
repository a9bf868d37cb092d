"""Convert the labels in a journal, which `rrlab diff` records, to scores."""

from collections.abc import Iterable, Mapping

from rrlab.collect.journal_entries import LabelEntry
from rrlab.collect.stored_outputs import OutputPair

# Equal outputs have no label. Any common score gives them a drop of 0.
EQUAL_OUTPUT_SCORE = 1.0


def select_current_labels(
    labels: Mapping[tuple[str, str], LabelEntry], pairs: Iterable[OutputPair]
) -> list[LabelEntry]:
    """Return the labels of `pairs`, except those for which either output has changed since it was labelled."""
    current_labels = []
    for pair in pairs:
        label = labels.get((pair.request_id, pair.mode))
        if label and (label.baseline_digest, label.output_digest) == (pair.baseline.digest, pair.candidate.digest):
            current_labels.append(label)
    return current_labels


def compute_label_scores(
    labels: Mapping[tuple[str, str], LabelEntry], pairs: Iterable[OutputPair], baseline: str
) -> dict[tuple[str, str], float]:
    """Return the scores that the current labels give, by (request_id, mode), the baseline's included.

    The baseline's output is scored once beside each mode, and has one cell in the table. It gets the highest of those
    scores, so that each mode can keep the whole drop that was judged for its own pair.
    """
    current_labels = select_current_labels(labels, pairs)
    baseline_scores: dict[str, float] = {}
    for label in current_labels:
        if label.baseline_score is not None:
            baseline_scores[label.request_id] = max(label.baseline_score, baseline_scores.get(label.request_id, 0.0))

    scores = {}
    for label in current_labels:
        baseline_score = baseline_scores.get(label.request_id, EQUAL_OUTPUT_SCORE)
        scores[label.request_id, baseline] = baseline_score
        scores[label.request_id, label.mode] = min(baseline_score - compute_label_drop(label), 1.0)
    return scores


def compute_label_drop(label: LabelEntry) -> float:
    """Return the baseline's score minus the mode's, which is 0 for equal outputs."""
    if label.baseline_score is None or label.score is None:
        return 0.0
    return label.baseline_score - label.score
