"""Estimate each mode's device memory, and choose launch settings with which several modes fit together."""

import logging
import math
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import psutil

from rrlab.config.experiment import Experiment
from rrlab.config.modes import Mode
from rrlab.config.servers import get_server_names, group_modes_by_server, merge_server_settings
from rrlab.engines.base import MemoryConfig
from rrlab.engines.checkpoints import ModelConfig, measure_weights_bytes, read_model_config
from rrlab.engines.launch import check_launchable, count_required_gpus, expand_variables, get_model, make_mode_error
from rrlab.engines.memory import MAX_PREFILL_TOKENS, MemoryFootprint, SlidingWindow
from rrlab.engines.registry import get_engine
from rrlab.errors import InputError
from rrlab.hardware import gpu
from rrlab.hardware.gpu import MB

logger = logging.getLogger(__name__)

SHARE_RESOLUTION = 1e4  # A device share is written with four decimals.
DEFAULT_SLOT_COUNT = 4  # llama.cpp's, if --parallel is not set
# With prefix caching, vLLM holds two recurrent states of a request. A third covers the padding of its pages.
MIN_POOL_REQUEST_COUNT = 3


@dataclass(frozen=True)
class DeviceMemory:
    """The memory that modes run in.

    Attributes:
        limit_bytes: What the modes may use together.
        total_bytes: The size that an engine's device share refers to.
    """

    limit_bytes: float
    total_bytes: float


