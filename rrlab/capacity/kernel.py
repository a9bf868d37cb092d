"""Simulate continuous batching step by step, as vLLM's scheduler does it.

A step serves the running requests in order within a token budget, and then admits waiting requests whose whole prompt
fits the KV cache. When the cache is full, the newest running request is preempted, and later recomputed.

All kernels stay in this file, because numba invalidates a cached function only when its own file changes. Their
arrays have the dtypes in records.py.
"""

import math

import numpy as np
from numba import njit

BLOCK_TOKENS = 16
NO_REQUEST = -1
NO_REPLICA = -1
ROUNDING_TOLERANCE = 1e-6  # in tokens
# Attention runs about this many sequences in parallel, and waits for the longest. Fits on an A100 gave 21 to 27.
PARALLEL_ATTENTION_SEQS = 24

# The histogram of the time between tokens has logarithmic bins, 2% wide, from 0.01 ms up.
GAP_BIN_COUNT = 1024
GAP_BINS_PER_LOG_UNIT = 50

_kernel = njit(cache=True, error_model="numpy", _nrt=False)
# Steps of the inner loop are inlined, because a call passes each array as a descriptor of seven words.
_inlined_kernel = njit(inline="always", error_model="numpy", _nrt=False)


@_kernel
def _count_blocks(token_count: int) -> int:
    return (token_count + BLOCK_TOKENS - 1) // BLOCK_TOKENS


@_inlined_kernel
def _count_pending_tokens(request: np.void) -> int:
    """Return how many of the request's tokens are not in the KV cache. That is 1 while it decodes."""
    return request["prompt_tokens"] + request["generated_tokens"] - request["kv_tokens"]


@_inlined_kernel
def _is_decoding(request: np.void) -> bool:
    return request["generated_tokens"] > 0 and _count_pending_tokens(request) == 1


@_kernel
def _record_gaps(gap_s: float, gap_count: int, counters: np.void, gap_histogram: np.ndarray) -> None:
    bin_index = int(GAP_BINS_PER_LOG_UNIT * math.log(max(gap_s * 1e5, 1)))
    gap_histogram[min(max(bin_index, 0), GAP_BIN_COUNT - 1)] += gap_count
    if gap_s > counters["max_tbt_s"]:
        counters["tbt_violations"] += gap_count


@_inlined_kernel
def _preempt_newest(requests: np.ndarray, replica: np.void, running: np.ndarray, queue: np.void) -> None:
    """Free the blocks of the newest running request, and move it to the head of `queue`."""
    replica["running_count"] -= 1
    request_index = running[replica["running_count"]]
    request = requests[request_index]
    replica["free_blocks"] += _count_blocks(request["kv_tokens"])
    request["kv_tokens"] = 0
    request["preemption_count"] += 1
    request["next_index"] = queue["head"]
    queue["head"] = request_index
    if request["next_index"] == NO_REQUEST:
        queue["tail"] = request_index


@_inlined_kernel
def _admit_waiting(
    requests: np.ndarray,
    mode: np.void,
    replica: np.void,
    running: np.ndarray,
    queue: np.void,
    token_budget: int,
    is_draining: bool,
) -> None:
    """Admit requests from the head of `queue`. If `is_draining`, admit only those that were preempted."""
    scheduled_at_s = np.inf
    if replica["running_count"]:
        scheduled_at_s = replica["clock_s"] - mode["lookahead_steps"] * replica["last_step_s"]
    while token_budget > 0 and queue["head"] != NO_REQUEST and replica["running_count"] < mode["max_seqs"]:
        request = requests[queue["head"]]
        token_count = request["prompt_tokens"] + request["generated_tokens"]
        is_new = request["preemption_count"] == 0
        is_deferred = is_new and (is_draining or request["arrival_s"] > scheduled_at_s)
        if _count_blocks(token_count) > replica["free_blocks"] or is_deferred:
            break
        if is_new:
            request["kv_tokens"] = min(request["cached_tokens"], token_count - 1)
            request["start_s"] = replica["clock_s"]
            wait_start_s = max(replica["switch_start_s"], request["arrival_s"])
            request["reload_s"] = max(replica["switch_end_s"] - wait_start_s, 0)
        request["chunk_tokens"] = min(token_count - request["kv_tokens"], token_budget)
        replica["free_blocks"] -= _count_blocks(request["kv_tokens"] + request["chunk_tokens"])
        token_budget -= request["chunk_tokens"]
        running[replica["running_count"]] = queue["head"]
        replica["running_count"] += 1
        queue["head"] = request["next_index"]


