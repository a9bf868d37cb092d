"""Check that `rrlab run` settles the quality of lossy modes, on a fake server."""

import logging
from types import SimpleNamespace

import pytest

import rrlab
from rrlab.collect.collector import collect_traces
from rrlab.traces.metadata import CollectionMetadata, LaunchRecord
from rrlab.workflows import evidence
from rrlab.workflows.experiment import load_experiment
from tests.collect.support import get_prompt, read_files, write_json_lines
from tests.fake_server import make_answer_events, start_fake_server

TIMED_COUNT = 12  # too few to train routers on, or to certify a mode
BASELINE_DELAY_S = 0.03


class ModelScript:
    """A server script in which model b is faster than a, and gives the same output except on `broken_indices`.

    `untimed_delay_s` slows the requests beyond the timed ones, and `is_failing` makes all requests fail.
    """

    broken_indices = ()
    is_failing = False
    timed_count = TIMED_COUNT
    untimed_delay_s = 0.0

    def __call__(self, body):
        if self.is_failing:
            return 500
        index = get_request_index(body)
        if index is None:
            return make_answer_events("warm-up")
        is_baseline = body["model"] == "a"
        delay_s = BASELINE_DELAY_S if is_baseline else 0.0
        if index >= self.timed_count:
            delay_s = self.untimed_delay_s
        text = (
            f"wrong words for {index}" if index in self.broken_indices and not is_baseline else f"the answer is {index}"
        )
        return [delay_s, *make_answer_events(text, completion_tokens=4)]


def get_request_index(body):
    name, _, index = get_prompt(body).partition(" ")
    return int(index) if name == "question" else None


def count_asked_requests(server):
    return len({get_request_index(body) for body in server.request_bodies} - {None})


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(evidence, "INITIAL_ROUND_SIZE", 10)
    with start_fake_server(ModelScript()) as fake_server:
        yield fake_server


@pytest.fixture
def write_experiment(server, tmp_path):
    """Return a function that writes an experiment of `request_count` requests, of which `limit` are timed."""

    def write(request_count=400, limit=TIMED_COUNT):
        requests = [{"request_id": f"r{index}", "prompt": f"question {index}"} for index in range(request_count)]
        write_json_lines(tmp_path / "requests.jsonl", requests)
        (tmp_path / "e.toml").write_text(
            'model = "a"\nbaseline = "a"\ntraces = "t.csv"\n'
            f'[workload]\nfile = "requests.jsonl"\nmax_tokens = 9\nlimit = {limit}\n'
            f'[modes.a]\nurl = "{server.url}"\n[modes.b]\nmodel = "b"\nurl = "{server.url}"\n'
        )
        return tmp_path / "e.toml"

    return write


@pytest.fixture
def timed_traces(write_experiment, server, tmp_path):
    """Time the first requests, without collecting evidence."""
    collect_traces(load_experiment(write_experiment()), tmp_path / "t.csv")
    server.request_bodies.clear()
    return tmp_path / "t.csv"


def test_sound_mode_ends_certified_before_requests_run_out(write_experiment, server, caplog):
    with caplog.at_level(logging.INFO, "rrlab"):
        results = rrlab.run(write_experiment(), out=None)
    assert results["exported"] == "static:b"
    assert results["policies"]["static:b"]["quality"] == "certified"
    assert TIMED_COUNT < count_asked_requests(server) < 200
    assert "Settling the quality of b" in caplog.text


def test_broken_mode_is_refuted_early(write_experiment, server):
    server.script.broken_indices = range(400)
    results = rrlab.run(write_experiment(), out=None)
    assert results["policies"]["static:b"]["quality"] == "violated"
    assert count_asked_requests(server) < 100


@pytest.fixture
def halving_experiment(write_experiment, server, tmp_path):
    """An experiment of 200 requests in two tasks, even and odd, whose timing stops early."""
    server.script.timed_count = 400
    path = write_experiment(limit=200)
    requests = [
        {"request_id": f"r{index}", "prompt": f"question {index}", "task": "odd" if index % 2 else "even"}
        for index in range(400)
    ]
    write_json_lines(tmp_path / "requests.jsonl", requests)
    path.write_text(path.read_text() + "[collect]\nhalving = true\n")
    return path


