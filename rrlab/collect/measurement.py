"""Measurement of one pass on running servers: cache preparation, windows, and rows in the journal."""

import logging
from collections import deque
from dataclasses import asdict
from time import perf_counter, time

from rrlab.collect.cache_check import find_unexpected_cache_hit
from rrlab.collect.context import CollectionContext
from rrlab.collect.early_stops import record_early_stop
from rrlab.collect.journal_entries import RowEntry, ServerFailureEntry
from rrlab.collect.measurement_window import MeasurementWindow, RequestSample
from rrlab.collect.sampling import is_greedy_request
from rrlab.collect.schedule import Step, iterate_mode_queues
from rrlab.collect.server_pool import PooledServer
from rrlab.collect.sharing import is_isolated
from rrlab.collect.time_estimate import estimate_steps_s
from rrlab.engines.launch import make_mode_error
from rrlab.engines.server import Server
from rrlab.errors import EngineError, InputError
from rrlab.loadgen.patterns import SINGLE_STREAM_LOAD
from rrlab.storage.hashing import hash_value
from rrlab.traces.kv_pool import KvPool
from rrlab.workloads.requests import Request

logger = logging.getLogger(__name__)


class PassRunner:
    """Measures passes into the journal of `context`."""

    def __init__(self, context: CollectionContext) -> None:
        self._context = context
        self._plan = context.plan
        self._experiment = context.plan.experiment
        self._journal = context.journal
        self._pool = context.pool
        self._requests_by_id = {request.request_id: request for request in context.plan.requests}
        self._previous_in_group = _find_previous_in_group(context.plan.requests)
        # `arrival_s` counts from the collection's first start, converted here to the `perf_counter` clock.
        elapsed_s = time() - context.journal.starts[0].time_s
        self._origin_s = perf_counter() - elapsed_s

    async def measure_pass(self, steps: list[Step]) -> None:
        """Measure `steps`, which share one repeat and load, and whose servers are running.

        Raises:
            EngineError: A server stops generating, or serves a request from the cache entry of an earlier attempt.
        """
        pass_key = (steps[0].repeat, steps[0].load.name)
        modes = list(dict.fromkeys(step.mode for step in steps))
        await self._begin_pass(modes, pass_key)

        scheduled = {(step.mode, step.request_index) for step in steps}
        unprimed_modes = set(modes)
        for queue in iterate_mode_queues(steps):
            mode = queue[0].mode
            pooled_server = self._pool.servers[mode]
            salt = hash_value([self._journal.latest_start.time_s, pass_key, mode])
            salt_fields = pooled_server.capabilities.build_salt_fields(salt)
            is_first_window = not pooled_server.sent_indices

            context_indices = self._find_context_indices(queue, include_groups=mode in unprimed_modes)
            unprimed_modes.discard(mode)
            unscheduled_indices = {index for index in context_indices if (mode, index) not in scheduled}
            await self._prime_cache(pooled_server, unscheduled_indices, salt_fields)

            window = MeasurementWindow(pooled_server, self._plan.requests, salt_fields)
            samples = await window.measure_steps(queue)
            for mismatch in window.energy_mismatches:
                self._journal.append_entries(mismatch)
            await self._record_window(pooled_server, samples, is_first_window)

    async def _begin_pass(self, modes: list[str], pass_key: tuple[int, str]) -> None:
        """Give a new pass a cold cache. A launched server that could reuse an earlier pass is restarted."""
        for mode in modes:
            has_other_pass = self._pool.servers[mode].current_pass not in (None, pass_key)
            if has_other_pass and not is_isolated(self._experiment.modes[mode]):
                await self._pool.restart_mode(mode)
        # This is a second loop, because a restart resets the state of every mode of the process.
        for mode in modes:
            pooled_server = self._pool.servers[mode]
            if pooled_server.current_pass != pass_key:
                pooled_server.current_pass = pass_key
                pooled_server.sent_indices = set()

    def _find_context_indices(self, queue: deque[Step], *, include_groups: bool) -> set[int]:
        """Return the requests that a server would have cached before `queue`, had it run the workload from its start.

        These are the preceding request and, with `include_groups`, each queued request's predecessor in its group.
        """
        indices = set()
        if queue[0].request_index > 0:
            indices.add(queue[0].request_index - 1)
        if include_groups:
            for step in queue:
                if step.request_index in self._previous_in_group:
                    indices.add(self._previous_in_group[step.request_index])
        return indices

    async def _prime_cache(self, pooled_server: PooledServer, indices: set[int], salt_fields: dict[str, str]) -> None:
        """Prefill the requests at `indices` that the server has not received in this pass."""
        for index in sorted(indices - pooled_server.sent_indices):
            body = self._plan.requests[index].build_body() | {"max_tokens": 1} | salt_fields
            await pooled_server.server.generate_completion(body)
            pooled_server.sent_indices.add(index)

    async def _record_window(
        self, pooled_server: PooledServer, samples: list[RequestSample], is_first_window: bool
    ) -> None:
        server = pooled_server.server
        memory_mb = pooled_server.measure_memory_mb()
        rows = [self._build_row(sample, memory_mb, pooled_server.kv_pool) for sample in samples]
        pooled_server.sent_indices.update(sample.step.request_index for sample in samples if sample.step)

        server_error = None
        if any(row.error for row in rows):
            probe_result = await server.probe()
            server_error = probe_result.error
        if server_error:
            rows = self._discard_rows_after_failure(rows)
        if not server.is_launched and not pooled_server.capabilities.accepts_cache_salt:
            rows = [self._discard_warm_retry(server, row) for row in rows]
            self._check_cache_cold(server, rows, is_first_window)

        self._journal.append_entries(*rows)
        engine_s = estimate_steps_s(self._plan, (sample.step for sample in samples if sample.step))
        self._context.progress.add_rows(len(rows), engine_s)
        for row in rows:
            body = self._requests_by_id[row.request_id].build_body()
            record_early_stop(self._journal, row, server.endpoint.apply_request_fields(body))
        if server_error:
            cause = f"the server at {server.endpoint.url} stopped generating ({server_error})"
            if server.log_path:
                cause += f"; see {server.log_path}"
            raise self._make_resumable_error(server, cause)

    def _build_row(self, sample: RequestSample, memory_mb: float | None, kv_pool: KvPool) -> RowEntry:
        assert sample.step is not None and sample.result is not None
        planned_s = None
        if sample.planned_s is not None:
            planned_s = round(sample.planned_s - self._origin_s, 4)
        body = self._plan.requests[sample.step.request_index].build_body()
        # On a CPU, the pages of a pool that no request has used may not be resident.
        includes_pool = (kv_pool.size_mb or 0) < (memory_mb or 0)
        # The request's fields come last: with a tokenizer, its `prompt_tokens` replaces the server's count.
        return RowEntry.model_validate(
            {
                **self._plan.get_row_key(sample.step)._asdict(),
                **asdict(sample.result),
                "is_greedy": is_greedy_request(body, self._experiment.modes[sample.step.mode].request),
                "arrival_s": round(sample.start_s - self._origin_s, 4),
                "planned_s": planned_s,
                "concurrency": sample.concurrency,
                "memory_pressure": sample.memory_pressure,
                "energy_j": sample.energy_j,
                "memory_mb": memory_mb,
                "kv_pool_mb": kv_pool.size_mb if includes_pool else None,
                "kv_pool_tokens": kv_pool.tokens,
                "context_tokens": kv_pool.context_tokens,
                "device": self._journal.latest_start.device,
                **self._context.request_fields[sample.step.request_index],
            }
        )

    def _discard_rows_after_failure(self, rows: list[RowEntry]) -> list[RowEntry]:
        """Record a server failure, and return those of the window's `rows` that remain valid.

        The failure counts against the requests only if each of them has failed with the server before. Otherwise the
        failed requests, and any that ran concurrently with them, are measured again on resumption.
        """
        failed_keys = [row.key for row in rows if row.error]
        if self._journal.server_failure_keys.issuperset(failed_keys):
            return rows
        self._journal.append_entries(*(ServerFailureEntry(**key._asdict()) for key in failed_keys))
        return [row for row in rows if not row.error and row.load == SINGLE_STREAM_LOAD]

    def _discard_warm_retry(self, server: Server, row: RowEntry) -> RowEntry:
        """Return `row`, or its earlier failure if `row` is a retry that was served from that attempt's cache entry."""
        failed_row = self._journal.rows.get(row.key)
        if failed_row is None or not find_unexpected_cache_hit([row], self._journal, may_have_unrecorded_attempts=True):
            return row
        logger.warning(
            "mode %r: the retry of request %r reported cached_tokens=%.0f, so its failure is kept. Restart the server "
            "at %s to measure it with a cold cache.",
            row.mode,
            row.request_id,
            row.cached_tokens,
            server.endpoint.url,
        )
        return failed_row

    def _check_cache_cold(self, server: Server, rows: list[RowEntry], is_first_window: bool) -> None:
        # An interrupted collection has sent requests that it did not record, and so has another mode at the same URL.
        is_resuming = is_first_window and len(self._journal.starts) > 1
        urls = [mode.url.rstrip("/") for mode in self._experiment.modes.values() if mode.url]
        is_url_shared = urls.count(server.endpoint.url.rstrip("/")) > 1
        hit = find_unexpected_cache_hit(rows, self._journal, may_have_unrecorded_attempts=is_resuming or is_url_shared)
        if hit:
            cause = (
                f"request {hit.request_id!r} reported cached_tokens={hit.cached_tokens:.0f}, expected at most "
                f"{int(hit.max_cached_tokens)}: the prefix cache is warm, so latency_ms is too low. "
                f"Restart the server at {server.endpoint.url}, and give no other mode its URL"
            )
            raise self._make_resumable_error(server, cause)

    def _make_resumable_error(self, server: Server, cause: str) -> InputError:
        message = f"{cause}. The {len(self._journal.rows)} rows measured so far are kept, and the same command resumes"
        return make_mode_error(self._experiment, server.mode_name, message, EngineError)


def _find_previous_in_group(requests: list[Request]) -> dict[int, int]:
    """Map the index of each request to that of the previous request of its group, where there is one."""
    latest_index_by_group: dict[str, int] = {}
    previous_indices = {}
    for index, request in enumerate(requests):
        if request.group is None:
            continue
        if request.group in latest_index_by_group:
            previous_indices[index] = latest_index_by_group[request.group]
        latest_index_by_group[request.group] = index
    return previous_indices
