"""Determine the KV pool of a launched engine, from what it reports or else from the memory plan's estimate."""

import logging

from rrlab.config.experiment import Experiment
from rrlab.engines.launch import count_required_gpus
from rrlab.engines.memory_plan import DeviceMemory, estimate_memory, measure_physical_memory, parse_memory_config
from rrlab.errors import InputError
from rrlab.hardware.gpu import MB
from rrlab.traces.kv_pool import KvPool

logger = logging.getLogger(__name__)


def complete_kv_pool(experiment: Experiment, mode_name: str, reported: KvPool) -> KvPool:
    """Return the pool of a launched mode, with estimates for the values that its engine has not `reported`.

    The result has a size only if the gateway can resize the pool. That size is summed over the mode's GPUs.
    """
    mode = experiment.modes[mode_name]
    try:
        memory_config = parse_memory_config(mode, None)
    except ValueError:  # The engine accepts a value that rrlab cannot parse.
        return KvPool(tokens=reported.tokens)
    is_resizable = bool(memory_config.device_share) and not (memory_config.pool_bytes or memory_config.pool_tokens)
    tokens = reported.tokens or memory_config.pool_tokens
    if not is_resizable:
        return KvPool(tokens=tokens or _estimate_kv_pool(experiment, mode_name).tokens)

    size_mb = round((reported.size_mb or 0) * count_required_gpus(mode))
    context_tokens = reported.context_tokens or memory_config.context_tokens
    if size_mb and tokens and context_tokens:
        return KvPool(size_mb, tokens, context_tokens)
    estimate = _estimate_kv_pool(experiment, mode_name)
    if estimate.size_mb and estimate.tokens:
        tokens_per_mb = estimate.tokens / estimate.size_mb
        tokens = tokens or round((size_mb or estimate.size_mb) * tokens_per_mb)
        size_mb = size_mb or round(tokens / tokens_per_mb)
    return KvPool(size_mb or None, tokens or None, context_tokens or estimate.context_tokens)


def _estimate_kv_pool(experiment: Experiment, mode_name: str) -> KvPool:
    total_bytes = measure_physical_memory(experiment).total_bytes
    try:
        estimate = estimate_memory(experiment, mode_name, DeviceMemory(total_bytes, total_bytes))
    except InputError as error:
        logger.debug("%s", error)
        return KvPool()
    footprint = estimate.footprint
    if not (footprint.kv_pool_bytes and footprint.kv_bytes_per_token):
        return KvPool()
    tokens = footprint.count_pool_tokens(estimate.context_tokens)
    context_tokens = estimate.context_tokens if estimate.min_fixed_bytes else None
    return KvPool(footprint.kv_pool_bytes / MB, tokens, context_tokens)
