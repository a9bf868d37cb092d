"""Checks on a collection's metadata that qualify a comparison between its modes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import median_high

from rrlab.config.engine_args import parse_flags
from rrlab.traces.metadata import CollectionMetadata, DriftProbeRecord, EarlyStopRecord, ModeDescription

MAX_PROBE_DRIFT = 0.1
# `serve` and `model` name the weights; the other two do not affect speed.
NEUTRAL_SETTINGS = ("serve", "model", "gpu-memory-utilization", "enable-per-request-metrics")
_MASKED_VALUE = "***"


def list_metadata_warnings(metadata: CollectionMetadata, baseline: str) -> list[str]:
    """Return the warnings for the top of a report: confounding settings, machine drift, and missing energy."""
    warnings = list_confounding_warnings(metadata.get_modes(), baseline)
    drift = compute_probe_drift(metadata.probes)
    if drift > MAX_PROBE_DRIFT:
        warnings.append(
            f"The modes took turns, and a repeated probe's time moved by {drift:.0%} meanwhile, so smaller "
            "differences between modes may be the machine's drift."
        )
    mismatches = metadata.energy_mismatches
    if mismatches:
        ratio = median_high(record.ratio for record in mismatches)
        warnings.append(
            f"Energy is blank in {len(mismatches):,} measurement windows, where the energy counter of the "
            f"{mismatches[0].card} was {ratio:.0%} of its integrated power. On some drivers, a monitor that polls the "
            "counter makes it lose energy: stop any such monitor, and run rrlab doctor --energy."
        )
    return warnings


def list_metadata_notes(metadata: CollectionMetadata) -> list[str]:
    """Return notes on the modes that could not be launched or that ignore `ignore_eos`, and on halving."""
    notes = describe_launch_failures(metadata) + describe_early_stops(metadata.early_stops)
    dropped_modes = metadata.get_dropped_modes()
    if dropped_modes:
        notes.append(f"Measured on the first requests only, since they won nowhere: {', '.join(dropped_modes)}.")
    if metadata.settled_loads:
        load_names = dict.fromkeys(record.load for record in metadata.settled_loads)
        notes.append(
            f"Timing under load {', '.join(load_names)} ended once the modes were ranked by mean latency. "
            "Set collect.halving = false to time every request."
        )
    return notes


def describe_launch_failures(metadata: CollectionMetadata) -> list[str]:
    """Return one sentence for each mode that was dropped because it could not be launched."""
    return [
        f"Mode {mode!r} was dropped, and is tried again on resume. It could not be launched: {cause}"
        for mode, cause in metadata.get_launch_failures().items()
    ]


def describe_early_stops(records: Iterable[EarlyStopRecord]) -> list[str]:
    """Return one sentence for each mode whose server ignores `ignore_eos`."""
    sentences = []
    for record in {record.mode: record for record in records}.values():
        length = "early" if record.output_tokens is None else f"after {record.output_tokens:,.0f} tokens"
        sentences.append(
            f"The server of mode {record.mode!r} ignores ignore_eos: an output that should have {record.max_tokens:,} "
            f"tokens ended {length}. Its latencies are those of shorter outputs than the workload specifies."
        )
    return sentences


def list_confounding_warnings(modes: Mapping[str, ModeDescription], baseline: str) -> list[str]:
    """Return one warning for each setting that `find_confounding_settings` finds."""
    return [
        f"The baseline differs from every other mode in {setting}, which none of them claims, so every speed-up "
        "includes that setting's effect."
        for setting in find_confounding_settings(modes, baseline)
    ]


def find_confounding_settings(modes: Mapping[str, ModeDescription], baseline: str) -> list[str]:
    """Return the flags and variables in which `baseline` differs from all other modes, and that none of them claims.

    The result is empty unless rrlab launches every mode, because a running server's settings are unknown.
    """
    other_modes = [mode for name, mode in modes.items() if name != baseline]
    if baseline not in modes or not other_modes or not all(mode.command for mode in modes.values()):
        return []

    baseline_settings = _parse_launch_settings(modes[baseline])
    other_settings = [_parse_launch_settings(mode) for mode in other_modes]
    exempt_names = set(NEUTRAL_SETTINGS)
    for mode in other_modes:
        exempt_names.update(mode.claims)

    confounding_names = []
    for name in baseline_settings | other_settings[0]:
        other_values = {settings.get(name) for settings in other_settings}
        if name in exempt_names or len(other_values) > 1 or baseline_settings.get(name) in other_values:
            continue
        # With only one other mode, the flags that it sets are the subject of the comparison.
        if len(other_modes) > 1 or other_values == {None}:
            confounding_names.append(name)
    return confounding_names


def _parse_launch_settings(mode: ModeDescription) -> dict[str, str]:
    command = mode.command or []
    settings = parse_flags(command[1:])
    for name, digest in mode.settings.env.items():
        settings[name] = digest or _MASKED_VALUE
    return settings


def compute_probe_drift(probes: Iterable[DriftProbeRecord]) -> float:
    """Return the relative spread (max / min - 1) of repeated probe latencies, or 0 if no probe was repeated.

    A slower machine slows every mode's probe, so the result is the median over the (mode, device) pairs.
    """
    latencies_by_server: defaultdict[tuple[str, str | None], list[float]] = defaultdict(list)
    for probe in probes:
        latencies_by_server[probe.mode, probe.device].append(probe.latency_ms)
    spreads = []
    for latencies_ms in latencies_by_server.values():
        if len(latencies_ms) > 1:
            spreads.append(max(latencies_ms) / min(latencies_ms) - 1)
    return median_high(spreads) if spreads else 0.0
