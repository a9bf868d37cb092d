"""Extract the chat request from a log record: OpenAI's batch format, and LiteLLM's spend logs and callback logs."""

import json
from enum import Enum

from rrlab.features.extraction import JsonObject
from rrlab.features.responses_api import convert_responses_request
from rrlab.workloads.generation_fields import MAX_TOKENS_KEYS, PASSED_THROUGH, parse_structure

# The keys under which a log nests request fields. A later one overrides an earlier one.
NESTING_KEYS = ("model_parameters", "proxy_server_request", "request", "request_body", "body", "extra_body")
# The keys under which SGLang, Ollama, TGI and others nest generation settings. Their other entries are ignored.
_SETTINGS_KEYS = ("sampling_params", "options", "parameters", "params")
_CHAT_CALL_TYPES = ("completion", "acompletion", "text_completion", "atext_completion")
_RESPONSES_CALL_TYPES = ("responses", "aresponses")
_CHAT_ITEM_TYPES = (None, "message", "reasoning", "function", "function_call", "function_call_output")


class SkipReason(Enum):
    """Why a record holds no request that can be sent again. Each value completes "records that ..."."""

    OTHER_API = "call another API than chat, completions or responses"
    NOT_STORED = "have no prompt (set store_prompts_in_spend_logs in LiteLLM)"
    REDACTED = "have a redacted prompt (unset turn_off_message_logging in LiteLLM)"
    TRUNCATED = "have a truncated prompt (raise MAX_STRING_LENGTH_PROMPT_IN_DB in LiteLLM)"
    SERVER_STATE = "need the stored state or built-in tools of a /v1/responses server"
    NO_USER_TURN = "have no user turn"


def flatten_logged_request(fields: JsonObject) -> JsonObject:
    """Return the non-null `fields`, together with those that are nested under `NESTING_KEYS`."""
    for key in NESTING_KEYS:
        nested_fields = parse_structure(fields.get(key))
        if isinstance(nested_fields, dict):
            fields = fields | nested_fields
    for key in _SETTINGS_KEYS:
        settings = parse_structure(fields.get(key))
        if isinstance(settings, dict):
            fields = {name: settings[name] for name in (*PASSED_THROUGH, *MAX_TOKENS_KEYS) if name in settings} | fields
    # LiteLLM's spend logs hold an empty object in `messages` for every call but a realtime one.
    if fields.get("messages") in ({}, "{}"):
        fields = fields | {"messages": None}
    match fields.get("choices"):
        case [{"message": _}, *_]:  # the logged response
            fields = fields | {"choices": None}
    return {key: value for key, value in fields.items() if value is not None}


def is_responses_request(fields: JsonObject) -> bool:
    """Return whether the flattened `fields` are those of a call to /v1/responses."""
    if "input" not in fields or not fields.keys().isdisjoint(("messages", "prompt", "question")):
        return False
    return (
        fields.get("call_type") in _RESPONSES_CALL_TYPES
        or str(fields.get("url")).endswith("/responses")
        or "instructions" in fields
        or "max_output_tokens" in fields
    )


def find_skip_reason(fields: JsonObject) -> SkipReason | None:
    """Return why the flattened `fields` of a log record cannot be replayed, or None if they can."""
    if is_responses_request(fields) and not _has_chat_equivalent(fields):
        return SkipReason.SERVER_STATE
    if "custom_id" in fields and not str(fields.get("url", "/completions")).endswith(("/completions", "/responses")):
        return SkipReason.OTHER_API
    is_litellm_record = "call_type" in fields and not fields.keys().isdisjoint(("spend", "startTime", *NESTING_KEYS))
    if not is_litellm_record:
        return None
    if fields["call_type"] not in (*_CHAT_CALL_TYPES, *_RESPONSES_CALL_TYPES, ""):
        return SkipReason.OTHER_API
    prompt = fields.get("messages") or fields.get("prompt") or fields.get("input")
    if not prompt:
        return SkipReason.NOT_STORED
    request_text = json.dumps([prompt, fields.get("instructions"), fields.get("tools")], default=str)
    if "redacted-by-litellm" in request_text:
        return SkipReason.REDACTED
    if "litellm_truncated" in request_text:
        return SkipReason.TRUNCATED
    return None


def convert_responses_fields(fields: JsonObject) -> JsonObject:
    """Return `fields`, of a call to /v1/responses, with the equivalent fields of a chat request."""
    chat_request = convert_responses_request(fields)
    chat_fields: JsonObject = {"messages": [_convert_content_parts(message) for message in chat_request["messages"]]}
    if chat_request["reasoning_effort"]:
        chat_fields["reasoning_effort"] = chat_request["reasoning_effort"]
    match fields.get("text"):
        case {"format": {"type": "json_schema", **schema}}:
            chat_fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        case {"format": dict(response_format)}:
            chat_fields["response_format"] = response_format
    match fields.get("tool_choice"):
        case {"type": "function", "name": name}:
            chat_fields["tool_choice"] = {"type": "function", "function": {"name": name}}
    return fields | chat_fields


def _has_chat_equivalent(fields: JsonObject) -> bool:
    """Return whether a call to /v1/responses uses neither stored state nor built-in tools."""
    if fields.get("previous_response_id") or fields.get("conversation"):
        return False
    lists = [fields[key] for key in ("input", "tools") if isinstance(fields.get(key), list)]
    return all(isinstance(item, dict) and item.get("type") in _CHAT_ITEM_TYPES for items in lists for item in items)


def _convert_content_parts(message: JsonObject) -> JsonObject:
    if not isinstance(message.get("content"), list):
        return message
    parts = []
    for part in message["content"]:
        match part:
            case {"type": "input_text" | "output_text", "text": text}:
                parts.append({"type": "text", "text": text})
            case {"type": "input_image", "image_url": url}:
                parts.append({"type": "image_url", "image_url": {"url": url}})
            case _:
                parts.append(part)
    return message | {"content": parts}
