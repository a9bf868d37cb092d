import pytest

from rrlab.tuning.sensitivity import SensitivityCurve, SensitivityPoint


def make_curve(latency_ms_by_value):
    points = [
        SensitivityPoint(value, latency_ms, None, None, latency_ms) for value, latency_ms in latency_ms_by_value.items()
    ]
    return SensitivityCurve(rule=1, feature="prompt_tokens", side="max", before=1, after=2, points=points)


def test_summary_has_worst_slowdown_and_near_best_range():
    summary = make_curve({1: 150, 2: 100, 3: None, 4: 100.5, 5: 102}).summarize_objective()
    assert summary.max_increase == pytest.approx(0.5)
    assert summary.near_best_range == (2, 4)


def test_curve_without_latency_has_no_summary():
    assert make_curve({1: None}).summarize_objective() is None
