"""Measure the gateway's added latency and its memory under 1,000 open streams.

usage: python -m benchmarks.gateway

The latency is compared with that of a minimal aiohttp proxy, on asyncio's event loop and on the gateway's, and
of the LiteLLM proxy.
"""

import asyncio
import http.client
import json
import multiprocessing
import random
import shutil
import socket
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import perf_counter
from urllib.parse import urlsplit

import aiohttp
import numpy as np
import uvloop
from aiohttp import web

from benchmarks.client import EVENTS, OUTPUT_TOKENS, USAGE
from benchmarks.common import print_header, print_row
from benchmarks.texts import TOKENIZER, sample_messages
from rrlab.engines.client import open_session
from rrlab.engines.process import build_listen_args, find_command_process, find_free_port, spawn_supervised
from tests.litellm_proxy import MASTER_KEY, start_litellm_proxy, wait_until_listening
from tests.support import write_rule_table

REQUEST_COUNT = 600
WARM_UP_REQUEST_COUNT = 100
STREAM_COUNT = 1000
MEMORY_SAMPLE_COUNT = 4
MEMORY_SAMPLE_INTERVAL_S = 10
PROMPT_WORD_COUNTS = (100, 4000)
TURN_WORD_COUNTS = [100, 20]  # the answer to a prompt, and the user's reply
MESSAGE = {"role": "assistant", "content": " word" * OUTPUT_TOKENS}
COMPLETION = {"choices": [{"index": 0, "message": MESSAGE, "finish_reason": "length"}], "usage": USAGE}


async def handle_stub_request(request):
    """Respond immediately, or stream without end if the body sets "hold"."""
    body = await request.json()
    if not body.get("stream"):
        return web.json_response(COMPLETION)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with suppress(ConnectionError):
        await response.prepare(request)
        while body.get("hold"):
            await response.write(EVENTS[0])
            await asyncio.sleep(0.25)
        for event in (*EVENTS, b"data: [DONE]\n\n"):
            await response.write(event)
    return response


def make_pass_through_handler(upstream_url):
    """Make a handler that forwards each request unchanged: the least that an aiohttp proxy can do."""
    session = None

    async def forward_request(request):
        nonlocal session
        if session is None:  # a session must be created inside the event loop
            session = aiohttp.ClientSession()
        async with session.post(f"{upstream_url}/chat/completions", data=await request.read()) as upstream:
            if upstream.content_type != "text/event-stream":
                return web.Response(body=await upstream.read(), content_type=upstream.content_type)
            response = web.StreamResponse(headers={"Content-Type": upstream.content_type})
            await response.prepare(request)
            async for block in upstream.content.iter_any():
                await response.write(block)
            return response

    return forward_request


