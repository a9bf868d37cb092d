"""Run a gateway in a child process, and write experiments for it."""

import json
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import openai

from tests.engines.support import MODEL, SMALL_LLAMACPP_ARGS
from tests.fake_server import make_answer_events, make_delta_event
from tests.support import LLAMACPP_WEIGHTS_PATH, write_rule_table

HELLO_REQUEST = [{"role": "user", "content": "hello"}]


def wait_until(condition, timeout_s=120):
    """Poll `condition` until its result is true, and return that result."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s
        time.sleep(0.02)
    return result


def make_greeting(body):
    """Respond to a request of a fake server with "Hi there" if it is streamed, and otherwise with "Hi"."""
    if body.get("stream"):
        first_events = [make_delta_event(role="assistant"), 0.05, make_delta_event(content="Hi"), 0.05]
        return [*first_events, *make_answer_events(" there", completion_tokens=2)]
    choice = {"message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
    return {"choices": [choice], "usage": {"completion_tokens": 1}, "unknown_field": 1}


def join_content(chunks):
    """Return the text of a streamed response."""
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def write_experiment(directory, a_url, b_url, settings="", a_extra="", b_extra=""):
    """Write e.toml with two running servers, and rules.json, which routes task "b" to mode b and the rest to a.

    `settings` is TOML for the `[serve]` table, and `a_extra` and `b_extra` are TOML for each mode's table.
    """
    path = directory / "e.toml"
    path.write_text(
        f'model = "m"\nbaseline = "a"\n[serve]\n{settings}\n'
        f'[modes.a]\nurl = "{a_url}"\nmodel = "model-a"\n{a_extra}\n'
        f'[modes.b]\nurl = "{b_url}"\nmodel = "model-b"\n{b_extra}'
    )
    write_rule_table(directory / "rules.json", "a", ({"task": ["b"]}, "b"))
    return path


def write_engine_experiment(
    directory,
    extra_toml="",
    engine="llamacpp",
    model=LLAMACPP_WEIGHTS_PATH,
    args=SMALL_LLAMACPP_ARGS,
    b_args=("--cache-prompt",),
):
    """Write the files of `write_experiment` for two launched modes. `extra_toml` continues the `[shared]` table."""
    path = directory / "e.toml"
    path.write_text(
        f'model = "{model}"\ntokenizer = "{MODEL}"\nbaseline = "a"\n'
        f"[modes.a]\n[modes.b]\nlossless = true\nargs = {json.dumps(b_args)}\n"
        f'[shared]\nengine = "{engine}"\nargs = {json.dumps(args)}\nworkspace_mb = 100\n{extra_toml}'
    )
    write_rule_table(directory / "rules.json", "a", ({"task": ["b"]}, "b"))
    return path


@dataclass
class GatewayClient:
    """A client of the gateway `process`, which listens at `url` and logs to log.jsonl in `directory`."""

    url: str
    process: subprocess.Popen
    directory: Path

    def create_client(self):
        return openai.OpenAI(base_url=self.url, api_key="none", max_retries=0, timeout=120)

    def send_chat(self, task="", messages=HELLO_REQUEST, **fields):
        """Send a chat request, and return the raw response."""
        create = self.create_client().chat.completions.with_raw_response.create
        return create(model="m", messages=messages, extra_headers={"x-rrlab-task": task}, **fields)

    def request_mode(self, *args, **fields):
        """Send a chat request, and return the mode that served it."""
        return self.send_chat(*args, **fields).headers["x-rrlab-mode"]

    def post_body(self, data, headers=None):
        """Post the bytes `data` as a chat request, and return the HTTP status."""
        request = urllib.request.Request(f"{self.url}/chat/completions", data, headers or {})
        try:
            with urllib.request.urlopen(request) as response:
                return response.status
        except urllib.error.HTTPError as error:
            return error.code

    def fetch_page(self, path):
        with urllib.request.urlopen(self.url.removesuffix("/v1") + path) as response:
            return response.read().decode()

    def fetch_worker_states(self):
        return json.loads(self.fetch_page("/health"))["workers"]

    def wait_for_log_rows(self, row_count):
        """Wait until the log has at least `row_count` rows, and return all of them."""
        log_path = self.directory / "log.jsonl"
        wait_until(lambda: log_path.read_text().count("\n") >= row_count)
        return [json.loads(line) for line in log_path.read_text().splitlines()]


@contextmanager
def run_gateway(directory, *options):
    """Serve e.toml and rules.json in `directory` on a free loopback port, and yield a `GatewayClient`."""
    command = [sys.executable, "-m", "rrlab", "serve", "e.toml", "--router", "rules.json", "--log", "log.jsonl"]
    command += ["--port", "0", *options]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            yield GatewayClient(url, process, directory)
        finally:
            process.terminate()
