"""Test the progress of computations, from its report to stderr."""

import logging

import pytest

from rrlab.process_pool import run_job
from rrlab.progress import report_progress, track_items
from rrlab.report import progress
from rrlab.report.progress import ERASE_LINE, show_progress


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    monkeypatch.setattr(logging.getLogger("rrlab"), "propagate", True)
    caplog.set_level(logging.INFO, "rrlab")
    return caplog


def test_library_reports_nothing_by_default(log, capsys):
    report_progress("Training")
    assert not log.messages
    assert not capsys.readouterr().err


def test_short_command_logs_nothing(log):
    with show_progress():
        report_progress("Training")
    assert not log.messages


def test_long_command_logs_its_counts(log, monkeypatch):
    monkeypatch.setattr(progress, "STATUS_INTERVAL_S", 0)
    with show_progress():
        assert list(track_items("ab", "Tuning", total=10, completed=8)) == ["a", "b"]
    assert log.messages == ["Tuning: 8/10", "Tuning: 9/10", "Tuning: 10/10"]


def test_job_reports_no_progress_of_its_own(log, monkeypatch):
    monkeypatch.setattr(progress, "STATUS_INTERVAL_S", 0)
    with show_progress():
        run_job(lambda: report_progress("Training"))
    assert not log.messages


def test_terminal_shows_one_line_and_erases_it(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with show_progress():
        report_progress("Reading")
        report_progress("Training")
    assert capsys.readouterr().err.split(ERASE_LINE) == ["", "Reading", "Training", ""]
