"""Time each command as a process, and its Python function after a warm-up call, at two input sizes.

usage: python -m benchmarks.commands [REQUESTS...]

The engines dominate the time of serve, verify, gate and reproduce. benchmarks.gateway measures the gateway's overhead.
Heavy modules are imported only in child processes, because a child's peak memory starts at its parent's.
"""

import json
import multiprocessing
import shlex
import shutil
import socket
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import rrlab
from benchmarks.common import measure_command, print_header, print_row, time_call
from benchmarks.scale import write_scale_traces

TRACE_FLAGS = "--traces t.csv --baseline fp16"
TRACE_OPTIONS = {"traces": "t.csv", "baseline": "fp16"}
ENGINE_LIMITS = {"max_seqs": 64, "max_batch_tokens": 512, "kv_tokens": 40_000}
# Each command line, with its Python equivalent if it has one. A command can read the outputs of earlier ones.
COMMANDS = {
    "--help": None,
    "doctor": None,
    f"run {TRACE_FLAGS} --lossless variant1": lambda: rrlab.run(**TRACE_OPTIONS, lossless=["variant1"]),
    f"evaluate out/rules.json {TRACE_FLAGS}": lambda: rrlab.evaluate_router("out/rules.json", **TRACE_OPTIONS),
    f"compare out/rules.json out/routers/tree.json {TRACE_FLAGS}": lambda: rrlab.compare(
        "out/rules.json", "out/routers/tree.json", **TRACE_OPTIONS
    ),
    "explain out/rules.json task=chat": lambda: rrlab.load("out/rules.json").explain(task="chat"),
    "export out/rules.json --to python --out r.py": lambda: rrlab.export_router("out/rules.json", "python", "again.py"),
    "drift out/rules.json --traces t.csv": None,
    f"tune {TRACE_FLAGS}": lambda: rrlab.tune(**TRACE_OPTIONS, out="out/again"),
    "ablate plan.toml": lambda: rrlab.ablate("plan.toml"),
    "merge t.csv --out merged.parquet": lambda: rrlab.write_traces(rrlab.read_traces("t.csv"), "copy.parquet"),
    "import a=a.json b=b.json --baseline a --out i.csv": None,
    "init --command 'vllm serve m' --requests r.jsonl": None,
    "collect e.toml --dry-run": None,
    "collect e.toml --out c.csv": lambda: rrlab.collect_traces("e.toml", out="out/again/c.csv"),
    "rescore e.toml --traces c.csv --out d.csv": None,
    "simulate a.csv --profile p.json --out s.csv": lambda: rrlab.simulate("a.csv", profiles=["p.json"], out="s.csv"),
    "summary s.csv": None,
    "calibrate s.csv --max-seqs 64 --max-batch-tokens 512 --kv-tokens 40000 --out q.json": lambda: rrlab.calibrate(
        "s.csv", **ENGINE_LIMITS
    ),
    "pools a.csv --profile p.json --max-ttft-ms 1500 --max-tbt-ms 50 --speed 10": lambda: rrlab.pools(
        "a.csv", profiles=["p.json"], max_ttft_ms=1500, max_tbt_ms=50, speed=10
    ),
}


def write_inputs(request_count, directory, stub_url):
    """Write the files that `COMMANDS` read."""
    import numpy as np
    import pandas as pd

    write_scale_traces(request_count, directory / "t.csv")
    (directory / "plan.toml").write_text('traces = "t.csv"\nbaseline = "fp16"\nrouters = ["tree"]\nvary.seeds = [0, 1]')

    rng = np.random.default_rng(request_count)
    lengths = {
        "prompt_tokens": rng.lognormal(6, 1, request_count).clip(1, 8000),
        "output_tokens": rng.geometric(0.01, request_count),
    }
    arrivals = pd.DataFrame({"arrival_s": rng.exponential(0.2, request_count).cumsum(), **lengths})
    arrivals.round(2).to_csv(directory / "a.csv")
    step_costs = {"step_ms": 15, "prefill_token_ms": 0.08, "decode_seq_ms": 0.05, "context_token_ms": 1e-4}
    (directory / "p.json").write_text(json.dumps({"mode": "m", **step_costs, **ENGINE_LIMITS}))

    texts = [" ".join(map(str, rng.integers(1000, size=100))) for _ in range(request_count)]
    write_experiment(directory, texts, stub_url)
    write_vllm_bench_result(directory / "a.json", texts)
    # Equal outputs are compared much faster, so half of the second mode's differ.
    changed_texts = [text.replace(" ", " and ", index % 2) for index, text in enumerate(texts)]
    write_vllm_bench_result(directory / "b.json", changed_texts)


def write_experiment(directory, prompts, stub_url):
    lines = (json.dumps({"prompt": prompt, "max_tokens": 16, "answer": "word"}) for prompt in prompts)
    (directory / "r.jsonl").write_text("\n".join(lines))
    (directory / "e.toml").write_text(f"""
        model = "m"
        baseline = "a"
        workload.file = "r.jsonl"
        modes.a.url = "{stub_url}"
        collect.concurrency = [64]
    """)


def write_vllm_bench_result(path, outputs):
    request_count = len(outputs)
    result = {"completed": request_count, "num_prompts": request_count, "request_rate": 1, "generated_texts": outputs}
    for key, value in {"input_lens": 100, "output_lens": 100, "ttfts": 0.1, "latencies": 1.0, "errors": ""}.items():
        result[key] = [value] * request_count
    path.write_text(json.dumps(result))


def run_stub(listener):
    from benchmarks.client import serve_stub

    serve_stub(listener)


def time_function(function, directory):
    """Return the seconds that `function` takes in `directory` as a table cell, which is empty if it is None."""
    if function is None:
        return ""
    with chdir(directory):
        shutil.rmtree("out/again", ignore_errors=True)  # otherwise `tune` and `collect` resume
        return f"{time_call(function):.2f}"


def main(request_counts, root_directory):
    context = multiprocessing.get_context("spawn")
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    stub_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    context.Process(target=run_stub, args=[listener], daemon=True).start()

    directories = [root_directory / str(request_count) for request_count in request_counts]
    usages_by_command = {command: [] for command in COMMANDS}
    for request_count, directory in zip(request_counts, directories, strict=True):
        directory.mkdir()
        writer = context.Process(target=write_inputs, args=(request_count, directory, stub_url))
        writer.start()
        writer.join()
        for command, usages in usages_by_command.items():
            usages.append(measure_command(*shlex.split(command), cwd=directory))

    titles = ("Seconds", "Peak GB", "In Python")
    print_header("Command", *(f"{title}, {count:,}" for title in titles for count in request_counts))
    for command, function in COMMANDS.items():
        time_function(function, directories[0])  # the warm-up call
        usages = usages_by_command[command]
        print_row(
            "collect --dry-run" if "--dry-run" in command else command.split()[0],
            *(usage.elapsed_s for usage in usages),
            *(usage.peak_gb for usage in usages),
            *(time_function(function, directory) for directory in directories),
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main([int(argument) for argument in sys.argv[1:]] or [2_000, 20_000], Path(temporary_directory))
