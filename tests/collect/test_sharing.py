"""Check collections of modes that differ only in request fields."""

import pytest

from rrlab.collect.collector import collect_traces
from rrlab.collect.sharing import get_process_names, label_shared_engines
from rrlab.traces.metadata import read_metadata
from tests.collect.support import MAX_TOKENS, VLLM_METRICS, echo_prompt, write_json_lines
from tests.engines.support import SMALL_LLAMACPP_ARGS, create_experiment, list_engine_processes
from tests.fake_server import start_fake_server
from tests.support import LLAMACPP_WEIGHTS_PATH

SHARED_PREFIX = "Box 1 holds 4 apples. Box 2 holds 5 apples."
REQUESTS_BY_MODE = {"off": {"cache_prompt": False}, "default": {}, "on": {"cache_prompt": True}}


def create_shared_experiment(directory, shared, requests_by_mode, **settings):
    prompts = [f"{SHARED_PREFIX} {question}" for question in ("How many apples are in box 1?", "Name a fruit.")]
    requests = [{"request_id": index, "prompt": text, "max_tokens": MAX_TOKENS} for index, text in enumerate(prompts)]
    write_json_lines(directory / "r.jsonl", requests)
    modes = {name: {"request": request_fields} for name, request_fields in requests_by_mode.items()}
    return create_experiment(directory, modes, shared=shared, workload={"file": "r.jsonl"}, **settings)


@pytest.mark.parametrize(
    ("shared", "expected_processes"),
    [
        ({"engine": "vllm", "args": ["--enable-prefix-caching"]}, ["off", "off", "off"]),
        ({"engine": "vllm", "args": ["--speculative-config", '{"method": "suffix"}']}, ["off", "default", "on"]),
        ({"engine": "llamacpp"}, ["off", "off", "on"]),
        ({"engine": "llamacpp", "args": ["--cache-prompt"]}, ["off", "default", "on"]),
        ({"engine": "llamacpp", "args": ["--spec-type", "ngram-mod"]}, ["off", "default", "on"]),
    ],
)
def test_mode_that_others_could_speed_up_has_its_own_process(tmp_path, shared, expected_processes):
    experiment = create_shared_experiment(tmp_path, shared, REQUESTS_BY_MODE)
    process_names = get_process_names(experiment)
    assert [process_names[mode] for mode in REQUESTS_BY_MODE] == expected_processes
    assert label_shared_engines(experiment) == dict.fromkeys(REQUESTS_BY_MODE, "off")


def test_each_mode_sends_its_fields_and_its_own_salt(tmp_path, traces_path):
    requests_by_mode = {name: {"user": name, "cache_salt": "constant"} for name in "ab"}
    with start_fake_server(echo_prompt, lambda: VLLM_METRICS) as server:
        table = collect_traces(create_shared_experiment(tmp_path, {"url": server.url}, requests_by_mode), traces_path)
    bodies = [body for body in server.request_bodies if body["max_tokens"] == MAX_TOKENS]
    assert sorted(body["user"] for body in bodies) == ["a", "a", "b", "b"]
    assert len({body["cache_salt"] for body in bodies}) == 2
    assert set(table.shared_engine) == {"a"}


def test_llamacpp_measures_both_settings_of_cache_prompt(llamacpp, tmp_path, traces_path):
    shared = {"engine": "llamacpp", "model": str(LLAMACPP_WEIGHTS_PATH), "args": SMALL_LLAMACPP_ARGS}
    experiment = create_shared_experiment(tmp_path, shared, REQUESTS_BY_MODE, collect={"repeats": 2, "together": True})
    table = collect_traces(experiment, traces_path)
    for _, rows in table.groupby("repeat"):
        cached_tokens = rows.pivot(index="request_id", columns="mode", values="cached_tokens").fillna(0)
        assert cached_tokens["off"].sum() == cached_tokens["default"].sum() == 0
        assert cached_tokens["on"]["0"] < cached_tokens["on"]["1"] < rows.prompt_tokens.min() - 1
    assert (set(table.shared_engine), set(table.kv_pool_tokens)) == ({"off"}, {1024})
    assert "kv_pool_mb" not in table
    metadata = read_metadata(traces_path)
    assert sorted(launch.mode for launch in metadata.launches) == ["off", "on", "on"]
    assert metadata.starts[0].device_memory_mb > table.memory_mb.max()
    assert not list_engine_processes(tmp_path)
