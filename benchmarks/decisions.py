"""Time one routing decision, and compare it with an empty call and with the training libraries' predict.

usage: python -m benchmarks.decisions [CALLS]
"""

import gc
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter_ns, process_time

import numpy as np

import rrlab
from benchmarks.common import print_header, print_row, time_call
from benchmarks.request_decisions import BODY_COUNT, report_bodies, report_conversations
from rrlab.ablation.library_inference import build_library_routes
from rrlab.learn.fitting import Fitting
from tests.scenarios import SCENARIOS, build_traces, sample_features
from tests.support import build_inputs

ROUND_COUNT = 7
ROUTER_NAMES = ("table", "rule-tuned", "tree", "gbm", "mlp")
LIBRARY_NAMES = {"tree": "scikit-learn tree", "gbm": "LightGBM", "mlp": "PyTorch"}
LOAD_SCRIPT = """
import sys, time
start_s = time.perf_counter()
import rrlab
rrlab.load(sys.argv[1])
print(time.perf_counter() - start_s)
"""


def route_nothing(
    *, task=None, prompt_tokens=None, max_tokens=None, prefix_tokens=None, concurrency=None, memory_pressure=None
):
    """Do nothing, to measure the cost of the call itself."""


def measure_mean_us(route, rows):
    # Explicit keywords, as a caller writes them: unpacking a dict would add to the time.
    start_s = process_time()
    for task, prompt_tokens, max_tokens, prefix_tokens, concurrency, memory_pressure in rows:
        route(
            task=task,
            prompt_tokens=prompt_tokens,
            max_tokens=max_tokens,
            prefix_tokens=prefix_tokens,
            concurrency=concurrency,
            memory_pressure=memory_pressure,
        )
    return (process_time() - start_s) / len(rows) * 1e6


def measure_p99_us(route, rows):
    """Time each call separately, so that the result includes one clock read."""
    times_ns = []
    for task, prompt_tokens, max_tokens, prefix_tokens, concurrency, memory_pressure in rows:
        start_ns = perf_counter_ns()
        route(
            task=task,
            prompt_tokens=prompt_tokens,
            max_tokens=max_tokens,
            prefix_tokens=prefix_tokens,
            concurrency=concurrency,
            memory_pressure=memory_pressure,
        )
        times_ns.append(perf_counter_ns() - start_ns)
    return np.percentile(times_ns, 99) / 1000


def measure_batch_us(router, features):
    """Return the median time per request of `route_batch`."""
    return np.median([time_call(router.route_batch, features) for _ in range(3)]) / len(features) * 1e6


def measure_load_s(path):
    """Return the median time that a new process takes to import rrlab and load the router at `path`."""
    command = [sys.executable, "-c", LOAD_SCRIPT, path]
    return np.median([float(subprocess.run(command, capture_output=True, check=True).stdout) for _ in range(3)])


def report_routers(router_directory, features, rows):
    """Print the table of rrlab's routers, and return each one's mean microseconds per call."""
    paths = {name: router_directory / f"{name}.json" for name in ROUTER_NAMES}
    routers = {name: rrlab.load(path) for name, path in paths.items()}
    gc.freeze()  # otherwise the garbage collector traverses `rows` during a timed call
    routes = {"empty call": route_nothing} | {name: router.route for name, router in routers.items()}
    rounds_us = [[measure_mean_us(route, rows) for route in routes.values()] for _ in range(ROUND_COUNT)]
    means_us = dict(zip(routes, np.median(rounds_us, axis=0), strict=True))

    print_header("Router", "Mean µs", "p99 µs", "Empty calls", "Batch, µs a request", "Load in a new process, s")
    for name, route in routes.items():
        router_cells = ["", ""]
        if name in routers:
            router_cells = [f"{measure_batch_us(routers[name], features):.2f}", f"{measure_load_s(paths[name]):.2f}"]
        relative_time = means_us[name] / means_us["empty call"]
        p99_us = measure_p99_us(route, rows)
        print_row(name, f"{means_us[name]:.2f}", f"{p99_us:.2f}", f"{relative_time:.1f}", *router_cells)
    print(f"\nThe table has {len(routers['table'].rules)} rules, and the tree {len(routers['tree'].rules)}.")
    return means_us


def report_libraries(inputs, rows, router_means_us):
    matrix = inputs.matrix
    config = inputs.config
    fitting = Fitting(matrix.features, config.objective.compute_costs(matrix), matrix.modes, matrix.groups, 0)
    print_header("Library's predict", "Mean µs", "p99 µs", "Over rrlab's")
    for name, route in build_library_routes(fitting, config.hyperparameters).items():
        mean_us = measure_mean_us(route, rows)
        p99_us = measure_p99_us(route, rows)
        print_row(LIBRARY_NAMES[name], f"{mean_us:.0f}", f"{p99_us:.0f}", f"{mean_us / router_means_us[name]:.0f}x")


def main(call_count, output_directory):
    traces = build_traces(*SCENARIOS["under load"].sample(2000, seed=6000))
    modes = list(traces["mode"].unique())
    rrlab.run(traces=traces, baseline="fp16", lossless=modes, out=output_directory)
    features = sample_features(call_count, np.random.default_rng(6001))
    features = features.astype(dict.fromkeys(["prompt_tokens", "max_tokens", "prefix_tokens", "concurrency"], int))
    rows = list(features.itertuples(index=False, name=None))
    router_means_us = report_routers(output_directory / "routers", features, rows)
    table = rrlab.load(output_directory / "routers/table.json")
    report_bodies(table, rows, partial(measure_mean_us, route_nothing, rows[:BODY_COUNT]), output_directory)
    report_conversations(output_directory)
    report_libraries(build_inputs(traces, "fp16", lossless=modes), rows, router_means_us)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000, Path(temporary_directory))
