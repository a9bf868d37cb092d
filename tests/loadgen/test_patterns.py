import asyncio

import numpy as np
import pytest

from rrlab.config.experiment import CollectionConfig
from rrlab.loadgen.patterns import build_loads, run_closed_loop


def test_closed_loop_holds_concurrency_until_last_item_completes():
    durations = np.random.default_rng(0).integers(3, 32, 100)
    in_flight = set()
    final_concurrency = {}

    async def simulate_request(key, duration):
        in_flight.add(key)
        for _ in range(duration):
            await asyncio.sleep(0)
        final_concurrency[key] = len(in_flight)
        in_flight.remove(key)
        return True

    def send_item(index):
        return simulate_request(index, durations[index])

    def send_filler(number):
        return simulate_request(("filler", number), durations[number])

    asyncio.run(run_closed_loop(iter(range(10)), 4, send_item, send_filler))
    assert [final_concurrency[index] for index in range(10)] == [4] * 10


def test_poisson_intervals_are_exponential_at_given_rate():
    [load] = build_loads(CollectionConfig(rates=[4]), 20_000)
    intervals_s = np.diff(load.times_s)
    assert intervals_s.mean() == pytest.approx(0.25, rel=0.03)
    assert intervals_s.std() == pytest.approx(0.25, rel=0.03)


@pytest.mark.parametrize(
    ("file_name", "request_count", "second_arrival_s"),
    [("AzureLLMInferenceTrace_conv.csv", 19_366, 4.314579), ("mooncake-conversation.jsonl", 12_031, 0)],
)
def test_public_arrival_file_is_replayed(reference_directory, file_name, request_count, second_arrival_s):
    config = CollectionConfig(replay=[{"file": reference_directory / "arrivals" / file_name}])
    [load] = build_loads(config, request_count)
    assert load.times_s[:2].tolist() == pytest.approx([0, second_arrival_s])
    assert load.times_s[-1] == pytest.approx(3600, rel=0.05)