@_kernel
def _schedule_step(
    requests: np.ndarray, mode: np.void, replica: np.void, running: np.ndarray, queue: np.void, is_draining: bool
) -> None:
    """Set `chunk_tokens` for each running request, preempting or admitting requests as the KV cache allows."""
    token_budget = mode["max_batch_tokens"]
    has_preempted = False
    slot = 0
    while slot < replica["running_count"]:
        request = requests[running[slot]]
        kv_tokens = request["kv_tokens"]
        if _is_decoding(request) and token_budget > 0:
            accepted_tokens = int(request["token_remainder"] + request["tokens_per_step"] + ROUNDING_TOLERANCE)
            chunk_tokens = min(accepted_tokens, request["output_tokens"] - request["generated_tokens"])
            budget_tokens = min(1 + mode["draft_tokens"], token_budget)
        else:
            chunk_tokens = min(_count_pending_tokens(request), token_budget)
            budget_tokens = chunk_tokens
        required_blocks = _count_blocks(kv_tokens + chunk_tokens) - _count_blocks(kv_tokens)
        while required_blocks > replica["free_blocks"] and slot < replica["running_count"]:
            _preempt_newest(requests, replica, running, queue)
            has_preempted = True
        if slot < replica["running_count"]:
            request["chunk_tokens"] = chunk_tokens
            replica["free_blocks"] -= required_blocks
            token_budget -= budget_tokens
        slot += 1
    if not has_preempted:
        _admit_waiting(requests, mode, replica, running, queue, token_budget, is_draining)


@_inlined_kernel
def _compute_decode_s(request: np.void, mode: np.void, fixed_share: float) -> float:
    sequence_s = mode["decode_seq_s"] + mode["context_token_s"] * request["kv_tokens"]
    return (fixed_share * mode["step_s"] + sequence_s) * request["decode_scale"]


@_kernel
def _measure_step(
    requests: np.ndarray, modes: np.ndarray, replica: np.void, running: np.ndarray, counters: np.void
) -> float:
    """Add the scheduled step to `counters`, and return its GPU time in seconds.

    Each request is charged its own work and an equal share of the step's fixed time, at the costs of its own mode.
    """
    prefill_tokens = 0
    decoding_seqs = 0
    context_tokens = 0
    longest_tokens = 0
    longest_index = running[0]
    step_s = 0.0
    fixed_share = 1 / replica["running_count"]
    for slot in range(replica["running_count"]):
        request = requests[running[slot]]
        mode = modes[request["mode_index"]]
        kv_tokens = request["kv_tokens"]
        chunk_tokens = request["chunk_tokens"]
        if _is_decoding(request) and chunk_tokens > 0:
            decoding_seqs += 1
            context_tokens += kv_tokens
            if kv_tokens > longest_tokens:
                longest_tokens = kv_tokens
                longest_index = running[slot]
            cost_s = _compute_decode_s(request, mode, fixed_share)
        else:
            prefill_tokens += chunk_tokens
            token_s = mode["prefill_token_s"] + mode["prefill_depth_s"] * (kv_tokens + chunk_tokens / 2)
            cost_s = fixed_share * mode["step_s"] + chunk_tokens * token_s
            if request["busy_s"] == 0:
                cost_s += mode["request_s"]
            cost_s *= request["prefill_scale"]
        cost_s *= 1 + mode["batch_slowdown"] * (1 - fixed_share)
        request["busy_s"] += cost_s
        step_s += cost_s
    longest = requests[longest_index]
    skew_tokens = max(longest_tokens * min(decoding_seqs, PARALLEL_ATTENTION_SEQS) - context_tokens, 0)
    skew_s = modes[longest["mode_index"]]["context_skew_s"] * skew_tokens
    longest["busy_s"] += skew_s
    _count_step(counters, prefill_tokens, decoding_seqs, context_tokens)
    return step_s + skew_s


