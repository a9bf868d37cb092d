"""`rrlab calibrate`: fit the simulator's profile to a serving log."""

import glob
from pathlib import Path
from typing import NotRequired, TypedDict, Unpack

from rrlab.capacity.calibration import fit_closed_loop_profile, fit_profile
from rrlab.capacity.profile import STEP_COEFFICIENTS, Profile
from rrlab.capacity.serving_log import ClosedLoopLog, ServingLog, read_serving_log
from rrlab.capacity.traffic import count_fitting_tokens
from rrlab.config.arguments import validate_arguments
from rrlab.config.base import validate_model
from rrlab.errors import InputError
from rrlab.storage.output_directory import OutputDirectory
from rrlab.storage.readers import PathLike
from rrlab.traces.column_mapping import MappingOption


class ServerLimits(TypedDict):
    """The fields of a profile that are known without fitting. `calibrate` describes each."""

    max_seqs: int
    max_batch_tokens: int
    kv_tokens: NotRequired[int | None]
    reload_s: NotRequired[float | None]
    gpus: NotRequired[int]


@validate_arguments
def calibrate(
    log: PathLike,
    *,
    out: PathLike | None = None,
    mode: str | None = None,
    columns: MappingOption = None,
    force: bool = False,
    **limits: Unpack[ServerLimits],
) -> Profile:
    """Fit the simulator's step time to one server's log.

    Args:
        log: A trace table with `arrival_s`, `prompt_tokens`, `output_tokens`, `latency_ms` and, if known, `ttft_ms`.
            A collection with two or more closed-loop loads needs `ttft_ms` instead of `arrival_s`.
        out: The profile to write. None writes nothing.
        mode: The mode to fit. Required if `log` has several.
        columns: The file's own header and unit for a standard column, as in `{"arrival_s": "time:ms"}`.
        force: Replace `out` even if this command did not write it.
        max_seqs: The server's --max-num-seqs. Required.
        max_batch_tokens: The server's --max-num-batched-tokens. Required.
        kv_tokens: The size of its KV cache. Without it, a size is fitted if the log shows one.
        reload_s: The time to switch this mode in. The default is the longest `reload_ms` in the log.
        gpus: The number of GPUs in one replica. The default is 1.

    Returns:
        The fitted profile. Its `calibration` has the range of the log and the remaining errors.

    Raises:
        InputError: `log` or a limit is invalid, or `out` is protected.
    """
    if not out:
        return _fit_log(log, mode, columns, limits)
    output_path = Path(out)
    output = OutputDirectory(
        output_path.parent, "calibrate", [glob.escape(output_path.name)], inputs=[log], force=force
    )
    profile = _fit_log(log, mode, columns, limits)
    with output.stage() as staging_directory:
        profile.save(staging_directory / output_path.name)
    return profile


def _fit_log(path: PathLike, mode: str | None, columns: MappingOption, limits: ServerLimits) -> Profile:
    log = read_serving_log(path, mode, columns)
    template = _build_template(log, limits)
    if log.max_total_tokens > count_fitting_tokens(template):
        raise InputError(
            f"kv_tokens: {template.kv_tokens:,} is too small for {path}, which has a request of "
            f"{log.max_total_tokens:,} tokens; check --kv-tokens"
        )
    if isinstance(log, ClosedLoopLog):
        return fit_closed_loop_profile(log, template)
    return fit_profile(log, template)


def _build_template(log: ServingLog | ClosedLoopLog, limits: ServerLimits) -> Profile:
    """Validate `limits` as a profile, with placeholders for the coefficients."""
    logged_fields = {"mode": log.mode, "reload_s": log.reload_s, "prefix_caching": log.has_prefix_hits}
    fields = {**logged_fields, **dict.fromkeys(STEP_COEFFICIENTS, 1), **limits}
    return validate_model(Profile, fields, "options")
