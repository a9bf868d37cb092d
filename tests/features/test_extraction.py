import ast
import inspect

from hypothesis import given, strategies

from rrlab.features import extraction
from rrlab.features.extraction import RECENT_REQUEST_COUNT, LengthMeter, encode_header_value, parse_task_header


def make_messages(content):
    return [{"role": "user", "content": content}]


def count_shared_characters(first, second):
    return max(length for length in range(len(first) + 1) if second.startswith(first[:length]))


@given(strategies.lists(strategies.text("abé数😀", max_size=8), max_size=20))
def test_prefix_is_longest_shared_with_any_earlier_prompt(prompts):
    meter = LengthMeter()
    for index, prompt in enumerate(prompts):
        prefix_lengths = [count_shared_characters(prompt, earlier_prompt) for earlier_prompt in prompts[:index]]
        expected = {"prompt_chars": len(prompt), "prefix_chars": max(prefix_lengths, default=0)}
        assert meter.measure_prompt(make_messages(prompt)) == expected


def test_oldest_prompt_is_evicted():
    meter = LengthMeter()
    for text in ["old prompt", *map(str, range(RECENT_REQUEST_COUNT))]:
        meter.measure_prompt(make_messages(text))
    assert meter.measure_prompt(make_messages("old prompt"))["prefix_chars"] == 0


def test_only_text_parts_are_counted():
    messages = make_messages([{"type": "text", "text": "abc"}, {"type": "image_url"}])
    assert LengthMeter().measure_prompt(messages)["prompt_chars"] == 3


def test_task_label_round_trips_through_header():
    header = encode_header_value("数学 100%")
    assert header.isascii()
    assert parse_task_header(header) == "数学 100%"


def test_module_can_be_inlined_in_python_310_hook():
    tree = ast.parse(inspect.getsource(extraction), feature_version=(3, 10))
    imports = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert not [statement for statement in imports if "rrlab" in statement]