@_inlined_kernel
def _count_step(counters: np.void, prefill_tokens: int, decoding_seqs: int, context_tokens: int) -> None:
    counters["context_sum"] += context_tokens
    counters["context_square_sum"] += float(context_tokens) ** 2
    if decoding_seqs > 0:
        counters["decode_steps"] += 1
    counters["decoded_tokens"] += decoding_seqs
    counters["max_decoding_seqs"] = max(counters["max_decoding_seqs"], decoding_seqs)
    counters["max_context_tokens"] = max(counters["max_context_tokens"], context_tokens)
    counters["max_step_tokens"] = max(counters["max_step_tokens"], prefill_tokens + decoding_seqs)


@_kernel
def _finish_step(
    requests: np.ndarray,
    replica: np.void,
    running: np.ndarray,
    counters: np.void,
    gap_histogram: np.ndarray,
    end_s: float,
) -> None:
    """Advance the replica's clock to `end_s`, emit the step's tokens, and release the finished requests.

    Their indices are moved behind those of the requests that are still running.
    """
    start_s = replica["clock_s"]
    remaining_count = 0
    one_step_gap_count = 0  # Most gaps equal the step's duration, and are recorded together to save a logarithm each.
    for slot in range(replica["running_count"]):
        request_index = running[slot]
        request = requests[request_index]
        if _is_decoding(request) and request["chunk_tokens"] > 0:
            request["token_remainder"] += request["tokens_per_step"] - request["chunk_tokens"]
        request["kv_tokens"] += request["chunk_tokens"]
        new_tokens = 1 - _count_pending_tokens(request)
        if new_tokens > 0:
            if not request["generated_tokens"]:
                request["first_token_s"] = end_s
                if end_s - request["arrival_s"] + request["overhead_s"] > request["max_ttft_s"]:
                    counters["ttft_violations"] += 1
            elif request["last_token_s"] == start_s:
                one_step_gap_count += 1
            else:
                _record_gaps(end_s - request["last_token_s"], 1, counters, gap_histogram)
            if new_tokens > 1:
                _record_gaps(0.0, new_tokens - 1, counters, gap_histogram)
            request["generated_tokens"] += new_tokens
            request["last_token_s"] = end_s
            replica["load_tokens"] += new_tokens
        if request["generated_tokens"] == request["output_tokens"]:
            replica["free_blocks"] += _count_blocks(request["kv_tokens"])
            replica["load_tokens"] -= request["prompt_tokens"] + request["generated_tokens"]
            replica["unfinished_count"] -= 1
        else:
            running[slot] = running[remaining_count]
            running[remaining_count] = request_index
            remaining_count += 1
    _record_gaps(end_s - start_s, one_step_gap_count, counters, gap_histogram)
    replica["running_count"] = remaining_count
    replica["last_step_s"] = end_s - start_s
    replica["clock_s"] = end_s


@_inlined_kernel
def _count_steady_steps(
    requests: np.ndarray, mode: np.void, replica: np.void, running: np.ndarray, queue: np.void
) -> int:
    """Return for how many steps each running request will decode one token, and none start, finish or be preempted."""
    running_count = replica["running_count"]
    if not running_count or mode["draft_tokens"] or running_count > mode["max_batch_tokens"]:
        return 0
    if queue["head"] != NO_REQUEST and running_count < mode["max_seqs"]:
        return 0
    step_count = replica["free_blocks"] // running_count * BLOCK_TOKENS
    for slot in range(running_count - 1, -1, -1):  # The newest request is the likeliest to be in its prefill.
        request = requests[running[slot]]
        if not _is_decoding(request) or request["tokens_per_step"] != 1:
            return 0
        if request["last_token_s"] != replica["clock_s"]:  # Its next gap is longer than a step.
            return 0
        step_count = min(step_count, request["output_tokens"] - request["generated_tokens"] - 1)
    return step_count


