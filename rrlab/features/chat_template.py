"""Render a request's chat template as vLLM does. Exported hooks inline this module: use Python 3.10.

The Jinja environment is that of transformers (utils/chat_template_utils.py), which cannot be installed beside
tokenizers 1.0 and is absent from LiteLLM. Messages are prepared as in vLLM's renderers/chat_utils/chat_message.py.
"""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from rrlab.features.append_only import ENUMERATE_TURNS_NAME, LOOP_MARKER, derive_turn_template
from rrlab.features.extraction import JsonObject, list_message_texts
from rrlab.features.template_sandbox import TemplateSandbox

_CONTINUATION_MARKER = "RRLAB_CONTINUATION_MARKER"


class ChatTemplateError(ValueError):
    """A chat template could not be compiled, or failed on a request."""


class ChatRejectedError(ChatTemplateError):
    """A chat template called `raise_exception`. The message is the template's own."""


class _GenerationTag(Extension):
    """Renders the content of `{% generation %}` blocks, which only mark the assistant's tokens for training."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _reject_chat(message: object) -> NoReturn:
    raise ChatRejectedError(str(message))


def _format_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class ChatTemplate:
    """The compiled Jinja `source`, whose token variables, such as `bos_token`, are `special_tokens`.

    Attributes:
        is_append_only: Whether later messages provably leave the text of earlier ones unchanged.
        leading_count: If so, the number of leading messages that can influence the text of later ones.

    Raises:
        ChatTemplateError: `source` is not a valid template.
    """

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = TemplateSandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        environment.filters["tojson"] = _format_json
        environment.globals["raise_exception"] = _reject_chat
        environment.globals["strftime_now"] = lambda date_format: datetime.now().strftime(date_format)
        try:
            self._template = environment.from_string(source)
            self._template.globals = {}  # Each rendering reads them, and a ChainMap is slow.
        except Exception as error:
            raise ChatTemplateError(f"the chat template does not compile ({error})") from error
        self._globals = {**environment.globals, **special_tokens}
        self._expects_parts = _has_content_loop(environment.parse(source))
        turn_template = derive_turn_template(environment.parse(source))
        self.is_append_only = turn_template is not None
        self.leading_count = turn_template.leading_count if turn_template else 0
        if turn_template:
            turn_template.syntax_tree.set_environment(environment)
            self._turn_template = environment.from_string(turn_template.syntax_tree)
            self._turn_template.globals = {}
        self._has_developer_role = '"developer"' in source or "'developer'" in source

    def render_chat(self, messages: Sequence[JsonObject], body: JsonObject) -> str:
        """Return the prompt text of `messages`, with the tools and template options of the request `body`.

        Raises:
            ChatRejectedError: The template refuses the request.
            ChatTemplateError: The template fails in any other way.
        """
        try:
            if not self._has_developer_role:
                messages = _merge_developer_messages(messages)
            is_continued = body.get("continue_final_message")
            if is_continued:
                final_text = "\n".join(list_message_texts(messages[-1]))
                messages = [*messages[:-1], {**messages[-1], "content": final_text + _CONTINUATION_MARKER}]
            prepared_messages = [_prepare_message(message, self._expects_parts) for message in messages]
            variables = {**build_template_variables(body), "messages": prepared_messages}
            text = "".join(self._render_pieces(self._template, variables))
            return text[: text.rindex(_CONTINUATION_MARKER)] if is_continued else text
        except ChatRejectedError:
            raise
        except Exception as error:  # A template is a program, and can raise any exception.
            raise ChatTemplateError(f"{type(error).__name__}: {error}") from error

    def render_turns(
        self, cached_messages: Sequence[JsonObject], new_messages: Sequence[JsonObject], variables: JsonObject
    ) -> tuple[str, str]:
        """Return the text that `new_messages` add to that of `cached_messages`, and the text after the last turn.

        The template must be append-only, and `cached_messages` must be empty or have at least `leading_count` items.
        The template's exceptions are not converted.
        """
        leading_messages = cached_messages[: self.leading_count]
        omitted_count = len(cached_messages) - len(leading_messages)

        def enumerate_turns(messages: list[JsonObject]) -> Iterator[tuple[int, JsonObject]]:
            start = max(len(messages) - len(new_messages), 0)  # The template may have dropped leading messages.
            return enumerate(messages[start:], start + omitted_count)

        messages = [_prepare_message(message, self._expects_parts) for message in (*leading_messages, *new_messages)]
        variables = {**variables, "messages": messages, ENUMERATE_TURNS_NAME: enumerate_turns}
        pieces = self._render_pieces(self._turn_template, variables)
        loop_start = pieces.index(LOOP_MARKER)
        del pieces[loop_start]
        loop_end = pieces.index(LOOP_MARKER, loop_start)
        return "".join(pieces[loop_start if cached_messages else 0 : loop_end]), "".join(pieces[loop_end + 1 :])

    def _render_pieces(self, template: Template, variables: JsonObject) -> list[str]:
        """Return the pieces of text that `template` yields. `Template.render` would copy the variables twice more."""
        return list(template.root_render_func(template.new_context(self._globals | variables, shared=True)))


def _has_content_loop(template: nodes.Template) -> bool:
    """Return whether the template iterates over a message's content, for which vLLM passes it a list of parts."""
    loops = list(template.find_all(nodes.For))
    loop_variables = {loop.target.name for loop in loops if isinstance(loop.target, nodes.Name)}
    for loop in loops:
        iterable: nodes.Node | None = loop.iter
        while isinstance(iterable, nodes.Filter):
            iterable = iterable.node
        match iterable:
            case nodes.Name(name="content"):
                return True
            case (
                nodes.Getattr(node=nodes.Name(name=name), attr="content")
                | nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value="content"))
            ) if name in loop_variables:
                return True
    return False


