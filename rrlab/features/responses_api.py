"""Read a request to /v1/responses as a chat request. Exported hooks inline this module: use Python 3.10.

The conversion follows vLLM's entrypoints/openai/responses/utils.py, so that both APIs give the same features.
"""

from typing import Any

from rrlab.features.extraction import JsonObject, get_message_text


def convert_responses_request(body: JsonObject) -> JsonObject:
    """Return the fields of the equivalent chat request that determine features. Unknown input items are omitted."""
    messages: list[JsonObject] = []
    if body.get("instructions"):
        messages.append({"role": "system", "content": body["instructions"]})
    if isinstance(body.get("input"), str):
        messages.append({"role": "user", "content": body["input"]})
    for item in _list_objects(body.get("input")):
        _append_input_item(messages, item)

    tools = [tool for tool in _list_objects(body.get("tools")) if tool.get("type") == "function"]
    reasoning = body.get("reasoning")
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": tool} for tool in tools],
        "max_tokens": body.get("max_output_tokens"),
        "reasoning_effort": reasoning.get("effort") if isinstance(reasoning, dict) else None,
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    }


def _list_objects(value: Any) -> list[JsonObject]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _append_input_item(messages: list[JsonObject], item: JsonObject) -> None:
    item_type = item.get("type")
    if item_type in ("function_call", "custom_tool_call"):
        function = {"name": item.get("name"), "arguments": item.get("arguments") or {"input": item.get("input")}}
        tool_call = {"id": item.get("call_id"), "type": "function", "function": function}
        _ensure_assistant_message(messages).setdefault("tool_calls", []).append(tool_call)
    elif item_type in ("function_call_output", "custom_tool_call_output"):
        messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
    elif item_type == "reasoning":
        reasoning = get_message_text({"content": item.get("content") or item.get("summary")})
        _ensure_assistant_message(messages, "reasoning")["reasoning"] = reasoning
    elif item.get("role") == "assistant":
        _ensure_assistant_message(messages, "content")["content"] = item.get("content")
    elif "role" in item:
        messages.append({"role": item["role"], "content": item.get("content")})


def _ensure_assistant_message(messages: list[JsonObject], unset_key: str | None = None) -> JsonObject:
    """Return the last message if it is the assistant's and lacks `unset_key`. Otherwise append and return a new one."""
    if not messages or messages[-1]["role"] != "assistant" or unset_key in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]
