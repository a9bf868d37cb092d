"""Measure what pooling saves on public traces, simulated on an A100's profile. Requires RRLAB_REFERENCE_DATA.

usage: python -m benchmarks.pools [REPORT_DIRECTORY]

The first case of each trace writes its report under REPORT_DIRECTORY.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

import rrlab
from benchmarks.common import get_reference_file, print_header, print_row
from benchmarks.simulator import calibrate_a100
from rrlab.capacity.traffic import LENGTH_COLUMNS, read_demand

AZURE_CONVERSATION = "arrivals/AzureLLMInferenceTrace_conv.csv"
AZURE_CODE = "arrivals/AzureLLMInferenceTrace_code.csv"
MOONCAKE = "arrivals/mooncake-conversation.jsonl"
MOONCAKE_STRIDE = 5
LIMIT_NAMES = ("max_ttft_ms", "ttft_ms_per_1k", "max_tbt_ms")
LIMITS = ((1000, 500, 50), (200, 250, 50))
MORE_LIMITS = {
    "azure-code": ((1000, 500, 200), (1000, 500, 25), (200, 250, 25)),
    "heavy-tailed-mix": ((1000, 500, 200),),
}
NOTE = "Qwen3-4B on vLLM 0.29 and an A100 80 GB, calibrated on a run that single-gpu-inference-lab's authors recorded."


def write_heavy_tailed_mix(path):
    """Write Azure's conversations together with every fifth Mooncake request, and return `path`."""
    conversations = read_demand(get_reference_file(AZURE_CONVERSATION)).table
    long_requests = read_demand(get_reference_file(MOONCAKE)).table[::MOONCAKE_STRIDE]
    mix = pd.concat([conversations, long_requests])[["arrival_s", *LENGTH_COLUMNS]]
    mix.sort_values("arrival_s", kind="stable").to_csv(path, index=False)
    return path


def print_case(trace_name, limits, plans):
    gpu_counts = [plan["gpus"] if plan else None for plan in plans.values()]
    unpooled_gpus, _, searched_gpus = gpu_counts
    print_row(
        trace_name,
        "{} + {}".format(*limits),
        limits[-1],
        *(gpu_count or "cannot" for gpu_count in gpu_counts),
        len(plans["searched"]["pools"]) if searched_gpus else "",
        f"{unpooled_gpus / searched_gpus:.2f}x" if unpooled_gpus and searched_gpus else "",
    )


def main(directory, report_directory):
    profile_path = directory / "a100.json"
    calibrate_a100(directory).model_copy(update={"mode": "bf16", "note": NOTE}).save(profile_path)
    # Each trace's file, and the factor by which its arrivals are accelerated.
    traces = {
        "azure-code": (get_reference_file(AZURE_CODE), 20),
        "heavy-tailed-mix": (write_heavy_tailed_mix(directory / "mix.csv"), 10),
        "azure-conversation": (get_reference_file(AZURE_CONVERSATION), 20),
        "mooncake": (get_reference_file(MOONCAKE), 4),
    }
    print_header("Trace", "First token", "Between tokens", "Unpooled", "70/20/10", "Searched", "Pools", "Saving")
    for trace_name, (path, speed) in traces.items():
        for limits in (*LIMITS, *MORE_LIMITS.get(trace_name, ())):
            out = report_directory / f"pools-{trace_name}" if report_directory and limits == LIMITS[0] else None
            options = dict(zip(LIMIT_NAMES, limits, strict=True))
            plans = rrlab.pools(path, profiles=[profile_path], speed=speed, out=out, force=True, **options)["fleets"]
            print_case(f"{trace_name}, {speed}x", limits, plans)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), Path(sys.argv[1]) if len(sys.argv) > 1 else None)
