"""An experiment with two modes, a and b, on a fake server."""

import json

from rrlab.collect.journal_file import get_journal_path
from rrlab.workflows.experiment import load_experiment
from tests.fake_server import make_answer_events

MAX_TOKENS = 5
VLLM_METRICS = 'vllm:kv_cache_usage_perc{engine="0"} 0.25\n'


def get_prompt(body):
    return body["messages"][0]["content"]


def echo_prompt(body):
    """Respond with the whole prompt for model a, and with only its first word for any other model."""
    return make_answer_events(get_prompt(body) if body["model"] == "a" else "question")


class FailingScript:
    """A server script that echoes `remaining_count` workload requests, and then fails every request."""

    def __init__(self, remaining_count):
        self.remaining_count = remaining_count

    def __call__(self, body):
        if body["max_tokens"] == MAX_TOKENS:
            self.remaining_count -= 1
        return echo_prompt(body) if self.remaining_count >= 0 else 500


def write_json_lines(path, records):
    path.write_text("\n".join(json.dumps(record) for record in records))


def write_experiment(directory, url, request_count=8, extra_toml="", b_url=None, limit=None, **request_fields):
    """Write and load e.toml, whose odd requests have a reference answer. `extra_toml` continues mode b's table."""
    requests = [
        {
            "request_id": f"r{index}",
            "prompt": f"question {index}",
            "max_tokens": MAX_TOKENS,
            "group": index // 4,
            "answer": index if index % 2 else None,
            **request_fields,
        }
        for index in range(request_count)
    ]
    write_json_lines(directory / "requests.jsonl", requests)
    limit_toml = f"limit = {limit}\n" if limit else ""
    (directory / "e.toml").write_text(
        f'model = "a"\nbaseline = "a"\n[workload]\nfile = "requests.jsonl"\n{limit_toml}[modes.a]\nurl = "{url}"\n'
        f'[modes.b]\nmodel = "b"\nurl = "{b_url or url}"\n{extra_toml}'
    )
    return load_experiment(directory / "e.toml")


def list_measured_requests(server):
    """Return the (prompt, model) of each workload request received, without warm-up, priming and filler requests."""
    return [
        (get_prompt(body), body["model"])
        for body in server.request_bodies
        if body["max_tokens"] == MAX_TOKENS and get_prompt(body).startswith("question")
    ]


def rewrite_journal_in_release_format(traces_path):
    """Remove the optional keys and the answers that the first release did not write from the journal."""
    journal_path = get_journal_path(traces_path)
    entries = [json.loads(line) for line in journal_path.read_text().splitlines()]
    lines = [
        json.dumps({key: value for key, value in entry.items() if key != "is_greedy"}) + "\n"
        for entry in entries
        if entry["kind"] != "answer"
    ]
    journal_path.write_text("".join(lines))


def read_files(directory):
    """Return the contents of every file under `directory`, by relative path."""
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
