"""Test that a prefix cache neither favours nor penalizes a mode."""

import pytest

from rrlab.collect.collector import collect_traces
from rrlab.errors import EngineError
from tests.collect.support import MAX_TOKENS, VLLM_METRICS, get_prompt, write_experiment, write_json_lines
from tests.fake_server import make_delta_event, start_fake_server


def make_caching_script(cache):
    """Return a script that reports a prompt as cached if `cache` holds its (salt, prompt), and then adds that."""

    def generate_events(body):
        key = (body.get("cache_salt"), get_prompt(body))
        cached_tokens = 2000 if key in cache else 0
        cache.add(key)
        usage = {
            "prompt_tokens": 1000,
            "completion_tokens": 1,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
        return [make_delta_event("stop", content="x"), {"usage": usage}]

    return generate_events


def test_cache_hit_from_unrecorded_attempt_stops_resumption(tmp_path, traces_path):
    cache = set()
    with (
        start_fake_server(make_caching_script(cache)) as server_a,
        start_fake_server(make_caching_script(set())) as server_b,
    ):
        collect_traces(write_experiment(tmp_path, server_a.url, 4, b_url=server_b.url), traces_path)
        cache.add((None, "question 4"))
        with pytest.raises(EngineError, match="request 'r4' reported cached_tokens=2000, expected at most 1150"):
            collect_traces(write_experiment(tmp_path, server_a.url, 8, b_url=server_b.url), traces_path)


def test_salt_isolates_modes_on_one_server(tmp_path, traces_path):
    with start_fake_server(make_caching_script(set()), lambda: VLLM_METRICS) as server:
        table = collect_traces(write_experiment(tmp_path, server.url), traces_path)
    assert table.cached_tokens.max() == 0


def test_modes_sharing_unsalted_cache_are_refused(tmp_path, traces_path):
    with (
        start_fake_server(make_caching_script(set())) as server,
        pytest.raises(EngineError, match="give no other mode its URL"),
    ):
        collect_traces(write_experiment(tmp_path, server.url), traces_path)


def test_cache_that_outlives_pass_stops_collection(tmp_path, traces_path):
    with (
        start_fake_server(make_caching_script(set())) as server_a,
        start_fake_server(make_caching_script(set())) as server_b,
    ):
        experiment = write_experiment(tmp_path, server_a.url, 8, "[collect]\nrepeats = 2", server_b.url)
        with pytest.raises(EngineError, match=r"request 'r0' reported cached_tokens.*16 rows"):
            collect_traces(experiment, traces_path)


def test_resumption_under_load_primes_every_continued_group(tmp_path, traces_path, echo_server):
    experiment = write_experiment(tmp_path, echo_server.url, extra_toml="[collect]\nconcurrency = [2]")
    requests = [
        {"request_id": index, "group": index % 6, "prompt": f"question {index}", "max_tokens": MAX_TOKENS}
        for index in range(12)
    ]
    write_json_lines(experiment.workload.file, requests[:6])
    collect_traces(experiment, traces_path)
    write_json_lines(experiment.workload.file, requests)
    echo_server.request_bodies.clear()
    collect_traces(experiment, traces_path)
    primed_prompts = [
        get_prompt(body)
        for body in echo_server.request_bodies
        if body["model"] == "a" and body["max_tokens"] == 1 and "question" in get_prompt(body)
    ]
    assert primed_prompts == [f"question {index}" for index in range(6)]


def test_retry_from_warm_cache_keeps_its_failure(tmp_path, traces_path, caplog):
    cache = set()
    generate_events = make_caching_script(cache)

    def fail_after_first_prefill(body):
        is_first_attempt = get_prompt(body) == "question 0" and (None, "question 0") not in cache
        events = generate_events(body)
        return 500 if is_first_attempt else events

    with (
        start_fake_server(fail_after_first_prefill) as server_a,
        start_fake_server(make_caching_script(set())) as server_b,
    ):
        experiment = write_experiment(tmp_path, server_a.url, 2, b_url=server_b.url)
        collect_traces(experiment, traces_path)
        assert "error" in set(collect_traces(experiment, traces_path).status)
        assert "Restart the server" in caplog.text
        cache.clear()
        server_a.script = generate_events
        assert set(collect_traces(experiment, traces_path).status) == {"ok"}
