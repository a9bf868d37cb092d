"""Convert the prompt of a record to OpenAI chat messages, from the common shapes of chat and fine-tuning files."""

import json

from rrlab.errors import InputError, format_names
from rrlab.features.extraction import JsonObject
from rrlab.workloads.generation_fields import parse_structure

CONVERSATION_KEYS = ("conversations", "conversation")
SYSTEM_KEYS = ("system", "system_prompt")
_QUESTION_PART_KEYS = ("input", "context", "passage", "options", "choices", "A")
_ROLES_BY_SPEAKER = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response", "function-response"), "tool"),
    **dict.fromkeys(("function_call", "function-call", "tool_call"), "function_call"),
    **{role: role for role in ("system", "developer", "function")},
}
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "function_call", "reasoning_content")
# The keys of a turn that holds a whole exchange, in order, with their roles.
_EXCHANGE_ROLES = {
    "system": "system",
    "human": "user",
    "input": "user",
    "assistant": "assistant",
    "output": "assistant",
}


def convert_messages(turns: object, location: str) -> list[JsonObject]:
    """Return a record's `messages`, with standard names for their roles and no fine-tuning `weight`."""
    turns = _parse_turns(turns, "messages", location)
    if not all("role" in turn for turn in turns):
        return convert_conversation(turns, location)
    messages = [{key: value for key, value in turn.items() if key != "weight"} for turn in turns]
    for message in messages:
        role = _ROLES_BY_SPEAKER.get(str(message["role"]).lower())
        if role in ("system", "user", "assistant"):
            message["role"] = role
    return messages


def convert_conversation(turns: object, location: str) -> list[JsonObject]:
    """Return the messages of a ShareGPT conversation, without the annotations of its turns.

    Raises:
        InputError: If a turn has an unknown shape or speaker.
    """
    messages: list[JsonObject] = []
    unanswered_call_ids: list[str] = []
    for turn in _parse_turns(turns, "conversations", location):
        for message in _convert_turn(turn, location):
            if message["role"] == "function_call":
                tool_calls = _convert_tool_calls(message.get("content"), len(messages), location)
                unanswered_call_ids = [call["id"] for call in tool_calls]
                message = {"role": "assistant", "content": "", "tool_calls": tool_calls}
            elif message["role"] == "tool" and unanswered_call_ids:
                message.setdefault("tool_call_id", unanswered_call_ids.pop(0))
            messages.append(message)
    return messages


def build_prompt_messages(fields: JsonObject, location: str) -> list[JsonObject]:
    """Return the messages of a record that has a `prompt`, a `question` or Alpaca's columns, after any `history`."""
    prompt = fields.get("prompt", fields.get("question"))
    if prompt is None and "instruction" in fields and not fields.keys().isdisjoint(("input", "context", "output")):
        prompt = "\n".join(str(fields[key]) for key in ("instruction", "input", "context") if fields.get(key))
    if prompt is None:
        raise InputError(
            f"{location}: needs `messages`, `prompt`, `question` or `conversations`; it has {format_names(fields)}. "
            'Name the prompt\'s column with `workload.columns = { prompt = "..." }`'
        )
    match parse_structure(prompt):
        case [{"role": _, "content": _}, *_] as turns:
            return convert_messages(turns, location)
    messages: list[JsonObject] = []
    match parse_structure(fields.get("history")):
        case [[_, _], *_] as exchanges if all(isinstance(pair, list) and len(pair) == 2 for pair in exchanges):
            for question, reply in exchanges:
                messages += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        case [{"role": _}, *_] as turns:
            messages = convert_messages(turns, location)
    return [*messages, {"role": "user", "content": prompt}]


