"""Test the detection of degenerate outputs."""

import json

import pytest

from rrlab.workloads.defects import detect_output_defect
from rrlab.workloads.outputs import Output, ToolCall

OPENING = "The capital of France is Paris, which lies on the Seine and has about two million inhabitants. "
JSON_BODY = {"response_format": {"type": "json_object"}}
TOOLS_BODY = {"tools": [{"type": "function", "function": {"name": "search", "parameters": {"required": ["query"]}}}]}
LOOPS = {
    "symbols": "!" * 16,
    "word": OPENING + "the " * 30,
    "sentence": OPENING + "It is a very large and very old city. " * 4 + "It is a",
    "chinese": OPENING + "这是一个很大的城市。" * 12,
    "whitespace": OPENING + "\n" * 100,
    "recovered": OPENING + "and so on, " * 80 + "That is all.",
    "numbered": OPENING + "".join(f"{number}. It is a very large and very old city.\n" for number in range(1, 20)),
}
ORDINARY_TEXTS = {
    "list": "".join(f"- Step {number}: repeat the exercise.\n" for number in range(6)),
    "numbers": ", ".join(map(str, range(200))),
    "table": "| n | square |\n|---|---|\n" + "".join(f"| {number} | {number**2} |\n" for number in range(60)),
    "code": "".join(f"    self.field_{number} = None\n" for number in range(40)),
    "rule": OPENING + "\n" + "-" * 80,
    "zeros": "0, 0, 0, 0",
}


@pytest.mark.parametrize("name", LOOPS)
def test_loop_is_detected(name):
    assert detect_output_defect(Output(LOOPS[name])) == "looping"


@pytest.mark.parametrize("name", ORDINARY_TEXTS)
def test_ordinary_structure_is_not_a_loop(name):
    assert detect_output_defect(Output(ORDINARY_TEXTS[name])) is None


def test_gemma_outputs_have_no_defect(reference_directory):
    lines = (reference_directory / "quality/gemma4-31b-outputs.jsonl").read_text().splitlines()
    assert not any(detect_output_defect(Output(json.loads(line)["output"])) for line in lines[::5])


def test_reasoning_without_answer_is_empty():
    assert detect_output_defect(Output("\n", reasoning="Let me think")) == "empty"


@pytest.mark.parametrize(
    ("text", "body", "expected_defect"),
    [('{"a": 1}', JSON_BODY, None), ('{"a": ', JSON_BODY, "invalid_json"), ('{"a": ', {}, None)],
)
def test_json_is_checked_where_requested(text, body, expected_defect):
    assert detect_output_defect(Output(text), body) == expected_defect


@pytest.mark.parametrize(
    ("name", "arguments", "is_valid"),
    [
        ("search", '{"query": "x"}', True),
        ("search", '{"query": ', False),
        ("search", "{}", False),
        ("search", '["query"]', False),
        ("find", '{"query": "x"}', False),
    ],
)
def test_tool_call_is_checked_against_its_definition(name, arguments, is_valid):
    output = Output(name + arguments, tool_calls=(ToolCall(name, arguments),))
    assert detect_output_defect(output, TOOLS_BODY) == (None if is_valid else "invalid_tool_call")
