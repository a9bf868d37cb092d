"""The gateway in front of real engines."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pandas as pd
import pytest

from rrlab.collect.collector import collect_traces
from rrlab.workflows.experiment import load_experiment
from rrlab.workloads.loading import load_workload
from tests.engines.support import MODEL, SMALL_VLLM_ARGS, list_engine_processes
from tests.serve.support import run_gateway, wait_until, write_engine_experiment
from tests.support import LLAMACPP_WEIGHTS_PATH

SHARED_PREFIX_WORKLOAD = """[workload]
shapes = [
  { task = "a", count = 3, prefix = 6, prompt = 8, output = 3 },
  { task = "b", count = 3, prefix = 6, prompt = 9, output = 3 },
]
"""
FEATURE_NAMES = ["task", "prompt_tokens", "prefix_tokens", "max_tokens", "concurrency"]


def list_llamacpp_processes(directory):
    return [process for process in list_engine_processes(directory) if "llama" in process.name()]


def assert_successful_rows(log):
    assert set(log.status) == {"ok"}
    assert log.output_tokens.between(1, 3).all()
    total_ms = log[["queue_ms", "reload_ms", "prefill_ms", "decode_ms"]].sum(axis="columns")
    assert total_ms.tolist() == pytest.approx(log.latency_ms)


def assert_modes_alternate(gateway):
    """Assert that concurrent requests for two modes that do not fit together are each served by their own mode."""
    assert gateway.fetch_worker_states() == {"a": "ready", "b": "cold"}
    tasks = list("abababab")
    with ThreadPoolExecutor(len(tasks)) as executor:
        assert list(executor.map(lambda task: gateway.request_mode(task, max_tokens=2), tasks)) == tasks
    log = pd.DataFrame(gateway.wait_for_log_rows(len(tasks)))
    assert set(log[log.worker == "b"].path) == {"cold"}
    assert (log[log.path == "cold"].reload_ms > 0).all()


def test_responses_api_is_measured_on_a_real_engine(llamacpp, tmp_path):
    write_engine_experiment(tmp_path)
    with run_gateway(tmp_path, "--lazy") as gateway:
        create = gateway.create_client().responses.create
        events = list(create(model="m", input="Count to ten.", max_output_tokens=3, stream=True))
        log = pd.DataFrame(gateway.wait_for_log_rows(1))
    assert_successful_rows(log)
    assert log.prompt_tokens[0] == events[-1].response.usage.input_tokens


def test_gateway_features_match_collected_features(llamacpp, tmp_path):
    experiment = load_experiment(write_engine_experiment(tmp_path, SHARED_PREFIX_WORKLOAD))
    traces = collect_traces(experiment, tmp_path / "traces.csv").query("mode == 'a'")
    with run_gateway(tmp_path) as gateway:
        for request in load_workload(experiment.workload):
            list(gateway.send_chat(request.task, request.messages, max_tokens=request.max_tokens, stream=True).parse())
        log = pd.DataFrame(gateway.wait_for_log_rows(6))
    assert log[FEATURE_NAMES].to_numpy().tolist() == traces[FEATURE_NAMES].to_numpy().tolist()
    assert_successful_rows(log)


def test_killed_engine_is_relaunched(llamacpp, tmp_path):
    write_engine_experiment(tmp_path)
    with run_gateway(tmp_path) as gateway:
        for process in list_llamacpp_processes(tmp_path):
            if "--cache-prompt" in process.cmdline():
                process.kill()
        wait_until(lambda: gateway.fetch_worker_states()["b"] == "dead")
        wait_until(lambda: gateway.fetch_worker_states()["b"] == "ready")
        assert gateway.request_mode("b", max_tokens=2) == "b"
        assert_successful_rows(pd.DataFrame(gateway.wait_for_log_rows(1)))
    assert not list_engine_processes(tmp_path)


@pytest.mark.filterwarnings("ignore:deprecated")  # the OpenAI client's warning about this route
def test_completions_route_is_served(llamacpp, tmp_path):
    write_engine_experiment(tmp_path)
    with run_gateway(tmp_path, "--lazy") as gateway:
        client = gateway.create_client()
        completion = client.completions.create(model="m", prompt="One, two,", max_tokens=3, temperature=0)
        assert_successful_rows(pd.DataFrame(gateway.wait_for_log_rows(1)))
    assert completion.choices[0].text.startswith(" three")


def test_modes_that_exceed_memory_switch_by_restart(llamacpp, tmp_path):
    write_engine_experiment(tmp_path, "[serve]\nmemory_mb = 400\nleast_stay_s = 3")
    with run_gateway(tmp_path) as gateway:
        assert_modes_alternate(gateway)
        assert len(list_llamacpp_processes(tmp_path)) == 1
        metrics = gateway.fetch_page("/metrics")
    kv_pool_bytes = 1024 * 2 * 30 * 3 * 64 * 2  # tokens, keys and values, layers, KV heads, head width, bytes
    expected_bytes = LLAMACPP_WEIGHTS_PATH.stat().st_size + 100 * 2**20 + kv_pool_bytes
    assert float(metrics.partition("\nrrlab_reserved_bytes ")[2].split()[0]) == expected_bytes


def test_vllm_switches_by_sleep_and_wake(vllm, tmp_path):
    extra_toml = 'switch = "sleep"\n[serve]\nmemory_mb = 1500\nleast_stay_s = 3'
    write_engine_experiment(tmp_path, extra_toml, "vllm", MODEL, SMALL_VLLM_ARGS, ["--enable-prefix-caching"])
    with run_gateway(tmp_path) as gateway:
        assert_modes_alternate(gateway)
        assert gateway.request_mode("a", max_tokens=2) == "a"
    engine_log = (tmp_path / "log.jsonl.logs/a.log").read_text()
    for event in ("POST /sleep", "POST /wake_up", "Application startup complete"):
        assert engine_log.count(event) == 1


def test_launch_is_retried_after_os_error(llamacpp, tmp_path):
    write_engine_experiment(tmp_path)
    engine_log_path = tmp_path / "log.jsonl.logs/a.log"
    engine_log_path.mkdir(parents=True)
    with run_gateway(tmp_path, "--lazy") as gateway:
        with pytest.raises(openai.InternalServerError, match="its worker is down"):
            gateway.send_chat(max_tokens=1)
        engine_log_path.rmdir()
        wait_until(lambda: gateway.fetch_worker_states()["a"] == "ready")
