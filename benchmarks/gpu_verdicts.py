"""The default verdict on each public table of GPU timings: python -m benchmarks.gpu_verdicts."""

import sys

import rrlab
from benchmarks.common import get_reference_file, print_header, print_row

# Each table's baseline and lossless modes, as its source describes them.
TABLES = {
    "l4-speculation-fp8": ("bf16", ["bf16+dflash", "bf16+eager", "bf16+dflash+eager"]),
    "l20-speculation": ("nospec", ["dspark7", "dspark7-adaptive", "eagle3-5"]),
    "rtx5080-w4": ("bf16", ["bf16+eager"]),
    "rtx4060ti-energy": ("q8_0", []),
    "quantization-study": ("fp16", []),
    "spec-bench": ("vanilla", ["draft_68m", "eagle"]),
    "requestrouter-a100": ("fp16_baseline", ["prefix_caching", "speculative_decoding"]),
    "requestrouter-a100-smoke": (
        "fp16_baseline",
        ["chunked_prefill", "cuda_graphs", "prefix_caching", "speculative_decoding"],
    ),
}


def describe_fastest_mode(results):
    """Name the mode with the highest speed-up under the verdict's load, whatever its quality and coverage."""
    records = {
        name.removeprefix("static:"): record["by_load"][results["deployment"]["load"]]
        for name, record in results["policies"].items()
        if name.startswith("static:")
    }
    mode = max(records, key=lambda name: records[name]["speedup"] or 0)
    if [mode] == results["deployment"]["modes"]:
        return "the export"
    record = records[mode]
    return f"{mode}, {record['speedup']:.2f}x: {record['quality']}, timed on {record['coverage']:.0%}"


def main():
    if get_reference_file("traces") is None:
        sys.exit("RRLAB_REFERENCE_DATA must name the directory of public data files")
    print_header("Table", "Load", "Placement", "Modes", "Over the baseline", "Fastest mode there")
    for name, (baseline, lossless) in TABLES.items():
        traces = get_reference_file(f"traces/{name}.csv")
        results = rrlab.run(traces=traces, baseline=baseline, lossless=lossless, out=None)
        deployment = results["deployment"]
        speedup = deployment["by_load"][deployment["load"]]["speedup"]
        modes = ", ".join(deployment["modes"])
        print_row(
            name, deployment["load"], deployment["placement"], modes, f"{speedup:.2f}x", describe_fastest_mode(results)
        )


if __name__ == "__main__":
    main()
