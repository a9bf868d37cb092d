"""Verify the default export on real llama.cpp engines that share one core: python -m benchmarks.shared_core DIRECTORY.

It needs `llama-server` on PATH and the files of `make engine`. Pin it with taskset, and run nothing else meanwhile.
Finished steps in DIRECTORY are kept, so the same command resumes.
"""

import json
import sys
from pathlib import Path

import tomli_w

import rrlab
from benchmarks.common import print_header, print_row
from rrlab.workflows.verify import verify_router
from rrlab.workloads.synthetic import generate_requests

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = Path(__file__).parents[1] / ".engines/llamacpp/models/smollm2-135M-f16.gguf"
# Batches below 32 tokens use llama.cpp's own kernels instead of BLAS.
SHARED_ARGS = ["--threads", "1", "--parallel", "4", "--ctx-size", "2048", "--ubatch-size", "31"]
# Drafts from short matches are accepted when a text is copied, and wasted on open prompts.
NGRAM_ARGS = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "1", "--spec-ngram-simple-size-m", "12"]
TASKS = ("copy", "chat")
TIMED_REQUESTS = 64
VERIFIED_REQUESTS = 90
UTILIZATIONS = (0.35, 0.65, 0.9)  # of the best single mode's throughput at concurrency 4
SATURATING_CONCURRENCY = 8


def write_experiment(directory):
    """Write an experiment whose distinct requests alternate between TASKS, and return its path."""
    requests = {request.messages[0]["content"]: request for request in generate_requests(8000)}.values()
    requests_by_task = [[request for request in requests if request.task == task] for task in TASKS]
    lines = [
        json.dumps(request.model_dump(include={"request_id", "messages", "max_tokens", "task"}))
        for pair in zip(*requests_by_task, strict=False)
        for request in pair
    ]
    (directory / "requests.jsonl").write_text("\n".join(lines) + "\n")
    experiment = {
        "model": MODEL,
        "tokenizer": MODEL,
        "baseline": "plain",
        "traces": "traces.csv",
        "workload": {"file": "requests.jsonl", "limit": TIMED_REQUESTS},
        "collect": {"concurrency": [1, 4]},
        "shared": {"engine": "llamacpp", "model": str(WEIGHTS), "args": SHARED_ARGS},
        "modes": {"plain": {}, "ngram": {"args": NGRAM_ARGS, "lossless": True}},
    }
    path = directory / "experiment.toml"
    path.write_text(tomli_w.dumps(experiment))
    return path


def verify_load(experiment, name, **load):
    """Return verify.json for one load, measuring it unless that file exists."""
    output_directory = experiment.parent / f"verify-{name}"
    if not (output_directory / "verify.json").exists():
        router = experiment.parent / "out/rules.json"
        verify_router(experiment, out=output_directory, router=router, requests=VERIFIED_REQUESTS, **load)
    return json.loads((output_directory / "verify.json").read_text())


def print_result(result):
    """Print one load. Its prediction is blank if the timings of another load stood in."""
    has_prediction = result["predicted_at"] == result["load"]
    low, high = result["realised_ci"]
    cells = [f"{result['realised']:.2f}x ({low:.2f} to {high:.2f})"]
    cells.append(f"{result['predicted']:.2f}x ({result['prediction_error']:+.1%})" if has_prediction else "")
    for side in ("routed", "single"):
        latency_ms = result["sides"][side]["latency_ms"]
        error = result["predicted_latency_ms"][side] / latency_ms - 1
        cells.append(f"{latency_ms:,.0f} ({error:+.0%})" if has_prediction else f"{latency_ms:,.0f}")
    print_row(result["load"], result["best_static"], *cells)


def main():
    directory = Path(sys.argv[1]).resolve()
    directory.mkdir(parents=True, exist_ok=True)
    experiment = write_experiment(directory)
    results = rrlab.run(experiment, out=directory / "out")
    print(*results["answer"], sep="\n")
    single_name = "static:" + results["deployment"]["by_load"]["4"]["best_static"]
    throughput = 4000 / results["policies"][single_name]["by_load"]["4"]["latency_ms"]

    print_header("Load", "Best single", "Measured gain", "Predicted", "Export ms", "Single ms")
    print_result(verify_load(experiment, "idle", concurrency=1))
    for utilization in UTILIZATIONS:
        print_result(verify_load(experiment, f"{utilization:g}", rate=round(utilization * throughput, 2)))
    print_result(verify_load(experiment, "saturated", concurrency=SATURATING_CONCURRENCY))


if __name__ == "__main__":
    main()
