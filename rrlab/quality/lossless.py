"""A check of the modes that the user declares lossless."""

from dataclasses import dataclass

import numpy as np

from rrlab.quality.budget import DEFAULT_MAX_DISAGREEMENT, QualityLimit
from rrlab.quality.failures import find_failing_requests
from rrlab.quality.loss_tables import LossTable, compute_loss_tables
from rrlab.quality.output_checks import DEFECT_TOLERANCE, OutputCheck
from rrlab.stats.score_test import is_clearly_above
from rrlab.traces.matrix import Matrix

LOSSLESS_VIOLATION_ALPHA = 0.01  # for all tests together
# A lossless mode rounds differently, so its outputs drift further from the baseline's than the baseline's repeat does.
MAX_DRIFT_RATIO = 2


@dataclass(frozen=True)
class LosslessViolation:
    """The evidence against one mode's claim to be lossless.

    Attributes:
        mode: The mode's name.
        limit: The measure that contradicts the claim.
        observed: The mean score drop (0 to 1), disagreement or similarity, or the mean loss of `check`.
        baseline_repeat: The disagreement or similarity of the baseline's own repeat, if it was measured.
        check: The check for degenerate output, if that is the measure.
        task: The task that contradicts the claim, or None if all requests together do.
    """

    mode: str
    limit: QualityLimit
    observed: float
    baseline_repeat: float | None
    check: OutputCheck | None
    task: str | None


def find_lossless_violations(matrix: Matrix, lossless_modes: list[str]) -> list[str]:
    """Return the `lossless_modes` whose claim `check_lossless_claims` rejects."""
    return [violation.mode for violation in check_lossless_claims(matrix, lossless_modes)]


def check_lossless_claims(matrix: Matrix, lossless_modes: list[str]) -> list[LosslessViolation]:
    """Return one violation for each mode whose outputs are clearly worse than the baseline's.

    The scores, the fidelity and the checks for degenerate output are tested overall and on each task. Similarity is
    used only where the mode has no token counts. Failures count only if routing cannot avoid them.
    """
    if not lossless_modes:
        return []
    tables = compute_loss_tables(matrix)
    lacks_token_counts = np.isnan(tables.disagreement.losses)
    lacks_token_counts[:, matrix.baseline] = True
    tested_tables = [
        tables.drop,
        *tables.checks,
        *_list_failure_checks(matrix),
        tables.disagreement,
        tables.dissimilarity.restrict(lacks_token_counts),
    ]
    alpha = LOSSLESS_VIOLATION_ALPHA / len(lossless_modes)
    violations = []
    for mode in lossless_modes:
        for table in tested_tables:
            # Bonferroni correction: the scores have half of the mode's alpha, and the outputs share the other half.
            table_alpha = alpha / 2 if table is tables.drop else alpha / (2 * (len(tested_tables) - 1))
            violation = _find_violation(matrix, table, mode, table_alpha)
            if violation is not None:
                violations.append(violation)
                break
    return violations


def _list_failure_checks(matrix: Matrix) -> list[LossTable]:
    """Return the check of the failures that form no kind of request, or nothing if no request failed."""
    if not (matrix.failure_rate > 0).any():
        return []
    excess_rates = matrix.failure_rate - matrix.failure_rate[:, [matrix.baseline]]
    check = LossTable.from_request_losses(
        QualityLimit.DEGENERATE_OUTPUT, excess_rates, OutputCheck.FAILED, DEFECT_TOLERANCE
    )
    return [check.restrict(~find_failing_requests(matrix))]


def _find_violation(matrix: Matrix, table: LossTable, mode: str, alpha: float) -> LosslessViolation | None:
    mode_index = matrix.modes.index(mode)
    task_indices = np.unique(matrix.tasks[~np.isnan(table.losses[:, mode_index])])
    scopes: list[tuple[str | None, np.ndarray, float]] = [(None, np.ones(len(matrix), bool), alpha / 2)]
    for task_index in task_indices:
        scopes.append(
            (matrix.task_names[task_index] or None, matrix.tasks == task_index, alpha / 2 / len(task_indices))
        )
    for task, request_mask, scope_alpha in scopes:
        sample = table.create_sample(mode_index, request_mask, matrix.groups)
        if sample is None:
            continue
        repeat_loss = _compute_repeat_loss(matrix, table, request_mask)
        if not is_clearly_above(sample, _compute_allowed_loss(table, repeat_loss or 0.0), scope_alpha):
            continue
        if table.limit == QualityLimit.SIMILARITY:
            repeat_similarity = None if repeat_loss is None else 1 - repeat_loss
            return LosslessViolation(mode, table.limit, 1 - sample.mean, repeat_similarity, None, task)
        return LosslessViolation(mode, table.limit, sample.mean, repeat_loss, table.check, task)
    return None


def _compute_repeat_loss(matrix: Matrix, table: LossTable, request_mask: np.ndarray) -> float | None:
    """Return the fidelity loss of the baseline's repeats: on `request_mask` if it has any, and else on all requests."""
    if table.allows_gain:
        return None
    for mask in (request_mask, np.ones(len(matrix), bool)):
        sample = table.create_sample(matrix.baseline, mask, matrix.groups)
        if sample is not None:
            return sample.mean
    return None


def _compute_allowed_loss(table: LossTable, repeat_loss: float) -> float:
    if table.limit == QualityLimit.DISAGREEMENT:
        return DEFAULT_MAX_DISAGREEMENT + MAX_DRIFT_RATIO * repeat_loss
    if table.limit == QualityLimit.SIMILARITY:
        return 1 - (1 - repeat_loss) / MAX_DRIFT_RATIO
    return table.tolerance
