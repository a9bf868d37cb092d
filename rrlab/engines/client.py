"""The streaming OpenAI-compatible client that every measurement goes through."""

import json
import math
import resource
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from time import perf_counter
from typing import Any

import aiohttp

from rrlab.config.secrets import redact_text
from rrlab.engines import dialects
from rrlab.features.extraction import encode_header_value

# vLLM ends an output with "repetition" if the request sets `repetition_detection`.
SUCCESSFUL_FINISH_REASONS = ("stop", "length", "tool_calls", "repetition")
REJECTION_STATUS_CODES = (429, 503)
STALE_CONNECTION_WINDOW_S = 0.25
MAX_LINE_BYTES = 2**22
MAX_ERROR_CHARS = 300
TEXT_FIELDS = ("output", "error", "reasoning", "tool_calls")

_decode_json = json.JSONDecoder().raw_decode  # This takes a third of the time of json.loads on a chunk.


@dataclass(frozen=True)
class Endpoint:
    """Where and how to send requests.

    Attributes:
        url: The base URL of the OpenAI API, usually ending in /v1.
        model: The value of each request's `model` field.
        request_fields: Fields that are added to each request, overriding the request's.
        api_key: The bearer token.
        task: The x-rrlab-task header, for requests to the gateway.
        secret_values: Strings to redact from error text, in addition to `api_key`.
    """

    url: str
    model: str
    request_fields: dict[str, Any] = field(default_factory=dict, repr=False)
    api_key: str | None = field(default=None, repr=False)
    task: str | None = None
    secret_values: tuple[str, ...] = field(default=(), repr=False)

    @cached_property
    def headers(self) -> dict[str, str]:
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        if self.task:
            headers["x-rrlab-task"] = encode_header_value(self.task)
        return headers

    def apply_request_fields(self, body: dict[str, Any]) -> dict[str, Any]:
        """Return `body` overridden by `request_fields`. The entries of vLLM's `vllm_xargs` are merged."""
        payload = body | self.request_fields
        body_entries = body.get("vllm_xargs")
        if isinstance(body_entries, dict) and isinstance(payload["vllm_xargs"], dict):
            payload["vllm_xargs"] = body_entries | payload["vllm_xargs"]
        return payload

    def build_root_url(self, path: str) -> str:
        """Return the URL of a `path` outside /v1, such as /health."""
        return self.url.rstrip("/").removesuffix("/v1") + path

    def redact(self, text: str) -> str:
        """Remove this endpoint's secrets from `text`. Servers quote keys and request fields in their errors."""
        if self.api_key:
            text = text.replace(self.api_key, "***")
        return redact_text(text, self.secret_values)


@dataclass
class ToolCallText:
    """The function name and the unparsed arguments of one tool call."""

    name: str = ""
    arguments: str = ""


@dataclass
class GenerationResult:
    """One measured generation.

    The field names are a stored format: all are keys of a journal row, and all but `TEXT_FIELDS` are columns of the
    trace table. `output` includes the text of `tool_calls`, but not `reasoning`.
    """

    status: str = "ok"
    latency_ms: float = 0.0
    ttft_ms: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    queue_ms: float | None = None
    prefill_ms: float | None = None
    decode_ms: float | None = None
    finish_reason: str | None = None
    output: str = ""
    error: str | None = None
    reasoning: str = ""
    tool_calls: list[ToolCallText] = field(default_factory=list)


class StreamError(Exception):
    """A response is not a complete, successful generation."""


def open_session(*, reuse_connections: bool = True, **options: Any) -> aiohttp.ClientSession:
    """Create an HTTP session for generating load. `options` are passed to aiohttp.ClientSession."""
    _raise_open_file_limit()
    # A connection limit would queue requests in the client, and so cap the load being measured.
    connector = aiohttp.TCPConnector(limit=0, force_close=not reuse_connections)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar(), **options)


