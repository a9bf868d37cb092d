"""Run the code blocks of a docs page, and compare or replace the outputs that it shows.

A block's info string controls what happens to it. Other blocks are ignored.

| Info string | Effect |
|---|---|
| `LANGUAGE title=NAME` | The block is written to the file NAME. |
| `console` | The command after `$` is run, and the other lines are its stdout. A final `&` runs it in the background. |
| `console omit=REGEX` | Each match in the output is shown as a line of `...`. |
| `console ignore=REGEX` | Matches, such as decision times, are shown but not compared. |
| `console live=REGEX` | Any word may depend on live timings or the CPU model, so the output only needs a match. |
| `console live=REGEX similarity=SHARE` | It must also have that share of its words unchanged. |
"""

import io
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, chdir, redirect_stdout
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path
from unittest.mock import patch

from markdown_it import MarkdownIt

from rrlab.cli import app

HORIZONTAL_RULE_PATTERN = re.compile(r"^-+$", re.MULTILINE)
NUMBER_PATTERN = re.compile(r"(\d+(?:[.,]\d+)*)")


@dataclass(frozen=True)
class CodeBlock:
    language: str
    options: dict[str, str]
    content: str
    end_line_index: int  # of the closing fence


@dataclass(frozen=True)
class CommandResult:
    """A command of a page, with the output that the page shows and the one that it printed."""

    page_path: Path
    block: CodeBlock
    command: str
    shown_output: str
    actual_output: str

    @property
    def is_up_to_date(self) -> bool:
        options = self.block.options
        outputs = [self.shown_output, self.actual_output]
        if "similarity" in options:
            matcher = SequenceMatcher(None, *(output.split() for output in outputs), autojunk=False)
            if matcher.ratio() < float(options["similarity"]):
                return False
        if "live" in options:
            return all(re.search(options["live"], " ".join(output.split())) for output in outputs)
        if "ignore" in options:
            outputs = [re.sub(options["ignore"], "", output, flags=re.MULTILINE) for output in outputs]
        return match_outputs(*outputs)


@dataclass
class Session:
    """A reader's shell in `directory`. Background commands are terminated when `exit_stack` closes.

    Attributes:
        substitutions: Maps text on the page, such as a port, to the text to use in its place.
        setup_functions: Maps the start of a command to a function that performs the manual step before it.
    """

    directory: Path
    exit_stack: ExitStack
    substitutions: Mapping[str, str] = field(default_factory=dict)
    setup_functions: Mapping[str, Callable[[Path], None]] = field(default_factory=dict)

    def run_page(self, page_path: Path) -> Iterator[CommandResult]:
        for block in read_code_blocks(page_path):
            if "title" in block.options:
                (self.directory / block.options["title"]).write_text(substitute(block.content, self.substitutions))
            elif block.language == "console":
                command, shown_output = re.fullmatch(r"\$ ((?:.*\\\n)*.*)\n((?s:.*))", block.content).groups()
                output = self._run_command(substitute(command.replace("\\\n", ""), self.substitutions))
                output = substitute(output, {used: shown for shown, used in self.substitutions.items()})
                yield CommandResult(page_path, block, command, shown_output, format_output(output, block))

    def _run_command(self, command: str) -> str:
        for prefix, setup_function in self.setup_functions.items():
            if command.startswith(prefix):
                setup_function(self.directory)
        environment = {"COLUMNS": "80", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        with chdir(self.directory), patch.dict(os.environ, environment):
            program, *arguments = shlex.split(command)
            if command.endswith("&"):
                return self._start_process([program, *arguments[:-1]])
            if program == "rrlab":
                return run_rrlab(arguments)
            return subprocess.check_output(["bash", "-eo", "pipefail", "-c", command], text=True)

    def _start_process(self, arguments: list[str]) -> str:
        """Start a background process, and return its first line of output."""
        process = self.exit_stack.enter_context(subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True))
        self.exit_stack.callback(process.terminate)
        return process.stdout.readline()


def run_rrlab(arguments: list[str]) -> str:
    """Run a command in this process, which saves importing its libraries again, and return its stdout."""
    with redirect_stdout(io.StringIO()) as stdout:
        exit_code = app(arguments, standalone_mode=False)
    if exit_code:
        raise subprocess.CalledProcessError(exit_code, ["rrlab", *arguments], stdout.getvalue())
    return stdout.getvalue()


def read_code_blocks(page_path: Path) -> Iterator[CodeBlock]:
    for token in MarkdownIt().parse(page_path.read_text()):
        if token.type == "fence" and token.info:
            language, *words = shlex.split(token.info)
            options = {name: value for name, _, value in (word.partition("=") for word in words)}
            yield CodeBlock(language, options, token.content, token.map[1] - 1)


def substitute(text: str, substitutions: Mapping[str, str]) -> str:
    for old_text, new_text in substitutions.items():
        text = text.replace(old_text, new_text)
    return text


def format_output(output: str, block: CodeBlock) -> str:
    """Return `output` as the page should show it: without trailing spaces, and without what `block` omits."""
    text = "".join(f"{line.rstrip()}\n" for line in output.strip("\n").splitlines())
    if "omit" not in block.options:
        return text
    excerpt, match_count = re.subn(block.options["omit"], "...\n", text, flags=re.DOTALL | re.MULTILINE)
    if not match_count:
        raise ValueError(f"omit={block.options['omit']!r} matches nothing in:\n{text}")
    return excerpt


def match_outputs(shown_output: str, actual_output: str) -> bool:
    """Return whether two outputs have the same words and numbers."""
    shown_parts = split_at_numbers(shown_output)
    actual_parts = split_at_numbers(actual_output)
    if shown_parts[::2] != actual_parts[::2]:
        return False
    return all(map(match_numbers, shown_parts[1::2], actual_parts[1::2], strict=True))


def split_at_numbers(output: str) -> list[str]:
    """Return alternating text and numbers. Whitespace and horizontal rules vary with a number's width."""
    return NUMBER_PATTERN.split(" ".join(HORIZONTAL_RULE_PATTERN.sub("", output).split()))


def match_numbers(shown_number: str, actual_number: str) -> bool:
    """Allow a difference of 1 in the last of three or more digits: measured decision times can tip the rounding."""
    shown_digits, actual_digits = (int(re.sub(r"\D", "", number)) for number in (shown_number, actual_number))
    has_same_format = re.sub(r"\d", "0", shown_number) == re.sub(r"\d", "0", actual_number)
    tolerance = 1 if shown_digits >= 100 else 0
    return has_same_format and abs(shown_digits - actual_digits) <= tolerance


def write_outputs(results: list[CommandResult]) -> None:
    """Replace each output in its page. `results` are in page order."""
    for result in reversed(results):  # so that earlier line indices stay valid
        lines = result.page_path.read_text().splitlines(keepends=True)
        end_index = result.block.end_line_index
        lines[end_index - result.shown_output.count("\n") : end_index] = [result.actual_output]
        result.page_path.write_text("".join(lines))
