"""Measure the time and peak memory of `rrlab run` as a process, from a CSV file to the report.

usage: python -m benchmarks.scale [REQUESTS...]

A first table compares a run on 1,000 requests with a process that only imports the libraries. The two alternate.
The traces are written by another process, because a child's peak memory starts at its parent's.
"""

import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import measure_command, print_header, print_row, time_call

IMPORT_STATEMENT = (
    "import lightgbm, matplotlib.figure, numba, pandas, pyarrow, scipy.stats, sklearn.linear_model, torch"
)
RATIO_REQUEST_COUNT = 1000
RATIO_ROUND_COUNT = 3
REGRESSION_RATES = [0, 0, 0, 0, 0.002, 0.01, 0.02, 0.05]  # by mode; the lossy ones make the run calibrate quality


def write_scale_traces(request_count, path, has_several_loads=True):
    """Write scored traces of eight modes to the CSV file `path`. With several loads, a run trains twice."""
    import numpy as np
    import pandas as pd

    from tests.scenarios import SCENARIOS, build_traces

    features, latency = SCENARIOS["near ties"].sample(request_count, seed=7000)
    if not has_several_loads:
        features = features.drop(columns=["concurrency", "memory_pressure"])
    rng = np.random.default_rng(7000)
    is_baseline_correct = rng.random(request_count) < 0.7
    scores = {}
    for mode, regression_rate in zip(latency, REGRESSION_RATES, strict=True):
        is_correct = is_baseline_correct & (rng.random(request_count) >= regression_rate)
        scores[mode] = is_correct.astype(int)
    build_traces(features, latency.round(3), score=pd.DataFrame(scores)).to_csv(path, index=False)


def prepare_run(request_count, directory, has_several_loads=True):
    """Write traces to `directory`, and return the arguments of a run on them."""
    traces_path = directory / "t.csv"
    writer = multiprocessing.Process(target=write_scale_traces, args=(request_count, traces_path, has_several_loads))
    writer.start()
    writer.join()
    lossless_flags = [f"--lossless=variant{number}" for number in (1, 2, 3)]
    return ["run", "--traces", traces_path, "--baseline=fp16", *lossless_flags, "--out", directory]


def print_import_ratios(directory):
    print_header("Traces", "Import, seconds", "Run, seconds", "Ratio")
    for label, has_several_loads in (("one load", False), ("several loads", True)):
        arguments = prepare_run(RATIO_REQUEST_COUNT, directory, has_several_loads)
        import_times_s = []
        run_times_s = []
        for _ in range(RATIO_ROUND_COUNT):
            import_times_s.append(time_call(subprocess.check_call, [sys.executable, "-c", IMPORT_STATEMENT]))
            run_times_s.append(float(measure_command(*arguments).elapsed_s))
        import_s = statistics.median(import_times_s)
        run_s = statistics.median(run_times_s)
        print_row(f"{RATIO_REQUEST_COUNT:,} x 8, {label}", f"{import_s:.1f}", f"{run_s:.1f}", f"{run_s / import_s:.2f}")


def main(request_counts, directory):
    print_import_ratios(directory)
    print_header("Traces", "Seconds", "Peak GB")
    print_row("bundled", *measure_command("run", "--out", directory))
    for request_count in request_counts:
        print_row(f"{request_count:,} x 8", *measure_command(*prepare_run(request_count, directory)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main([int(argument) for argument in sys.argv[1:]] or [10_000, 100_000, 1_000_000], Path(temporary_directory))