@_inlined_kernel
def _run_steady_steps(
    requests: np.ndarray,
    mode: np.void,
    replica: np.void,
    running: np.ndarray,
    counters: np.void,
    gap_histogram: np.ndarray,
    max_step_count: int,
    until_s: float,
) -> None:
    """Run up to `max_step_count` steps of `_count_steady_steps`, with exactly the results of ordinary steps."""
    running_count = replica["running_count"]
    fixed_share = 1 / running_count
    slowdown = 1 + mode["batch_slowdown"] * (1 - fixed_share)
    context_tokens = 0
    longest = requests[running[0]]
    for slot in range(running_count):
        request = requests[running[slot]]
        context_tokens += request["kv_tokens"]
        if request["kv_tokens"] > longest["kv_tokens"]:
            longest = request
    step_count = 0
    while step_count < max_step_count and replica["clock_s"] < until_s:
        skew_tokens = max(longest["kv_tokens"] * min(running_count, PARALLEL_ATTENTION_SEQS) - context_tokens, 0)
        skew_s = mode["context_skew_s"] * skew_tokens
        step_s = 0.0
        for slot in range(running_count):
            request = requests[running[slot]]
            cost_s = _compute_decode_s(request, mode, fixed_share) * slowdown
            request["busy_s"] += cost_s
            request["kv_tokens"] += 1
            step_s += cost_s
        longest["busy_s"] += skew_s
        _count_step(counters, 0, running_count, context_tokens)
        end_s = replica["clock_s"] + (step_s + skew_s)
        replica["last_step_s"] = end_s - replica["clock_s"]
        replica["clock_s"] = end_s
        _record_gaps(replica["last_step_s"], running_count, counters, gap_histogram)
        context_tokens += running_count
        step_count += 1
    for slot in range(running_count):
        request = requests[running[slot]]
        replica["free_blocks"] -= _count_blocks(request["kv_tokens"]) - _count_blocks(request["kv_tokens"] - step_count)
        request["chunk_tokens"] = 1
        request["generated_tokens"] += step_count
        request["last_token_s"] = replica["clock_s"]
    replica["load_tokens"] += step_count * running_count


@_inlined_kernel
def _find_oldest_waiting_mode(queues: np.ndarray, resident_index: int) -> int:
    """Return the index of the mode with the oldest waiting request, or `resident_index` if no request waits."""
    oldest_index = resident_index
    for mode_index in range(len(queues)):
        head = queues[mode_index]["head"]
        oldest_head = queues[oldest_index]["head"]
        if head != NO_REQUEST and (oldest_head == NO_REQUEST or head < oldest_head):
            oldest_index = mode_index
    return oldest_index


@_kernel
def _advance_replica(
    requests: np.ndarray,
    modes: np.ndarray,
    replica: np.void,
    running: np.ndarray,
    queues: np.ndarray,
    counters: np.void,
    gap_histogram: np.ndarray,
    until_s: float,
) -> None:
    """Run steps until `until_s`, or until the replica is idle.

    Modes switch as in the gateway: to the mode of the oldest waiting request, after `min_residency_s`.
    """
    while replica["unfinished_count"] and replica["clock_s"] < until_s:
        resident_index = replica["mode_index"]
        resident_mode = modes[resident_index]
        step_count = _count_steady_steps(requests, resident_mode, replica, running, queues[resident_index])
        if step_count:
            _run_steady_steps(requests, resident_mode, replica, running, counters, gap_histogram, step_count, until_s)
            if replica["clock_s"] >= until_s:
                break
        target_index = _find_oldest_waiting_mode(queues, resident_index)
        evictable_at_s = replica["switch_end_s"] + resident_mode["min_residency_s"]
        is_draining = target_index != resident_index and replica["clock_s"] >= evictable_at_s
        _schedule_step(requests, resident_mode, replica, running, queues[resident_index], is_draining)
        if replica["running_count"]:
            end_s = replica["clock_s"] + _measure_step(requests, modes, replica, running, counters)
            _finish_step(requests, replica, running, counters, gap_histogram, end_s)
        elif is_draining:
            replica["switch_start_s"] = replica["clock_s"]
            replica["clock_s"] += modes[target_index]["reload_s"]
            replica["switch_end_s"] = replica["clock_s"]
            replica["mode_index"] = target_index
            replica["free_blocks"] = modes[target_index]["block_count"]
        elif queues[resident_index]["head"] == NO_REQUEST:
            replica["clock_s"] = min(evictable_at_s, until_s)


