"""The request path: extract features, route, admit, proxy, and record the outcome."""

import asyncio
import logging
import math
from dataclasses import replace
from itertools import count
from secrets import token_hex
from time import perf_counter
from typing import Any

from aiohttp import web

from rrlab.engines.client import GenerationResult
from rrlab.errors import InputError
from rrlab.features.extraction import Prompt, encode_header_value, get_max_tokens, get_prompt, parse_task_header
from rrlab.serve.admission import AdmissionRequest, RejectionReason
from rrlab.serve.affinity import ConversationIndex, ConversationTurn
from rrlab.serve.api_formats import API_FORMATS, count_choices
from rrlab.serve.metrics import GatewayMetrics
from rrlab.serve.model_names import ModelResolver
from rrlab.serve.proxy import UpstreamProxy, WorkerSessions, WorkerUnreachableError
from rrlab.serve.request_context import RequestContext
from rrlab.serve.request_log import RequestLog, RoutingFeatures
from rrlab.serve.responses import build_error_response
from rrlab.serve.routing import RouterManager
from rrlab.serve.worker_pool import WorkerPool

logger = logging.getLogger(__name__)

CHARS_PER_TOKEN = 3  # used without a tokenizer; English averages about 4, so this overestimates the reservation
MAX_ATTEMPTS = 2  # the request itself may be what crashes workers
REJECTION_RESPONSES: dict[RejectionReason, tuple[int, str]] = {
    "queue_full": (429, "too many requests are waiting"),
    "timeout": (503, "no capacity became available within serve.queue_timeout_s"),
    "dead": (503, "its worker is down"),
    "too_large": (503, "its prompt and max_tokens need more memory than the limit allows"),
    "stopping": (503, "the gateway is stopping"),
}


