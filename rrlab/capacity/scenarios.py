"""What-if scenarios: traffic that differs from a plan's in one respect."""

from dataclasses import replace
from enum import StrEnum

import numpy as np

from rrlab.capacity.pool_planner import FIXED_SPLIT_QUANTILES
from rrlab.capacity.traffic import Traffic

CHANGED_SHARE = 0.1  # of the requests
LONG_OUTPUT_TOKENS = 2000


class TrafficScenario(StrEnum):
    """The values are the keys of `what_if` in pools.json."""

    MORE_SHORT = "more_short"
    MORE_LONG = "more_long"
    LONG_OUTPUTS = "long_outputs"


def build_scenarios(traffic: Traffic) -> dict[TrafficScenario, Traffic]:
    """Return `traffic` as changed by each scenario. Short prompts are the shortest 70%, long ones the longest 10%."""
    rng = np.random.default_rng(0)
    max_short_tokens, min_long_tokens = np.quantile(traffic.prompt_tokens, FIXED_SPLIT_QUANTILES)
    short_mask = traffic.prompt_tokens <= max_short_tokens
    long_mask = traffic.prompt_tokens >= min_long_tokens
    long_output_mask = short_mask & (rng.random(len(traffic)) < CHANGED_SHARE)
    min_output_tokens = np.where(long_output_mask, LONG_OUTPUT_TOKENS, 0)
    output_tokens = np.maximum(traffic.output_tokens, min_output_tokens)
    return {
        TrafficScenario.MORE_SHORT: _add_requests(traffic, short_mask, rng),
        TrafficScenario.MORE_LONG: _add_requests(traffic, long_mask, rng),
        TrafficScenario.LONG_OUTPUTS: replace(traffic, output_tokens=output_tokens),
    }


def _add_requests(traffic: Traffic, source_mask: np.ndarray, rng: np.random.Generator) -> Traffic:
    """Add random copies of the requests in `source_mask`, with the arrival time distribution of all requests."""
    added_count = round(CHANGED_SHARE * len(traffic))
    indices = np.arange(len(traffic))
    copied_indices = rng.choice(np.flatnonzero(source_mask), added_count)
    added_arrival_s = np.interp(rng.uniform(0, len(traffic) - 1, added_count), indices, traffic.arrival_s)
    arrival_s = np.concatenate([traffic.arrival_s, added_arrival_s])
    extended = replace(traffic.select_requests(np.concatenate([indices, copied_indices])), arrival_s=arrival_s)
    return extended.select_requests(arrival_s.argsort(kind="stable"))
