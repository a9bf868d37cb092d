"""Known turns are reused only where that gives the ids of the whole prompt."""

import random

import pytest

from rrlab.features.chat_template import ChatTemplate
from rrlab.features.token_encoder import make_token_encoder
from tests.features.support import (
    PIPELINES,
    SPECIAL_TOKENS,
    TOOL,
    TURN_TOKENS,
    build_tokenizer,
    list_token_ids,
    sample_text,
)


def make_template(turn="", before="", after=""):
    loop = "{% for m in messages %}<|user|>{{ m.role }} " + turn + "{{ m.content }}{% endfor %}"
    return before + loop + "{% if add_generation_prompt %}<|assistant|>{% endif %}" + after


APPEND_ONLY_TEMPLATES = [
    make_template(),
    make_template("{{ loop.first }}{{ loop.index }}{{ loop.index0 % 2 }}{{ messages[1] is defined }}"),
    make_template("{% for c in m.role if loop.first %}{{ loop.last }}{% endfor %}"),
    make_template("{{ loop.index }}", before="{{ messages[0].content }}{% set messages = messages[1:] %}"),
    make_template("{{ flag }}{{ tools | tojson }}", after="{{ messages[0].content }}"),
]
REWRITING_TEMPLATES = [
    make_template("{{ loop.last }}"),
    make_template("{{ loop['length'] }}"),
    make_template("{% for c in loop.nextitem %}x{% endfor %}"),
    make_template("{{ messages[loop.index] is defined }}"),
    make_template(before="{{ messages | length }}"),
    make_template(before="{{ messages[-1].content }}"),
    make_template(before="{% set messages = messages[-2:] %}"),
    make_template(before="{{ strftime_now('%Y') }}"),
    make_template("{% set state.n = state.n + 1 %}{{ state.n }}", before="{% set state = namespace(n=0) %}"),
    make_template("{{ letters | list }}", before="{% set letters = 'abc' | select %}"),
    make_template("{% if loop.index > 1 %}{% break %}{% endif %}"),
    make_template(after="{% for m in messages %}{{ m.role }}{% endfor %}"),
]


def sample_requests(rng):
    """Yield the turns of a text chat, whose history and options sometimes change. The messages are edited in place."""
    messages = [{"role": "system", "content": sample_text(rng)}] * rng.randrange(2)
    fields = {}
    for _ in range(6):
        messages.append({"role": "user", "content": sample_text(rng) + "." * rng.choice([0, 70])})
        yield {"messages": messages, **fields}
        messages.append({"role": "assistant", "content": sample_text(rng)})
        if rng.random() < 0.2:
            message = rng.choice(messages)
            message["content"] = "x" + message["content"][1:]
        if rng.random() < 0.2:
            fields = rng.choice(
                [
                    {"chat_template_kwargs": {"flag": 1}},
                    {"chat_template_kwargs": {"flag": True}},
                    {"add_generation_prompt": False},
                    {"tools": [{"type": "function", "function": TOOL}]},
                ]
            )


def check_template(source, rng, chat_count):
    tokenizer = build_tokenizer(rng.choice(list(PIPELINES.values())), dict.fromkeys(TURN_TOKENS, ()))
    encode_prompt = make_token_encoder(tokenizer, source, SPECIAL_TOKENS)
    template = ChatTemplate(source, SPECIAL_TOKENS)
    for _ in range(chat_count):
        for body in sample_requests(rng):
            expected_ids = list_token_ids(tokenizer, template.render_chat(body["messages"], body))
            assert list(map(ord, encode_prompt(body["messages"], body))) == expected_ids


@pytest.mark.parametrize("source", APPEND_ONLY_TEMPLATES)
def test_append_only_template_gives_exact_ids(source):
    assert ChatTemplate(source, SPECIAL_TOKENS).is_append_only
    check_template(source, random.Random(0), 20)


@pytest.mark.parametrize("source", REWRITING_TEMPLATES)
def test_template_that_can_rewrite_a_turn_is_not_append_only(source):
    assert not ChatTemplate(source, SPECIAL_TOKENS).is_append_only


def test_published_templates_are_classified(reference_directory):
    paths = sorted((reference_directory / "models").glob("*.jinja"))
    names = [path.stem for path in paths if ChatTemplate(path.read_text(), SPECIAL_TOKENS).is_append_only]
    assert names == ["google-gemma-2-2b-it", "meta-llama-Llama-3.1-8B-Instruct"]


def test_next_turn_renders_only_its_new_messages(monkeypatch):
    tokenizer = build_tokenizer({}, dict.fromkeys(TURN_TOKENS, ()))
    encode_prompt = make_token_encoder(tokenizer, make_template(), SPECIAL_TOKENS)
    messages = [{"role": role, "content": "text"} for role in ["user", "assistant"] * 5][:-1]
    encode_prompt(messages[:-2], None)
    rendered_messages = []
    render_turns = ChatTemplate.render_turns

    def record_turns(template, cached_messages, new_messages, variables):
        rendered_messages.extend(new_messages)
        return render_turns(template, cached_messages, new_messages, variables)

    monkeypatch.setattr(ChatTemplate, "render_turns", record_turns)
    encode_prompt(messages, None)
    assert rendered_messages == messages[-2:]
