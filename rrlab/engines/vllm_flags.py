"""Read the arguments of `vllm serve` as vLLM's parser does, and give each flag one spelling.

vLLM accepts short and abbreviated flags, underscores, dotted JSON keys, and a YAML file. vllm_options.txt lists the
options of vLLM 0.36.0, and scripts/vllm_options.py generates it.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import yaml

from rrlab.config.engine_args import is_flag
from rrlab.config.speculation import CONFIG_FLAG, LENGTH_KEY
from rrlab.errors import InputError
from rrlab.storage.readers import read_text

OPTIONS_PATH = Path(__file__).with_name("vllm_options.txt")
BOOLEAN_ARITY = "bool"  # a switch that also has negated forms
SPECULATION_SHORTHANDS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": LENGTH_KEY}
INVERSE_PREFIXES = {"--enable-": "--disable-", "--disable-": "--enable-"}


@dataclass(frozen=True)
class VllmArguments:
    """The arguments of a launch.

    Attributes:
        model: None if the arguments name no model.
        args: Each flag once, by its full name, with its effective value. --model and --config are absent.
        unknown_flags: The flags in `args` that vLLM 0.36.0 does not have.
    """

    model: str | None
    args: list[str]
    unknown_flags: list[str]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(re.sub(r"=\S*", "", message))  # An inline value may be a credential.


class _StoreArguments(argparse.Action):
    """Stores an option as the arguments that state it. A switch keeps its long spelling, which holds its polarity."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        is_long_switch = self.nargs == 0 and flag is not None and flag.startswith("--")
        name = flag if is_long_switch else self.dest
        if isinstance(values, str):
            arguments = [f"{name}={values}"] if is_flag(values) else [name, values]
        else:
            arguments = [name, *(values or ())]
        setattr(namespace, self.dest, arguments)


def parse_vllm_arguments(args: Sequence[str], locate_file: Callable[[str], Path]) -> VllmArguments:
    """Parse the arguments after `vllm serve`. `locate_file` gives the path of a --config file on this machine.

    Raises:
        InputError: vLLM's parser would reject `args` for another cause than an unknown flag or an invalid value.
    """
    args = list(args)
    # A leading model is taken first, so that a flag with several values from a --config file cannot absorb it.
    model = args.pop(0) if args and not is_flag(args[0]) else None
    args = _merge_dotted_flags(list(_normalize_spellings(_expand_config(args, locate_file))))

    parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    known_spellings = []
    for arity, spellings in _read_options():
        nargs: Any = {BOOLEAN_ARITY: 0, "0": 0, "1": None}.get(arity, arity)
        parser.add_argument(*spellings, dest=spellings[0], nargs=nargs, action=_StoreArguments)
        known_spellings += spellings
    long_flags = dict.fromkeys(argument.partition("=")[0] for argument in args if re.match(r"--\w", argument))
    unknown_flags = [flag for flag in long_flags if not any(known.startswith(flag) for known in known_spellings)]
    for flag in unknown_flags:
        parser.add_argument(flag, dest=flag, nargs="*", action=_StoreArguments)
    namespace, extra_arguments = parser.parse_known_args(args)

    if extra_arguments and model is None and not is_flag(extra_arguments[0]):
        model = extra_arguments.pop(0)
    if extra_arguments:
        name = extra_arguments[0].partition("=")[0] if is_flag(extra_arguments[0]) else "a value without a flag"
        raise InputError(f"vLLM does not accept {name}")
    options: dict[str, list[str]] = vars(namespace)
    if "--config" in options:
        raise InputError("vLLM reads a configuration file only from the two arguments `--config FILE`; write that")
    model_arguments = options.pop("--model", [None])
    _merge_speculation_shorthands(options)
    canonical_args = [argument for arguments in options.values() for argument in arguments]
    return VllmArguments(model or model_arguments[-1], canonical_args, unknown_flags)


