"""Copy rrlab's own modules into exports that run without rrlab."""

import ast
from collections.abc import Iterable
from pathlib import Path

from rrlab.storage.readers import read_text


def read_inlined_source(module_path: Path) -> str:
    """Return the source of a module without its docstring and its imports from rrlab."""
    source = read_text(module_path)
    docstring, *statements = ast.parse(source).body
    removed_nodes = [docstring]
    for statement in statements:
        if isinstance(statement, ast.ImportFrom) and str(statement.module).startswith("rrlab"):
            removed_nodes.append(statement)
    lines = source.split("\n")
    for node in reversed(removed_nodes):
        del lines[node.lineno - 1 : node.end_lineno]
    return "\n".join(lines)


def read_inlined_definitions(module_paths: Iterable[Path], names: Iterable[str]) -> str:
    """Return the top-level definitions of `names` in the modules, and those that they use, in their source order.

    Type annotations are removed, so that the result needs none of the modules' imports for them.
    """
    definitions: dict[str, ast.stmt] = {}
    for module_path in module_paths:
        for statement in _AnnotationRemover().visit(ast.parse(read_text(module_path))).body:
            match statement:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
                    definitions[name] = statement
    used_names: set[str] = set()
    pending_names = set(names)
    while pending_names:
        name = pending_names.pop()
        used_names.add(name)
        references = {node.id for node in ast.walk(definitions[name]) if isinstance(node, ast.Name)}
        pending_names |= references.intersection(definitions) - used_names
    return join_sources(ast.unparse(statement) for name, statement in definitions.items() if name in used_names)


class _AnnotationRemover(ast.NodeTransformer):
    def visit_arg(self, node: ast.arg) -> ast.arg:
        node.annotation = None
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        return ast.copy_location(ast.Assign([node.target], node.value), node) if node.value else node


def join_sources(sections: Iterable[str]) -> str:
    """Return one module that consists of `sections`."""
    return "\n\n\n".join(section.strip("\n") for section in sections) + "\n"
