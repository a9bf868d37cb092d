"""The checks for degenerate output. Free-running disagreement needs them: it is blind after the first difference."""

from enum import StrEnum

import numpy as np

from rrlab.traces.constant_arrays import is_broadcast
from rrlab.traces.matrix import Matrix
from rrlab.traces.schema import CUT_OFF, OutputDefect

DEFECT_TOLERANCE = 0.01  # the share of requests by which a mode may have a defect more often than the baseline
LARGE_LENGTH_RATIO = 1.5  # beyond it, one output of a pair counts as much longer than the other
EXTREME_LENGTH_RATIO = 2.5
MIN_AGREEING_SHARE = 0.9  # of the shorter output; below 1 because `compared_tokens` may be estimated from characters
LENGTH_OUTLIER_TOLERANCE = 0.02  # the share by which much shorter outputs may outnumber much longer ones, or vice versa
MEAN_LENGTH_TOLERANCE = 0.05  # on the mean relative difference in length
EARLY_TOKEN_COUNT = 3
MAX_EARLY_RATE_RATIO = 4  # first tokens have more entropy than later ones, so a sound mode also differs more there


class OutputCheck(StrEnum):
    """A way in which a mode's outputs must not be clearly worse than the baseline's. The values are stored."""

    FAILED = "failed"
    EMPTY = "empty"
    CUT_OFF = "cut_off"
    LOOPING = "looping"
    INVALID_JSON = "invalid_json"
    INVALID_TOOL_CALL = "invalid_tool_call"
    TOO_SHORT = "too_short"
    TOO_LONG = "too_long"
    EARLY_DIVERGENCE = "early_divergence"
    OWN_OUTPUTS = "own_outputs"  # a limit that holds for the mode's distribution, but not for the mode itself
    TIMED_REQUESTS = "timed_requests"  # a limit that holds only with the untimed requests


def list_check_losses(matrix: Matrix) -> list[tuple[OutputCheck, float, np.ndarray]]:
    """List each check on successful outputs that `matrix` has data for, with its tolerance and its losses.

    The losses are requests x modes, from -1 to 1. They have a mean of at most zero if the mode's outputs are
    distributed as the baseline's, however much the outputs of one request vary.
    """
    checks = [
        (OutputCheck(defect), DEFECT_TOLERANCE, rates - rates[:, [matrix.baseline]])
        for defect, rates in matrix.defect_rates.items()
    ]
    for tolerance, losses in _list_shortening_losses(matrix):
        checks.append((OutputCheck.TOO_SHORT, tolerance, losses))
        checks.append((OutputCheck.TOO_LONG, tolerance, -losses))
    if (matrix.disagreeing_tokens > 0).any():
        checks.append((OutputCheck.EARLY_DIVERGENCE, DEFECT_TOLERANCE, _compute_early_divergence(matrix)))
    return checks


def _compute_early_divergence(matrix: Matrix) -> np.ndarray:
    """Return whether each output differs within its first tokens, less the share that the mode's disagreement explains.

    An output that is wrong from the start adds one compared token and an equal output adds all of its tokens, so a low
    disagreement can hide many wrong outputs.
    """
    disagreement = np.nansum(matrix.disagreeing_tokens, axis=0) / np.nansum(matrix.compared_tokens, axis=0).clip(1)
    explained_share = np.minimum(MAX_EARLY_RATE_RATIO * EARLY_TOKEN_COUNT * disagreement, 1)
    differs_early = np.minimum(matrix.disagreeing_tokens, 1) * (matrix.compared_tokens <= EARLY_TOKEN_COUNT)
    return differs_early - explained_share


def _list_shortening_losses(matrix: Matrix) -> list[tuple[float, np.ndarray]]:
    """List the tolerance and the losses of each measure of how much shorter the outputs are than the baseline's.

    Sound outputs vary in length once they diverge, which hides a few that stop early. Extreme differences, outputs that
    agree until one of them ends, and large differences from an output that reached `max_tokens` are rare in a sound
    mode, and are therefore counted separately.
    """
    if is_broadcast(matrix.output_tokens):
        return []
    output_tokens = matrix.output_tokens.astype(np.float32)
    baseline_tokens = output_tokens[:, [matrix.baseline]]
    shortening = (baseline_tokens - output_tokens) / np.maximum(baseline_tokens, output_tokens).clip(1)
    if not (np.abs(shortening) > 0).any():
        return []

    def compute_outlier_signs(length_ratio: float) -> np.ndarray:
        return np.sign(shortening) * (np.abs(shortening) > 1 - 1 / length_ratio)

    outlier_signs = compute_outlier_signs(LARGE_LENGTH_RATIO)
    measures = [
        (MEAN_LENGTH_TOLERANCE, shortening),
        (LENGTH_OUTLIER_TOLERANCE, outlier_signs),
        (DEFECT_TOLERANCE, compute_outlier_signs(EXTREME_LENGTH_RATIO)),
    ]
    agrees_until_end = matrix.compared_tokens >= MIN_AGREEING_SHARE * np.minimum(baseline_tokens, output_tokens)
    if agrees_until_end.any():
        measures.append((DEFECT_TOLERANCE, outlier_signs * agrees_until_end))
    if CUT_OFF in matrix.defect_rates:
        cut_off_rates = matrix.defect_rates[CUT_OFF]
        is_either_cut_off = (cut_off_rates > 0) | (cut_off_rates[:, [matrix.baseline]] > 0)
        measures.append((DEFECT_TOLERANCE, outlier_signs * is_either_cut_off))
    return measures


def find_empty_pairs(matrix: Matrix) -> np.ndarray:
    """Return requests x modes: whether the output and the baseline's are both empty, and so show nothing."""
    baseline_score = matrix.score[:, [matrix.baseline]]
    # A request that is scored by likelihood generates no tokens.
    is_empty = (matrix.output_tokens == 0) & np.isnan(baseline_score)
    if OutputDefect.EMPTY in matrix.defect_rates:
        is_empty |= matrix.defect_rates[OutputDefect.EMPTY] == 1
    is_empty_pair = (is_empty & is_empty[:, [matrix.baseline]]) | (matrix.compared_tokens == 0)
    return is_empty_pair & ~(baseline_score > 0)
