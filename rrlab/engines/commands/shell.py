"""Find the commands in a shell script, with the script's own variables expanded. Nothing is executed."""

import codecs
import copy
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from rrlab.errors import InputError

# No argument can contain a null character, so it delimits the description of a value that only a shell could compute.
UNRESOLVED_PATTERN = re.compile("\0(.*?)\0")
FIELD_SEPARATOR = "\1"
EXPANSION_TYPES = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
CONDITIONAL_TYPES = ("if_statement", "case_statement", "c_style_for_statement", "while_statement")
PARAMETER_PATTERN = re.compile(
    r"\$(?P<name>\w+|[@*])|\$\{(?P<braced>\w+|[@*])(?P<suffix>\[@\]|:?[-=?].*)?\}", re.DOTALL
)
# The commands that scripts run for their exit status, as in `grep -q x file && A=1`.
PREDICATE_PATTERN = re.compile(r"(?:^|[|&!]\s*)(?:\[\[?|\(\(|test|p?grep|which|type|command -v|nvidia-smi)(?!\S)")
PROMPT_PATTERN = re.compile(r"\A\s*(?:\$ +|!(?=\w))")  # of a command copied from a terminal or a notebook
LINE_CONTINUATIONS_PATTERN = re.compile(rb"(\\\n)+")


@dataclass(frozen=True)
class ShellCommand:
    """A simple command. `find_unresolved` tells whether a word or a value is incomplete.

    Attributes:
        env: The variables that the script exports to it.
        directory: Its working directory.
    """

    words: list[str]
    env: dict[str, str]
    directory: Path


@dataclass
class ShellScript:
    """The commands of a script in order, and a sentence for each assumption that reading it took."""

    commands: list[ShellCommand] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)


def parse_script(text: str, directory: Path, env: Mapping[str, str]) -> ShellScript:
    """Parse the bash script `text`, which starts in `directory` with `env`. Raise an InputError if it is invalid."""
    source = PROMPT_PATTERN.sub("", text).replace("\r\n", "\n").encode(errors="surrogateescape")
    root = Parser(Language(tree_sitter_bash.language())).parse(source).root_node
    if root.has_error:
        line_number = next((node for node in root.children if node.has_error), root).start_point.row + 1
        raise InputError(f"cannot parse the shell statement on line {line_number}; check its quotes")
    interpreter = _Interpreter(source, directory, env)
    interpreter.visit_statement(root)
    return interpreter.script


def find_unresolved(text: str) -> str | None:
    """Return a description, such as `$NAME`, of the first part of `text` whose value the script does not state."""
    match = UNRESOLVED_PATTERN.search(text)
    return match[1] if match else None


def check_resolved(text: str) -> None:
    """Raise an InputError if `text` depends on a value that the script does not state."""
    description = find_unresolved(text)
    if description:
        raise InputError(f"write out the value of {description}, since no shell will expand it")


def mark_unresolved(description: str) -> str:
    """Return the placeholder for an unknown value, from which `find_unresolved` recovers `description`."""
    return f"\0{description}\0"


