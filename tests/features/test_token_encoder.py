"""Chat templates are rendered as vLLM renders them."""

import ast
import inspect
import json
from types import SimpleNamespace

import pytest

from rrlab.errors import InputError
from rrlab.features import chat_template, request_routing, responses_api, template_sandbox, token_cache
from rrlab.features.chat_template import ChatRejectedError, ChatTemplate, ChatTemplateError
from rrlab.features.responses_api import convert_responses_request
from rrlab.features.token_encoder import make_token_encoder
from rrlab.features.tokenizer import find_tokenizer, load_tokenizer
from tests.support import write_word_tokenizer

USER_MESSAGE = {"role": "user", "content": "hi"}
TEXT_PARTS = [{"type": "text", "text": "a"}, {"type": "image_url"}, "b"]
PARAMETERS = {"type": "object", "properties": {"sku": {"type": "string"}}}
FUNCTION = {"name": "stock", "description": "Count parts", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


class ByteTokenizer:
    def get_added_tokens_decoder(self):
        return {}

    def encode(self, text, add_special_tokens):
        return SimpleNamespace(ids=list(text.encode()))


def make_tool_history(arguments):
    tool_call = {"id": "c1", "type": "function", "function": {"name": "stock", "arguments": arguments}}
    assistant_message = {"role": "assistant", "content": None, "tool_calls": [tool_call]}
    return [USER_MESSAGE, assistant_message, {"role": "tool", "tool_call_id": "c1", "content": "41"}]


def render_chat(source, messages=(USER_MESSAGE,), **body):
    return ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}).render_chat(messages, body)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('{{ {"b": "é<", "a": 1} | tojson }}', '{"b": "é<", "a": 1}'),
        ('{{ {"b": "é", "a": 1} | tojson(ensure_ascii=True, sort_keys=True) }}', '{"a": 1, "b": "\\u00e9"}'),
        ('{{ [1, 2] | tojson(separators=(",", ":")) }}', "[1,2]"),
        ("{% generation %}{{ bos_token }}{% endgeneration %}", "<s>"),
        ("{% for x in [1, 2] %}{{ x }}{% break %}{% endfor %}", "1"),
        ("{{ tools is none }} {{ documents is none }} {{ add_generation_prompt }}", "True True True"),
    ],
)
def test_environment_matches_transformers(source, expected):
    assert render_chat(source) == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [('{"a": 1}', '{"a": 1}'), ({"a": 1}, '{"a": 1}'), ("", "{}"), ('{"a', "{}"), ("[]", "{}")],
)
def test_tool_call_arguments_become_an_object(arguments, expected):
    messages = make_tool_history(arguments)
    assert render_chat("{{ messages[1].tool_calls[0].function.arguments | tojson }}", messages) == expected
    assert messages == make_tool_history(arguments)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ messages[0].content }}", "a\nb"),
        ("{% for m in messages %}{% for part in m['content'] %}[{{ part.text }}]{% endfor %}{% endfor %}", "[a][b]"),
    ],
)
def test_content_has_the_format_that_the_template_reads(source, expected):
    assert render_chat(source, [{"role": "user", "content": TEXT_PARTS}]) == expected


def test_developer_message_becomes_system_message():
    messages = [USER_MESSAGE, {"role": "developer", "content": "x"}]
    assert render_chat("{{ messages | map(attribute='role') | join(' ') }}", messages) == "system user"


def test_continued_message_is_left_open():
    assert render_chat("<{{ messages[0].content }}>", continue_final_message=True) == "<hi"


def test_reasoning_effort_reaches_the_template():
    assert render_chat("{{ reasoning_effort }} {{ enable_thinking }}", reasoning_effort="none") == "none False"


def test_rejection_has_the_templates_own_message():
    with pytest.raises(ChatRejectedError, match=r"^no system turn$"):
        render_chat("{{ raise_exception('no system turn') }}")


def test_any_other_failure_is_a_template_error():
    with pytest.raises(ChatTemplateError, match="ZeroDivisionError"):
        render_chat("{{ 1 // 0 }}")


def test_template_that_does_not_compile_is_refused(tmp_path):
    with pytest.raises(InputError, match="does not compile"):
        load_tokenizer(write_word_tokenizer(tmp_path, "{% if %}"), tmp_path)


def test_published_templates_render_tool_history(reference_directory):
    paths = [path for path in (reference_directory / "models").glob("*.jinja") if "gemma-2" not in path.name]
    assert len(paths) == 6
    for path in paths:
        text = render_chat(path.read_text(), make_tool_history('{"sku": "bolt"}'), tools=TOOLS)
        assert "Count parts" in text, path.name
        assert "bolt" in text, path.name
        assert '\\"sku' not in text, path.name


def test_named_template_is_used_for_requests_with_tools(tmp_path):
    templates = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    files = find_tokenizer(".", tmp_path)
    encode_prompt = make_token_encoder(ByteTokenizer(), files.chat_template, {}, files.tool_template)
    assert [encode_prompt([USER_MESSAGE], body) for body in (None, {"tools": TOOLS})] == ["plain", "tools"]


def test_unpaired_surrogate_is_counted():
    assert make_token_encoder(ByteTokenizer(), "", {})("a\ud83d", None) == "a?"


def test_responses_request_renders_as_the_equivalent_chat():
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "function_call", "call_id": "c1", "name": "stock", "arguments": '{"sku": "bolt"}'},
        {"type": "function_call_output", "call_id": "c1", "output": "41"},
    ]
    body = convert_responses_request({"instructions": "x", "input": items, "tools": [{"type": "function", **FUNCTION}]})
    messages = [{"role": "system", "content": "x"}, *make_tool_history('{"sku": "bolt"}')]
    source = "{{ tools | tojson }}{{ messages | tojson }}"
    assert render_chat(source, **body) == render_chat(source, messages, tools=TOOLS)


@pytest.mark.parametrize("module", [chat_template, request_routing, responses_api, template_sandbox, token_cache])
def test_inlined_module_is_python_310(module):
    ast.parse(inspect.getsource(module), feature_version=(3, 10))
