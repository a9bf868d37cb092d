"""Forward one request to a worker and its response to the client, recording times and token counts in passing."""

import asyncio
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any, NamedTuple

import aiohttp
from aiohttp import web

from rrlab.engines.client import Endpoint, GenerationResult, StreamError, apply_chunk, is_stale_connection
from rrlab.serve.api_formats import API_FORMATS, count_choices
from rrlab.serve.json_codec import decode_json, encode_json
from rrlab.serve.responses import build_error_response

FORWARDED_HEADERS = ("Content-Type", "Retry-After", "X-Request-Id")
ABORT_FINISH_REASONS = ("abort", "error")


class WorkerUnreachableError(Exception):
    """The worker sent no response, so the request can be retried on another."""


class WorkerSessions(NamedTuple):
    """The sessions for requests to workers. `unpooled` retries those that `pooled` sent on a stale connection."""

    pooled: aiohttp.ClientSession
    unpooled: aiohttp.ClientSession

    @property
    def is_closed(self) -> bool:
        return self.pooled.closed

    async def close(self) -> None:
        for session in self:
            await session.close()


def _includes_usage(body: dict[str, Any]) -> bool:
    stream_options = body.get("stream_options")
    return isinstance(stream_options, dict) and bool(stream_options.get("include_usage"))


def _redact_error_body(data: bytes, endpoint: Endpoint) -> bytes:
    """Return a worker's error unchanged, unless it quotes a secret, as servers do with a wrong key or field."""
    text = data.decode(errors="surrogateescape")
    if any(secret and secret in text for secret in (endpoint.api_key, *endpoint.secret_values)):
        return endpoint.redact(text).encode(errors="surrogateescape")
    return data


