"""Measure the simulator's error on real runs that it was not calibrated on, and its speed.

usage: python -m benchmarks.simulator
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import rrlab
from benchmarks.common import get_reference_file, print_header, print_row, time_call
from rrlab.capacity.deployment_simulator import EngineSpec, simulate_deployment
from rrlab.capacity.request_work import RequestWork, estimate_idle_costs
from rrlab.capacity.trace_calibration import calibrate_from_traces
from rrlab.capacity.traffic import Traffic
from rrlab.config.experiment import get_bundled_experiment_path, read_experiment
from rrlab.workflows.import_traces import import_traces

RTX_4090_LIMITS = {"max_seqs": 256, "max_batch_tokens": 2048, "kv_tokens": 41408}
RTX_PRO_6000_LIMITS = {"max_seqs": 128, "max_batch_tokens": 2048, "kv_tokens": 450_544, "gpus": 2}
A100_LIMITS = {"max_seqs": 256, "max_batch_tokens": 2048, "kv_tokens": 450_000}
CPU_LIMITS = {"max_seqs": 16, "max_batch_tokens": 512, "kv_tokens": 11_648}
A100_CALIBRATION_RUN = "mixed-b2048"
# Each run's token budget.
A100_RUNS = {
    **{f"mixed-b{budget}": budget for budget in (2048, 512, 1024, 4096, 8192)},
    **dict.fromkeys(("azure-code-x0.25", "azure-code-x0.5", "mooncake-x0.1"), 2048),
}
CLOSED_LOOP_TABLES = ("rtx5080-w4", "l4-speculation-fp8", "l20-speculation")
PROFILE_NAME = "profile.json"
ERROR_COLUMNS = ("Requests", "Mean latency", "p95", "Mean first token")


def import_log(directory, name):
    """Import one of LLMServingSim's runs, and return its trace table."""
    return import_traces(
        [("bf16", get_reference_file(f"serving/{name}/requests.jsonl"))], directory / f"{name}.csv"
    ).table


def read_a100_run(name):
    """Return the rows of an A100 run that had no prefix hits, and those whose hits were not recorded."""
    table = rrlab.read_traces(get_reference_file(f"serving/a100-qwen3-4b/{name}.csv"))
    unknown_mask = table.task.eq("agent") if "task" in table else np.ones(len(table), bool)
    return table[~unknown_mask], table[unknown_mask]


def calibrate_table(directory, table, engine_limits):
    rrlab.write_traces(table, directory / "calibration.csv")
    return rrlab.calibrate(directory / "calibration.csv", **engine_limits)


def calibrate_a100(directory):
    return calibrate_table(directory, read_a100_run(A100_CALIBRATION_RUN)[0], A100_LIMITS)


def summarize_latency(table):
    return np.array([table.latency_ms.mean(), table.latency_ms.quantile(0.95), table.ttft_ms.mean()])


def compute_errors(directory, profile, table, first_compared_row=0):
    """Simulate `table`, and return the relative errors of `summarize_latency` from `first_compared_row` on."""
    profile.save(directory / PROFILE_NAME)
    rrlab.write_traces(table, directory / "test.csv")
    simulated_table, _ = rrlab.simulate(directory / "test.csv", profiles=[directory / PROFILE_NAME])
    measured_rows = table.sort_values("arrival_s", kind="stable")[first_compared_row:]
    return summarize_latency(simulated_table[first_compared_row:]) / summarize_latency(measured_rows) - 1


def report_error(directory, name, profile, table, first_compared_row=0):
    errors = compute_errors(directory, profile, table, first_compared_row)
    print_row(name, len(table) - first_compared_row, *(f"{error:+.1%}" for error in errors))


def report_a100(directory):
    profile = calibrate_a100(directory)
    for index, title in enumerate(("A100 run", "A100 rows with unknown prefix hits")):
        print_header(title, *ERROR_COLUMNS)
        for name, budget in A100_RUNS.items():
            table = read_a100_run(name)[index]
            if len(table):
                report_error(directory, name, profile.model_copy(update={"max_batch_tokens": budget}), table)