def _raise_open_file_limit() -> None:
    """Raise the soft limit to the hard limit, so that running out of sockets is not recorded as a mode's failure."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def is_stale_connection(error: Exception, start_s: float) -> bool:
    """Return whether a request sent at `start_s` failed because the server had closed an idle connection.

    Such a failure is immediate and is not caused by the request, so the request can be retried. The retry needs a new
    connection: llama.cpp closes one after every stream without notice, so the whole pool may be stale.
    """
    if isinstance(error, aiohttp.ClientConnectorError):
        return False
    closed_errors = aiohttp.ServerDisconnectedError | aiohttp.ClientOSError | aiohttp.ClientConnectionResetError
    return isinstance(error, closed_errors) and perf_counter() - start_s < STALE_CONNECTION_WINDOW_S


async def generate_completion(
    session: aiohttp.ClientSession, endpoint: Endpoint, body: dict[str, Any], timeout_s: float
) -> GenerationResult:
    """Stream and time the chat completion `body`. A failure is returned in `status` and `error`, and never raised."""
    result, _ = await request_completion(session, endpoint, body, timeout_s)
    return result


async def request_completion(
    session: aiohttp.ClientSession,
    endpoint: Endpoint,
    body: dict[str, Any],
    timeout_s: float,
    *,
    is_retry: bool = False,
) -> tuple[GenerationResult, int | None]:
    """Run `generate_completion`, and also return the HTTP status code, which is None if there was no response."""
    data = _encode_request(endpoint, body)
    url = f"{endpoint.url.rstrip('/')}/chat/completions"
    timeout = aiohttp.ClientTimeout(total=timeout_s)
    result = GenerationResult()
    status_code = None
    failure_status = "error"
    start_s = perf_counter()
    try:
        async with session.post(
            url, data=data, headers=endpoint.headers, timeout=timeout, allow_redirects=False
        ) as response:
            status_code = response.status
            if status_code in REJECTION_STATUS_CODES:
                failure_status = "rejected"
            if status_code != 200:
                raise StreamError(f"HTTP {status_code}: {await response.text(errors='replace')}")
            done_ms = await _read_events(response, result, start_s)
        if result.finish_reason is None:
            _infer_finish(result, done_ms, endpoint.apply_request_fields(body), response.content_type)
        if result.finish_reason not in SUCCESSFUL_FINISH_REASONS:
            raise StreamError(f"the stream ended with finish reason {result.finish_reason}")
        return result, status_code
    except TimeoutError:
        failure_status = "timeout"
        cause = f"no complete answer within {timeout_s:g} s"
    except (StreamError, aiohttp.ClientError) as error:
        if status_code is None and not is_retry and not session.closed and is_stale_connection(error, start_s):
            async with open_session(reuse_connections=False) as retry_session:
                return await request_completion(retry_session, endpoint, body, timeout_s, is_retry=True)
        cause = str(error) or type(error).__name__
    except (ValueError, TypeError, AttributeError) as error:  # Validating each chunk would slow the measurement.
        cause = f"not an OpenAI-compatible stream ({error})"
    result.latency_ms = round((perf_counter() - start_s) * 1000, 3)
    result.status = failure_status
    result.error = " ".join(endpoint.redact(cause).split())[:MAX_ERROR_CHARS]
    return result, status_code


def _encode_request(endpoint: Endpoint, body: dict[str, Any]) -> bytes:
    payload = endpoint.apply_request_fields({"model": endpoint.model, **body})
    payload |= {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps(payload).encode()


async def _read_events(response: aiohttp.ClientResponse, result: GenerationResult, start_s: float) -> float | None:
    """Apply each server-sent event of `response` to `result`, timed by the arrival of its last byte.

    Returns:
        The milliseconds from `start_s` to the [DONE] event, or None if there was none.
    """
    done_ms = None
    partial_line = b""
    while True:
        block = await response.content.readany()
        if not block and not partial_line:
            return done_ms
        elapsed_ms = round((perf_counter() - start_s) * 1000, 3)
        # The stream's last line may lack its newline.
        complete_lines, _, partial_line = (partial_line + (block or b"\n")).rpartition(b"\n")
        for line in complete_lines.decode().split("\n"):
            if line.startswith("data:"):
                event = line[5:].strip()
                if event == "[DONE]":
                    done_ms = elapsed_ms
                elif event:
                    apply_chunk(result, _decode_json(event)[0], elapsed_ms)
            elif line.startswith("error:"):
                raise StreamError(f"error event: {line[6:]}")
        if len(partial_line) > MAX_LINE_BYTES:
            raise StreamError(f"a line of the stream is over {MAX_LINE_BYTES:,} bytes")


def _infer_finish(result: GenerationResult, done_ms: float | None, body: dict[str, Any], content_type: str) -> None:
    """Set the finish reason and latency of a stream that had no finish reason, or raise a StreamError.

    A proxy can append [DONE] to a truncated stream, so the usage, which only the engine knows, is required too.
    """
    if result.ttft_ms is None and content_type != "text/event-stream":
        raise StreamError(f"the response is {content_type} and has no events; the server must support stream=true")
    if done_ms is None or not result.output_tokens:
        raise StreamError("the stream is truncated: it has no finish reason, and lacks usage or [DONE]")
    result.latency_ms = done_ms
    if result.output_tokens >= body.get("max_tokens", math.inf):
        result.finish_reason = "length"
    else:
        result.finish_reason = "tool_calls" if result.tool_calls else "stop"


def apply_chunk(result: GenerationResult, chunk: dict[str, Any], elapsed_ms: float) -> None:
    """Update `result` with one event of a chat or completion stream, or with a whole response.

    Args:
        result: The generation so far.
        chunk: The parsed event.
        elapsed_ms: The time from the start of the request to the arrival of `chunk`.

    Raises:
        StreamError: `chunk` reports an error.
    """
    if chunk.get("error") or chunk.get("object") == "error":
        raise StreamError(f"error event: {chunk.get('error') or chunk.get('message')}")
    usage = chunk.get("usage")
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        text = delta.get("content") or delta.get("refusal") or choice.get("text") or ""
        reasoning = delta.get("reasoning_content") or delta.get("reasoning") or delta.get("reasoning_details") or ""
        if not isinstance(reasoning, str):
            reasoning = dialects.join_text_parts(reasoning)
        if isinstance(text, list):
            text, part_reasoning = dialects.split_content_parts(text)
            reasoning = reasoning or part_reasoning
        for tool_call in delta.get("tool_calls") or ():
            text += _apply_tool_call_delta(result.tool_calls, tool_call.get("function") or {}, tool_call.get("index"))
        if delta.get("function_call") and not delta.get("tool_calls"):
            text += _apply_tool_call_delta(result.tool_calls, delta["function_call"], 0)
        result.output += text
        result.reasoning += reasoning
        # An opening chunk with only the role is not a token, but reasoning is.
        if result.ttft_ms is None and (text or reasoning):
            result.ttft_ms = elapsed_ms
        if choice.get("finish_reason"):
            result.finish_reason = dialects.normalize_finish_reason(choice["finish_reason"])
            result.latency_ms = elapsed_ms
            # Moonshot and Groq send the usage inside the last choice, and under their own key.
            usage = usage or choice.get("usage") or (chunk.get("x_groq") or {}).get("usage")

    # A chunk may contain several tokens, so token counts come only from `usage`.
    if usage:
        _apply_usage(result, dialects.parse_usage(usage))

    # These two extensions of the wire format are read from any server: llama.cpp sends the first, and vLLM the second.
    timings = chunk.get("timings")
    if timings:
        result.prefill_ms = dialects.parse_measurement(timings.get("prompt_ms"))
        result.decode_ms = dialects.parse_measurement(timings.get("predicted_ms"))
    metrics = chunk.get("metrics")
    if metrics:
        result.queue_ms = dialects.parse_measurement(metrics.get("queue_time_ms"))
        result.prefill_ms = dialects.parse_measurement(metrics.get("time_to_first_token_ms"))
        result.decode_ms = dialects.parse_measurement(metrics.get("generation_time_ms"))


def _apply_usage(result: GenerationResult, usage: dialects.Usage) -> None:
    """Copy the counts that `usage` has to `result`. A server may report them in different chunks."""
    if usage.prompt_tokens is not None:
        result.prompt_tokens = usage.prompt_tokens
    if usage.output_tokens is not None:
        result.output_tokens = usage.output_tokens
    if usage.cached_tokens is not None:
        result.cached_tokens = usage.cached_tokens


def _apply_tool_call_delta(tool_calls: list[ToolCallText], function: dict[str, Any], index: int | None) -> str:
    """Append the delta `function` to the call at `index`, and return its text. Otherwise a name starts a new call."""
    name = function.get("name") or ""
    arguments = function.get("arguments") or ""
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    if index is None or not 0 <= index < len(tool_calls):
        index = len(tool_calls) if name or not tool_calls else len(tool_calls) - 1
    elif name and arguments and _is_complete_json(tool_calls[index].arguments):
        index = len(tool_calls)  # Some servers give every call the index 0.
    elif name == tool_calls[index].name:
        name = ""  # Some repeat the name in every delta.
    if index == len(tool_calls):
        tool_calls.append(ToolCallText())
    tool_calls[index].name += name
    tool_calls[index].arguments += arguments
    return name + arguments


def _is_complete_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