def list_unsent_fields(fields: JsonObject, messages: list[JsonObject]) -> list[str]:
    """Return the fields in which a data set may keep a part of the question, if `messages` lack their text."""
    candidates = {key: parse_structure(fields[key]) for key in _QUESTION_PART_KEYS if key in fields}
    if "question" not in fields:  # Beside a whole prompt, these are the labels that the scorer looks for.
        candidates.pop("choices", None)
    prompt_text = "\n".join(str(message.get("content")) for message in messages)
    unsent_keys = []
    for key, value in candidates.items():
        parts = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
        if any(isinstance(part, str) and part.strip() not in prompt_text for part in parts):
            unsent_keys.append(key)
    return unsent_keys


def add_system_message(messages: list[JsonObject], fields: JsonObject) -> list[JsonObject]:
    """Return `messages` after the system prompt in `fields`, unless they open with their own."""
    system_prompt = next((fields[key] for key in SYSTEM_KEYS if fields.get(key)), None)
    if system_prompt is None or (messages and messages[0]["role"] in ("system", "developer")):
        return messages
    return [{"role": "system", "content": system_prompt}, *messages]


def remove_final_reply(messages: list[JsonObject], fields: JsonObject) -> list[JsonObject]:
    """Return `messages` without the assistant's turns at their end, unless the request asks to continue them."""
    is_prefill = fields.get("continue_final_message") or fields.get("add_generation_prompt") is False
    if is_prefill or (messages and messages[-1].get("prefix")):
        return messages
    message_count = len(messages)
    while message_count and messages[message_count - 1]["role"] == "assistant":
        message_count -= 1
    return messages[:message_count]


def convert_tools(tools: list[JsonObject]) -> list[JsonObject]:
    """Return `tools` with the bare function definitions of ShareGPT and the Responses API in the chat API's form."""
    converted_tools = []
    for tool in tools:
        if "name" in tool and "function" not in tool and tool.get("type", "function") == "function":
            function = {key: value for key, value in tool.items() if key != "type"}
            if "input_schema" in function:
                function["parameters"] = function.pop("input_schema")
            tool = {"type": "function", "function": function}
        converted_tools.append(tool)
    return converted_tools


def _parse_turns(turns: object, key: str, location: str) -> list[JsonObject]:
    turns = parse_structure(turns)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(f"{location}: `{key}` must be a list of objects, one for each turn")
    return turns


def _convert_turn(turn: JsonObject, location: str) -> list[JsonObject]:
    if "role" in turn and ("content" in turn or "tool_calls" in turn):
        message = {key: turn[key] for key in _MESSAGE_KEYS if turn.get(key) is not None}
    elif "from" in turn and "value" in turn:
        message = {"role": turn["from"], "content": turn["value"]}
    elif "human" in turn or "input" in turn:
        return [{"role": role, "content": turn[key]} for key, role in _EXCHANGE_ROLES.items() if turn.get(key)]
    else:
        raise InputError(f"{location}: each turn of a conversation needs `from` and `value`, or `role` and `content`")
    speaker = str(message.get("role"))
    if speaker.lower() not in _ROLES_BY_SPEAKER:
        raise InputError(
            f"{location}: a turn has the unknown speaker {speaker!r}; rename it to 'system', 'human', 'gpt', "
            "'function_call' or 'observation'"
        )
    return [message | {"role": _ROLES_BY_SPEAKER[speaker.lower()]}]


def _convert_tool_calls(content: object, message_index: int, location: str) -> list[JsonObject]:
    calls = parse_structure(content)
    tool_calls = []
    for call_index, call in enumerate(calls if isinstance(calls, list) else [calls]):
        if not isinstance(call, dict) or "name" not in call:
            raise InputError(f"{location}: a function_call turn must be JSON with `name` and `arguments`")
        # Mistral's chat templates require IDs of nine alphanumeric characters.
        call_id = f"c{message_index:05}{call_index:03}"
        arguments = call.get("arguments", {})
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": call["name"], "arguments": arguments}
        tool_calls.append({"id": call_id, "type": "function", "function": function})
    return tool_calls
