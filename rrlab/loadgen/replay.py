"""Replay of a workload against one endpoint: a gateway or an engine."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import aiohttp

from rrlab.engines.client import Endpoint, GenerationResult, generate_completion
from rrlab.loadgen.patterns import Load, run_closed_loop, run_open_loop
from rrlab.workloads.requests import Request, add_cache_buster


async def replay_requests(
    session: aiohttp.ClientSession,
    endpoint: Endpoint,
    timeout_s: float,
    requests: Sequence[Request],
    load: Load,
    cache_buster: str = "",
) -> list[GenerationResult]:
    """Send `requests` to `endpoint` under `load`, each with its task label.

    Args:
        session: The HTTP session to send with.
        endpoint: The gateway or engine.
        timeout_s: The timeout of each request.
        requests: The requests, in order of arrival.
        load: The load pattern.
        cache_buster: Text to prepend to every prompt. The prompts then miss the cache entries of an earlier replay,
            and still share prefixes with each other.

    Returns:
        One result for each request, in the order of `requests`. A failure is a result with an error status.
    """
    results_by_index: dict[int, GenerationResult] = {}

    async def send_request(index: int, marker: str) -> GenerationResult:
        request = requests[index]
        body = request.build_body()
        if marker:
            body = add_cache_buster(body, marker)
        return await generate_completion(session, replace(endpoint, task=request.task), body, timeout_s)

    async def send_measured(index: int, _scheduled_s: float | None = None) -> None:
        results_by_index[index] = await send_request(index, cache_buster)

    async def send_filler(filler_number: int) -> bool:
        result = await send_request(filler_number % len(requests), f"{cache_buster}{filler_number}.")
        return not result.error

    indices = range(len(requests))
    if load.concurrency is None:
        await run_open_loop([(index, load.times_s[index]) for index in indices], send_measured)
    elif load.concurrency >= len(requests):
        await asyncio.gather(*(send_measured(index) for index in indices))
    else:
        await run_closed_loop(iter(indices), load.concurrency, send_measured, send_filler)
    return [results_by_index[index] for index in indices]
