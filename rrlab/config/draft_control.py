"""Edit a speculating vLLM launch so that its draft length varies: by batch size, by confidence or by request.

Each function raises a ValueError that names a setting with which the edited launch would fail.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rrlab.config.engine_args import get_flag, override_flags, parse_flags, remove_flags
from rrlab.config.speculation import (
    LENGTH_KEY,
    METRICS_FLAG,
    PLUGIN_SCHEDULER,
    SCHEDULE_KEY,
    SCHEDULER_FLAG,
    VLLM_SPECULATION_FLAG_PATTERN,
    SpeculativeConfig,
    parse_speculative_config,
    set_speculative_config,
    uses_scheduler_plugin,
)

MAX_DRAFTED_BATCH_SIZE = 4
LAST_RANGE_END = 256  # vLLM applies the last range's draft length to all larger batches too.
ADAPTIVE_KEY = "enable_adaptive_verification"
TENSOR_PARALLEL_FLAGS = ("tensor-parallel-size", "tp")
PIPELINE_PARALLEL_FLAGS = ("pipeline-parallel-size", "pp")
DATA_PARALLEL_FLAGS = ("data-parallel-size", "dp")
PARALLELISM_FLAGS = (TENSOR_PARALLEL_FLAGS, PIPELINE_PARALLEL_FLAGS, DATA_PARALLEL_FLAGS)
PLUGIN_METHODS = ("ngram", "draft_model")


class ScheduleStep(NamedTuple):
    """The draft length of the batches from `min_batch_size` up to the next step's."""

    min_batch_size: int
    draft_length: int


def add_batch_schedule(args: Sequence[str]) -> list[str]:
    """Return `args` with a schedule that drafts only in batches of up to `MAX_DRAFTED_BATCH_SIZE` requests."""
    config = _require_speculation(args)
    if uses_scheduler_plugin(args):
        raise ValueError(f"the scheduler plug-in is not tested with `{SCHEDULE_KEY}`")
    if config.get(SCHEDULE_KEY):
        raise ValueError(f"--speculative-config already has `{SCHEDULE_KEY}`")
    steps = [ScheduleStep(1, config[LENGTH_KEY]), ScheduleStep(MAX_DRAFTED_BATCH_SIZE + 1, 0)]
    return set_batch_schedule(args, steps)


def set_batch_schedule(args: Sequence[str], steps: Sequence[ScheduleStep]) -> list[str]:
    """Return `args` with the schedule `steps`, which start at batch size 1 and are in increasing order."""
    config = _require_speculation(args)
    if _is_parallel(args, DATA_PARALLEL_FLAGS):
        raise ValueError("with --data-parallel-size above 1, no batch size equals the number of requests in flight")
    last_start = steps[-1].min_batch_size
    max_batch_size = get_flag(args, "max-num-seqs") or ""
    if max_batch_size.isdecimal() and int(max_batch_size) < last_start:
        raise ValueError(
            f"the draft length changes at batch size {last_start}, which --max-num-seqs {max_batch_size} never reaches"
        )
    range_ends = [step.min_batch_size - 1 for step in steps[1:]]
    range_ends.append(max(LAST_RANGE_END, last_start))
    ranges = [[step.min_batch_size, end, step.draft_length] for step, end in zip(steps, range_ends, strict=True)]
    max_length = max(step.draft_length for step in steps)
    return set_speculative_config(args, config | {LENGTH_KEY: max_length, SCHEDULE_KEY: ranges})


def enable_adaptive_verification(args: Sequence[str]) -> list[str]:
    """Return `args` with adaptive verification, which verifies only the draft tokens that are likely to be accepted."""
    config = _require_speculation(args)
    if "ngram" in str(config.get("method") or config.get("model")):
        raise ValueError("n-gram drafts have no acceptance estimates; use a draft model or the method `suffix`")
    if uses_scheduler_plugin(args):
        raise ValueError(f"the scheduler plug-in is not tested with `{ADAPTIVE_KEY}`")
    if get_flag(args, "enforce-eager") == "on":
        raise ValueError("vLLM needs CUDA graphs for it; add the preset 'cuda_graphs'")
    if get_flag(args, "enable-lora") == "on" or _is_parallel(args, PIPELINE_PARALLEL_FLAGS):
        raise ValueError("vLLM rejects it with --enable-lora, and with --pipeline-parallel-size above 1")
    return set_speculative_config(args, config | {ADAPTIVE_KEY: True})


def enable_scheduler_plugin(args: Sequence[str], scheduler: str = PLUGIN_SCHEDULER) -> list[str]:
    """Return `args` with the plug-in's class `scheduler`. The plug-in checks vLLM's resolved settings at launch."""
    config = _require_speculation(args)
    if config.get("method") not in PLUGIN_METHODS:
        raise ValueError(
            f"the scheduler plug-in needs the `method` {' or '.join(PLUGIN_METHODS)}, got {config.get('method')!r}"
        )
    for key in (SCHEDULE_KEY, ADAPTIVE_KEY):
        if config.get(key):
            raise ValueError(f"the scheduler plug-in is not tested with `{key}`")
    for flags in PARALLELISM_FLAGS:
        if _is_parallel(args, flags):
            raise ValueError(f"the scheduler plug-in is not tested with --{flags[0]} above 1")
    if get_flag(args, SCHEDULER_FLAG) and not uses_scheduler_plugin(args):
        raise ValueError(f"the scheduler plug-in would replace the class in --{SCHEDULER_FLAG}")
    return override_flags(args, ["--no-async-scheduling", f"--{SCHEDULER_FLAG}", scheduler])


def disable_speculation(args: Sequence[str]) -> list[str]:
    """Return `args` without the flags that configure speculation or require it."""
    return remove_flags(args, [METRICS_FLAG, *filter(VLLM_SPECULATION_FLAG_PATTERN.fullmatch, parse_flags(args))])


def _require_speculation(args: Sequence[str]) -> SpeculativeConfig:
    config = parse_speculative_config(args)
    if config is None:
        raise ValueError(
            "the mode does not speculate; add the preset 'ngram' or 'speculative', or --speculative-config"
        )
    return config


def _is_parallel(args: Sequence[str], flag_aliases: Sequence[str]) -> bool:
    return get_flag(args, *flag_aliases) not in (None, "1")
