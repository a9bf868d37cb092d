"""Determine which modes have the same output distribution, because they differ only in lossless settings."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from rrlab.config.engine_args import parse_flag_groups
from rrlab.config.experiment import Experiment
from rrlab.config.speculation import list_lossy_speculation, remove_draft_limit, uses_scheduler_plugin
from rrlab.engines.launch import get_model
from rrlab.engines.registry import ENGINES
from rrlab.storage.hashing import hash_value

LOSSLESS_REQUEST_FIELDS = frozenset({"cache_prompt", "cache_salt", "id_slot", "priority", "user"})
LOSSLESS_VARIABLE_PATTERN = re.compile(
    r"""
    \w+_VISIBLE_DEVICES | CUDA_(DEVICE_ORDER|HOME) | \w+_THREADS | OMP_\w+ | NCCL_\w+ | PYTORCH_\w*ALLOC_CONF
    | \w+_CACHE(_DIR|_ROOT)? | HF_\w+ | \w+_API_KEY | TRANSFORMERS_OFFLINE | TOKENIZERS_PARALLELISM
    | PATH | LD_LIBRARY_PATH | TMPDIR | PYTHONUNBUFFERED
    | VLLM_(SERVER_DEV_MODE|NO_USAGE_STATS|LOGGING_LEVEL|WORKER_MULTIPROC_METHOD|CPU_KVCACHE_SPACE|CPU_OMP_THREADS_BIND)
    | LLAMA_ARG_(CTX_SIZE|N_PARALLEL|N_GPU_LAYERS|BATCH|UBATCH)
    """,
    re.VERBOSE,
)


def select_output_settings(
    engine_name: str | None, args: Sequence[str], request_fields: Mapping[str, Any], env: Mapping[str, str | None]
) -> dict[str, Any]:
    """Return the settings that are not known to be lossless, each under a name for messages.

    A flag maps to the list of its values, because some flags can be repeated. All flags of an unknown engine are kept.
    """
    engine = ENGINES.get(engine_name or "")
    settings: dict[str, Any] = {}
    for group in parse_flag_groups(args):
        if uses_scheduler_plugin(group.arguments):  # It only shortens drafts.
            continue
        if engine is None or not engine.is_lossless_flag(group):
            settings.setdefault(f"--{group.name}", []).append(group.value)
    lossy_speculation = list_lossy_speculation(args, env)
    if lossy_speculation:
        # The draft model and the draft length then determine the outputs too.
        settings["lossy speculation"] = [
            f"{group.name}={group.value}"
            for group in parse_flag_groups(args)
            if engine and engine.is_speculation_flag(group.name)
        ]
    else:
        request_fields = remove_draft_limit(request_fields)
    for name, value in request_fields.items():
        if name not in LOSSLESS_REQUEST_FIELDS:
            settings[f"request.{name}"] = value
    for name, value in env.items():
        if not LOSSLESS_VARIABLE_PATTERN.fullmatch(name):
            settings[f"env.{name}"] = value
    return settings


def label_distributions(experiment: Experiment) -> dict[str, str]:
    """Map each mode to the first mode of `experiment` that has its output distribution, which may be itself."""
    labels: dict[str, str] = {}
    label_by_key: dict[Hashable, str] = {}
    for mode_name in experiment.modes:
        keys = list(_iterate_distribution_keys(experiment, mode_name))
        labels[mode_name] = next((label_by_key[key] for key in keys if key in label_by_key), mode_name)
        for key in keys:
            label_by_key.setdefault(key, labels[mode_name])
    return labels


def _iterate_distribution_keys(experiment: Experiment, mode_name: str) -> Iterable[Hashable]:
    """Yield values of which any one, if two modes share it, shows that their distributions are equal."""
    mode = experiment.modes[mode_name]
    if mode.engine:
        settings = select_output_settings(mode.engine, mode.args, mode.request, mode.env)
        yield mode.engine, mode.executable, PurePath(get_model(experiment, mode_name)), hash_value(settings)
    if mode.lossy_parts is not None:
        yield "grid", tuple(mode.lossy_parts), tuple(list_lossy_speculation(mode.args, mode.env))
