"""Build traces of engines whose behaviour under load is known in closed form."""

from typing import NamedTuple

import numpy as np
import pandas as pd

import rrlab

TASKS = ("chat", "code")
OUTPUT_TOKENS = 60
PROMPT_TOKENS = 100
PREFILL_TOKEN_MS = 0.02


class Engine(NamedTuple):
    """A step takes `step_ms` plus `sequence_ms` for each request, and emits `tokens_per_step` for chat and for code."""

    step_ms: float = 7
    sequence_ms: float = 0.15
    tokens_per_step: tuple[float, float] = (1, 1)


PLAIN = Engine()
# Faster on code, slower on chat, and slower on both in a large batch.
SPECULATIVE = Engine(9, 1.2, (1, 3))


def make_load_traces(engines, concurrencies=(1, 8), request_count=120, **values_by_mode):
    """Return closed-loop timings of each of `engines` alone. `values_by_mode` adds a column from {mode: value}."""
    rng = np.random.default_rng(0)
    task_indices = np.arange(request_count) % len(TASKS)
    tables = []
    for mode, engine in engines.items():
        step_counts = (OUTPUT_TOKENS - 1) / np.array(engine.tokens_per_step)[task_indices]
        for concurrency in concurrencies:
            step_ms = engine.step_ms + engine.sequence_ms * concurrency
            ttft_ms = step_ms + PREFILL_TOKEN_MS * PROMPT_TOKENS
            columns = {
                "request_id": [f"q{index}" for index in range(request_count)],
                "mode": mode,
                "task": np.array(TASKS)[task_indices],
                "concurrency": concurrency,
                "prompt_tokens": PROMPT_TOKENS,
                "output_tokens": OUTPUT_TOKENS,
                "ttft_ms": ttft_ms,
                "latency_ms": ttft_ms + step_counts * step_ms * rng.lognormal(0, 0.02, request_count),
            }
            tables.append(pd.DataFrame(columns | {name: values[mode] for name, values in values_by_mode.items()}))
    return pd.concat(tables, ignore_index=True)


def create_options(traces, **options):
    """Return the keywords of `rrlab.run` for `traces`, in which every mode is lossless."""
    lossless = sorted(set(traces["mode"]) - {"plain"})
    return {"traces": traces, "baseline": "plain", "lossless": lossless, "routers": ["tree"], **options}


def run_traces(traces, out=None, **options):
    return rrlab.run(out=out, **create_options(traces, **options))
