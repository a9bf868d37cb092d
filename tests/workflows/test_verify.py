"""A verification in which the traces predict a gain, and one mode then slows down."""

import json
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

import rrlab
from rrlab.collect.collector import collect_traces
from rrlab.errors import StorageError
from rrlab.report.verification import format_prediction_error
from rrlab.workflows.verify import verify_router
from tests.engines.support import create_experiment
from tests.fake_server import make_answer_events, start_fake_server
from tests.support import write_rule_table

TRACED_REQUEST_COUNT = 21
UNSEEN_REQUEST_COUNT = 40


@dataclass(frozen=True)
class Verification:
    directory: Path
    process: subprocess.CompletedProcess
    results: dict
    request_bodies: list[dict]


def write_workload(path, request_count):
    """Write requests that alternate between the tasks a and b. Each prompt ends with its task."""
    lines = []
    for index in range(request_count):
        task = "ab"[index % 2]
        lines.append(json.dumps({"request_id": index, "task": task, "prompt": f"q{index} {task}", "max_tokens": 5}))
    path.write_text("\n".join(lines))


def get_input_options(directory):
    return {"router": directory / "rules.json", "traces": directory / "traces.csv"}


@pytest.fixture(scope="module")
def verification(tmp_path_factory, run_cli):
    directory = tmp_path_factory.mktemp("verify")
    mode_b_slowdown = threading.Event()

    def handle_request(body):
        mode_name = body["model"][-1]
        task = body["messages"][0]["content"][-1]
        delay_s = 0.02 if mode_name == task else 0.12
        if mode_name == "b" and mode_b_slowdown.is_set():
            delay_s = 0.4
        return [delay_s, *make_answer_events("x", 2)]

    with start_fake_server(handle_request) as server:
        modes = {
            "a": {"url": server.url, "model": "model-a"},
            "b": {"url": server.url, "model": "model-b", "lossless": True},
        }
        experiment = create_experiment(directory, modes, workload={"file": "requests.jsonl"})
        write_rule_table(directory / "rules.json", "a", ({"task": ["b"]}, "b"))
        write_workload(directory / "requests.jsonl", TRACED_REQUEST_COUNT)
        collect_traces(experiment, directory / "traces.csv")

        write_workload(directory / "requests.jsonl", TRACED_REQUEST_COUNT + UNSEEN_REQUEST_COUNT)
        mode_b_slowdown.set()
        server.request_bodies.clear()
        options = get_input_options(directory) | {"rate": 40, "max-ttft-ms": 50, "out": directory / "out"}
        process = run_cli("verify", experiment.path, *(f"--{name}={value}" for name, value in options.items()))
    assert process.returncode == 0, process.stderr
    results = json.loads((directory / "out/verify.json").read_text())
    return Verification(directory, process, results, server.request_bodies)


def test_prediction_uses_the_traced_load(verification):
    assert verification.results["best_static"] == "a"
    assert verification.results["predicted_at"] == "1"


def test_measured_loss_contradicts_the_predicted_gain(verification):
    assert verification.results["predicted_ci"][0] > 1 > verification.results["realised_ci"][1]


@pytest.mark.parametrize("phrase", ["loses to a alone", "too high", "They lack this load", "under 10"])
def test_console_and_report_state_the_findings(verification, phrase):
    assert phrase in " ".join(verification.process.stdout.split())
    assert phrase in (verification.directory / "out/report.html").read_text()


def test_progress_is_logged(verification):
    assert "single: replayed 40/40" in verification.process.stderr
    assert "routed: misses the limits at 10 a second" in verification.process.stderr


def test_only_unseen_requests_are_replayed(verification):
    assert verification.results["requests"] == UNSEEN_REQUEST_COUNT
    assert not any(" q5 " in str(body) for body in verification.request_bodies)


def test_replay_table_reproduces_the_measured_gain(verification):
    totals_ms = rrlab.read_traces(verification.directory / "out/replay.csv").groupby("mode").latency_ms.sum()
    assert totals_ms["single"] / totals_ms["routed"] == pytest.approx(verification.results["realised"])


def test_workload_of_traced_requests_is_rejected(verification, tmp_path):
    write_workload(tmp_path / "traced.jsonl", TRACED_REQUEST_COUNT)
    options = get_input_options(verification.directory) | {"concurrency": 1, "workload": tmp_path / "traced.jsonl"}
    with pytest.raises(rrlab.InputError, match="the traces hold all of its requests"):
        verify_router(verification.directory / "experiment.toml", out=tmp_path, **options)


def test_existing_file_is_refused_before_any_work(verification, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    options = get_input_options(verification.directory)
    with pytest.raises(StorageError, match=r"report\.html: .*--force"):
        verify_router(verification.directory / "experiment.toml", out=tmp_path, concurrency=1, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


@pytest.mark.parametrize(
    ("relative_error", "expected"),
    [
        (0, "within 1% of the measured gain"),
        (-0.004, "within 1% of the measured gain"),
        (0.004, "within 1% of the measured gain"),
        (-0.01, "1% too low"),
        (0.25, "25% too high"),
    ],
)
def test_prediction_error_has_a_direction_only_from_one_percent(relative_error, expected):
    assert format_prediction_error(relative_error) == expected
