"""Test collections on real engines. `make engine` installs llama.cpp, and scripts/vllm-cpu.sh installs vLLM."""

import asyncio
import json
import re
import signal
import subprocess
import sys
import time
from statistics import median

import pytest

import rrlab
from rrlab.collect.collector import collect_traces
from rrlab.engines.client import open_session
from rrlab.engines.server import run_server
from rrlab.errors import EngineError
from rrlab.loadgen.warmup import WARM_UP_BODIES
from rrlab.traces.metadata import read_metadata
from rrlab.workflows.experiment import load_experiment
from rrlab.workloads.loading import load_workload
from tests.collect.support import write_json_lines
from tests.engines.support import MODEL, SMALL_LLAMACPP_ARGS, SMALL_VLLM_ARGS, list_engine_processes
from tests.serve.support import wait_until
from tests.support import LLAMACPP_WEIGHTS_PATH

SHARED_PREFIX = " ".join(f"Box {index} holds {index + 3} apples." for index in range(18))
CACHING_LLAMACPP_ARGS = [*SMALL_LLAMACPP_ARGS, "--cache-prompt"]
# A cold cache may still hold the opening of the chat template.
MAX_COLD_CACHED_TOKENS = 31
MIN_WARM_CACHED_TOKENS = 128


def write_engine_experiment(directory, engine, args_by_mode, request_count=3, collect_toml=""):
    """Write an experiment whose requests share a long prefix, and return its path. The baseline is "plain"."""
    requests = [
        {
            "request_id": index,
            "group": "g",
            "messages": [{"role": "user", "content": f"{SHARED_PREFIX} How many apples does box {index} hold?"}],
            "max_tokens": 6,
            "answer": index + 3,
        }
        for index in range(request_count)
    ]
    write_json_lines(directory / "r.jsonl", requests)
    model = LLAMACPP_WEIGHTS_PATH if engine == "llamacpp" else MODEL
    text = f'model = "{model}"\ntokenizer = "{MODEL}"\nbaseline = "plain"\n'
    text += f'[workload]\nfile = "r.jsonl"\n[collect]\n{collect_toml}\n'
    for name, args in args_by_mode.items():
        text += f'[modes.{name}]\nengine = "{engine}"\nargs = {json.dumps(args)}\n'
    (directory / "e.toml").write_text(text)
    return directory / "e.toml"


def assert_prefix_caching(table, repeat_count):
    """Assert that in each repeat the cache is cold for the first request, and then warm only in the mode "cached"."""
    assert set(table.status) == {"ok"}
    assert (table.ttft_ms > table.prefill_ms).all()
    assert (table.latency_ms >= table.ttft_ms).all()
    assert table.output_tokens.between(1, 6).all()
    cached_tokens = table.set_index(["mode", "repeat", "request_id"]).cached_tokens.fillna(0).sort_index()
    assert (cached_tokens["plain"] == 0).all()
    for repeat in range(repeat_count):
        assert cached_tokens["cached", repeat, "0"] <= MAX_COLD_CACHED_TOKENS
        assert cached_tokens["cached", repeat, "1"] >= MIN_WARM_CACHED_TOKENS
    assert (table[table.request_id == "1"].prefix_tokens >= cached_tokens["cached", 0, "1"]).all()


def test_run_launches_measures_and_stops_llamacpp(llamacpp, tmp_path):
    args_by_mode = {"plain": SMALL_LLAMACPP_ARGS, "cached": CACHING_LLAMACPP_ARGS}
    path = write_engine_experiment(tmp_path, "llamacpp", args_by_mode, collect_toml="repeats = 2")
    results = rrlab.run(path, lossless=["cached"], out=tmp_path / "out")
    traces_path = tmp_path / "out/traces.csv"
    table = rrlab.read_traces(traces_path)
    assert_prefix_caching(table, 2)
    assert len(table) == 12
    assert results["baseline_self_similarity"] == 1
    assert read_metadata(traces_path).starts[0].modes["plain"].version
    assert not list_engine_processes(tmp_path)


