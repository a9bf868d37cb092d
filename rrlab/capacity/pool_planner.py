"""Search for the pool boundaries, modes and batch limits that meet an SLO with the fewest GPUs."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise, product

import numpy as np

from rrlab.capacity.pool_sizing import Pool, PoolPlan, find_min_replicas, resize_plan
from rrlab.capacity.profile import Profile
from rrlab.capacity.simulator import Slo
from rrlab.capacity.traffic import Traffic

BATCH_TOKEN_LIMITS = (128, 256, 512, 1024, 2048, 4096, 8192)
SEQUENCE_LIMITS = (256, 64, 16)
BOUNDARY_QUANTILES = (0.2, 0.4, 0.55, 0.7, 0.8, 0.9, 0.97)  # of prompt_tokens
FIXED_SPLIT_QUANTILES = (0.7, 0.9)  # the split of arXiv 2611.08999

# The keys of `fleets` in pools.json.
UNPOOLED_PLAN = "unpooled"
FIXED_SPLIT_PLAN = "70/20/10"
SEARCHED_PLAN = "searched"


def search_plans(
    traffic: Traffic, profiles: Sequence[Profile], slo: Slo, max_pool_count: int
) -> dict[str, PoolPlan | None]:
    """Return the unpooled, fixed-split and searched plans by name. A plan that cannot meet `slo` is None.

    Every pool of every plan gets the same tuning. The searched plan has at most `max_pool_count` pools.
    """
    candidate_boundaries = _list_boundaries(traffic, BOUNDARY_QUANTILES)

    @cache
    def tune_range(above_tokens: float, max_tokens: float) -> Pool | None:
        return tune_pool(traffic, above_tokens, max_tokens, profiles, slo)

    def build_plan(boundaries: list[float]) -> PoolPlan | None:
        pools = []
        for above_tokens, max_tokens in pairwise(boundaries):
            pool = tune_range(above_tokens, max_tokens)
            if pool is None:
                return None
            pools.append(pool)
        return PoolPlan(tuple(pools))

    @cache
    def find_best_split(start_index: int, pool_count: int) -> PoolPlan | None:
        """Split the prompts above `candidate_boundaries[start_index]` into `pool_count` pools."""
        above_tokens = candidate_boundaries[start_index]
        if pool_count == 1:
            return build_plan([above_tokens, math.inf])
        plans = []
        for end_index in range(start_index + 1, len(candidate_boundaries) - 1):
            first_pool = tune_range(above_tokens, candidate_boundaries[end_index])
            remainder = find_best_split(end_index, pool_count - 1)
            if first_pool and remainder:
                plans.append(PoolPlan((first_pool, *remainder.pools)))
        return _select_smallest_plan(plans)

    def minimize_plan(plan: PoolPlan | None) -> PoolPlan | None:
        return None if plan is None else resize_plan(plan, traffic, slo)

    unpooled = minimize_plan(build_plan([0, math.inf]))
    fixed_split = minimize_plan(build_plan(_list_boundaries(traffic, FIXED_SPLIT_QUANTILES)))
    candidates = [unpooled]
    for pool_count in range(2, max_pool_count + 1):
        candidates.append(minimize_plan(find_best_split(0, pool_count)))
    if max_pool_count > len(FIXED_SPLIT_QUANTILES):
        candidates.append(fixed_split)
    return {UNPOOLED_PLAN: unpooled, FIXED_SPLIT_PLAN: fixed_split, SEARCHED_PLAN: _select_smallest_plan(candidates)}


def tune_pool(
    traffic: Traffic, above_tokens: float, max_tokens: float, profiles: Sequence[Profile], slo: Slo
) -> Pool | None:
    """Choose the mode and batch limits with which a range of prompt lengths needs the fewest GPUs.

    A tie goes to the earlier of `profiles`. The result is None if the range is empty or nothing meets `slo`.
    """
    pool_traffic = traffic.select_prompt_range(above_tokens, max_tokens)
    if not len(pool_traffic):
        return None
    best_pool: Pool | None = None
    for profile in profiles:
        if not pool_traffic.compute_fit_mask(profile).all():
            continue
        for candidate in _list_batch_configurations(pool_traffic, profile, slo):
            if best_pool is None:
                initial_count = math.ceil(_estimate_min_load(pool_traffic, candidate))
                replica_count = find_min_replicas(pool_traffic, candidate, slo, initial_count)
            else:
                # Only a smaller pool matters, and one simulation at the largest such size shows whether one exists.
                max_count = (best_pool.gpu_count - 1) // candidate.gpus
                replica_count = find_min_replicas(pool_traffic, candidate, slo, max_count, max_count)
            if replica_count is not None:
                best_pool = Pool(above_tokens, max_tokens, candidate, replica_count)
    return best_pool


def _list_boundaries(traffic: Traffic, quantiles: Sequence[float]) -> list[float]:
    """Return 0, the distinct prompt lengths at `quantiles` that leave longer prompts above them, and infinity."""
    lengths = np.unique(np.quantile(traffic.prompt_tokens, quantiles, method="lower"))
    return [0, *lengths[lengths < traffic.prompt_tokens.max()].tolist(), math.inf]


def _select_smallest_plan(plans: Iterable[PoolPlan | None]) -> PoolPlan | None:
    return min((plan for plan in plans if plan is not None), key=lambda plan: plan.gpu_count, default=None)


def _list_batch_configurations(traffic: Traffic, profile: Profile, slo: Slo) -> list[Profile]:
    """Return `profile` with each combination of batch limits, starting with those likely to need the fewest GPUs."""

    def compute_sort_key(candidate: Profile) -> tuple[bool, float]:
        full_prefill_step_ms = candidate.step_ms + candidate.prefill_token_ms * candidate.max_batch_tokens
        return full_prefill_step_ms > slo.tbt_ms, _estimate_min_load(traffic, candidate)

    candidates = [
        profile.model_copy(update={"max_batch_tokens": max_batch_tokens, "max_seqs": max_seqs})
        for max_batch_tokens, max_seqs in product(BATCH_TOKEN_LIMITS, SEQUENCE_LIMITS)
        if max_seqs <= max_batch_tokens
    ]
    return sorted(candidates, key=compute_sort_key)


def _estimate_min_load(traffic: Traffic, profile: Profile) -> float:
    """Return how many replicas `traffic` would keep busy if every step were as full as the batch limits allow."""
    output_tokens = traffic.output_tokens
    context_tokens = traffic.prompt_tokens + output_tokens / 2
    kv_limited_seqs = (profile.kv_tokens or math.inf) / np.average(context_tokens, weights=output_tokens)
    batch_size = min(profile.max_seqs, kv_limited_seqs)
    step_count = max(output_tokens.sum() / batch_size, traffic.total_tokens.sum() / profile.max_batch_tokens)
    prefill_ms = profile.prefill_token_ms * (traffic.prompt_tokens - traffic.cached_tokens).sum()
    decode_ms = ((profile.decode_seq_ms + profile.context_token_ms * context_tokens) * output_tokens).sum()
    work_ms = step_count * profile.step_ms + prefill_ms + decode_ms
    return float(work_ms / 1000 / max(np.ptp(traffic.arrival_s), 1))
