"""Find the scores that could not show harm, because the baseline does no better than guessing."""

import numpy as np

MIN_TASK_GROUPS = 30  # a smaller task is judged together with the other small tasks
MIN_ADVANTAGE = 0.05  # a baseline that is at most this far above chance has almost no accuracy to lose
# A sample that is compatible with this advantage is too small to tell, and is not called at chance.
LARGE_ADVANTAGE = 0.2
STANDARD_ERROR_COUNT = 2


def find_scores_at_chance(advantages: np.ndarray, tasks: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return a mask of the scored requests on whose task the baseline is at the floor or at chance.

    Args:
        advantages: Each request's baseline score minus its chance score; NaN if it has no score.
        tasks: Each request's task index.
        groups: Each request's group index.
    """
    is_scored = ~np.isnan(advantages)
    at_chance = np.zeros(len(advantages), bool)
    is_undecided = is_scored.copy()
    for task in np.unique(tasks[is_scored]):
        in_task = is_scored & (tasks == task)
        if len(np.unique(groups[in_task])) < MIN_TASK_GROUPS:
            continue
        mean, margin = _estimate_mean(advantages[in_task], groups[in_task])
        at_chance[in_task] = _is_at_chance(mean, margin)
        is_undecided[in_task] = not at_chance[in_task].any() and mean <= margin
    if is_undecided.any():
        mean, margin = _estimate_mean(advantages[is_undecided], groups[is_undecided])
        # A few small tasks beside informative ones are too little to tell.
        is_decidable = len(np.unique(groups[is_undecided])) >= MIN_TASK_GROUPS
        if is_decidable or (is_undecided | at_chance)[is_scored].all():
            at_chance[is_undecided] = _is_at_chance(mean, margin)
    return at_chance


def _is_at_chance(mean: float, margin: float) -> bool:
    return mean <= max(MIN_ADVANTAGE, margin) and mean + margin < LARGE_ADVANTAGE


def _estimate_mean(values: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Return the mean of `values` and its margin of error, clustered by group."""
    mean = float(values.mean())
    standard_error = float(np.linalg.norm(np.bincount(groups, values - mean))) / len(values)
    return mean, STANDARD_ERROR_COUNT * standard_error