def test_tokenizer_count_matches_server_count(llamacpp, tmp_path):
    path = write_engine_experiment(tmp_path, "llamacpp", {"plain": SMALL_LLAMACPP_ARGS}, request_count=1)
    tokenizer_table = collect_traces(load_experiment(path), tmp_path / "tokenizer.csv")
    path.write_text(path.read_text().replace("tokenizer =", "# ="))
    server_table = collect_traces(load_experiment(path), tmp_path / "server.csv")
    assert tokenizer_table.prompt_tokens.tolist() == server_table.prompt_tokens.tolist()


def count_journal_rows(journal_path):
    return journal_path.read_text().count('"row"') if journal_path.exists() else 0


def restore_sigint_handler():
    # A shell's background job ignores SIGINT, and so would its children.
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_interrupted_collection_stops_engine_and_resumes_with_warm_cache(llamacpp, tmp_path, traces_path, stop_signal):
    path = write_engine_experiment(tmp_path, "llamacpp", {"plain": CACHING_LLAMACPP_ARGS}, request_count=14)
    journal_path = tmp_path / "t.csv.journal"
    command = [sys.executable, "-m", "rrlab", "collect", path, "--out", traces_path]
    with subprocess.Popen(command, preexec_fn=restore_sigint_handler) as collector:
        wait_until(lambda: count_journal_rows(journal_path) >= 2)
        collector.send_signal(stop_signal)
    wait_until(lambda: not list_engine_processes(tmp_path))
    interrupted_journal = journal_path.read_text()
    assert count_journal_rows(journal_path) < 14

    table = collect_traces(load_experiment(path), traces_path)
    assert journal_path.read_text().startswith(interrupted_journal)
    assert count_journal_rows(journal_path) == len(table) == 14
    assert (table.cached_tokens.iloc[1:] >= MIN_WARM_CACHED_TOKENS).all()


def test_llamacpp_launch_failure_quotes_cause(llamacpp, tmp_path, traces_path):
    path = write_engine_experiment(tmp_path, "llamacpp", {"plain": ["--no-such-flag"]})
    with pytest.raises(EngineError, match=r"mode 'plain': llamacpp exited while starting .*--no-such-flag"):
        collect_traces(load_experiment(path), traces_path)


def test_time_sliced_llamacpp_has_cold_cache_in_every_pass(llamacpp, tmp_path, traces_path):
    batched_args = ["--threads", "1", "--parallel", "2", "--ctx-size", "1024", "--cache-prompt"]
    args_by_mode = {"plain": CACHING_LLAMACPP_ARGS, "batched": batched_args}
    collect_toml = "concurrency = [1, 2]\nrates = [1]\ntogether = false"
    path = write_engine_experiment(tmp_path, "llamacpp", args_by_mode, 2, collect_toml)
    table = collect_traces(load_experiment(path), traces_path, budget_s=600)
    assert set(table.status) == {"ok"}
    assert len(table) == 12
    assert (table.groupby(["mode", "load"]).cached_tokens.min() <= MAX_COLD_CACHED_TOKENS).all()
    metadata = read_metadata(traces_path)
    assert {probe.mode for probe in metadata.probes} == {"plain", "batched"}
    assert all(launch.load_s >= 0 and launch.memory_mb > 100 for launch in metadata.launches)


def test_mode_that_llamacpp_rejects_is_dropped(llamacpp, tmp_path, traces_path):
    args_by_mode = {"plain": SMALL_LLAMACPP_ARGS, "invalid": ["--no-such-flag"]}
    path = write_engine_experiment(tmp_path, "llamacpp", args_by_mode, collect_toml="together = false")
    assert set(collect_traces(load_experiment(path), traces_path)["mode"]) == {"plain"}
    assert "--no-such-flag" in read_metadata(traces_path).get_launch_failures()["invalid"]