def _merge_developer_messages(messages: Sequence[JsonObject]) -> Sequence[JsonObject]:
    """If there is a developer message, return `messages` with one leading system message for both roles."""
    if "developer" not in [message.get("role") for message in messages]:
        return messages
    instructions = []
    other_messages = []
    for message in messages:
        if message.get("role") in ("system", "developer"):
            instructions.append("\n".join(list_message_texts(message)))
        else:
            other_messages.append(message)
    return [{"role": "system", "content": "\n\n".join(filter(None, instructions))}, *other_messages]


def _prepare_message(message: JsonObject, expects_parts: bool) -> JsonObject:
    """Return `message` as a template receives it. Images and other media are omitted."""
    role = message.get("role")
    content = message.get("content")
    if len(message) == 2 and type(content) is str and role and role != "tool":  # the usual message
        return {"role": role, "content": [{"type": "text", "text": content}] if expects_parts else content}
    prepared = {key: message[key] for key in ("role", "name", "tool_call_id") if message.get(key) is not None}
    texts = list_message_texts(message)
    if expects_parts and role != "tool":
        prepared["content"] = [{"type": "text", "text": text} for text in texts]
    else:
        prepared["content"] = "\n".join(texts)
    if message.get("tool_calls"):
        prepared["tool_calls"] = [_parse_tool_call(tool_call) for tool_call in message["tool_calls"]]
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    if reasoning:
        prepared.update(reasoning=reasoning, reasoning_content=reasoning, thinking=reasoning)
    return prepared


def _parse_tool_call(tool_call: JsonObject) -> JsonObject:
    """Return `tool_call` with its arguments as a dict, which is empty unless they are a JSON object."""
    arguments = tool_call["function"].get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = None
    function = {**tool_call["function"], "arguments": arguments if isinstance(arguments, dict) else {}}
    return {**tool_call, "function": function}


def _prepare_tool(tool: Any) -> Any:
    """Return a function tool with the keys of vLLM's schema, in its order. Other tools are unchanged."""
    if "function" not in tool:
        return tool
    function = {key: tool["function"].get(key) for key in ("name", "description", "parameters")}
    if tool["function"].get("strict") is not None:
        function["strict"] = tool["function"]["strict"]
    return {"type": "function", "function": function}


def build_template_variables(body: JsonObject) -> JsonObject:
    """Return the variables that a template gets from the request `body`, apart from `messages`."""
    variables = {"documents": None, **(body.get("chat_template_kwargs") or {})}
    variables["tools"] = [_prepare_tool(tool) for tool in body.get("tools") or ()] or None
    variables["add_generation_prompt"] = body.get("add_generation_prompt", not body.get("continue_final_message"))
    if body.get("documents"):
        variables["documents"] = body["documents"]
    reasoning_effort = body.get("reasoning_effort")
    if reasoning_effort:
        variables["reasoning_effort"] = reasoning_effort
        variables.setdefault("enable_thinking", reasoning_effort != "none")
    return variables
