"""Measure the collector's throughput and its first-token overhead, against a stub that responds immediately.

usage: python -m benchmarks.client
"""

import json
import multiprocessing
import socket
import tempfile
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import numpy as np
from aiohttp import web

from benchmarks.common import print_header, print_row
from rrlab.collect.collector import collect_traces
from rrlab.workflows.experiment import load_experiment

OUTPUT_TOKENS = 16
USAGE = {"prompt_tokens": 9, "completion_tokens": OUTPUT_TOKENS, "total_tokens": 9 + OUTPUT_TOKENS}
TOKEN_CHUNK = {"choices": [{"index": 0, "delta": {"content": " word"}}]}
FINAL_CHUNK = {"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}], "usage": USAGE}
EVENTS = [f"data: {json.dumps(chunk)}\n\n".encode() for chunk in [*[TOKEN_CHUNK] * OUTPUT_TOKENS, FINAL_CHUNK]]
RAW_REQUEST = b"POST /v1/chat/completions HTTP/1.1\r\nHost: stub\r\nContent-Length: 2\r\n\r\n{}"


async def handle_completion(request):
    await request.read()
    response = web.StreamResponse()
    with suppress(ConnectionError):  # the collector cancels its filler requests
        await response.prepare(request)
        for event in EVENTS:
            await response.write(event)
    return response


def serve_stub(listener):
    """Serve chat completions on the socket `listener` until the process is terminated."""
    app = web.Application()
    app.router.add_post("/v1/chat/completions", handle_completion)
    web.run_app(app, sock=listener, print=None, access_log=None, handler_cancellation=True)


def collect_from_stub(directory, port, request_count, concurrency):
    """Return the trace table of one collection."""
    experiment_path = directory / "experiment.toml"
    experiment_path.write_text(f"""
        model = "m"
        baseline = "a"
        modes.a.url = "http://127.0.0.1:{port}/v1"
        collect.concurrency = [{concurrency}]
        workload.shapes = [{{task = "t", count = {request_count}, prompt = 128, output = {OUTPUT_TOKENS}}}]
    """)
    return collect_traces(load_experiment(experiment_path), directory / f"{concurrency}.csv")


def measure_socket_ttft_ms(port, request_count):
    """Return first-token times on a plain socket, which are the stub's share of the collector's."""
    times_ms = []
    with socket.create_connection(("127.0.0.1", port)) as connection:
        for _ in range(request_count):
            received = b""
            start_s = perf_counter()
            connection.sendall(RAW_REQUEST)
            while b"word" not in received:
                received += connection.recv(65536)
            times_ms.append(1000 * (perf_counter() - start_s))
            while not received.endswith(b"0\r\n\r\n"):
                received += connection.recv(65536)
    return times_ms


def main(directory):
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    port = listener.getsockname()[1]
    multiprocessing.get_context("fork").Process(target=serve_stub, args=[listener], daemon=True).start()

    collector_ttft_ms = collect_from_stub(directory, port, request_count=2000, concurrency=1).ttft_ms
    socket_ttft_ms = measure_socket_ttft_ms(port, request_count=2000)
    print_header("First token, ms", "Median", "p99")
    for name, times_ms in (("a plain socket", socket_ttft_ms), ("the collector", collector_ttft_ms)):
        print_row(name, *(f"{value:.2f}" for value in np.percentile(times_ms, [50, 99])))

    print_header("In flight", "Rows a second, journal included")
    for concurrency in (64, 512):
        table = collect_from_stub(directory, port, request_count=20_000, concurrency=concurrency)
        duration_s = (table.arrival_s + table.latency_ms / 1000).max() - table.arrival_s.min()
        print_row(concurrency, f"{(table.status == 'ok').sum() / duration_s:,.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