def parse_quantity(text: str | None) -> int:
    """Parse a number as vLLM does: 8k is 8,000 and 8K is 8,192. Any other `text`, such as "auto", gives 0."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)", text or "")
    if not match:
        return 0
    number, suffix = match.groups()
    if not suffix:
        return int(float(number))
    base = 1024 if suffix.isupper() else 1000
    exponent = "kmgt".index(suffix.lower()) + 1
    return int(float(number) * base**exponent)


@cache
def _read_options() -> list[tuple[str, list[str]]]:
    """Return the arity and all spellings of each option, starting with its full name."""
    options = []
    for line in OPTIONS_PATH.read_text().splitlines():
        arity, name, *aliases = line.split()
        if arity == BOOLEAN_ARITY:
            aliases.append(f"--no-{name[2:]}")
            for prefix, inverse_prefix in INVERSE_PREFIXES.items():
                if name.startswith(prefix):
                    aliases.append(inverse_prefix + name.removeprefix(prefix))
        options.append((arity, [name, *aliases]))
    return options


def _expand_config(args: list[str], locate_file: Callable[[str], Path]) -> list[str]:
    """Replace `--config FILE` with the file's settings, which come first so that the other flags override them."""
    if "--config" not in args[:-1]:
        return args
    index = args.index("--config")
    path = locate_file(args[index + 1])
    try:
        settings = yaml.safe_load(read_text(path))
    except yaml.YAMLError, RecursionError:
        settings = None  # The parser's message quotes the file, which may hold a credential.
    if not isinstance(settings, dict):
        raise InputError(f"{path}: a --config file must be a YAML mapping from flags to values")

    boolean_flags = {spellings[0] for arity, spellings in _read_options() if arity == BOOLEAN_ARITY}
    config_args = []
    for key, value in settings.items():
        flag = f"--{key}"
        match value:
            case True:
                config_args.append(flag)
            case False:
                # vLLM looks the negation up before it replaces underscores, so it ignores `enforce_eager: false`.
                if flag in boolean_flags:
                    config_args.append(f"--no-{key}")
            case []:
                pass
            case list():
                config_args += [flag, *map(str, value)]
            case dict():
                config_args += [flag, json.dumps(value, default=str)]
            case _:
                config_args += [flag, str(value)]
    return [*config_args, *args[:index], *args[index + 2 :]]


def _normalize_spellings(args: list[str]) -> Iterator[str]:
    """Replace the underscores in the names of flags, and expand -O."""
    for argument in args:
        if argument.startswith("--"):
            yield re.sub(r"^[^.=]*", lambda match: match[0].replace("_", "-"), argument)
        elif argument.startswith("-O"):
            yield "--optimization-level"
            if argument != "-O":
                yield argument[2:].removeprefix("=")
        else:
            yield argument


def _merge_dotted_flags(args: list[str]) -> list[str]:
    """Replace flags such as `-sc.method ngram` with one JSON object a flag, which overrides any undotted value."""
    plain_args = []
    objects: dict[str, dict[str, Any]] = {}
    remaining_args = iter(args)
    for argument in remaining_args:
        dotted_flag, equals_sign, inline_text = argument.partition("=")
        if not is_flag(argument) or "." not in dotted_flag:
            plain_args.append(argument)
            continue
        text = inline_text if equals_sign else next(remaining_args, None)
        if text is None:
            raise InputError(f"argument {dotted_flag}: expected one argument")
        value = text.split(",") if dotted_flag.endswith("+") else _parse_json_value(text)
        flag, *keys = dotted_flag.removesuffix("+").split(".")
        for key in reversed(keys):
            value = {key: value}
        objects[flag] = _merge_json(objects.get(flag), value)
    for flag, json_object in objects.items():
        plain_args += [flag, json.dumps(json_object)]
    return plain_args


def _parse_json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return parse_quantity(text) or text


def _merge_json(original: Any, update: Any) -> Any:
    if isinstance(original, dict) and isinstance(update, dict):
        return original | {key: _merge_json(original.get(key), value) for key, value in update.items()}
    if isinstance(original, list) and isinstance(update, list):
        return original + update
    return update


def _merge_speculation_shorthands(options: dict[str, list[str]]) -> None:
    """Move --spec-method, --spec-model and --spec-tokens in `options` into --speculative-config."""
    config_flag = f"--{CONFIG_FLAG}"
    config_text = options.get(config_flag, ["null"])[-1]
    config = None if config_text in ("None", "") else _parse_json_value(config_text)
    if not isinstance(config, dict | None):
        return
    merged_config = {key.replace("-", "_"): value for key, value in (config or {}).items()}
    for flag, key in SPECULATION_SHORTHANDS.items():
        if flag not in options:
            continue
        if key in merged_config:
            raise InputError(f"{flag} and `{key}` in {config_flag} are mutually exclusive")
        text = options.pop(flag)[-1]
        merged_config[key] = _parse_json_value(text) if key == LENGTH_KEY else text
    if not merged_config:
        options.pop(config_flag, None)
    elif merged_config != config:
        options[config_flag] = [config_flag, json.dumps(merged_config)]
