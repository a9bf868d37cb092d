"""Select requests for a verification that the router's traces have not timed."""

import pandas as pd

from rrlab.collect.rounds import shuffle_requests
from rrlab.config.experiment import Experiment
from rrlab.config.workload import WorkloadConfig
from rrlab.deploy.options import VerificationOptions
from rrlab.errors import InputError
from rrlab.storage.hashing import hash_value
from rrlab.workloads.loading import load_whole_workload, load_workload
from rrlab.workloads.requests import Request

SEED_OFFSET = 1_000_003


def select_unseen_requests(experiment: Experiment, options: VerificationOptions, traces: pd.DataFrame) -> list[Request]:
    """Return up to `options.requests` requests of which `traces` timed neither the request nor its group.

    They come from `options.workload` if it is set, else from the experiment's workload. Untimed rows are only
    quality evidence, so their requests count as unseen. If there are more, they are sampled, since the
    workload may be sorted.

    Raises:
        InputError: Too few requests are unseen.
    """
    experiment_requests = load_whole_workload(experiment.workload) if experiment.optional_workload else []
    timed_rows = traces[traces.latency_ms.notna()]
    traced_ids = {*timed_rows.request_id, *timed_rows.get("group", pd.Series()).dropna()}
    # Ids are not comparable between files, so requests are matched by their messages.
    seen_digests = set()
    for request in experiment_requests:
        if request.request_id in traced_ids or request.group in traced_ids:
            seen_digests.add(hash_value(request.messages))

    candidates = _load_candidates(experiment, options, experiment_requests)
    requests = [request for request in candidates if hash_value(request.messages) not in seen_digests]
    if len(requests) > options.requests:
        requests = shuffle_requests(requests)[: options.requests]
    if len(requests) < 2:
        source = options.workload or experiment.path
        raise InputError(f"{source}: the traces hold all of its requests; give others with --workload FILE")
    if options.concurrency and len(requests) < 2 * options.concurrency:
        raise InputError(f"--concurrency {options.concurrency}: needs twice as many requests, and has {len(requests)}")
    return requests


def _load_candidates(
    experiment: Experiment, options: VerificationOptions, experiment_requests: list[Request]
) -> list[Request]:
    if options.workload:
        reader_settings = {}
        if experiment.optional_workload:
            reader_settings = experiment.optional_workload.model_dump(include={"max_tokens", "scorer", "columns"})
        return load_workload(WorkloadConfig(file=options.workload, **reader_settings))

    workload = experiment.workload
    if workload.file or workload.benchmarks or workload.lengths:
        return experiment_requests
    # A generated workload yields new requests under another seed.
    changes = {"seed": workload.seed + SEED_OFFSET, "limit": None}
    if workload.generate:
        changes["generate"] = max(workload.generate, 2 * options.requests)
    return load_workload(workload.model_copy(update=changes))
