"""Every way to route a request sees the features that the collector recorded for it."""

import json
import random
import runpy
import shutil
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest
import tomli_w

import rrlab
from rrlab.features.extraction import encode_header_value
from rrlab.features.names import TEXT_LENGTHS
from tests.collect.support import write_json_lines
from tests.engines.support import MODEL
from tests.fake_server import FakeServer, make_answer_events, start_fake_server
from tests.features.support import sample_conversation
from tests.litellm_proxy import MASTER_KEY, start_litellm_proxy
from tests.serve.support import run_gateway
from tests.support import write_rule_table

FEATURE_NAMES = ("task", "max_tokens", *TEXT_LENGTHS)
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@dataclass
class Scenario:
    """Requests with their collected features, and a rule table that sends each to `modes[index]` only if all match."""

    directory: Path
    server: FakeServer
    bodies: list[dict]
    features: list[dict]
    modes: list[str]

    def post_requests(self, url):
        """Send the requests to the API at `url`, and return the mode in which each reached the server."""
        modes = []
        for body, features in zip(self.bodies, self.features, strict=True):
            headers = {"Content-Type": "application/json", "Authorization": f"Bearer {MASTER_KEY}"}
            headers["x-rrlab-task"] = encode_header_value(features["task"])
            data = json.dumps({"model": "m", "stream": True, **body}).encode()
            with urllib.request.urlopen(urllib.request.Request(f"{url}/chat/completions", data, headers)) as response:
                response.read()
            modes.append(self.server.request_bodies[-1]["model"])
        return modes

    def route_requests(self, route_request):
        return [route_request(body, task=row["task"]) for body, row in zip(self.bodies, self.features, strict=True)]


def sample_bodies(rng):
    bodies = [body for _ in range(5) for body in sample_conversation(rng)]
    bodies.append({"messages": [{"role": "user", "content": [{"type": "text", "text": "What is it?"}, IMAGE_PART]}]})
    bodies.append({"messages": [{"role": "user", "name": "ann", "content": "  Summarize: " + "A long text. " * 6000}]})
    # A workload file cannot hold half of a surrogate pair.
    bodies = json.loads(json.dumps(bodies, ensure_ascii=False).encode(errors="replace"))
    return [body | {"max_tokens": 8 + index} for index, body in enumerate(bodies)]


def write_experiment(path, server, mode_names, **settings):
    modes = {name: {"url": server.url, "model": name} for name in mode_names}
    experiment = {"model": "m", "baseline": mode_names[0], "workload": {"file": "requests.jsonl"}, "modes": modes}
    path.write_text(tomli_w.dumps(experiment | settings))
    return path


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    directory = tmp_path_factory.mktemp("agreement")
    rng = random.Random(0)
    bodies = sample_bodies(rng)
    request_ids = [f"r{index}" for index in range(len(bodies))]
    requests = [
        {"request_id": request_id, "task": rng.choice(["chat", "código"]), **body}
        for request_id, body in zip(request_ids, bodies, strict=True)
    ]
    write_json_lines(directory / "requests.jsonl", requests)
    with start_fake_server(lambda body: make_answer_events("ok")) as server:
        columns = {}
        for unit, settings in (("chars", {}), ("tokens", {"tokenizer": MODEL})):
            experiment_path = write_experiment(directory / f"{unit}.toml", server, ["base"], **settings)
            rrlab.collect_traces(experiment_path, out=directory / f"{unit}.csv")
            traces = rrlab.read_traces(directory / f"{unit}.csv").groupby("request_id").first().loc[request_ids]
            columns |= {name: traces[name].tolist() for name in FEATURE_NAMES if name in traces}
        features = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        modes = [f"match{index % 2}" for index in range(len(bodies))]
        write_rule_table(directory / "rules.json", "mismatch", *zip(features, modes, strict=True))
        write_experiment(directory / "e.toml", server, ["mismatch", "match0", "match1"], tokenizer=MODEL)
        yield Scenario(directory, server, bodies, features, modes)


def test_loaded_router_agrees_with_the_collector(scenario):
    router = rrlab.load(scenario.directory / "rules.json", tokenizer=MODEL)
    assert set(router.features) == set(FEATURE_NAMES)
    assert scenario.route_requests(router.route_request) == scenario.modes


def test_exported_router_agrees_with_the_collector(scenario):
    directory = scenario.directory
    rrlab.export_router(directory / "rules.json", "python", directory / "router.py", directory / "e.toml")
    assert scenario.route_requests(runpy.run_path(directory / "router.py")["route_request"]) == scenario.modes


def test_gateway_agrees_with_the_collector(scenario):
    with run_gateway(scenario.directory) as gateway:
        assert scenario.post_requests(gateway.url) == scenario.modes
        rows = gateway.wait_for_log_rows(len(scenario.bodies))
    assert [{name: row[name] for name in FEATURE_NAMES} for row in rows] == scenario.features


def test_litellm_hook_agrees_with_the_collector(scenario, require_program):
    require_program("LiteLLM", shutil.which("litellm"), "run `make proxy`, then `make test`")
    directory = scenario.directory
    rrlab.export_router(directory / "rules.json", "litellm", directory / "hook.py", directory / "e.toml")
    with start_litellm_proxy(directory / "hook.yaml") as url:
        assert scenario.post_requests(url) == scenario.modes
