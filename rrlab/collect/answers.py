"""Collection of answers: greedy generations that are batched, and therefore not timed."""

import asyncio
from collections import deque
from collections.abc import Collection
from dataclasses import asdict, replace
from time import monotonic

from rrlab.collect.context import CollectionContext
from rrlab.collect.forced_comparisons import find_unforced_references, force_references
from rrlab.collect.journal_entries import AnswerEntry, AnswerKey
from rrlab.collect.sampling import GREEDY_FIELDS, has_same_sampling, is_greedy_request
from rrlab.collect.schedule import ANSWER_CONCURRENCY, estimate_request_count
from rrlab.collect.time_estimate import estimate_request_s
from rrlab.engines.client import GenerationResult
from rrlab.engines.launch import make_mode_error
from rrlab.engines.server import Server
from rrlab.errors import EngineError
from rrlab.features.extraction import JsonObject

# Requests between mode switches under a time budget. It limits how many answers the deadline leaves unpaired.
MAX_ROUND_SIZE = 500


class AnswerRunner:
    """Collects answers into the journal of `context`, with one mode running at a time.

    Args:
        context: The running collection.
        modes: The modes that its start entry describes.
        deadline_s: The end of the time budget on the `monotonic` clock, or None.
    """

    def __init__(self, context: CollectionContext, modes: Collection[str], deadline_s: float | None) -> None:
        self._context = context
        self._plan = context.plan
        self._pool = context.pool
        self._deadline_s = deadline_s
        # The baseline is first, so that the last mode is still running when teacher forcing starts.
        self._modes = sorted(modes, key=lambda mode: (mode != context.plan.baseline, mode))
        self._index_by_id = {request.request_id: index for index, request in enumerate(context.plan.all_requests)}

    async def collect_answers(self, keys: list[AnswerKey]) -> None:
        """Collect the answers `keys` in their order of requests, and then the missing teacher-forced comparisons.

        Raises:
            EngineError: A server does not start, or stops generating.
        """
        keys_by_request: dict[str, list[AnswerKey]] = {}
        for key in keys:
            keys_by_request.setdefault(key.request_id, []).append(key)
        pending_keys = list(keys_by_request.values())
        # Without a deadline, one round launches each mode once.
        round_size = len(pending_keys) if self._deadline_s is None else ANSWER_CONCURRENCY
        while pending_keys:
            round_keys = pending_keys[:round_size]
            pending_keys = pending_keys[round_size:]
            round_size = await self._run_round(round_keys)
            # The next round starts with the server that is already running.
            self._modes.reverse()

        references_by_mode = find_unforced_references(self._plan, self._context.journal, self._modes)
        for mode in self._modes:
            if mode in references_by_mode:
                server = await self._activate_mode(mode)
                await force_references(server, references_by_mode[mode], self._plan, self._context.journal)

    async def _run_round(self, keys_by_request: list[list[AnswerKey]]) -> int:
        """Collect the answers of one round, and return the number of requests that the next round has time for."""
        start_s = monotonic()
        initial_launch_time_s = self._pool.total_launch_time_s
        for mode in self._modes:
            mode_keys = [key for keys in keys_by_request for key in keys if key.mode == mode]
            if mode_keys:
                server = await self._activate_mode(mode)
                await _AnswerSender(self._context, server, mode_keys, self._index_by_id).send_requests()
        if self._deadline_s is None:
            return MAX_ROUND_SIZE
        launch_time_s = self._pool.total_launch_time_s - initial_launch_time_s
        request_time_s = (monotonic() - start_s - launch_time_s) / len(keys_by_request)
        request_count = estimate_request_count(self._deadline_s - monotonic(), launch_time_s, request_time_s)
        return min(max(request_count, ANSWER_CONCURRENCY), MAX_ROUND_SIZE)

    async def _activate_mode(self, mode: str) -> Server:
        """Start `mode` alone, and make it decode greedily unless it samples differently from the baseline."""
        await self._pool.set_active_modes([mode])
        server = self._pool.servers[mode].server
        modes = self._plan.experiment.modes
        if has_same_sampling(modes[mode].request, modes[self._plan.baseline].request):
            server.endpoint = replace(server.endpoint, request_fields=server.endpoint.request_fields | GREEDY_FIELDS)
        return server


class _AnswerSender:
    """Sends the requests of the answers `keys` to one server, and records the answers."""

    def __init__(
        self, context: CollectionContext, server: Server, keys: list[AnswerKey], index_by_id: dict[str, int]
    ) -> None:
        self._context = context
        self._experiment = context.plan.experiment
        self._server = server
        self._index_by_id = index_by_id
        self._queue = deque(keys)
        self._failed_keys: list[AnswerKey] = []
        # A server that does not batch queues the concurrent requests, which must not make them time out.
        self._timeout_s = ANSWER_CONCURRENCY * self._experiment.collect.timeout_s

    async def send_requests(self) -> None:
        """Send concurrently, then retry the failures one at a time: the batch itself may have caused them."""
        await asyncio.gather(*(self._run_concurrent_slot() for _ in range(ANSWER_CONCURRENCY)))
        for key in [*self._queue, *self._failed_keys]:
            result = await self._send_request(key)
            if result.error:
                await self._check_server()
            self._record_answer(key, result)

    async def _run_concurrent_slot(self) -> None:
        """Send queued requests until none remains, or the server is overloaded or has failed."""
        while self._queue:
            key = self._queue.popleft()
            result = await self._send_request(key)
            if not result.error:
                self._record_answer(key, result)
                continue
            self._failed_keys.append(key)
            if result.status == "rejected":
                return
            probe_result = await self._server.probe(self._timeout_s)
            if not probe_result.is_ok:
                return

    def _build_body(self, key: AnswerKey) -> JsonObject:
        return self._context.plan.all_requests[self._index_by_id[key.request_id]].build_body()

    async def _send_request(self, key: AnswerKey) -> GenerationResult:
        return await self._server.generate_completion(self._build_body(key), self._timeout_s)

    async def _check_server(self) -> None:
        probe_result = await self._server.probe(self._timeout_s)
        if not probe_result.is_ok:
            cause = f"its server stopped generating ({probe_result.error}); the same command resumes"
            raise make_mode_error(self._experiment, self._server.mode_name, cause, EngineError)

    def _record_answer(self, key: AnswerKey, result: GenerationResult) -> None:
        entry = AnswerEntry.model_validate(
            {
                **key._asdict(),
                **asdict(result),
                "is_greedy": is_greedy_request(self._build_body(key), self._server.endpoint.request_fields),
                **self._context.request_fields[self._index_by_id[key.request_id]],
            }
        )
        self._context.journal.append_entries(entry)
        request = self._context.plan.all_requests[self._index_by_id[key.request_id]]
        self._context.progress.add_rows(1, estimate_request_s(request, ANSWER_CONCURRENCY))