def start_forked_server(handler, create_loop=asyncio.new_event_loop):
    """Serve `handler` in a daemon process, and return its base URL."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)

    def serve_requests():
        app = web.Application()
        app.router.add_post("/v1/chat/completions", handler)
        web.run_app(
            app, sock=listener, print=None, access_log=None, handler_cancellation=True, backlog=4096, loop=create_loop()
        )

    multiprocessing.get_context("fork").Process(target=serve_requests, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}/v1"


@contextmanager
def start_gateway(directory, upstream_url, length_unit):
    """Run the gateway with its request log, and yield its base URL and its process.

    Its rule table reads lengths in `length_unit`, which is "chars" or "tokens".
    """
    directory.mkdir()
    settings = ['model = "m"', 'baseline = "a"', f'modes.a.url = "{upstream_url}"', f'modes.b.url = "{upstream_url}"']
    if length_unit == "tokens":
        settings.append(f'tokenizer = "{TOKENIZER}"')
    (directory / "e.toml").write_text("\n".join(settings))
    rules = [({f"{name}_{length_unit}": {"min": 600}}, "b") for name in ("prefix", "prompt")]
    write_rule_table(directory / "r.json", "a", *rules)

    port = find_free_port()
    command = [sys.executable, "-m", "rrlab", "serve", "e.toml", "--router", "r.json", "--log", "log.jsonl"]
    with spawn_supervised([*command, *build_listen_args(port)], directory / "gateway.log", cwd=directory) as supervisor:
        wait_until_listening(port, supervisor)
        yield f"http://127.0.0.1:{port}/v1", find_command_process(supervisor.pid)


def write_litellm_config(path, upstream_url):
    parameters = {"model": "openai/m", "api_base": upstream_url, "api_key": "none"}
    path.write_text(json.dumps({"model_list": [{"model_name": "m", "litellm_params": parameters}]}))
    return path


def measure_median_latencies_ms(urls, word_count, is_streamed):
    """Return the median latency by name of `urls`, for new prompts of `word_count` words and for their next turns.

    Each request goes to all of `urls`, in a random order.
    """
    connections = {name: http.client.HTTPConnection(urlsplit(url).netloc) for name, url in urls.items()}
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {MASTER_KEY}"}
    rng = random.Random(word_count + is_streamed)
    latencies_ms = {turn: {name: [] for name in urls} for turn in ("new", "continued")}
    for _ in range(REQUEST_COUNT):
        conversation = sample_messages([word_count, *TURN_WORD_COUNTS], rng)
        for turn, messages in (("new", conversation[:1]), ("continued", conversation)):
            body = {"model": "m", "messages": messages, "max_tokens": OUTPUT_TOKENS, "stream": is_streamed}
            encoded_body = json.dumps(body).encode()
            for name in rng.sample(list(connections), len(connections)):
                start_s = perf_counter()
                connections[name].request("POST", "/v1/chat/completions", encoded_body, headers)
                response_body = connections[name].getresponse().read()
                latencies_ms[turn][name].append(1000 * (perf_counter() - start_s))
                assert response_body.count(b"word") == OUTPUT_TOKENS, response_body
    return {
        turn: {name: np.median(values[WARM_UP_REQUEST_COUNT:]) for name, values in latencies_by_name.items()}
        for turn, latencies_by_name in latencies_ms.items()
    }


def report_added_latency(urls):
    """Print each proxy's latency minus that of the first of `urls`, the stub, and as a multiple of the second's."""
    print_header("Added median ms", *list(urls)[1:])
    for word_count in PROMPT_WORD_COUNTS:
        for response_kind, is_streamed in (("whole", False), ("streamed", True)):
            for turn, latencies_ms in measure_median_latencies_ms(urls, word_count, is_streamed).items():
                direct_ms, *proxied_ms = latencies_ms.values()
                reference_ms, *other_ms = (latency_ms - direct_ms for latency_ms in proxied_ms)
                cells = (f"{added_ms:.2f} ({added_ms / reference_ms:.2f}x)" for added_ms in other_ms)
                print_row(f"{word_count:,} words, {turn}, {response_kind}", f"{reference_ms:.2f}", *cells)


async def report_memory_under_streams(url, gateway_process):
    active_streams = set()  # the streams that received data in the current interval

    async def read_stream(session, stream_index):
        body = {"messages": [{"role": "user", "content": str(stream_index)}], "stream": True, "hold": True}
        async with session.post(f"{url}/chat/completions", json=body) as response:
            async for _ in response.content.iter_any():
                active_streams.add(stream_index)

    def print_sample(elapsed_s):
        print_row(elapsed_s, len(active_streams), f"{gateway_process.memory_info().rss / 2**20:.1f}")

    async with open_session() as session:
        print_header("Seconds", "Streams flowing", "Gateway's resident MB")
        print_sample(0)
        tasks = [asyncio.create_task(read_stream(session, index)) for index in range(STREAM_COUNT)]
        for sample_number in range(1, MEMORY_SAMPLE_COUNT + 1):
            active_streams.clear()
            await asyncio.sleep(MEMORY_SAMPLE_INTERVAL_S)
            print_sample(sample_number * MEMORY_SAMPLE_INTERVAL_S)
        for task in tasks:
            task.cancel()


def main(directory):
    stub_url = start_forked_server(handle_stub_request)
    urls = {"direct": stub_url, "Pass-through": start_forked_server(make_pass_through_handler(stub_url))}
    urls["Pass-through, uvloop"] = start_forked_server(make_pass_through_handler(stub_url), uvloop.new_event_loop)
    with ExitStack() as stack:
        urls["rrlab"], gateway_process = stack.enter_context(start_gateway(directory / "chars", stub_url, "chars"))
        urls["rrlab, tokenising"], _ = stack.enter_context(start_gateway(directory / "tokens", stub_url, "tokens"))
        if shutil.which("litellm"):
            config_path = write_litellm_config(directory / "plain.yaml", stub_url)
            urls["LiteLLM"] = stack.enter_context(start_litellm_proxy(config_path))
        report_added_latency(urls)
        asyncio.run(report_memory_under_streams(urls["rrlab"], gateway_process))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