def predict_held_out_load(mode_table, concurrency):
    """Return the error of mean latency at `concurrency` when calibrated on the other loads, or None if that fails."""
    (mode,) = mode_table["mode"].unique()
    held_out_mask = mode_table.concurrency == concurrency
    calibration = calibrate_from_traces(mode_table[~held_out_mask], [mode])
    if calibration.failures:
        return None
    held_out = mode_table[held_out_mask]
    profile = calibration.models[mode].profile
    costs = estimate_idle_costs(Traffic.from_table(held_out.assign(arrival_s=0.0)), profile)
    simulation = simulate_deployment(
        RequestWork([profile], costs[:, np.newaxis]),
        [EngineSpec((0,), 0)],
        np.zeros((len(held_out), 1), int),
        np.arange(len(held_out)),
        concurrency=int(concurrency),
    )
    return simulation.latency_ms.mean() / held_out.latency_ms.mean() - 1


def report_held_out_loads():
    print_header("Table", "Load left out", "Modes", "Not calibrated", "Median error", "Largest error")
    for name in CLOSED_LOOP_TABLES:
        table = rrlab.read_traces(get_reference_file(f"traces/{name}.csv"))
        table = table[table.groupby("mode").concurrency.transform("nunique") >= 3]
        for concurrency in sorted(table.concurrency.unique())[1:]:
            mode_tables = [rows for _, rows in table.groupby("mode") if rows.concurrency.eq(concurrency).any()]
            outcomes = [predict_held_out_load(rows, concurrency) for rows in mode_tables]
            errors = [error for error in outcomes if error is not None]
            summary = (f"{np.median(np.abs(errors)):.1%}", f"{max(errors, key=abs):+.1%}")
            print_row(name, f"{concurrency:g}", len(outcomes), len(outcomes) - len(errors), *summary)


def report_speed(directory, arrivals_path):
    profile_path = directory / PROFILE_NAME

    def simulate_in_process():
        rrlab.simulate(arrivals_path, profiles=[profile_path], replicas=[4])

    def simulate_in_subprocess():
        args = ["simulate", arrivals_path, "--profile", profile_path, "--replicas=4", "--out", directory / "s.csv"]
        subprocess.run([sys.executable, "-m", "rrlab", *args], check=True, capture_output=True)

    print_header("Azure's 19,366 requests on 4 replicas", "Median seconds")
    for name, function in (
        ("rrlab.simulate, reading included", simulate_in_process),
        ("rrlab simulate, as a process", simulate_in_subprocess),
    ):
        print_row(name, f"{np.median([time_call(function) for _ in range(5)]):.2f}")


def main(directory):
    print_header("Calibrated on, and tested on", *ERROR_COLUMNS)
    cpu_experiment = read_experiment(get_bundled_experiment_path().with_name("capacity-cpu.toml"))
    cpu_loads = list(rrlab.read_traces(cpu_experiment.traces).groupby("load"))
    for (fitted_load, fitted_table), (tested_load, tested_table) in (cpu_loads, cpu_loads[::-1]):
        profile = calibrate_table(directory, fitted_table, CPU_LIMITS)
        report_error(directory, f"CPU: {fitted_load}, {tested_load}", profile, tested_table)

    azure_path = get_reference_file("arrivals/AzureLLMInferenceTrace_conv.csv")
    if not azure_path:
        return
    log = import_log(directory, "rtxpro6000-qwen3-32b")
    report_error(directory, "RTX PRO 6000: all, all", calibrate_table(directory, log, RTX_PRO_6000_LIMITS), log)
    log = import_log(directory, "rtx4090-llama-3.1-8b")
    profile = calibrate_table(directory, log[:150], RTX_4090_LIMITS)
    report_error(directory, "RTX 4090: first half, second half", profile, log, first_compared_row=150)
    report_error(directory, "RTX 4090: all, all", calibrate_table(directory, log, RTX_4090_LIMITS), log)
    report_speed(directory, azure_path)
    report_a100(directory)
    report_held_out_loads()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