@_inlined_kernel
def _enqueue_request(requests: np.ndarray, request_index: int, replica: np.void, queue: np.void) -> None:
    request = requests[request_index]
    request["next_index"] = NO_REQUEST
    if queue["head"] == NO_REQUEST:
        queue["head"] = request_index
    else:
        requests[queue["tail"]]["next_index"] = request_index
    queue["tail"] = request_index
    if not replica["sharing_count"]:
        replica["clock_s"] = max(replica["clock_s"], request["arrival_s"])
    replica["load_tokens"] += request["prompt_tokens"]
    replica["unfinished_count"] += 1


@_kernel
def run_requests(
    requests: np.ndarray,
    modes: np.ndarray,
    replicas: np.ndarray,
    running: np.ndarray,
    queues: np.ndarray,
    counters: np.void,
    gap_histogram: np.ndarray,
    max_ttft_violations: int,
    max_tbt_violations: int,
) -> None:
    """Serve `requests` in order of arrival, updating every array in place. Each request must fit its mode's KV cache.

    A request goes to the replica with the lowest `load_tokens`, and in a tie to one that has its mode loaded.
    `running` has a row of request indices for each replica, and `queues` a QUEUE for each replica and mode.
    The run stops unfinished once either violation count exceeds its maximum.
    """
    for request_index in range(len(requests) + 1):
        # The extra iteration runs every replica to completion.
        is_arrival = request_index < len(requests)
        now_s = np.inf
        mode_index = -1
        if is_arrival:
            now_s = requests[request_index]["arrival_s"]
            mode_index = requests[request_index]["mode_index"]
        best_index = 0
        for index in range(len(replicas)):
            replica = replicas[index]
            if replica["unfinished_count"] and replica["clock_s"] < now_s:
                _advance_replica(
                    requests, modes, replica, running[index], queues[index], counters, gap_histogram, now_s
                )
            best = replicas[best_index]
            extra_tokens = replica["load_tokens"] - best["load_tokens"]
            if extra_tokens < 0 or (extra_tokens == 0 and replica["mode_index"] == mode_index != best["mode_index"]):
                best_index = index
        if counters["ttft_violations"] > max_ttft_violations or counters["tbt_violations"] > max_tbt_violations:
            return
        if is_arrival:
            requests[request_index]["replica_index"] = best_index
            _enqueue_request(requests, request_index, replicas[best_index], queues[best_index, mode_index])


@_inlined_kernel
def _assign_work(request: np.void, work: np.void) -> None:
    request["prompt_tokens"] = work["prompt_tokens"]
    request["output_tokens"] = work["output_tokens"]
    request["cached_tokens"] = work["cached_tokens"]
    request["tokens_per_step"] = work["tokens_per_step"]
    request["prefill_scale"] = work["prefill_scale"]
    request["decode_scale"] = work["decode_scale"]
    request["overhead_s"] = work["overhead_s"]


@_inlined_kernel
def _select_engine(request: np.void, engines: np.ndarray, limits: np.ndarray, host_mask: np.ndarray) -> int:
    """Return the least loaded engine that hosts the request's mode and whose KV cache it fits, or NO_REPLICA."""
    block_count = _count_blocks(request["prompt_tokens"] + request["output_tokens"] - 1)
    best_index = NO_REPLICA
    for index in range(len(engines)):
        is_eligible = host_mask[index, request["mode_index"]] and block_count <= limits[index]["block_count"]
        if is_eligible and (
            best_index == NO_REPLICA or engines[index]["load_tokens"] < engines[best_index]["load_tokens"]
        ):
            best_index = index
    return best_index