class UpstreamProxy:
    """One attempt to serve `request`, whose parsed content is `body`. `response_headers` are added to the response.

    A client that does not read its stream for `write_timeout_s` is disconnected.

    Attributes:
        start_s: The `perf_counter` value at dispatch.
        result: Filled in as the response is forwarded. Its times count from `start_s`.
        status_code: The worker's HTTP status, once it has responded.
        response_id: The ID under which the worker may have stored its response to /v1/responses.
    """

    def __init__(
        self, request: web.Request, body: dict[str, Any], response_headers: dict[str, str], write_timeout_s: float
    ) -> None:
        self._request = request
        self._body = body
        self._response_headers = response_headers
        self._write_timeout_s = write_timeout_s
        self._api_format = API_FORMATS[request.path]
        self._upstream: aiohttp.ClientResponse | None = None
        self._should_strip_usage = False
        self._has_done_event = False
        self.start_s = perf_counter()
        self.result = GenerationResult()
        self.status_code: int | None = None
        self.response_id: str | None = None

    async def forward_request(
        self, sessions: WorkerSessions, endpoint: Endpoint, adapter: str | None
    ) -> web.StreamResponse:
        """Send the request to `endpoint`, for the LoRA `adapter` if any, and return the response for the client.

        Raises:
            WorkerUnreachableError: The connection failed before any part of a response was sent to the client.
        """
        payload = self._api_format.build_payload({**self._body, "model": adapter or endpoint.model}, endpoint)
        self._should_strip_usage = _includes_usage(payload) and not _includes_usage(self._body)
        url = endpoint.url.rstrip("/") + self._request.path.removeprefix("/v1")
        try:
            upstream = await self._post_request(sessions, url, encode_json(payload), endpoint.headers)
            self._upstream = upstream
            try:
                return await self._forward_response(upstream, endpoint)
            finally:
                upstream.release()  # closes the connection of an unfinished response, which cancels it at the worker
        except TimeoutError:
            self.result.status = "timeout"
            message = "the worker did not respond within serve.timeout_s"
            return build_error_response(504, message, "timeout", self._response_headers)
        except aiohttp.ClientError as error:
            raise WorkerUnreachableError(str(error) or type(error).__name__) from error

    def abort_response(self) -> None:
        """Close the worker's response, and wake its reader, which closing the session alone does not do."""
        if self._upstream is not None:
            self._upstream.close()

    def _is_complete(self) -> bool:
        """Return whether the response has ended, by [DONE] or by the finish reason of its only choice."""
        return self._has_done_event or (self.result.finish_reason is not None and count_choices(self._body) == 1)

    def _get_elapsed_ms(self) -> float:
        return (perf_counter() - self.start_s) * 1000

    async def _post_request(
        self, sessions: WorkerSessions, url: str, data: bytes, headers: dict[str, str]
    ) -> aiohttp.ClientResponse:
        """Post `data`, and retry once if the worker had closed the pooled connection."""
        options: dict[str, Any] = {"data": data, "headers": headers, "allow_redirects": False}
        try:
            return await sessions.pooled.post(url, **options)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise WorkerUnreachableError(str(error)) from error
        except aiohttp.ClientError as error:
            if sessions.is_closed or not is_stale_connection(error, self.start_s):
                raise
        return await sessions.unpooled.post(url, **options)

    async def _forward_response(self, upstream: aiohttp.ClientResponse, endpoint: Endpoint) -> web.StreamResponse:
        self.status_code = upstream.status
        headers = {name: upstream.headers[name] for name in FORWARDED_HEADERS if name in upstream.headers}
        headers |= self._response_headers
        if upstream.status == 200 and headers.get("Content-Type", "").startswith("text/event-stream"):
            headers["Cache-Control"] = "no-cache"
            return await self._forward_stream(upstream, web.StreamResponse(headers=headers))
        data = await upstream.read()
        if upstream.status == 200:
            self._record_event(data)
        else:
            self.result.status = "rejected" if upstream.status in (429, 503) else "error"
            data = _redact_error_body(data, endpoint)
        self.result.ttft_ms = None
        self.result.latency_ms = self._get_elapsed_ms()
        return web.Response(status=upstream.status, body=data, headers=headers)

    async def _forward_stream(
        self, upstream: aiohttp.ClientResponse, response: web.StreamResponse
    ) -> web.StreamResponse:
        result = self.result
        unsent = b""
        try:
            await response.prepare(self._request)
            while block := await self._read_block(upstream):
                lines, newline, unsent = (unsent + block).rpartition(b"\n")
                complete_lines = self._scan_lines(lines + newline)
                if not complete_lines:
                    continue
                if upstream.content.at_eof():
                    unsent = complete_lines + unsent  # sent with the end of the response, in one write
                else:
                    await self._write_to_client(response.write, complete_lines)
            if result.status == "ok" and not self._is_complete():
                result.status = "error"
                result.error = "the worker's stream ended before the response was complete"
            if result.error:
                # Without an error event, the client would accept a truncated response as complete.
                error_event = self._api_format.build_error_event(result.error, "worker_failed")
                unsent = unsent[: unsent.rfind(b"\n") + 1] + error_event
            await self._write_to_client(response.write_eof, unsent)
        except ConnectionError:
            if not self._is_complete():
                result.status = "cancelled"
        return response

    async def _write_to_client(self, write: Callable[[bytes], Awaitable[None]], data: bytes) -> None:
        """Call `write` with `data`. If that times out, drop the connection and raise a ConnectionError."""
        transport = self._request.transport
        # A write cannot block below the low-water mark, so most events avoid the cost of a timer.
        if transport is None or transport.get_write_buffer_size() + len(data) < transport.get_write_buffer_limits()[0]:
            await write(data)
            return
        try:
            async with asyncio.timeout(self._write_timeout_s):
                await write(data)
        except TimeoutError as error:
            transport.abort()
            raise ConnectionAbortedError("the client stopped reading") from error

    async def _read_block(self, upstream: aiohttp.ClientResponse) -> bytes:
        """Return the next bytes of the stream, or none at its end or after a failure."""
        try:
            return await upstream.content.readany()
        except (aiohttp.ClientError, TimeoutError) as error:
            if not self._is_complete():
                self.result.status = "timeout" if isinstance(error, TimeoutError) else "error"
                self.result.error = "the worker or the gateway stopped before the response was complete"
            return b""

    def _scan_lines(self, block: bytes) -> bytes:
        """Record the events in `block`, and return it without any usage event that the client did not request."""
        result = self.result
        # After the first token, only events that match are parsed. The rest are forwarded as bytes.
        metadata_pattern = self._api_format.metadata_pattern
        if result.ttft_ms is not None and not metadata_pattern.search(block):
            return block
        for line in block.split(b"\n"):
            if line.startswith((b"data: [DONE]", b"data:[DONE]")):
                self._has_done_event = True
                result.latency_ms = result.latency_ms or self._get_elapsed_ms()
            elif line.startswith(b"data:") and (result.ttft_ms is None or metadata_pattern.search(line)):
                event = self._record_event(line.removeprefix(b"data:"))
                if self._should_strip_usage and event.get("usage") and not event.get("choices"):
                    block = block.replace(line + b"\n\n", b"").replace(line + b"\n", b"")
        return block

    def _record_event(self, data: bytes) -> dict[str, Any]:
        """Apply the JSON event or whole response in `data` to `result`, and return it parsed."""
        try:
            event = decode_json(data)
            self.response_id = self._api_format.get_response_id(event) or self.response_id
            apply_chunk(self.result, self._api_format.convert_event(event), self._get_elapsed_ms())
        except StreamError:
            self.result.status = "error"
        except ValueError, TypeError, AttributeError:
            return {}  # a malformed event is forwarded unchanged, for the client to handle
        if self.result.finish_reason in ABORT_FINISH_REASONS:
            self.result.status = "error"
        return event
