"""The structured dtypes that the simulator's kernels read and update."""

import numpy as np

# What one request costs in one mode.
_WORK_FIELDS = [
    ("prompt_tokens", np.int64),
    ("output_tokens", np.int64),
    ("cached_tokens", np.int64),
    ("tokens_per_step", np.float64),  # the mean output of a decode step, at least 1
    ("prefill_scale", np.float64),  # its prefill time, relative to the profile's
    ("decode_scale", np.float64),  # the time of its decode steps, relative to the profile's
    ("overhead_s", np.float64),  # spent outside the engine's steps
]
WORK = np.dtype(_WORK_FIELDS)
REQUEST = np.dtype(
    [
        *_WORK_FIELDS,
        ("mode_index", np.int64),
        ("generated_tokens", np.int64),
        ("kv_tokens", np.int64),  # held in the KV cache
        ("chunk_tokens", np.int64),  # added to the KV cache in the current step
        ("token_remainder", np.float64),  # the fraction of `tokens_per_step` that earlier steps did not emit
        ("busy_s", np.float64),  # its share of the GPU's time
        ("last_token_s", np.float64),
        ("next_index", np.int64),  # the next request in its queue, or NO_REQUEST
        ("replica_index", np.int64),  # NO_REPLICA if it was rejected
        ("preemption_count", np.int64),
        ("in_flight_count", np.int64),  # at its arrival, itself included
        ("starts_window", np.int64),  # whether a closed loop sends it only once nothing is in flight
        ("arrival_s", np.float64),
        ("max_ttft_s", np.float64),
        ("start_s", np.float64),
        ("first_token_s", np.float64),
        ("reload_s", np.float64),  # spent waiting for its mode to load
    ]
)
MODE = np.dtype(
    [
        ("max_seqs", np.int64),
        ("max_batch_tokens", np.int64),
        ("block_count", np.int64),
        ("draft_tokens", np.int64),
        ("step_s", np.float64),
        ("prefill_token_s", np.float64),
        ("decode_seq_s", np.float64),  # with its draft tokens
        ("context_token_s", np.float64),
        ("prefill_depth_s", np.float64),
        ("context_skew_s", np.float64),
        ("batch_slowdown", np.float64),
        ("request_s", np.float64),
        ("lookahead_steps", np.float64),
        ("reload_s", np.float64),
        ("min_residency_s", np.float64),
    ]
)
REPLICA = np.dtype(
    [
        ("running_count", np.int64),
        ("free_blocks", np.int64),
        ("mode_index", np.int64),
        ("load_tokens", np.int64),  # the prompt and generated tokens of its unfinished requests
        ("unfinished_count", np.int64),
        ("clock_s", np.float64),
        ("last_step_s", np.float64),
        ("switch_start_s", np.float64),
        ("switch_end_s", np.float64),
        # The rest is the state of time slicing.
        ("gpu_index", np.int64),
        ("sharing_count", np.int64),  # of the engines in a step on its GPU, itself included; 0 between its steps
        ("remaining_s", np.float64),  # the GPU time that its current step still needs
    ]
)
# A linked list of waiting requests. `head` is NO_REQUEST if it is empty.
QUEUE = np.dtype([("head", np.int64), ("tail", np.int64)])
COUNTERS = np.dtype(
    [
        ("decode_steps", np.int64),
        ("decoded_tokens", np.int64),
        ("max_decoding_seqs", np.int64),
        ("max_step_tokens", np.int64),
        ("max_context_tokens", np.int64),
        ("ttft_violations", np.int64),
        ("tbt_violations", np.int64),
        ("max_tbt_s", np.float64),  # the limit that `tbt_violations` is counted against
        ("context_sum", np.float64),
        ("context_square_sum", np.float64),
    ]
)