def test_mode_violated_on_one_task_gets_evidence_of_full_grid(halving_experiment, server):
    server.script.broken_indices = range(1, 400, 2)
    results = rrlab.run(halving_experiment, out=None, routers=["table"])
    assert results["policies"]["static:b"]["quality"] == "violated"
    assert count_asked_requests(server) == 200
    assert "ran out of requests" not in " ".join(results["answer"])


def test_mode_violated_on_every_task_gets_no_skipped_requests(halving_experiment, server, tmp_path):
    server.script.broken_indices = range(400)
    rrlab.run(halving_experiment, out=tmp_path / "out", routers=["table"])
    assert rrlab.read_traces(tmp_path / "t.csv").latency_ms.notna().all()
    assert count_asked_requests(server) < 200


def test_settled_table_is_not_collected_again(write_experiment, server, tmp_path):
    rrlab.run(write_experiment(), out=tmp_path / "out")
    server.request_bodies.clear()
    rrlab.run(write_experiment(), out=None)
    assert not server.request_bodies


def test_evidence_without_output_directory_writes_nothing(write_experiment, tmp_path):
    assert rrlab.run(write_experiment(), out=None)["exported"] == "static:b"
    assert set(read_files(tmp_path)) == {"e.toml", "requests.jsonl"}


def test_exhausted_workload_is_stated_with_remedy(write_experiment):
    answer = rrlab.run(write_experiment(request_count=TIMED_COUNT + 2), out=None)["answer"]
    assert "ran out of requests before the quality of b" in answer[-1]
    assert "Add requests to the workload" in answer[-1]


def test_zero_budget_collects_nothing(write_experiment, server, timed_traces):
    answer = rrlab.run(write_experiment(), out=None, budget=0)["answer"]
    assert not server.request_bodies
    assert answer[0].startswith("Collection stopped on --budget")


def test_budget_stop_opens_report_and_resumes(write_experiment, server, tmp_path, timed_traces):
    server.script.untimed_delay_s = 30.0
    alert = rrlab.run(write_experiment(limit=TIMED_COUNT + 1), out=tmp_path / "out", budget=1)["answer"][0]
    page = (tmp_path / "out/report.html").read_text()
    assert alert.startswith("Collection stopped on --budget before every request was timed and before the quality of b")
    assert page.index(alert) < page.index("<h1")
    server.script.untimed_delay_s = 0.0
    assert rrlab.run(write_experiment(), out=None)["answer"][0].startswith("Deploy one mode: b,")


def test_timing_leaves_budget_for_evidence_and_gets_the_rest(write_experiment, server, monkeypatch, timed_traces):
    budgets_s = []
    asked_counts = []

    def record_timing(experiment, traces, budget_s, answer_untimed):
        budgets_s.append(budget_s)
        asked_counts.append(count_asked_requests(server))

    monkeypatch.setattr(evidence, "collect_traces", record_timing)
    rrlab.run(write_experiment(limit=400), out=None, budget=10_000)
    assert budgets_s == pytest.approx([5_000, 10_000], abs=100)
    assert asked_counts[0] == 0 < asked_counts[1]


def test_evidence_round_takes_as_long_as_launch():
    metadata = CollectionMetadata(launches=[LaunchRecord(mode="a", load_s=60, memory_mb=None)])
    journal = SimpleNamespace(metadata=metadata, rows={"r": SimpleNamespace(status="ok", latency_ms=1000)})
    # 16 answers a second, half of them scored.
    assert evidence.compute_break_even_size(journal) == 60 * 16 / 2


def test_server_failure_during_evidence_is_stated(write_experiment, server, timed_traces):
    server.script.is_failing = True
    assert rrlab.run(write_experiment(), out=None)["answer"][0].startswith("Collecting quality evidence failed")


def test_table_without_journal_collects_nothing(write_experiment, server, tmp_path, timed_traces):
    (tmp_path / "t.csv.journal").unlink()
    rrlab.run(write_experiment(), out=None)
    assert not server.request_bodies
