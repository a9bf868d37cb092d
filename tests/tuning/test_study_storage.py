"""A study resumes from what `kill -9` leaves of its journal."""

from pathlib import Path

import pytest

from rrlab.errors import InputError
from rrlab.executors import LocalExecutor
from rrlab.tuning.search import StudyRunner
from rrlab.tuning.study_storage import open_study_storage


def run_study(log_path, trial_count):
    """Run the study up to `trial_count` trials, and return the number that this call evaluated."""
    values = []

    def evaluate_trial(trial):
        values.append(trial.suggest_float("x", 0, 1))
        return values[-1:]

    runner = StudyRunner(open_study_storage(log_path), "0" * 16, trial_count, 0, LocalExecutor())
    runner.minimize_objective("s", evaluate_trial, [{"x": 1}])
    return len(values) - 1  # The first call only probes the objective.


def test_stale_lock_does_not_block_a_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log_path = Path("out/study.log")
    run_study(log_path, 2)
    Path("out/study.log.lock").symlink_to(log_path)
    assert run_study(log_path, 3) == 1


def test_partial_last_line_is_discarded(tmp_path):
    log_path = tmp_path / "study.log"
    run_study(log_path, 2)
    log_path.write_bytes(log_path.read_bytes()[:-10])
    assert run_study(log_path, 3) == 2
    assert run_study(log_path, 3) == 0


def test_damaged_earlier_line_is_reported(tmp_path):
    log_path = tmp_path / "study.log"
    run_study(log_path, 2)
    log_path.write_text(log_path.read_text().replace("\n", '\n{"op_', 1))
    with pytest.raises(InputError, match="has a damaged line"):
        run_study(log_path, 3)
