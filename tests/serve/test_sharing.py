"""The gateway with modes that share a server."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.engines.support import SMALL_LLAMACPP_ARGS, create_experiment, list_engine_processes
from tests.fake_server import start_fake_server
from tests.serve.support import make_greeting, run_gateway, wait_until
from tests.support import LLAMACPP_WEIGHTS_PATH, write_rule_table


def write_shared_experiment(directory, shared, a_mode, b_mode):
    experiment = create_experiment(directory, {"a": a_mode, "b": b_mode | {"lossless": True}}, shared=shared)
    experiment.path.rename(directory / "e.toml")


def count_ready_modes(gateway):
    return len(re.findall(r"rrlab_worker_ready\{.*\} 1.0", gateway.fetch_page("/metrics")))


def write_router(directory):
    write_rule_table(directory / "rules.json", "a", ({"task": ["b"]}, "b"))


def test_modes_share_one_queue_and_keep_their_fields(tmp_path):
    may_respond = threading.Event()

    def respond_when_released(body):
        may_respond.wait(timeout=120)
        return make_greeting(body)

    with start_fake_server(respond_when_released) as server:
        b_mode = {"request": {"vllm_xargs": {"draft_tokens": 5}}, "max_in_flight": 1}
        write_shared_experiment(tmp_path, {"url": server.url}, {}, b_mode)
        write_router(tmp_path)
        with run_gateway(tmp_path) as gateway, ThreadPoolExecutor() as executor:
            admitted = executor.submit(gateway.request_mode)
            wait_until(lambda: server.request_bodies)
            queued = executor.submit(gateway.request_mode, "b", extra_body={"vllm_xargs": {"other": 1}})
            wait_until(lambda: "rrlab_waiting_requests 1.0" in gateway.fetch_page("/metrics"))
            metrics_page = gateway.fetch_page("/metrics")
            may_respond.set()
            assert (admitted.result(), queued.result()) == ("a", "b")
            rows = gateway.wait_for_log_rows(2)
    assert 'rrlab_worker_requests{mode="a"} 1.0' in metrics_page
    assert 'rrlab_worker_requests{mode="b"} 0.0' in metrics_page
    assert [(row["mode"], row["admission"]) for row in rows] == [("a", "direct"), ("b", "deferred")]
    assert [body.get("vllm_xargs") for body in server.request_bodies] == [None, {"other": 1, "draft_tokens": 5}]


def test_one_llamacpp_process_serves_a_reloaded_mode_and_recovers(llamacpp, tmp_path):
    shared = {"engine": "llamacpp", "model": str(LLAMACPP_WEIGHTS_PATH), "args": SMALL_LLAMACPP_ARGS}
    write_shared_experiment(tmp_path, shared, {}, {"request": {"cache_prompt": True}})
    write_rule_table(tmp_path / "rules.json", "a")
    with run_gateway(tmp_path) as gateway:
        write_router(tmp_path)
        wait_until(lambda: count_ready_modes(gateway) == 2)
        [process] = [process for process in list_engine_processes(tmp_path) if "llama" in process.name()]
        process.kill()
        wait_until(lambda: count_ready_modes(gateway) == 0)
        wait_until(lambda: count_ready_modes(gateway) == 2)
        assert [gateway.request_mode(task, max_tokens=1) for task in "aba"] == list("aba")
        rows = gateway.wait_for_log_rows(3)
    assert [bool(row["cached_tokens"]) for row in rows] == [False, True, False]
    assert not list_engine_processes(tmp_path)
