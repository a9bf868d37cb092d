"""Detect degenerate outputs, for the column `output_defect`."""

import json
import re

from rrlab.features.extraction import JsonObject
from rrlab.traces.schema import OutputDefect
from rrlab.workloads.outputs import Output, ToolCall

# A loop is an exactly periodic end of the text, with at least this many characters and repetitions.
MIN_LOOP_CHARS = 80
MIN_LOOP_REPETITIONS = 3
# A shorter text loops if all of it is periodic, with at least this many repetitions.
MIN_WHOLE_TEXT_REPETITIONS = 8
MIN_WHOLE_TEXT_CHARS = 16
# A loop that other text follows needs more characters and repetitions.
MIN_INNER_LOOP_CHARS = 400
MIN_INNER_LOOP_REPETITIONS = 8
JSON_RESPONSE_TYPES = ("json_object", "json_schema")
# A list whose items differ only in their numbers is a loop too.
# The pattern starts with a line break instead of ^, which makes the search much faster.
_ITEM_NUMBER_PATTERN = re.compile(r"\n(?:[ \t]*\d+[.)](?:[ \t]|\Z)|(?<!\A\n)\d+\Z)")


def detect_output_defect(output: Output, body: JsonObject | None = None) -> OutputDefect | None:
    """Return the first defect of `output`, or None. Without the request's `body`, no format is expected of it."""
    body = body or {}
    if output.is_empty:
        return OutputDefect.EMPTY
    if output.finish_reason == "repetition" or _is_looping(output.answer_text):
        return OutputDefect.LOOPING
    if output.tool_calls or output.finish_reason == "tool_calls":
        is_valid = all(_is_valid_tool_call(call, body) for call in output.tool_calls)
        return None if is_valid else OutputDefect.INVALID_TOOL_CALL
    if _expects_json(body) and not _is_json(output.answer_text):
        return OutputDefect.INVALID_JSON
    return None


def _is_looping(text: str) -> bool:
    """Return whether `text` repeats one string exactly, at its end or over much of its middle.

    Characters are compared, so that the result does not depend on the script. The items of lists, tables and code
    differ from each other, and are therefore not periodic.
    """
    if len(text) - len(text.rstrip()) >= MIN_LOOP_CHARS:
        return True
    text = " ".join(_ITEM_NUMBER_PATTERN.sub("\n", "\n" + text).split())
    # A cut-off text can end inside a multi-byte character.
    text = text.rstrip("\ufffd") or text
    length, period = _find_periodic_suffix(text, MIN_LOOP_REPETITIONS, min(len(text), MIN_LOOP_CHARS))
    if length >= MIN_LOOP_CHARS and (length >= len(text) / 2 or _has_words(text[-period:])):
        return True
    if length == len(text) >= max(MIN_WHOLE_TEXT_CHARS, MIN_WHOLE_TEXT_REPETITIONS * period):
        return True
    if len(text) < MIN_INNER_LOOP_CHARS:
        return False
    inner_length, _ = _find_periodic_suffix(
        text[: len(text) * 3 // 4], MIN_INNER_LOOP_REPETITIONS, MIN_INNER_LOOP_CHARS
    )
    return inner_length >= max(MIN_INNER_LOOP_CHARS, len(text) / 3)


def _has_words(text: str) -> bool:
    """Return whether `text` is more than a horizontal rule or a table's border."""
    return any(character.isalnum() for character in text) or not set(text) <= set("-=_*#|+:~ ─━═")


def _find_periodic_suffix(text: str, min_repetitions: int, min_length: int) -> tuple[int, int]:
    """Return the length and period of the longest suffix with `min_repetitions`, or (0, 1) if there is none.

    The prefix function (Knuth, Morris and Pratt) of the reversed text gives each suffix's shortest period. The
    result may also be (0, 1) if that suffix is shorter than `min_length`.
    """
    # All of such a suffix but its first period also occurs one period earlier.
    repeated_length = min_length * (min_repetitions - 1) // min_repetitions
    if text[len(text) - repeated_length :] not in text[:-1]:
        return 0, 1
    reversed_text = text[::-1]
    border_lengths = [0] * len(text)
    border_length = 0
    longest_suffix = (0, 1)
    for index in range(1, len(text)):
        character = reversed_text[index]
        while border_length and reversed_text[border_length] != character:
            border_length = border_lengths[border_length - 1]
        if reversed_text[border_length] == character:
            border_length += 1
            period = index + 1 - border_length
            if index + 1 >= min_repetitions * period:
                longest_suffix = (index + 1, period)
        border_lengths[index] = border_length
    return longest_suffix


def _expects_json(body: JsonObject) -> bool:
    response_format = body.get("response_format")
    if isinstance(response_format, dict) and response_format.get("type") in JSON_RESPONSE_TYPES:
        return True
    structured_outputs = body.get("structured_outputs")
    return isinstance(structured_outputs, dict) and any(structured_outputs.get(key) for key in ("json", "json_object"))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError, RecursionError:
        return False
    return True


def _is_valid_tool_call(call: ToolCall, body: JsonObject) -> bool:
    """Return whether `call` names a tool that `body` offers, with a JSON object that has its required parameters."""
    arguments_text = call.arguments.strip() or "{}"
    if not call.name or not _is_json(arguments_text):
        return False
    arguments = json.loads(arguments_text)
    if not isinstance(arguments, dict):
        return False
    required_by_tool = _read_required_parameters(body.get("tools"))
    if not required_by_tool:
        return True
    return call.name in required_by_tool and all(name in arguments for name in required_by_tool[call.name])


def _read_required_parameters(tools: object) -> dict[str, list[str]]:
    """Return the required parameters of each function in a request's `tools`, skipping malformed definitions."""
    required_by_tool = {}
    for tool in tools if isinstance(tools, list) else ():
        match tool:
            case {"function": {"name": str(name), "parameters": {"required": list(required_names)}}}:
                required_by_tool[name] = [str(required_name) for required_name in required_names]
            case {"function": {"name": str(name)}}:
                required_by_tool[name] = []
    return required_by_tool