def test_vllm_passes_are_isolated_by_salt_without_restart(vllm, tmp_path, traces_path):
    args_by_mode = {"plain": SMALL_VLLM_ARGS, "cached": [*SMALL_VLLM_ARGS, "--enable-prefix-caching"]}
    path = write_engine_experiment(tmp_path, "vllm", args_by_mode, collect_toml="repeats = 2\nconcurrency = [1, 2]")
    table = collect_traces(load_experiment(path), traces_path)
    assert_prefix_caching(table[table["load"] == "1"], 2)
    assert table[table["load"] == "2"].memory_pressure.max() > 0
    assert len(read_metadata(traces_path).launches) == 2
    wait_until(lambda: not list_engine_processes(tmp_path))


def test_presets_without_triton_generate_on_vllm(vllm, tmp_path, traces_path):
    shared_args = [*SMALL_VLLM_ARGS, "--max-num-seqs", "1", "--no-enable-chunked-prefill", "--no-async-scheduling"]
    path = write_engine_experiment(tmp_path, "vllm", {}, request_count=1)
    shared_toml = f'[shared]\nengine = "vllm"\nargs = {json.dumps(shared_args)}\n'
    modes_toml = '[modes]\nplain = {preset = ["fp16", "batching", "chunked_prefill"]}\ncached = {preset = "prefix"}'
    path.write_text(path.read_text() + shared_toml + modes_toml)
    table = collect_traces(load_experiment(path), traces_path)
    assert table.status.tolist() == ["ok", "ok"]
    assert table.output_tokens.min() > 0


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--kv-cache-memory-bytes", "1M"], "No available memory for the cache blocks"),
        (["--max-model-len", "100000"], "greater than the derived max_model_len"),
    ],
)
def test_vllm_launch_failure_quotes_cause(vllm, tmp_path, traces_path, args, cause):
    path = write_engine_experiment(tmp_path, "vllm", {"plain": [*SMALL_VLLM_ARGS, *args]})
    with pytest.raises(EngineError, match=f"vllm exited while starting .*{cause}"):
        collect_traces(load_experiment(path), traces_path)


async def read_generated_token_count(server):
    return float(re.search(rb"vllm:generation_tokens_total\{.*\} (\S+)", await server.fetch_metrics())[1])


def test_ttft_and_token_counts_match_vllm_metrics(vllm, tmp_path):
    """The transport delay is estimated by a round trip to /tokenize, which runs no model."""
    experiment = load_experiment(write_engine_experiment(tmp_path, "vllm", {"plain": SMALL_VLLM_ARGS}, 12))
    results = []
    round_trips_ms = []

    async def send_workload():
        async with open_session() as session, run_server(experiment, "plain", session, tmp_path) as server:
            await server.generate_completion(WARM_UP_BODIES[0], 60)
            initial_token_count = await read_generated_token_count(server)
            tokenize_url = server.endpoint.build_root_url("/tokenize")
            for request in load_workload(experiment.workload):
                results.append(await server.generate_completion(request.build_body(), 60))
                start_s = time.perf_counter()
                async with session.post(tokenize_url, json={"messages": request.messages}) as response:
                    assert (await response.json())["count"] == results[-1].prompt_tokens
                round_trips_ms.append(1000 * (time.perf_counter() - start_s))
            return await read_generated_token_count(server) - initial_token_count

    generated_token_count = asyncio.run(send_workload())
    assert sum(result.output_tokens for result in results) == generated_token_count
    server_ttft_ms = median(result.queue_ms + result.prefill_ms for result in results)
    difference_ms = median(result.ttft_ms - result.queue_ms - result.prefill_ms for result in results)
    transport_ms = median(round_trips_ms)
    print(f"server TTFT {server_ttft_ms:.1f} ms, difference {difference_ms:.1f} ms, transport {transport_ms:.1f} ms")
    assert 0 < difference_ms <= max(0.05 * server_ttft_ms, transport_ms)
