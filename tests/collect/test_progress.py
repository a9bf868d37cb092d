from types import SimpleNamespace

from rrlab.collect import progress
from rrlab.collect.progress import ProgressTracker, WorkEstimate


def test_remaining_time_follows_measured_speed_and_launch_time(monkeypatch):
    clock = SimpleNamespace(now_s=0.0)
    monkeypatch.setattr(progress, "monotonic", lambda: clock.now_s)
    updates = []
    launches = SimpleNamespace(launch_count=0, total_launch_time_s=0)
    listener = SimpleNamespace(update=lambda *values: updates.append(values))
    tracker = ProgressTracker(listener, 0, WorkEstimate(row_count=100, engine_s=50, launch_count=3), launches)
    launches.launch_count = 1
    launches.total_launch_time_s = 30
    clock.now_s = 30 + 20
    tracker.add_rows(5, engine_s=10)
    tracker.set_remaining_work(WorkEstimate(row_count=10, engine_s=5, launch_count=0))
    assert updates == [(5, 100, 2 * 40 + 2 * 30), (5, 15, 2 * 5)]
