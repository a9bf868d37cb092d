"""Compare the engine time of `rrlab run` with successive halving and with the full grid, on real llama.cpp.

usage: python -m benchmarks.engine_time DIRECTORY [REQUESTS]

The 12 modes are SmolLM2-135M in three formats, with and without prefix caching and n-gram speculation. `llama-server`
must be on PATH. Engine time is the servers' CPU time on one thread, launches and untimed answers included. The
requests are very short, so that the full grid takes 90 minutes. After an interruption, the same command resumes.
"""

import json
import logging
import os
import random
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

import rrlab
from benchmarks.common import print_header, print_row
from benchmarks.halving import compute_export_latency_ms
from rrlab.evaluate.ratios import ComparisonOutcome, compute_ratio
from rrlab.loadgen.patterns import REQUESTS_PER_SLOT
from rrlab.traces.io import read_traces
from tests.support import build_inputs

DEFAULT_REQUEST_COUNT = 900  # at most 1,024
MODEL_DIRECTORY = Path(__file__).parents[1] / ".engines/llamacpp/models"
BASELINE = "f16"
CONCURRENCY_LEVELS = [1, 4]
WEIGHT_FILES = {"f16": "smollm2-135M-f16.gguf", "q8": "smollm2-135M-q8_0.gguf", "q4": "smollm2-135M-q4_0.gguf"}
NGRAM_ARGS = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "2", "--spec-ngram-simple-size-m", "4"]
ADJECTIVES = "red old big new hot cold small fast dark soft tall wild rare calm rich flat".split()  # noqa: SIM905
NOUNS = "cat car city tree book song fish bird road ship game lake star wall door coin".split()  # noqa: SIM905
WINDOW_SIZE = REQUESTS_PER_SLOT * max(CONCURRENCY_LEVELS)
MAX_TOKENS_BY_TASK = {"Name": 1, "Describe": 3, "Find": 2, "Draw": 2}


def write_workload(path, request_count):
    combinations = random.Random(0).sample(list(product(MAX_TOKENS_BY_TASK, ADJECTIVES, NOUNS)), request_count)
    lines = []
    for task, adjective, noun in combinations:
        prompt = f"{task} {adjective} {noun}"
        messages = [{"role": "system", "content": "Help"}, {"role": "user", "content": prompt}]
        request = {"request_id": prompt, "task": task, "messages": messages, "max_tokens": MAX_TOKENS_BY_TASK[task]}
        lines.append(json.dumps(request))
    path.write_text("\n".join(lines))


def build_experiment(workload_path, halving):
    return {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "baseline": BASELINE,
        "workload": {"file": str(workload_path)},
        "collect": {"halving": halving, "together": True, "concurrency": CONCURRENCY_LEVELS},
        "shared": {"engine": "llamacpp", "args": ["--threads", "1", "--parallel", "4", "--ctx-size", "1024"]},
        "grid": {
            "weights": {name: {"model": str(MODEL_DIRECTORY / file)} for name, file in WEIGHT_FILES.items()},
            "cache": {"off": {}, "prefix": {"args": ["--cache-prompt", "--cache-ram", "0"], "lossless": True}},
            "speculation": {"off": {}, "ngram": {"args": NGRAM_ARGS, "lossless": True}},
        },
    }


def get_child_cpu_s():
    times = os.times()
    return times.children_user + times.children_system


def run_design(experiment, output_directory):
    """Return the results of a run, and the CPU time of its servers over this and every interrupted attempt."""
    time_path = output_directory.with_suffix(".cpu_s")
    previous_s = float(time_path.read_text()) if time_path.exists() else 0.0
    start_s = get_child_cpu_s()
    try:
        results = rrlab.run(experiment, out=output_directory, routers=["table"])
    finally:
        engine_s = previous_s + get_child_cpu_s() - start_s
        time_path.write_text(str(engine_s))
    return results, engine_s


def print_false_differences(table):
    """Print how often a mode differs significantly from its twin with speculation, on consecutive requests."""
    matrix = build_inputs(table, BASELINE).matrix
    unordered_matrix = replace(matrix, time_quantiles=np.full(len(matrix), np.nan))
    plain_modes = [mode for mode in matrix.modes if "ngram" not in mode]
    twins = [[matrix.modes.index(mode), matrix.modes.index(f"{mode}+ngram")] for mode in plain_modes]
    print_header("Concurrency", "Requests", "Independent requests assumed", "rrlab")
    for concurrency, request_count in product(CONCURRENCY_LEVELS, (32, 128, 224, 448)):
        rows = table[(table["mode"] == BASELINE) & (table.concurrency == concurrency)]
        request_ids = rows.sort_values("arrival_s").request_id
        differences = []
        for start, twin in product(range(0, len(rows) - request_count + 1, WINDOW_SIZE), twins):
            mask = matrix.keys.request_id.isin(request_ids.iloc[start : start + request_count])
            mask &= matrix.keys.load == str(concurrency)
            latency_ms = np.where(mask, matrix.latency_ms[:, twin].T, np.nan)
            ratios = [compute_ratio(*latency_ms, unordered_matrix), compute_ratio(*latency_ms, matrix)]
            differences.append([ratio.outcome is not ComparisonOutcome.TIE for ratio in ratios])
        print_row(concurrency, request_count, *(f"{share:.0%}" for share in np.mean(differences, axis=0)))


def main(directory, request_count):
    logging.basicConfig(format="%(message)s")
    logging.getLogger("rrlab").setLevel(logging.INFO)
    directory.mkdir(parents=True, exist_ok=True)
    workload_path = directory / "requests.jsonl"
    write_workload(workload_path, request_count)
    designs = {"halving": True, "full-grid": False}
    runs = {
        name: run_design(build_experiment(workload_path, halving), directory / name)
        for name, halving in designs.items()
    }

    full_results, full_engine_s = runs["full-grid"]
    matrix = build_inputs(directory / "full-grid/traces.csv", BASELINE).matrix
    load_name = full_results["deployment"]["load"]
    full_latency_ms = compute_export_latency_ms(full_results, matrix, load_name)
    print_header(
        "Design", "Timed rows", "Untimed rows", "Engine time", "Export", "Its latency on the full grid", "Quality"
    )
    for name, (results, engine_s) in runs.items():
        is_timed = read_traces(directory / name / "traces.csv").latency_ms.notna()
        qualities = [
            f"{mode} {results['policies'][f'static:{mode}']['quality']}" for mode in WEIGHT_FILES if mode != BASELINE
        ]
        print_row(
            name,
            f"{is_timed.sum():,}",
            f"{(~is_timed).sum():,}",
            f"{engine_s:.0f} s ({engine_s / full_engine_s:.0%})",
            ", ".join(results["deployment"]["modes"]),
            f"{compute_export_latency_ms(results, matrix, load_name) / full_latency_ms - 1:+.1%}",
            ", ".join(qualities),
        )
    print_false_differences(read_traces(directory / "full-grid/traces.csv"))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]) if len(sys.argv) > 2 else DEFAULT_REQUEST_COUNT)
