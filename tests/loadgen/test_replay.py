import asyncio

import numpy as np
import pytest

from rrlab.engines.client import Endpoint, open_session
from rrlab.loadgen.patterns import Load
from rrlab.loadgen.replay import replay_requests
from rrlab.workloads.requests import Request
from tests.collect.support import echo_prompt
from tests.fake_server import start_fake_server

LOADS = [Load("closed loop", 2), Load("burst", 5), Load("open loop", times_s=np.arange(5) / 100)]


@pytest.mark.parametrize("load", LOADS, ids=lambda load: load.name)
def test_results_are_in_request_order_with_cache_buster(load):
    requests = [
        Request(request_id=str(index), messages=[{"role": "user", "content": str(index)}], max_tokens=1)
        for index in range(5)
    ]

    async def send_requests(url):
        async with open_session() as session:
            return await replay_requests(session, Endpoint(url, "a"), 30, requests, load, cache_buster="m")

    with start_fake_server(echo_prompt) as server:
        results = asyncio.run(send_requests(server.url))
    assert [result.output for result in results] == [f"m {index}" for index in range(5)]
