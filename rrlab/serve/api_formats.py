"""The differences between the OpenAI APIs that the gateway forwards. Each is translated to the chat format."""

import json
import re
from typing import Protocol

from rrlab.engines.client import Endpoint
from rrlab.features.extraction import JsonObject
from rrlab.features.responses_api import convert_responses_request
from rrlab.serve.responses import build_error_body

RESPONSES_PATH = "/v1/responses"


class ApiFormat(Protocol):
    """The request and event formats of one API.

    Attributes:
        metadata_pattern: Matches every streamed event that reports usage, an error or the end of the response.
    """

    metadata_pattern: re.Pattern[bytes]

    def convert_request(self, body: JsonObject) -> JsonObject:
        """Return the chat or completion request that has the same features as `body`."""
        ...

    def build_payload(self, body: JsonObject, endpoint: Endpoint) -> JsonObject:
        """Return the request to send to `endpoint`: `body` with the mode's request fields."""
        ...

    def convert_event(self, event: JsonObject) -> JsonObject:
        """Return a streamed event, or a whole response, as a chat chunk."""
        ...

    def get_response_id(self, event: JsonObject) -> str | None:
        """Return the ID by which a later request can refer to the response of `event`, if there is one."""
        ...

    def build_error_event(self, message: str, error_type: str) -> bytes:
        """Return a server-sent event that reports an error. Its leading newline terminates any open event."""
        ...


class CompletionsFormat:
    """The format of /v1/chat/completions and /v1/completions."""

    metadata_pattern = re.compile(rb'"(?:usage|error|finish_reason)": ?[{"]|\[DONE]')

    def convert_request(self, body: JsonObject) -> JsonObject:
        return body

    def build_payload(self, body: JsonObject, endpoint: Endpoint) -> JsonObject:
        payload = endpoint.apply_request_fields(body)
        stream_options = payload.get("stream_options") or {}
        if payload.get("stream") is True and isinstance(stream_options, dict):
            payload["stream_options"] = {**stream_options, "include_usage": True}
        return payload

    def convert_event(self, event: JsonObject) -> JsonObject:
        return event

    def get_response_id(self, event: JsonObject) -> str | None:
        return None

    def build_error_event(self, message: str, error_type: str) -> bytes:
        return f"\ndata: {json.dumps(build_error_body(message, error_type))}\n\n".encode()


class ResponsesFormat:
    """The format of /v1/responses, whose streams have typed events and no [DONE]."""

    metadata_pattern = re.compile(rb'"error"|"response\.(?:completed|incomplete|failed)"')

    def convert_request(self, body: JsonObject) -> JsonObject:
        return convert_responses_request(body)

    def build_payload(self, body: JsonObject, endpoint: Endpoint) -> JsonObject:
        """Rename the mode's fields that this API spells differently, because a server would ignore them."""
        payload = endpoint.apply_request_fields(body)
        for name in ("max_tokens", "max_completion_tokens"):
            if name in endpoint.request_fields:
                payload["max_output_tokens"] = payload.pop(name)
        reasoning = payload.get("reasoning") or {}
        if "reasoning_effort" in endpoint.request_fields and isinstance(reasoning, dict):
            payload["reasoning"] = {**reasoning, "effort": payload.pop("reasoning_effort")}
        return payload

    def convert_event(self, event: JsonObject) -> JsonObject:
        if event.get("type") == "error":
            return {"error": event}
        if isinstance(event.get("delta"), str):
            return {"choices": [{"delta": {"content": event["delta"]}}]}
        response = event.get("response") or event
        status = response.get("status")
        if response.get("error") or status in ("failed", "cancelled"):
            return {"error": response.get("error") or status}
        if status not in ("completed", "incomplete"):
            return {}
        usage = response.get("usage") or {}
        return {
            "choices": [{"finish_reason": "stop" if status == "completed" else "length"}],
            "usage": {
                "prompt_tokens": usage.get("input_tokens"),
                "completion_tokens": usage.get("output_tokens"),
                "prompt_tokens_details": usage.get("input_tokens_details"),
            },
            "timings": event.get("timings"),
            "metrics": response.get("metrics"),
        }

    def get_response_id(self, event: JsonObject) -> str | None:
        response_id = (event.get("response") or event).get("id")
        return response_id if isinstance(response_id, str) else None

    def build_error_event(self, message: str, error_type: str) -> bytes:
        # The API defines the flat keys, but OpenAI's clients raise an exception only for the nested object.
        event = {"type": "error", "code": error_type, "message": message, **build_error_body(message, error_type)}
        return f"\nevent: error\ndata: {json.dumps(event)}\n\n".encode()


API_FORMATS: dict[str, ApiFormat] = {
    "/v1/chat/completions": CompletionsFormat(),
    "/v1/completions": CompletionsFormat(),
    RESPONSES_PATH: ResponsesFormat(),
}


def count_choices(body: JsonObject) -> int:
    """Return the number of choices that the request `body` asks for: `n` for each prompt of a batch."""
    prompts = body.get("prompt")
    prompt_count = 1
    # A list of integers is one tokenized prompt.
    if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int):
        prompt_count = len(prompts)
    sample_count = body.get("n")
    if isinstance(sample_count, int) and sample_count > 1:
        return prompt_count * sample_count
    return prompt_count
