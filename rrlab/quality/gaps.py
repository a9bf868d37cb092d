"""Explain why some of the traces are no evidence about quality."""

from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from rrlab.quality.output_checks import find_empty_pairs
from rrlab.traces.matrix import Matrix
from rrlab.traces.schema import CUT_OFF


class GapCause(StrEnum):
    """A reason why requests could not have shown harm."""

    EMPTY_OUTPUTS = "empty_outputs"  # the outputs of the baseline and of another mode are both empty
    EMPTY_AT_MAX_TOKENS = "empty_at_max_tokens"  # the same, and the baseline was cut off, as a reasoning model can be
    SCORES_AT_FLOOR = "scores_at_floor"  # the baseline scores about 0
    SCORES_AT_CHANCE = "scores_at_chance"  # the baseline scores no better than `chance_score`
    FAILED_BASELINE = "failed_baseline"
    REPEATED_PROMPTS = "repeated_prompts"


@dataclass(frozen=True)
class EvidenceGap:
    """The requests that show nothing for one cause.

    Attributes:
        cause: The cause.
        request_count: The number of distinct request ids; for repeated prompts, the number of merged groups.
        tasks: The task labels of those requests.
        baseline_score: For scores at the floor or at chance, the baseline's mean score.
        chance_score: The mean score of guessing on the same requests.
    """

    cause: GapCause
    request_count: int
    tasks: tuple[str, ...] = ()
    baseline_score: float | None = None
    chance_score: float | None = None


def find_evidence_gaps(matrix: Matrix) -> list[EvidenceGap]:
    """List the causes that apply to some request of `matrix`, in the order of `GapCause`."""
    is_empty = np.delete(find_empty_pairs(matrix), matrix.baseline, axis=1).any(axis=1)
    is_cut_off = np.zeros(len(matrix), bool)
    if CUT_OFF in matrix.defect_rates:
        is_cut_off = matrix.defect_rates[CUT_OFF][:, matrix.baseline] > 0
    request_masks = {
        GapCause.EMPTY_OUTPUTS: is_empty & ~is_cut_off,
        GapCause.EMPTY_AT_MAX_TOKENS: is_empty & is_cut_off,
        GapCause.SCORES_AT_FLOOR: matrix.is_at_chance & (matrix.chance_score == 0),
        GapCause.SCORES_AT_CHANCE: matrix.is_at_chance & (matrix.chance_score > 0),
        GapCause.FAILED_BASELINE: matrix.baseline_failed,
    }
    gaps = [
        _describe_gap(matrix, cause, request_mask)
        for cause, request_mask in request_masks.items()
        if request_mask.any()
    ]
    if matrix.repeated_prompt_count:
        gaps.append(EvidenceGap(GapCause.REPEATED_PROMPTS, matrix.repeated_prompt_count))
    return gaps


def _describe_gap(matrix: Matrix, cause: GapCause, request_mask: np.ndarray) -> EvidenceGap:
    tasks = tuple(matrix.task_names[task_index] for task_index in np.unique(matrix.tasks[request_mask]) if task_index)
    gap = EvidenceGap(cause, int(matrix.keys["request_id"][request_mask].nunique()), tasks)
    if cause not in (GapCause.SCORES_AT_FLOOR, GapCause.SCORES_AT_CHANCE):
        return gap
    return replace(
        gap,
        baseline_score=float(matrix.score[request_mask, matrix.baseline].mean()),
        chance_score=float(matrix.chance_score[request_mask].mean()),
    )
