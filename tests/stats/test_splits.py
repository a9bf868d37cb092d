import numpy as np

from rrlab.stats.splits import assign_folds, assign_split_positions

GROUPS = np.arange(300) // 3
TASKS = np.arange(300) // 30


def test_group_is_in_one_fold():
    folds = assign_folds(GROUPS, TASKS, 5, seed=1)
    assert all(len(set(folds[group == GROUPS])) == 1 for group in range(100))


def test_task_is_in_every_fold():
    folds = assign_folds(GROUPS, TASKS, 5, seed=1)
    assert all(set(folds[task == TASKS]) == set(range(5)) for task in range(10))


def test_split_depends_on_seed():
    assert (assign_split_positions(GROUPS, TASKS, seed=1) != assign_split_positions(GROUPS, TASKS, seed=2)).any()
