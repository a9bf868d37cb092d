"""An inference-mode router, exported by rrlab.

`route(task="chat", prompt_tokens=900)` returns a mode's name. Any feature may be left out or None.
"""

# The first matching rule wins. `route` makes the same choices with fewer tests.
#   1. task is chat: short
#      otherwise: base

NAN = float("nan")  # a missing number fails every comparison


def route(
    task=None,
    prompt_tokens=None,
    max_tokens=None,
    prefix_tokens=None,
    concurrency=None,
    memory_pressure=None,
    prompt_chars=None,
    prefix_chars=None,
    **_other,
):
    if task == 'chat':
        return 'short'
    return 'base'


import asyncio
import weakref
from pathlib import Path

import litellm
from litellm.integrations.custom_logger import CustomLogger

import json
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any
from urllib.parse import quote, unquote

Prompt = str | Sequence[dict[str, Any]]  # a completion's text, or a chat's messages
Encoder = Callable[[Prompt, dict[str, Any] | None], str]  # with its body; gives one character for each unit of length

RECENT_REQUESTS = 256
HEADER_SAFE = "".join(map(chr, range(32, 127))).replace("%", "")
LONGEST_PREFIX = 2**18  # which bounds the memory that recent requests hold


def prompt_of(body: dict[str, Any]) -> Prompt | None:
    """None for token ids, or a batch of prompts."""
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1:
        [prompt] = prompt
    return body.get("messages") or (prompt if isinstance(prompt, str) else None)


def max_tokens_of(body: dict[str, Any]) -> int | None:
    stated = body.get("max_completion_tokens") or body.get("max_tokens")
    return int(stated) if isinstance(stated, int | float) and 0 < stated < 2**31 else None


def text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join([part.get("text") or "" for part in content])


def characters(prompt: Prompt, _body: dict[str, Any] | None = None) -> str:
    return prompt if isinstance(prompt, str) else "".join(map(text_of, prompt))


def token_encoder(tokenizer: Any, chat_template: str, special: dict[str, str]) -> Encoder:
    """Tokens as the server sees them, chat template included."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    # The options and helpers that chat templates are written against.
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, indent=None: json.dumps(value, ensure_ascii=False, indent=indent)
    template = jinja.from_string(chat_template, {**special, "strftime_now": lambda form: datetime.now().strftime(form)})

    def encode(prompt: Prompt, body: dict[str, Any] | None) -> str:
        text, body = prompt, body or {}
        if not isinstance(prompt, str):
            plain = [{**message, "content": text_of(message)} for message in prompt]
            try:
                given = {"tools": body.get("tools") or None, "messages": plain, "add_generation_prompt": True}
                text = template.render((body.get("chat_template_kwargs") or {}) | given)
            except (TemplateError, TypeError) as error:
                raise ValueError(f"the chat template refuses a request's messages ({error})") from error
        return "".join(map(chr, tokenizer.encode(text, add_special_tokens=text is prompt).ids))

    return encode


class LengthMeter:
    """Measures each prompt, and how much of it a recent prompt shares. Feed it requests in the order of arrival."""

    def __init__(self, tokenizer: Encoder | None = None) -> None:
        self.encode = tokenizer or characters
        self._names = ("prompt_tokens", "prefix_tokens") if tokenizer else ("prompt_chars", "prefix_chars")
        self._arrived: deque[str] = deque()
        self._sorted: list[str] = []

    def measure(self, prompt: Prompt, body: dict[str, Any] | None = None) -> dict[str, int]:
        return self.add(self.encode(prompt, body))

    def add(self, encoded: str) -> dict[str, int]:
        key, shared = encoded[:LONGEST_PREFIX], 0
        place = bisect_left(self._sorted, key)
        for neighbour in self._sorted[max(place - 1, 0) : place + 1]:  # in sorted order, none shares more
            shared = _longer_prefix(key, neighbour, shared)
        insort(self._sorted, key, place)
        self._arrived.append(key)
        if len(self._arrived) > RECENT_REQUESTS:
            del self._sorted[bisect_left(self._sorted, self._arrived.popleft())]
        return {self._names[0]: len(encoded), self._names[1]: shared}


def _longer_prefix(one: str, other: str, known: int) -> int:
    """The length that two texts share, or `known` if that is more."""
    low, high = known, min(len(one), len(other))
    step = 1
    while low < high:  # galloping, since most prompts part early
        middle = min(low + step, (low + high + 1) // 2)
        if one.startswith(other[:middle]):
            low, step = middle, 4 * step
        else:
            high = middle - 1
    return low


def as_header(name: str) -> str:
    return quote(name, HEADER_SAFE)


def task_of(header: str | None) -> str | None:
    """From x-rrlab-task, where a label that is not ASCII is percent-encoded."""
    return unquote(header or "").encode(errors="replace").decode().strip() or None


MODEL = 'rrlab'
DEPLOYMENTS = {'short': 'rrlab@short', 'base': 'rrlab@base'}
TOKENIZER = None


class Hook(CustomLogger):
    """Sends each request for MODEL to the deployment that the table chooses."""

    def __init__(self):
        super().__init__()
        self._chars, self._tokens = LengthMeter(), None
        self._tasks = weakref.WeakSet()  # a request's task ends with its answer, however that ends
        if TOKENIZER:
            vocabulary = Path(__file__).with_name(TOKENIZER["file"]).read_text(encoding="utf-8")
            tokenizer = litellm.create_tokenizer(vocabulary)["tokenizer"]
            tokenizer.no_truncation()
            tokenizer.no_padding()
            self._tokens = LengthMeter(token_encoder(tokenizer, TOKENIZER["template"], TOKENIZER["special"]))

    async def async_pre_call_hook(self, user_api_key_dict, cache, data, call_type):
        if data.get("model") != MODEL:
            return data
        self._tasks.add(asyncio.current_task())
        headers = data.get("proxy_server_request", {}).get("headers", {})
        features = {
            "task": task_of(headers.get("x-rrlab-task")),
            "max_tokens": max_tokens_of(data),
            "concurrency": sum(not task.done() for task in self._tasks),
        }
        if prompt := prompt_of(data):
            features |= self._chars.measure(prompt)
            if self._tokens:
                features |= self._tokens.add(await asyncio.to_thread(self._tokens.encode, prompt, data))
        data["model"] = DEPLOYMENTS[route(**features)]
        return data


hook = Hook()
