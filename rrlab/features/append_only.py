"""Prove that a chat template only appends, and make it skip known turns. Exported hooks inline this module: use 3.10.

A template is append-only if it has one top-level loop over `messages`, keeps no state, reads no clock, and otherwise
reads only a fixed number of leading messages. Each iteration's text then depends on its message, its index, those
leading messages and the request's variables, but on no later message. The check accepts only listed constructs.
"""

import secrets
from typing import NamedTuple

from jinja2 import nodes
from jinja2.visitor import NodeTransformer, NodeVisitor

LOOP_MARKER = secrets.token_hex(16)  # a piece of output of its own, before the loop and after it
ENUMERATE_TURNS_NAME = "rrlab_enumerate_turns"

_TURN_INDEX_NAME = "rrlab_turn_index"
_STATELESS_NODES = (nodes.Template, nodes.Output, nodes.If, nodes.For, nodes.Assign, nodes.Expr, nodes.Helper)
_STATEFUL_GLOBALS = ("strftime_now", "lipsum", "cycler", "joiner", "namespace")
_EAGER_FILTERS = ("capitalize", "default", "join", "length", "list", "lower", "replace", "string", "tojson", "trim")
# These return iterators, which would carry state from one iteration to the next if they were assigned.
_LAZY_FILTERS = ("items", "reject", "rejectattr", "select", "selectattr")


class _UnprovenTemplateError(Exception):
    """A template has a construct that can make a turn's text depend on later turns."""


class TurnTemplate(NamedTuple):
    """An append-only template whose loop takes its indices and messages from `ENUMERATE_TURNS_NAME(messages)`.

    Apart from that loop, it reads only the first `leading_count` messages.
    """

    syntax_tree: nodes.Template
    leading_count: int


def derive_turn_template(syntax_tree: nodes.Template) -> TurnTemplate | None:
    """Rewrite `syntax_tree` in place as a `TurnTemplate`, or return None if it is not provably append-only."""
    loop = next(filter(_is_message_loop, syntax_tree.body), None)
    if not isinstance(loop, nodes.For):
        return None
    index = syntax_tree.body.index(loop)
    checker = _StatelessnessChecker(loop.iter)
    try:
        checker.visit(syntax_tree)
        loop.body = list(map(_LoopIndexRewriter().visit, loop.body))
    except _UnprovenTemplateError:
        return None
    loop.target = nodes.Tuple([nodes.Name(_TURN_INDEX_NAME, "store"), loop.target], "store")
    loop.iter = nodes.Call(nodes.Name(ENUMERATE_TURNS_NAME, "load"), [loop.iter], [], None, None)
    marker = nodes.Output([nodes.TemplateData(LOOP_MARKER)])
    syntax_tree.body[index : index + 1] = [marker, loop, marker]
    syntax_tree.set_lineno(1)
    return TurnTemplate(syntax_tree, checker.dropped_count + checker.max_index + 1)


def _is_message_loop(node: nodes.Node) -> bool:
    match node:
        case nodes.For(iter=nodes.Name(name="messages"), test=None, else_=[], recursive=False):
            return True
    return False


class _StatelessnessChecker(NodeVisitor):
    """Raises `_UnprovenTemplateError` unless a template is stateless, and only `loop_iterable` reads all messages.

    Attributes:
        dropped_count: An upper bound on the leading messages that the template removes from `messages`.
        max_index: The highest index by which it reads `messages`.
    """

    def __init__(self, loop_iterable: nodes.Node) -> None:
        self._loop_iterable = loop_iterable
        self.dropped_count = 0
        self.max_index = 0

    def generic_visit(self, node: nodes.Node, *args: object, **kwargs: object) -> None:
        match node:
            case nodes.Getitem(node=nodes.Name(name="messages"), arg=nodes.Const(value=int(index))) if index >= 0:
                self.max_index = max(self.max_index, index)
            case nodes.Assign(
                target=nodes.Name(name="messages"),
                node=nodes.Getitem(
                    node=nodes.Name(name="messages"),
                    arg=nodes.Slice(start=nodes.Const(value=int(start)), stop=None, step=None),
                ),
            ) if start >= 0:
                self.dropped_count += start
            case nodes.Compare(
                expr=nodes.Filter(node=nodes.Name(name="messages"), name="length", args=[], kwargs=[]),
                ops=[nodes.Operand(op="eq" | "ne" | "gt", expr=nodes.Const(value=0))],
            ):
                pass  # A leading message always remains.
            case _ if self._is_stateless(node):
                super().generic_visit(node)
            case _:
                raise _UnprovenTemplateError

    def _is_stateless(self, node: nodes.Node) -> bool:
        match node:
            case nodes.Name(name=name):
                return node is self._loop_iterable or name not in ("messages", *_STATEFUL_GLOBALS)
            case nodes.Filter(name=name):
                return name in _EAGER_FILTERS or name in _LAZY_FILTERS
            case nodes.Assign():
                return all(child.name in _EAGER_FILTERS for child in node.find_all(nodes.Filter))
        return isinstance(node, _STATELESS_NODES)


class _LoopIndexRewriter(NodeTransformer):
    """Replaces the attributes of `loop` by expressions of the turn's index. Any other use of `loop` is unproven."""

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        if not (isinstance(node.node, nodes.Name) and node.node.name == "loop"):
            return self.generic_visit(node)
        index = nodes.Name(_TURN_INDEX_NAME, "load")
        match node.attr:
            case "index0":
                return index
            case "index":
                return nodes.Add(index, nodes.Const(1))
            case "first":
                return nodes.Compare(index, [nodes.Operand("eq", nodes.Const(0))])
        raise _UnprovenTemplateError

    def visit_Name(self, node: nodes.Name) -> nodes.Node:
        if node.name == "loop":
            raise _UnprovenTemplateError
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        inner_body = node.body  # It has its own `loop`.
        node.body = []
        self.generic_visit(node)
        node.body = inner_body
        return node
