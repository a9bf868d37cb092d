"""The console output of `rrlab collect --dry-run`."""

import shlex

from rrlab.collect import time_estimate
from rrlab.collect.dry_run import DryRun, ModeTarget
from rrlab.errors import format_names
from rrlab.report.console import print_lines
from rrlab.report.progress import format_duration


def print_dry_run(dry_run: DryRun) -> None:
    """Print `dry_run`. The launch commands are not wrapped, so that they can be pasted into a shell."""
    lines = format_dry_run(dry_run)
    mode_count = len(dry_run.modes)
    print(*lines[:mode_count], sep="\n")
    print_lines(*lines[mode_count:])


def format_dry_run(dry_run: DryRun) -> list[str]:
    """Return the lines to print: each mode's server, the size of the collection, and any warnings."""
    lines = [_format_mode(mode) for mode in dry_run.modes]
    lines.append("")
    lines.append(_format_size(dry_run))
    if dry_run.mode_set_count == 1:
        lines.append("The modes run side by side.")
    elif dry_run.mode_set_count is not None:
        lines.append(f"The modes take turns, in {dry_run.mode_set_count} sets.")
    lines += _format_time(dry_run)
    if dry_run.sampled_request_count:
        lines.append(f"Sampled requests, which get an untimed greedy pass too: {dry_run.sampled_request_count:,}.")
    if dry_run.pool_request_count:
        lines.append(
            f"{dry_run.pool_request_count:,} more requests, beyond workload.limit, can settle quality untimed."
        )
    lines.append(_format_sample_sizes(dry_run))
    if dry_run.unscored_group_count:
        lines.append(
            f"{dry_run.unscored_group_count:,} independent requests have no right answer, and are judged by token "
            "disagreement."
        )
    lines.extend(dry_run.warnings)
    lines.extend(f"Not checked before launch: {cause}" for cause in dry_run.skipped_checks)
    return lines + _format_launch_errors(dry_run.modes)


def _format_launch_errors(modes: list[ModeTarget]) -> list[str]:
    """Return one line for each cause, since a missing engine affects every mode."""
    modes_by_cause: dict[str, list[ModeTarget]] = {}
    for mode in modes:
        if mode.launch_error:
            modes_by_cause.setdefault(mode.launch_error, []).append(mode)
    lines = []
    for cause, failed_modes in modes_by_cause.items():
        consequence = (
            "would be dropped" if all(mode.is_droppable for mode in failed_modes) else "nothing would be measured"
        )
        lines.append(f"Cannot launch here: {format_names(mode.name for mode in failed_modes)} ({consequence}): {cause}")
    return lines


def _format_mode(mode: ModeTarget) -> str:
    if mode.command is None:
        return f"{mode.name}: {mode.url}"
    return f"{mode.name}: {shlex.join(mode.command)}"


def _format_size(dry_run: DryRun) -> str:
    rows = f"{dry_run.row_count:,} rows"
    if dry_run.uses_halving:
        rows += " before halving"
    return (
        f"{dry_run.request_count:,} requests x {len(dry_run.modes)} modes under load {', '.join(dry_run.load_names)}: "
        f"{rows}, and at most {dry_run.max_generated_tokens:,} generated tokens."
    )


def _format_time(dry_run: DryRun) -> list[str]:
    expected = dry_run.expected_time
    parts = [f"timing {format_duration(expected.timing.engine_s)}"]
    if expected.answering.row_count:
        parts.append(f"untimed answers {format_duration(expected.answering.engine_s)}")
    if expected.launch_count:
        parts.append(f"launches {format_duration(expected.launch_count * time_estimate.LAUNCH_S)}")
    lines = [f"Estimated time: {format_duration(expected.total_s)} ({', '.join(parts)})."]
    if dry_run.expected_timed_count < dry_run.request_count:
        lines.append(
            f"  Assumes that {dry_run.expected_timed_count:,} requests settle the ranking, and no mode is dropped. "
            f"Timing every request takes {format_duration(dry_run.max_time.total_s)}."
        )
    lines.append(
        f"  Assumes the speed of {time_estimate.REFERENCE_SYSTEM} in every mode: {time_estimate.OUTPUT_TOKEN_MS:g} ms "
        f"an output token, {time_estimate.BATCH_SLOWDOWN:.0%} more for each further request in flight, "
        f"{time_estimate.PROMPT_TOKEN_MS:g} ms a prompt token, outputs of max_tokens up to "
        f"{time_estimate.TYPICAL_OUTPUT_TOKENS}, and {time_estimate.LAUNCH_S:g} s a launch, without downloads. "
        "The progress display uses the measured speed."
    )
    return lines


def _format_sample_sizes(dry_run: DryRun) -> str:
    sizes = ", ".join(f"{size:,} for {share:.0%}" for share, size in dry_run.sample_sizes.items())
    return (
        f"{dry_run.scored_group_count:,} independent requests have a right answer. For an even chance of certifying a "
        f"harmless lossy mode at {dry_run.max_drop_pp} points, the number needed depends on the share of answers "
        f"that the mode changes: about {sizes}."
    )