class _Interpreter:
    """Tracks assignments and `cd` through a script. A variable that is assigned conditionally becomes unresolved."""

    def __init__(self, source: bytes, directory: Path, env: Mapping[str, str]) -> None:
        self.script = ShellScript()
        self._source = source
        self._directory = directory
        self._variables = {"HOME": str(Path.home()), **env}
        self._exported_names = dict.fromkeys(env)
        self._exports_all = False
        self._functions: dict[str, Node] = {}
        self._arguments: list[str] | None = None  # the positional parameters, unless they are the script's own

    def visit_statement(self, node: Node, is_conditional: bool = False) -> None:
        """Apply the statement `node`."""
        match node.type:
            case "variable_assignment":
                self._assign_variable(node, is_conditional, self._exports_all)
            case "declaration_command":
                self._visit_declaration(node, is_conditional)
            case "unset_command":
                for name_node in node.named_children:
                    self._exported_names.pop(self._get_text(name_node), None)
                    self._variables[self._get_text(name_node)] = ""
            case "command":
                self._visit_command(node, is_conditional)
            case "function_definition":
                self._functions[self._get_text(node.named_children[0])] = node
            case "subshell":
                self._visit_subshell(node, is_conditional)
            case "for_statement":
                self._forget_variables([self._get_text(node.named_children[0])])
                self.visit_statement(node.named_children[-1], is_conditional=True)
            case "list":
                first_node, *other_nodes = node.named_children
                self.visit_statement(first_node, is_conditional)
                is_guarded = node.children[1].type == "||" or bool(PREDICATE_PATTERN.search(self._get_text(first_node)))
                for child in other_nodes:
                    self.visit_statement(child, is_conditional or is_guarded)
            case _:
                for child in node.named_children:
                    self.visit_statement(child, is_conditional or node.type in CONDITIONAL_TYPES)

    def _visit_subshell(self, node: Node, is_conditional: bool) -> None:
        subshell = copy.copy(self)
        subshell._variables = dict(self._variables)
        subshell._exported_names = dict(self._exported_names)
        for child in node.named_children:
            subshell.visit_statement(child, is_conditional)

    def _call_function(self, command: ShellCommand, is_conditional: bool) -> None:
        name, *arguments = command.words
        definition = self._functions.pop(name)  # A recursive call is not followed.
        outer_arguments = self._arguments
        self._arguments = arguments
        self._variables |= command.env
        self._exported_names |= dict.fromkeys(command.env)
        self.visit_statement(definition.named_children[1], is_conditional)
        self._arguments = outer_arguments
        self._functions[name] = definition

    def _forget_variables(self, names: list[str]) -> None:
        self._variables |= {name: mark_unresolved(f"${name}") for name in names}

    def _visit_declaration(self, node: Node, is_conditional: bool) -> None:
        keywords = [self._get_text(child) for child in node.children]
        is_export = keywords[0] == "export" or "-x" in keywords
        for child in node.named_children:
            if child.type == "variable_assignment":
                self._assign_variable(child, is_conditional, is_export or self._exports_all)
            elif child.type == "variable_name" and is_export:
                self._exported_names[self._get_text(child)] = None

    def _assign_variable(self, node: Node, is_conditional: bool, is_export: bool) -> None:
        name, value = self._evaluate_assignment(node)
        self._variables[name] = mark_unresolved(f"${name}") if is_conditional else value
        if is_export or name == "PATH":  # A shell inherits PATH as an exported variable.
            self._exported_names[name] = None

    def _evaluate_assignment(self, node: Node) -> tuple[str, str]:
        name_node, operator_node, *value_nodes = node.children
        name = self._get_text(name_node)
        if name_node.type == "subscript":
            name = name.partition("[")[0]
            return name, mark_unresolved(f"${name}")
        if value_nodes and value_nodes[0].type == "array":
            value = "".join(FIELD_SEPARATOR + word for word in self._expand_words(value_nodes[0].named_children))
            value += FIELD_SEPARATOR
        else:
            value = "".join(self._expand_node(value_node, is_quoted=True) for value_node in value_nodes)
        if operator_node.type == "+=":
            value = self._variables.get(name, "") + value
        return name, value

    def _visit_command(self, node: Node, is_conditional: bool) -> None:
        env = {name: self._get_variable(name) for name in self._exported_names}
        word_nodes = []
        for child in node.named_children:
            if child.type == "variable_assignment":
                env.update([self._evaluate_assignment(child)])
            elif not child.type.endswith("_redirect"):
                word_nodes.append(child)
        word_nodes += _list_redirected_words(node)
        words = self._expand_words(word_nodes)
        if not words:
            return
        command = ShellCommand(words, env, self._directory)
        if words[0] in self._functions:
            self._call_function(command, is_conditional)
            return
        self.script.commands.append(command)
        match words:
            case ["read", *names]:
                self._forget_variables(names)
            case ["set", "--", *arguments]:
                self._arguments = [mark_unresolved("$@")] if is_conditional else arguments
            case ["shift", *counts] if self._arguments:
                self._arguments = [mark_unresolved("$@")] if is_conditional or counts else self._arguments[1:]
            case ["cd", path] if not find_unresolved(path):
                self._directory = self._directory / path
            case ["cd", *_]:
                self.script.assumptions.append(f"Relative paths start from {self._directory}: a `cd` was not followed.")
            case ["set", "-a" | "+a" as option]:
                self._exports_all = option == "-a"

    def _expand_words(self, nodes: list[Node]) -> list[str]:
        """Return the words that the consecutive `nodes` expand to."""
        texts: list[str] = []
        previous_end = 0
        for node in nodes:
            if node.type == "comment":
                continue
            text = self._expand_node(node, is_quoted=False)
            if texts and LINE_CONTINUATIONS_PATTERN.fullmatch(self._source[previous_end : node.start_byte]):
                texts[-1] += text
            elif text or node.type not in EXPANSION_TYPES:
                texts.append(text)
            previous_end = node.end_byte
        return [word for text in texts for word in text.split(FIELD_SEPARATOR) if word or not text]

    def _expand_node(self, node: Node, is_quoted: bool) -> str:
        """Return the value of a part of a word, with `FIELD_SEPARATOR` wherever the shell would split it."""
        text = self._get_text(node)
        match node.type:
            case "raw_string":
                return text[1:-1]
            case "ansi_c_string":
                return os.fsdecode(codecs.escape_decode(os.fsencode(text[2:-1]))[0])
            case "string":
                return self._expand_string(node)
            case "concatenation" | "command_name":
                return "".join(self._expand_node(child, is_quoted) for child in node.children)
            case node_type if node_type in EXPANSION_TYPES:
                value = self._evaluate_expansion(node)
                return value if is_quoted or find_unresolved(value) else re.sub(r"\s+", FIELD_SEPARATOR, value)
            case "process_substitution":
                return mark_unresolved("a process substitution")
        if text == "~" or text.startswith("~/"):
            text = self._variables["HOME"] + text[1:]
        return re.sub(r"\\(.)", r"\1", text.replace("\\\n", ""))

    def _expand_string(self, node: Node) -> str:
        value = ""
        literal_start = node.start_byte + 1
        for child in node.named_children:
            if child.type in EXPANSION_TYPES:
                # The grammar can count preceding white space as a part of an expansion.
                child_text = self._source[child.start_byte : child.end_byte]
                value += self._unescape_string(literal_start, child.end_byte - len(child_text.lstrip()))
                value += self._evaluate_expansion(child)
                literal_start = child.end_byte
        return value + self._unescape_string(literal_start, node.end_byte - 1)

    def _unescape_string(self, start: int, end: int) -> str:
        text = self._source[start:end].decode(errors="surrogateescape")
        return re.sub(r'\\(?:\n|(["$`\\]))', lambda match: match[1] or "", text)

    def _evaluate_expansion(self, node: Node) -> str:
        text = self._get_text(node).lstrip()
        if text in ("$(pwd)", "`pwd`", "$PWD", "${PWD}"):
            return str(self._directory)
        match = PARAMETER_PATTERN.fullmatch(text)
        if match is None:
            return mark_unresolved("a substitution")  # Its text may hold a credential.
        name = match["name"] or match["braced"]
        suffix = match["suffix"] or ""
        if name in ("@", "*"):
            if self._arguments is None:
                self.script.assumptions.append("The script is run without arguments.")
            return FIELD_SEPARATOR + "".join(word + FIELD_SEPARATOR for word in self._arguments or [])
        if name.isdecimal() and 0 < int(name) <= len(self._arguments or []):
            return (self._arguments or [])[int(name) - 1]
        has_default = suffix.removeprefix(":").startswith(("-", "="))
        is_set = bool(self._variables.get(name)) if suffix.startswith(":") else name in self._variables
        if is_set or not has_default:
            return self._get_variable(name)
        self.script.assumptions.append(f"${name} has the script's default value.")
        default = "".join(self._expand_node(child, is_quoted=True) for child in node.children[3:-1])
        if suffix.removeprefix(":").startswith("="):
            self._variables[name] = default
        return default

    def _get_variable(self, name: str) -> str:
        return self._variables.get(name, mark_unresolved(f"${name}"))

    def _get_text(self, node: Node) -> str:
        return self._source[node.start_byte : node.end_byte].decode(errors="surrogateescape")


def _list_redirected_words(command: Node) -> list[Node]:
    """Return the arguments of `command` that follow a redirection, which the grammar takes for its destinations."""
    statement = command.parent
    while statement and statement.type in ("list", "pipeline") and statement.end_byte == command.end_byte:
        statement = statement.parent
    if statement is None or statement.type != "redirected_statement":
        return []
    redirects = statement.children_by_field_name("redirect")
    return [word for redirect in redirects for word in redirect.children_by_field_name("destination")[1:]]