@_inlined_kernel
def _share_gpus(engines: np.ndarray, now_s: float) -> float:
    """Set `sharing_count` of each engine that is in a step, and return the time at which the first step ends."""
    first_end_s = np.inf
    for index in range(len(engines)):
        engine = engines[index]
        if engine["unfinished_count"]:
            sharing_count = 0
            for other_index in range(len(engines)):
                other = engines[other_index]
                if other["unfinished_count"] and other["gpu_index"] == engine["gpu_index"]:
                    sharing_count += 1
            engine["sharing_count"] = sharing_count
            first_end_s = min(first_end_s, now_s + engine["remaining_s"] * sharing_count)
    return first_end_s


@_inlined_kernel
def _drop_due_responses(response_times_s: np.ndarray, response_count: int, now_s: float) -> int:
    """Remove the times up to `now_s` from the first `response_count` entries, and return how many remain."""
    remaining_count = 0
    for index in range(response_count):
        if response_times_s[index] > now_s:
            response_times_s[remaining_count] = response_times_s[index]
            remaining_count += 1
    return remaining_count


@_kernel
def run_deployment(
    requests: np.ndarray,
    work: np.ndarray,
    choices: np.ndarray,
    modes: np.ndarray,
    engines: np.ndarray,
    limits: np.ndarray,
    host_mask: np.ndarray,
    running: np.ndarray,
    queues: np.ndarray,
    response_times_s: np.ndarray,
    counters: np.void,
    gap_histogram: np.ndarray,
    concurrency: int,
) -> None:
    """Route and serve `requests` on engines that time-slice their GPUs, updating every array in place.

    The busy engines of one GPU get equal shares of its time. With a `concurrency` above 0, a request is sent whenever
    fewer are in flight; otherwise it is sent at its `arrival_s`.

    `work` has a WORK for each request and mode, and `choices` a mode index for each request and in-flight count.
    `limits` has a MODE for each engine, and `host_mask` whether each engine hosts each mode. `response_times_s` is
    scratch space for the times at which the finished requests' overheads end.
    """
    now_s = 0.0
    sent_count = 0
    unfinished_count = 0
    response_count = 0
    while sent_count < len(requests) or unfinished_count:
        next_s = np.inf
        response_count = _drop_due_responses(response_times_s, response_count, now_s)
        while sent_count < len(requests):
            request = requests[sent_count]
            in_flight_count = unfinished_count + response_count + 1
            if concurrency and in_flight_count > (1 if request["starts_window"] else concurrency):
                for index in range(response_count):
                    next_s = min(next_s, response_times_s[index])
                break
            if not concurrency and request["arrival_s"] > now_s:
                next_s = request["arrival_s"]
                break
            request["arrival_s"] = now_s
            request["in_flight_count"] = in_flight_count
            request["mode_index"] = choices[sent_count, min(in_flight_count, choices.shape[1]) - 1]
            _assign_work(request, work[sent_count, request["mode_index"]])
            engine_index = _select_engine(request, engines, limits, host_mask)
            request["replica_index"] = engine_index
            if engine_index != NO_REPLICA:
                _enqueue_request(requests, sent_count, engines[engine_index], queues[engine_index])
                unfinished_count += 1
            sent_count += 1

        for index in range(len(engines)):
            engine = engines[index]
            if engine["unfinished_count"] and not engine["sharing_count"]:
                _schedule_step(requests, limits[index], engine, running[index], queues[index], False)
                engine["remaining_s"] = _measure_step(requests, modes, engine, running[index], counters)
        next_s = min(next_s, _share_gpus(engines, now_s))

        for index in range(len(engines)):
            engine = engines[index]
            if not engine["sharing_count"]:
                continue
            if now_s + engine["remaining_s"] * engine["sharing_count"] > next_s:
                engine["remaining_s"] = max(engine["remaining_s"] - (next_s - now_s) / engine["sharing_count"], 0)
                continue
            batch_size = engine["running_count"]
            _finish_step(requests, engine, running[index], counters, gap_histogram, next_s)
            engine["sharing_count"] = 0
            for slot in range(engine["running_count"], batch_size):
                response_times_s[response_count] = next_s + requests[running[index, slot]]["overhead_s"]
                response_count += 1
                unfinished_count -= 1
        now_s = next_s