class RequestHandler:
    """The handler of all completion requests.

    Attributes:
        in_flight_count: The number of requests in the gateway, queued ones included.
        is_stopping: Set at shutdown, when connections that are already open can still deliver requests.
    """

    def __init__(
        self,
        router_manager: RouterManager,
        resolver: ModelResolver,
        pool: WorkerPool,
        sessions: WorkerSessions,
        metrics: GatewayMetrics,
        request_log: RequestLog | None,
    ) -> None:
        self._router_manager = router_manager
        self._resolver = resolver
        self._pool = pool
        self._admission = pool.admission
        self._assumed_output_tokens = pool.experiment.serve.assumed_output_tokens
        self._sessions = sessions
        self._metrics = metrics
        self._request_log = request_log
        self._conversations = ConversationIndex()
        self._open_proxies: set[UpstreamProxy] = set()
        self._request_id_prefix = token_hex(4)
        self._request_numbers = count(1)
        self.in_flight_count = 0
        self.is_stopping = False

    async def handle_request(self, request: web.Request, body: dict[str, Any], arrival_s: float) -> web.StreamResponse:
        """Serve `request`, whose parsed content is `body` and which arrived at the `perf_counter` time `arrival_s`."""
        target = await self._resolver.resolve_target(body)
        if target and not target.mode_names:
            self._metrics.count_invalid_request(404)
            return build_error_response(404, f"no worker has the LoRA adapter {target.adapter!r}", "model_not_found")
        router_manager = self._router_manager
        if target and target.requested_model:
            pinnable_names = list(filter(router_manager.is_pinnable, target.mode_names))
            if not pinnable_names:
                self._metrics.count_invalid_request(403)
                message = f"the router does not use mode {target.mode_names[0]!r}; add it to serve.pinnable_modes"
                return build_error_response(403, message, "mode_not_pinnable")
            target = replace(target, mode_names=pinnable_names)

        chat_body = API_FORMATS[request.path].convert_request(body)
        prompt = get_prompt(chat_body)
        request_id = f"{self._request_id_prefix}-{next(self._request_numbers)}"
        lengths = await router_manager.measure_prompt(prompt, chat_body, request.content.total_bytes) if prompt else {}
        features: RoutingFeatures = {
            "task": parse_task_header(request.headers.get("x-rrlab-task")),
            "max_tokens": get_max_tokens(chat_body),
            "concurrency": self.in_flight_count + 1,
            "memory_pressure": router_manager.memory_pressure,
            **lengths,
        }
        choice = router_manager.router.route(**features)
        token_count = self._estimate_kv_tokens(request, chat_body, prompt, features)
        adapter = target.adapter if target else None
        chat_key = previous_turn = None
        if isinstance(prompt, list) and not adapter:  # an adapter shares no prefix cache with the base model
            chat_key, previous_turn = self._conversations.find_previous_turn(prompt)

        mode = choice
        if target:
            mode = router_manager.select_adapter_mode(target.mode_names, choice) if adapter else target.mode_names[0]
            if mode not in self._pool.modes and not await self._try_add_mode(mode):
                message = f"not served: mode {mode!r} cannot be started; see the gateway's output"
                return build_error_response(503, message, "mode_unavailable")
        elif previous_turn:
            mode = router_manager.select_sticky_mode(previous_turn, choice, token_count)
        attempt = AdmissionRequest(mode, token_count, arrival_s, allows_fallback=target is None)
        requested_model = target.requested_model if target else None
        result = GenerationResult("cancelled")
        context = RequestContext(request_id, choice, features, [attempt], result, requested_model, adapter)
        self.in_flight_count += 1
        try:
            if self.is_stopping:
                return self._reject_request(context, "stopping")
            return await self._run_attempt(request, body, context)
        except asyncio.CancelledError:
            if not context.result.latency_ms:  # a client may disconnect as soon as it has the last token
                context.result.status = "cancelled"
            raise
        finally:
            self.in_flight_count -= 1
            context.end_s = perf_counter()
            # Scheduled, so that the response is sent first.
            asyncio.get_running_loop().call_soon(self._record_request, context, chat_key, previous_turn)

    def abort_responses(self) -> None:
        """Stop reading from the workers, which ends each open stream with an error event."""
        for proxy in self._open_proxies:
            proxy.abort_response()

    async def _try_add_mode(self, mode_name: str) -> bool:
        """Create the worker of a mode that the router does not use, and return whether that succeeded."""
        try:
            # A client that disconnects must not leave the mode partly registered.
            await asyncio.shield(self._pool.add_modes([mode_name]))
        except InputError as error:
            logger.warning("%s", error)
            self._metrics.count_invalid_request(503)
            return False
        return True

    def _estimate_kv_tokens(
        self, request: web.Request, body: dict[str, Any], prompt: Prompt | None, features: RoutingFeatures
    ) -> int:
        """Return an upper estimate of the tokens that the request can hold in a KV cache."""
        output_tokens = count_choices(body) * (features["max_tokens"] or self._assumed_output_tokens)
        prompt_tokens = features.get("prompt_tokens")
        if not prompt_tokens:
            # `prompt_chars` omits tool definitions, and is not measured for a batch of prompts.
            is_measured = prompt and not body.get("tools")
            char_count = features["prompt_chars"] if is_measured else request.content.total_bytes
            prompt_tokens = math.ceil(char_count / CHARS_PER_TOKEN)
        return prompt_tokens + output_tokens

    async def _run_attempt(
        self, request: web.Request, body: dict[str, Any], context: RequestContext
    ) -> web.StreamResponse:
        """Wait for admission of the last attempt in `context` and proxy it. Retry if its worker is unreachable."""
        attempt = context.attempts[-1]
        self._admission.submit_request(attempt, perf_counter())
        try:
            if attempt.is_deferred:
                resolved = asyncio.Event()
                attempt.on_resolved = resolved.set
                await resolved.wait()
            if attempt.rejection_reason:
                return self._reject_request(context, attempt.rejection_reason)
            mode_name = attempt.worker
            assert mode_name is not None
            headers = _build_response_headers(mode_name, context.request_id)
            proxy = UpstreamProxy(request, body, headers, write_timeout_s=self._pool.experiment.serve.timeout_s)
            context.result = proxy.result
            context.dispatch_s = proxy.start_s
            self._open_proxies.add(proxy)
            try:
                server = self._pool.modes[mode_name].server
                if server is None or self._sessions.is_closed:
                    raise WorkerUnreachableError("its engine has exited")
                response = await proxy.forward_request(self._sessions, server.endpoint, context.adapter)
            except WorkerUnreachableError as error:
                if not self._sessions.is_closed:
                    self._pool.mark_unhealthy(mode_name, str(error))
            else:
                if proxy.result.status != "cancelled":
                    is_success = proxy.result.status == "ok" or 400 <= (proxy.status_code or 0) < 500
                    self._pool.record_response(mode_name, is_success)
                if proxy.response_id:
                    self._resolver.record_response(proxy.response_id, mode_name)
                return response
            finally:
                self._open_proxies.remove(proxy)
        finally:
            self._admission.release_request(attempt, perf_counter())
        return await self._retry_request(request, body, context, mode_name)

    async def _retry_request(
        self, request: web.Request, body: dict[str, Any], context: RequestContext, failed_mode_name: str
    ) -> web.StreamResponse:
        if len(context.attempts) >= MAX_ATTEMPTS or self._sessions.is_closed:
            context.result.status = "error"
            headers = _build_response_headers(failed_mode_name, context.request_id) | {"Retry-After": "1"}
            return build_error_response(503, "not served: its worker did not respond", "dead", headers)
        failed_attempt = context.attempts[-1]
        context.attempts.append(
            AdmissionRequest(
                failed_attempt.mode, failed_attempt.token_count, perf_counter(), failed_attempt.allows_fallback
            )
        )
        context.result = GenerationResult("cancelled")
        context.dispatch_s = None
        return await self._run_attempt(request, body, context)

    def _reject_request(self, context: RequestContext, reason: RejectionReason) -> web.Response:
        attempt = context.attempts[-1]
        attempt.rejection_reason = reason
        context.result.status = "rejected"
        worker = self._admission.modes[attempt.mode].worker
        retry_after_s = 1 if worker.status == "ready" else max(math.ceil(worker.load_duration_s), 1)
        headers = {"Retry-After": str(retry_after_s)} | _build_response_headers(attempt.mode, context.request_id)
        status_code, cause = REJECTION_RESPONSES[reason]
        return build_error_response(status_code, f"not served: {cause}", reason, headers)

    def _record_request(
        self, context: RequestContext, chat_key: int | None, previous_turn: ConversationTurn | None
    ) -> None:
        """Update the metrics, the log and the conversation index with a finished request."""
        conversation_id = previous_turn.conversation_id if previous_turn else context.request_id
        row = context.build_row(conversation_id)
        self._metrics.record_request(row)
        if self._request_log and not self._request_log.append_row(row):
            self._metrics.count_lost_row()

        result = context.result
        if not chat_key or result.status != "ok":
            return
        if row["prefill_ms"] is not None:
            # Workers are compared on the gateway's timings, which every engine has, where those exist.
            result.prefill_ms = row["prefill_ms"]
            result.decode_ms = row["decode_ms"]
        cache = self._pool.modes[row["mode"]].cache
        cache.record_generation(result, served_previous_turn=previous_turn is not None and previous_turn.cache is cache)
        output_tokens = result.output_tokens or 0
        context_tokens = (result.prompt_tokens or 0) + output_tokens
        self._conversations.add_turn(chat_key, ConversationTurn(conversation_id, cache, context_tokens, output_tokens))


def _build_response_headers(mode_name: str, request_id: str) -> dict[str, str]:
    return {"x-rrlab-mode": encode_header_value(mode_name), "x-rrlab-request-id": request_id}
