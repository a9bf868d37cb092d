"""Format the output of `rrlab doctor`."""

from rrlab.engines.diagnostics import SystemReport

ENERGY_DESCRIPTIONS = {
    "counter": "energy from its counter; `rrlab doctor --energy` checks it",
    "power": "energy from sampled power, since it has no counter",
    None: "no energy reading, so energy stays blank",
}


def format_system_report(report: SystemReport) -> list[str]:
    """Return one line for the CPU, each GPU, each engine and the benchmark sources."""
    machine = report.machine
    lines = [f"CPU: {machine['cpu']}, {machine['cores']} cores, {machine['memory_gb']} GB"]
    for gpu in report.gpus:
        lines.append(
            f"GPU: {gpu.name} ({gpu.uuid}), {gpu.free_gb:.0f} GB free, {ENERGY_DESCRIPTIONS[gpu.energy_source]}"
        )
    if not report.gpus:
        lines.append("GPU: none that NVML can see, so energy stays blank")
    for engine in report.engines:
        if engine.path:
            lines.append(f"Engine {engine.name}: {engine.path}, version {engine.version or 'unknown'}")
        else:
            lines.append(f"Engine {engine.name}: {engine.executable} is not on PATH")
    if report.has_datasets_library:
        lines.append("Benchmarks: from the hub or files")
    else:
        lines.append("Benchmarks: from files; the hub needs rrlab[datasets]")
    lines.append("Modes given by `url` need none of these.")
    return lines
