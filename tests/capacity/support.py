"""Profiles and arrivals for the capacity tests."""

import numpy as np
import pandas as pd

from rrlab.capacity.deployment_simulator import EngineSpec, simulate_deployment
from rrlab.capacity.profile import Profile
from rrlab.capacity.request_work import RequestWork, estimate_idle_costs
from rrlab.capacity.traffic import Traffic

COEFFICIENTS = {"step_ms": 10, "prefill_token_ms": 0.1, "decode_seq_ms": 1, "context_token_ms": 0.001}
BATCH_LIMITS = {"max_seqs": 64, "max_batch_tokens": 512}


def make_profile(**changes):
    return Profile(**{"mode": "m", **COEFFICIENTS, **BATCH_LIMITS, **changes})


def write_profile(path, **changes):
    make_profile(**changes).save(path)
    return path


def make_arrivals(count, rate, seed=0, long_share=0.1):
    """Return Poisson arrivals at `rate` a second, of which `long_share` have prompts of 3,000 tokens or more."""
    rng = np.random.default_rng(seed)
    long_mask = rng.random(count) < long_share
    prompt_tokens = np.where(long_mask, rng.integers(3000, 6000, count), rng.integers(20, 400, count))
    output_tokens = rng.integers(1, 120, count)
    arrival_s = rng.exponential(1 / rate, count).cumsum()
    return pd.DataFrame({"arrival_s": arrival_s, "prompt_tokens": prompt_tokens, "output_tokens": output_tokens})


def write_arrivals(path, table):
    table.to_csv(path, index=False)
    return path


def make_work(table, *profiles):
    """Return the work that `profiles` predict for the requests in `table`."""
    costs = [estimate_idle_costs(Traffic.from_table(table), profile) for profile in profiles]
    return RequestWork(profiles, np.column_stack(costs))


def simulate_single_engine(work, **load):
    """Send each request of `work` once to one engine that runs its first mode."""
    request_count = len(work.costs)
    choices = np.zeros((request_count, 1), int)
    return simulate_deployment(work, [EngineSpec((0,), 0)], choices, np.arange(request_count), **load)


def make_traces(profile, requests, concurrencies=(), rates=()):
    """Return the trace table that collecting `requests` on `profile` gives. `requests` arrive at 1 a second."""
    work = make_work(requests, profile)
    rows = requests.assign(request_id=requests.index.astype(str), mode=profile.mode)
    loads = {str(count): {"concurrency": count} for count in concurrencies}
    loads |= {f"poisson-{rate}": {"arrival_s": requests.arrival_s.to_numpy() / rate} for rate in rates}
    tables = []
    for name, load in loads.items():
        simulation = simulate_single_engine(work, **load)
        columns = {"arrival_s": np.nan, "concurrency": simulation.in_flight_counts, **load}
        tables.append(rows.assign(load=name, latency_ms=simulation.latency_ms, ttft_ms=simulation.ttft_ms, **columns))
    return pd.concat(tables, ignore_index=True)
