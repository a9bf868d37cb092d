"""The state that the measuring code shares, and the event loop that it runs in."""

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import cast

import uvloop

from rrlab.collect.journal import WritableJournal
from rrlab.collect.journal_entries import RequestFields
from rrlab.collect.plan import CollectionPlan
from rrlab.collect.progress import ProgressTracker, WorkEstimate, track_progress
from rrlab.collect.server_pool import ServerPool
from rrlab.config.experiment import Experiment
from rrlab.engines.client import open_session
from rrlab.errors import InputError, format_names
from rrlab.features.chat_template import ChatRejectedError, ChatTemplateError
from rrlab.features.extraction import LengthMeter
from rrlab.features.tokenizer import load_tokenizer
from rrlab.storage.hashing import hash_value
from rrlab.workloads.requests import Request

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CollectionContext:
    """A running collection. `request_fields` has one element for each request that it may send, in workload order."""

    plan: CollectionPlan
    request_fields: list[RequestFields]
    journal: WritableJournal
    pool: ServerPool
    progress: ProgressTracker


def run_with_servers(
    measure: Callable[[CollectionContext], Awaitable[None]],
    plan: CollectionPlan,
    journal: WritableJournal,
    *,
    request_count: int,
    log_directory: Path,
    work: WorkEstimate,
    deadline_s: float | None,
) -> None:
    """Run `measure` in a new event loop, and stop every server that it started.

    Args:
        measure: The coroutine function that starts servers and appends to the journal.
        plan: The collection.
        journal: Its journal, which already has this run's start entry.
        request_count: The number of requests, from the start of the workload, that `measure` may send.
        log_directory: The directory for the engines' output.
        work: What `measure` is expected to do.
        deadline_s: The time on the `monotonic` clock at which `measure` is cancelled without an error.
    """
    request_fields = _compute_request_fields(plan.experiment, plan.all_requests[:request_count])

    async def run_until_deadline() -> None:
        async with open_session() as session:
            pool = ServerPool(plan.experiment, session, log_directory, journal)
            try:
                with track_progress(len(journal.rows), work, pool) as progress, suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline_s):
                        await measure(CollectionContext(plan, request_fields, journal, pool, progress))
            finally:
                await pool.close()

    # Otherwise the garbage collector would periodically traverse every imported object during a timed request.
    gc.freeze()
    try:
        # uvloop needs a fifth less CPU time for each request than asyncio's own loop.
        uvloop.run(run_until_deadline())
    finally:
        gc.unfreeze()


def _compute_request_fields(experiment: Experiment, requests: list[Request]) -> list[RequestFields]:
    token_encoder = load_tokenizer(experiment.tokenizer, experiment.directory) if experiment.tokenizer else None
    length_meter = LengthMeter(token_encoder)
    request_fields = []
    template_errors = {}
    for request in requests:
        start_s = perf_counter()
        try:
            lengths = length_meter.measure_prompt(request.messages, request.build_body())
        except ChatRejectedError as error:
            raise InputError(
                f"{experiment.path}: request {request.request_id!r}: the chat template of tokenizer "
                f"{experiment.tokenizer!r} rejects it: {error}"
            ) from error
        except ChatTemplateError as error:  # The server may have its own renderer, so it decides.
            lengths = {}
            template_errors[request.request_id] = error
        features_us = round((perf_counter() - start_s) * 1e6, 1)
        fields = RequestFields(
            task=request.task,
            group=request.group,
            max_tokens=request.max_tokens,
            features_us=features_us,
            digest=hash_value(request.build_body()),
        )
        request_fields.append(cast(RequestFields, {**lengths, **fields}))
    if template_errors:
        logger.warning(
            "The chat template of tokenizer %r fails on the requests %s (%s), so they have no prefix_tokens.",
            experiment.tokenizer,
            format_names(template_errors, max_count=5),
            next(iter(template_errors.values())),
        )
    return request_fields