@dataclass(frozen=True)
class ModePlan:
    """A mode with the settings to launch it with, and the name and memory of its server, which it may share."""

    mode: Mode
    footprint: MemoryFootprint
    server_name: str


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory of a mode with its settings as written.

    Attributes:
        footprint: What the mode occupies once it is resident.
        device_share: The share of the device that its engine requires to be free at launch.
        min_fixed_bytes: The lowest `footprint.fixed_bytes` that a smaller device share could give, or 0 if the mode is
            not sized by a device share.
        max_device_share: The share of the device that the servers may divide among themselves if this one is resized.
        context_tokens: The longest request, for which `min_fixed_bytes` has a KV cache.
    """

    footprint: MemoryFootprint
    device_share: float = 0
    min_fixed_bytes: int = 0
    max_device_share: float = 1
    context_tokens: int = 0

    @property
    def least_bytes(self) -> int:
        """Return the least memory that the gateway can launch the mode in."""
        return self.min_fixed_bytes or self.footprint.fixed_bytes


def measure_device_memory(experiment: Experiment) -> DeviceMemory:
    """Return the memory for the gateway's modes: `serve.memory_mb` if it is set, else the free memory.

    Without `serve.memory_mb`, an experiment that launches nothing has no limit, so that its modes need only a `url`.
    """
    memory_mb = experiment.serve.memory_mb
    if memory_mb is None:
        if any(mode.engine for mode in experiment.modes.values()):
            return measure_physical_memory(experiment)
        return DeviceMemory(math.inf, math.inf)
    if gpu.list_visible_gpus(os.environ):
        return replace(measure_physical_memory(experiment), limit_bytes=memory_mb * MB)
    return DeviceMemory(memory_mb * MB, memory_mb * MB)  # Without a GPU, the configured size stands for one.


def measure_physical_memory(experiment: Experiment) -> DeviceMemory:
    """Return the free and total memory of as many GPUs as the largest mode uses or, without a GPU, of the host."""
    gpus = gpu.list_visible_gpus(os.environ)
    if not gpus:
        host_memory = psutil.virtual_memory()
        return DeviceMemory(host_memory.available, host_memory.total)
    gpu_count = min(max(map(count_required_gpus, experiment.modes.values())), len(gpus))
    return DeviceMemory(gpu_count * (gpus[0].get_free_bytes() or 0), gpu_count * (gpus[0].get_total_bytes() or 0))


def estimate_memory(experiment: Experiment, mode_name: str, device: DeviceMemory) -> MemoryEstimate:
    """Estimate a mode's memory from its model's configuration, the size of its weights and its arguments.

    Raises:
        InputError: The model cannot be read, or a memory flag has an invalid value.
    """
    mode = merge_server_settings(experiment, mode_name)
    if mode.url and experiment.serve.memory_mb is None:
        return MemoryEstimate(MemoryFootprint(max_in_flight=mode.max_in_flight))

    model = expand_variables(get_model(experiment, mode_name), mode)
    try:
        model_config = read_model_config(mode.config or model, experiment.directory)
        memory_config = parse_memory_config(mode, model_config)
        draft_configs = [read_model_config(name, experiment.directory) for name in memory_config.draft_models]
        footprint = compute_cache_footprint([model_config, *draft_configs], memory_config)
        if mode.weights_mb:
            weights_bytes = mode.weights_mb * MB
        else:
            models = (model, *memory_config.draft_models)
            stored_bytes = sum(measure_weights_bytes(name, experiment.directory) for name in models)
            weights_bytes = memory_config.weight_scale * stored_bytes
    except InputError as error:
        cause = f"cannot estimate its memory: {error}; set its `config` and `weights_mb`"
        raise make_mode_error(experiment, mode_name, cause) from None  # The cause is not redacted.
    except ValueError as error:
        raise make_mode_error(experiment, mode_name, f"cannot estimate its memory from `args`: {error}") from None

    footprint = replace(
        footprint,
        fixed_bytes=int(weights_bytes + mode.workspace_mb * MB),
        max_in_flight=mode.max_in_flight or memory_config.max_in_flight,
    )
    if mode.url:
        return MemoryEstimate(footprint)
    estimate = _add_kv_pool(footprint, memory_config, device)
    return replace(estimate, max_device_share=get_engine(mode.engine).max_device_share)


def compute_cache_footprint(model_configs: Sequence[ModelConfig], memory_config: MemoryConfig) -> MemoryFootprint:
    """Return a footprint that has only the KV cache sizes of a server that loads `model_configs`.

    Raises:
        InputError: No layer has attention.
    """
    values_by_window: Counter[int | None] = Counter()
    state_bytes = 0
    for model_config in model_configs:
        for layer in model_config.list_layer_caches(memory_config.activation_bytes, memory_config.kv_shard_count):
            window_tokens = layer.window_tokens if memory_config.frees_windows else None
            values_by_window[window_tokens] += layer.values_per_token
            state_bytes += layer.state_bytes
    if not values_by_window.total():
        raise InputError("the model has no attention layer")
    windows = tuple(
        SlidingWindow(window_tokens, int(value_count * memory_config.kv_value_bytes))
        for window_tokens, value_count in values_by_window.items()
        if window_tokens
    )
    bytes_per_token = math.ceil(values_by_window.total() * memory_config.kv_value_bytes)
    return MemoryFootprint(kv_bytes_per_token=bytes_per_token, windows=windows, state_bytes=state_bytes)


def parse_memory_config(mode: Mode, model_config: ModelConfig | None) -> MemoryConfig:
    """Return the memory settings in the `args` of `mode`. Raise a ValueError if a flag has an invalid value."""
    if mode.engine is None:
        return MemoryConfig()
    args = [expand_variables(argument, mode) for argument in mode.args]
    return get_engine(mode.engine).parse_memory_config(args, model_config)


def _add_kv_pool(footprint: MemoryFootprint, memory_config: MemoryConfig, device: DeviceMemory) -> MemoryEstimate:
    """Add the KV pool that an engine allocates at launch to the weights and workspace in `footprint`."""
    base_bytes = footprint.fixed_bytes
    pool_bytes = memory_config.pool_bytes
    if memory_config.pool_tokens and not pool_bytes:
        slot_count = memory_config.max_in_flight or DEFAULT_SLOT_COUNT
        pool_bytes = footprint.compute_cache_bytes(memory_config.pool_tokens, slot_count)
    context_tokens = memory_config.context_tokens
    min_fixed_bytes = 0
    if not pool_bytes:
        context_bytes = footprint.compute_cache_bytes(context_tokens, MIN_POOL_REQUEST_COUNT, MAX_PREFILL_TOKENS)
        min_fixed_bytes = base_bytes + context_bytes
        share_bytes = int(min(memory_config.device_share * device.total_bytes, device.limit_bytes))
        pool_bytes = max(share_bytes, min_fixed_bytes) - base_bytes
    footprint = replace(footprint, fixed_bytes=base_bytes + pool_bytes, kv_pool_bytes=pool_bytes)
    return MemoryEstimate(footprint, memory_config.device_share, min_fixed_bytes, context_tokens=context_tokens)


def estimate_memory_shares(experiment: Experiment, mode_names: Sequence[str]) -> dict[str, float]:
    """Return the share of this machine's free memory that each mode needs, if launched with its settings as written.

    Modes whose shares sum to at most 1 fit together. A mode with a `url` has a share of 0.

    Raises:
        InputError: A mode cannot be launched; see `check_launchable`.
    """
    for mode_name in mode_names:
        check_launchable(experiment, mode_name)
    shares = dict.fromkeys(mode_names, 0.0)
    launched_names = [name for name in mode_names if experiment.modes[name].engine]
    if len(launched_names) < 2 or experiment.collect.together is not None:
        # Packing does not depend on the estimate here, and reading a model's configuration can take seconds.
        return shares | dict.fromkeys(launched_names, 1.0)
    device = measure_physical_memory(experiment)
    for mode_name in launched_names:
        required_bytes = _estimate_required_bytes(experiment, mode_name, device)
        shares[mode_name] = min(required_bytes / device.limit_bytes, 1.0) if device.limit_bytes else 1.0
    return shares


def _estimate_required_bytes(experiment: Experiment, mode_name: str, device: DeviceMemory) -> float:
    """Return the memory to reserve for a mode. An unreadable model gets its device share, or the whole device."""
    try:
        estimate = estimate_memory(experiment, mode_name, device)
    except InputError as error:
        logger.debug("%s", error)
    else:
        return max(estimate.footprint.fixed_bytes, estimate.device_share * device.total_bytes)
    try:
        device_share = parse_memory_config(experiment.modes[mode_name], None).device_share
    except ValueError:  # The engine reports the invalid flag at launch.
        return device.total_bytes
    return (device_share or 1) * device.total_bytes


def plan_memory(experiment: Experiment, mode_names: Sequence[str], device: DeviceMemory) -> dict[str, ModePlan]:
    """Return launch settings and a footprint for each mode, with `device` divided as by `divide_memory`.

    Raises:
        InputError: A mode's memory cannot be estimated, or exceeds the limit by itself.
    """
    servers = group_modes_by_server(experiment, mode_names)
    estimates = {name: estimate_memory(experiment, server_modes[0], device) for name, server_modes in servers.items()}
    footprints = divide_memory(estimates, device)
    server_names = get_server_names(experiment)
    plans = {}
    for mode_name in mode_names:
        server_name = server_names[mode_name]
        footprint = footprints[server_name]
        if footprint.fixed_bytes > device.limit_bytes:
            cause = f"needs {footprint.fixed_bytes / MB:,.0f} MB, and the limit is {device.limit_bytes / MB:,.0f} MB"
            raise make_mode_error(experiment, mode_name, cause)
        mode = merge_server_settings(experiment, mode_name)
        if mode.engine and mode.switch == "sleep":
            mode = get_engine(mode.engine).enable_sleep(mode, has_gpu=bool(gpu.list_gpus()))
        estimate = estimates[server_name]
        # An engine with a fixed KV pool still refuses to start unless its device share is free.
        other_bytes = sum(other.fixed_bytes for name, other in footprints.items() if name != server_name)
        exceeds_free_memory = estimate.device_share * device.total_bytes > device.limit_bytes - other_bytes
        if estimate.min_fixed_bytes or (estimate.device_share and other_bytes and exceeds_free_memory):
            mode = _set_device_share(mode, footprint.fixed_bytes, device)
        plans[mode_name] = ModePlan(mode, footprint, server_name)
    return plans


def sum_fixed_bytes(plans: Mapping[str, ModePlan]) -> int:
    """Return the memory that the modes of `plans` occupy together, with each server counted once."""
    return sum({plan.server_name: plan.footprint.fixed_bytes for plan in plans.values()}.values())


def divide_memory(estimates: Mapping[str, MemoryEstimate], device: DeviceMemory) -> dict[str, MemoryFootprint]:
    """Return the footprint of each server of `estimates`.

    If the servers fit on `device` together only with smaller KV pools, those are reduced, and the memory above their
    minimums is divided equally. If they do not fit together at all, each keeps its size.
    """
    footprints = {name: estimate.footprint for name, estimate in estimates.items()}
    resizable_names = [name for name, estimate in estimates.items() if estimate.min_fixed_bytes]
    min_bytes = sum(estimate.least_bytes for estimate in estimates.values())
    spare_bytes = compute_available_bytes(estimates.values(), device) - min_bytes
    if spare_bytes < 0 or _fit_as_written(estimates.values(), device):
        return footprints
    for name in resizable_names:
        max_fixed_bytes = estimates[name].min_fixed_bytes + int(spare_bytes / len(resizable_names))
        footprints[name] = _shrink_kv_pool(footprints[name], max_fixed_bytes)
    return footprints


def compute_available_bytes(estimates: Collection[MemoryEstimate], device: DeviceMemory) -> float:
    """Return the memory that the servers of `estimates` may use together. Resized servers leave a margin free."""
    if _fit_as_written(estimates, device):
        return device.limit_bytes
    shares = [estimate.max_device_share for estimate in estimates if estimate.min_fixed_bytes]
    return min([device.limit_bytes, *(share * device.total_bytes for share in shares)])


def _fit_as_written(estimates: Collection[MemoryEstimate], device: DeviceMemory) -> bool:
    return sum(estimate.footprint.fixed_bytes for estimate in estimates) <= device.limit_bytes


def _shrink_kv_pool(footprint: MemoryFootprint, max_fixed_bytes: int) -> MemoryFootprint:
    excess_bytes = max(footprint.fixed_bytes - max_fixed_bytes, 0)
    pool_bytes = (footprint.kv_pool_bytes or 0) - excess_bytes
    return replace(footprint, fixed_bytes=footprint.fixed_bytes - excess_bytes, kv_pool_bytes=pool_bytes)


def _set_device_share(mode: Mode, fixed_bytes: int, device: DeviceMemory) -> Mode:
    # `fixed_bytes` was truncated, so one byte is added to keep a share such as 0.92 from rounding down to 0.9199.
    share = math.floor(SHARE_RESOLUTION * (fixed_bytes + 1) / device.total_bytes) / SHARE_RESOLUTION
    return mode.model_copy(update={"args": get_engine(mode.engine).set_device_share(mode.args, share)})
