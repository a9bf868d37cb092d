"""The fast sandbox renders and refuses what Jinja's own does."""

import random

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rrlab.features import chat_template
from rrlab.features.chat_template import ChatTemplate, ChatTemplateError
from tests.features.support import SPECIAL_TOKENS, sample_conversation


def render_in_both_sandboxes(source, bodies, monkeypatch):
    """Return each sandbox's text or error message for each of `bodies`."""
    templates = [ChatTemplate(source, SPECIAL_TOKENS)]
    with monkeypatch.context() as patch:
        patch.setattr(chat_template, "TemplateSandbox", ImmutableSandboxedEnvironment)
        templates.append(ChatTemplate(source, SPECIAL_TOKENS))

    def render_body(template, body):
        try:
            return template.render_chat(body["messages"], body)
        except ChatTemplateError as error:
            return f"error: {error}"

    return [[render_body(template, body) for body in bodies] for template in templates]


@pytest.mark.parametrize(
    "expression",
    [
        "m.missing",
        "m.missing.deeper",
        "m.get('role', default=1)",
        "m.items() | list",
        "m.pop('role')",
        "m.__class__.__name__",
        "m.content.split('i', maxsplit=1)",
        "'{0.__class__.__name__}'.format(m)",
        "loop.previtem is defined",
        "loop._iterator",
        "namespace(a=1).b is defined",
        "namespace(_a=1)._a",
        "messages.append(1)",
        "m['role'] ~ m['items'] is defined ~ m['missing'] is defined",
        "m['__class__'].__name__",
        "m.content['__class__'].__name__",
        "m.content.get('role')",
        "m.strip()",
        "{'strip': m.pop}.strip('role')",
        "{'strip': '{0.__class__.__name__}'.format}.strip(m)",
        "m.content.replace(m.content.strip('h'), m.role).split('u')",
        "m.first is defined",
        "m.content.join(m | map('upper'))",
        "range(1000000) | length",
        "dict(a=range(2)).a | list",
    ],
)
def test_expression_matches_jinjas_sandbox(expression, monkeypatch):
    source = "{% for m in messages %}{% set x = 1 %}{{ " + expression + " }}{% endfor %}"
    actual, expected = render_in_both_sandboxes(
        source, [{"messages": [{"role": "user", "content": "hi"}]}], monkeypatch
    )
    assert actual == expected


def test_published_templates_match_jinjas_sandbox(reference_directory, monkeypatch):
    rng = random.Random(0)
    bodies = [body for _ in range(10) for body in sample_conversation(rng)]
    for path in (reference_directory / "models").glob("*.jinja"):
        actual, expected = render_in_both_sandboxes(path.read_text(), bodies, monkeypatch)
        assert actual == expected, path.name
