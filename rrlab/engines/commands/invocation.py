"""Find the one engine that a script starts, behind any wrappers, containers and nested shells."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from pathlib import Path

from rrlab.config.engine_args import is_flag
from rrlab.engines.commands.container import RUNTIMES, Container, parse_container
from rrlab.engines.commands.shell import ShellCommand, check_resolved, find_unresolved, parse_script
from rrlab.engines.llamacpp import LlamaCppEngine
from rrlab.engines.vllm import VllmEngine
from rrlab.errors import InputError

# These programs run the rest of their arguments as a command, and do not change how fast it is.
NEUTRAL_WRAPPERS = ("command", "env", "exec", "nohup", "setsid", "stdbuf", "sudo", "time", "timeout")
OTHER_WRAPPERS = ("conda", "micromamba", "nice", "numactl", "pixi", "poetry", "srun", "taskset", "uv", "uvx")
SHELLS = ("bash", "sh", "zsh")
PYTHON_PATTERN = re.compile(r"python[\d.]*")
ASSIGNMENT_PATTERN = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
INFORMATION_FLAGS = ("--help", "-h", "--version", "--list-devices")


@dataclass(frozen=True)
class Invocation:
    """The start of an engine.

    Attributes:
        engine: The engine's name.
        executable: The path of its program on this machine, or None if it is the one on PATH.
        args: The arguments after the program and any subcommand.
        directory: The working directory on this machine.
    """

    engine: str
    executable: str | None
    args: list[str]
    env: dict[str, str]
    directory: Path
    container: Container | None = None

    def locate_file(self, text: str) -> Path:
        """Return the path on this machine of the file `text`, or raise an InputError if that is unknown."""
        path = self.container.find_host_path(text) if self.container else self.directory / text
        if path is None:
            raise InputError(f"{text} is in no mount of the container, so it cannot be read")
        check_resolved(str(path))
        return path

    def translate_path(self, text: str) -> str:
        """Return `text` as an absolute path on this machine if it names a file, and otherwise unchanged."""
        if self.container:
            is_path = text.startswith(("/", "./")) or text.endswith((".gguf", ".jinja"))
            return str((is_path and self.container.find_host_path(text)) or text)
        if text and (self.directory / text).exists():
            return str((self.directory / text).resolve())
        return text


def find_invocation(script_text: str, directory: Path) -> tuple[Invocation, list[str]]:
    """Return the engine that `script_text` starts in `directory`, and the assumptions made in reading it.

    Raises:
        InputError: The script is invalid, or does not start exactly one engine.
    """
    finder = _InvocationFinder()
    invocations = list(finder.search_script(script_text, ShellCommand([], {}, directory)))
    if not invocations:
        raise InputError(
            "expected `vllm serve`, `llama-server`, or a `docker run` of either, in quotes; for a script file, give "
            '"$(cat FILE)"'
        )
    if len(invocations) > 1:
        raise InputError(f"starts {len(invocations)} servers; give only the command of the baseline")
    return invocations[0], list(dict.fromkeys(finder.assumptions))


class _InvocationFinder:
    def __init__(self) -> None:
        self.assumptions: list[str] = []
        self._activated_directory: Path | None = None

    def search_script(self, text: str, parent: ShellCommand) -> Iterator[Invocation]:
        """Yield the engines that the script `text` starts, when the command `parent` runs it."""
        script = parse_script(text, parent.directory, parent.env)
        self.assumptions += script.assumptions
        for command in script.commands:
            match command.words:
                case ["source" | ".", path] if path.endswith("bin/activate") and not find_unresolved(path):
                    self._activated_directory = (command.directory / path).parent
                case ["source" | ".", *_] | ["conda" | "micromamba", "activate", *_] | ["module", "load", *_]:
                    self.assumptions.append(f"`{command.words[0]}` is not run; run it yourself before rrlab.")
                case [word, *_] if is_flag(word):
                    flag = word.partition("=")[0]
                    self.assumptions.append(
                        f"The flags from {flag} on are left out, as in bash: the line before them is not continued."
                    )
                case _:
                    yield from self._search_command(command)

    def _search_command(self, command: ShellCommand) -> Iterator[Invocation]:
        """Yield the engines that `command` starts, directly or as the arguments of a wrapper."""
        wrapper = Path(command.words[0]).name
        if wrapper not in (*NEUTRAL_WRAPPERS, *OTHER_WRAPPERS):
            yield from self._search_program(command)
            return
        env = dict(command.env)
        for index, word in enumerate(command.words[1:], 1):
            assignment = ASSIGNMENT_PATTERN.fullmatch(word)
            if assignment:
                env[assignment[1]] = assignment[2]
                continue
            invocations = list(self._search_command(ShellCommand(command.words[index:], env, command.directory)))
            if invocations:
                if wrapper in OTHER_WRAPPERS:
                    self.assumptions.append(f"The engine is launched without `{wrapper}`; run rrlab under it instead.")
                yield from invocations
                return

    def _search_program(self, command: ShellCommand) -> Iterator[Invocation]:
        program, *args = command.words
        name = Path(program).name
        if name in RUNTIMES:
            yield from self._search_container(command)
        elif name in SHELLS:
            for option, text in pairwise(args):
                if re.fullmatch(r"-[a-z]*c", option):
                    yield from self.search_script(text, command)
                    return
        elif not any(flag in args for flag in INFORMATION_FLAGS):
            yield from self._match_engine(command)

    def _match_engine(self, command: ShellCommand) -> Iterator[Invocation]:
        program, *args = command.words
        name = Path(program).name
        engine: type[VllmEngine | LlamaCppEngine] = VllmEngine
        if PYTHON_PATTERN.fullmatch(name) and "-m" in args:
            match args[args.index("-m") + 1 :]:
                case ["vllm.entrypoints.cli.main", "serve", *args]:
                    pass
                case [module, *args] if module.startswith("vllm.") and module.endswith(".api_server"):
                    self.assumptions.append("`vllm serve` is launched in place of the api_server module.")
                case _:
                    return
        elif name == VllmEngine.executable and args[:1] == ["serve"]:
            args = args[1:]
        elif name == LlamaCppEngine.executable and (args or "LLAMA_ARG_MODEL" in command.env):  # not `sudo pkill NAME`
            engine = LlamaCppEngine
        else:
            return
        executable = self._find_executable(command, engine.executable)
        yield Invocation(engine.name, executable, args, command.env, command.directory)

    def _find_executable(self, command: ShellCommand, default_name: str) -> str | None:
        """Return the path of `default_name` beside the program of `command`, or where the script has extended PATH."""
        program = command.words[0]
        if find_unresolved(program):
            self.assumptions.append(f"The `{default_name}` on PATH is launched.")
            return None
        if "/" in program:
            return str((command.directory / program).parent.resolve() / default_name)
        entries = takewhile(lambda entry: entry and not find_unresolved(entry), command.env.get("PATH", "").split(":"))
        directories = filter(None, [*(command.directory / entry for entry in entries), self._activated_directory])
        return shutil.which(default_name, path=":".join(str(directory.resolve()) for directory in directories))

    def _search_container(self, command: ShellCommand) -> Iterator[Invocation]:
        container = parse_container(command)
        if container is None:
            return
        inner_command = ShellCommand(container.words, container.env, command.directory)
        invocations = list(self._search_command(inner_command)) if container.words else []
        entrypoint = _get_image_entrypoint(container.image)
        if not invocations and entrypoint and not container.has_entrypoint:
            invocations = list(self._search_program(replace(inner_command, words=[*entrypoint, *container.words])))
        for invocation in invocations:
            self.assumptions.append(
                "The engine on PATH is launched in place of the container's, with mounted paths translated. "
                "Install the image's version, or set `executable` under [shared]."
            )
            yield replace(invocation, executable=None, container=container)


def _get_image_entrypoint(image: str) -> list[str]:
    """Return the entry point of an engine's official image, or no words for any other."""
    if "vllm" in image.lower():
        return [VllmEngine.executable, "serve"]
    if "llama.cpp" in image and "server" in image:
        return [LlamaCppEngine.executable]
    return []
