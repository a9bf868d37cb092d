"""Turn the command that a user runs into the settings of a baseline mode."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rrlab.config.engine_args import get_flag, override_flags, parse_flag_groups, parse_flags, remove_flags
from rrlab.config.secrets import KEY_FLAGS, externalize_arguments, split_environment
from rrlab.engines.commands.invocation import Invocation, find_invocation
from rrlab.engines.commands.shell import check_resolved, find_unresolved
from rrlab.engines.registry import get_engine
from rrlab.engines.vllm import VllmEngine
from rrlab.engines.vllm_flags import parse_vllm_arguments
from rrlab.errors import InputError

# Where a server listens, and who may call it, does not affect a measurement.
IGNORED_FLAG_PATTERN = re.compile(
    r"host|port|reuse-port|uds|root-path|api-prefix|api-key-file|ssl-.+|enable-ssl-refresh"
)
IGNORED_VARIABLE_PATTERN = re.compile(
    r"(VLLM|LLAMA)_API_KEY|LLAMA_ARG_(HOST|PORT|MODEL|API_PREFIX|API_KEY_FILE|SSL_.+)"
)
SERVED_NAME_FLAG = "served-model-name"
# The values of these flags are names, even if they resemble paths.
NAME_FLAGS = (SERVED_NAME_FLAG, "alias", "a")
VLLM_NON_HTTP_FLAGS = ("headless", "grpc")
# The variables of llama.cpp that stand for flags which rrlab reads. A flag overrides its variable.
LLAMACPP_FLAGS_BY_VARIABLE = {
    "LLAMA_ARG_CTX_SIZE": "--ctx-size",
    "LLAMA_ARG_N_PARALLEL": "--parallel",
    "LLAMA_ARG_CACHE_TYPE_K": "--cache-type-k",
    "LLAMA_ARG_CACHE_TYPE_V": "--cache-type-v",
    "LLAMA_ARG_SPEC_TYPE": "--spec-type",
    "LLAMA_ARG_SPEC_DRAFT_MODEL": "--spec-draft-model",
}
FALSE_VALUES = ("0", "false", "off", "disabled")


@dataclass(frozen=True)
class Baseline:
    """A launch without its secrets, in the terms of an experiment file.

    Attributes:
        executable: None for the engine's program on PATH.
        model: A hub id, an absolute path, or `${NAME}` for a URL with a credential.
        args: The flags that affect a measurement, and the served names. A value with a credential is `${NAME}`.
        env: The variables that are known to be harmless settings.
        required_env: The names of all other variables, including those in `model` and `args`.
        assumptions: A sentence for each difference from the command that may affect a measurement.
    """

    engine: str
    executable: str | None
    model: str
    args: list[str]
    env: dict[str, str]
    required_env: list[str]
    assumptions: list[str]


def parse_baseline(script_text: str) -> Baseline:
    """Parse a shell command or script that starts vLLM or llama.cpp, directly or in a container.

    Raises:
        InputError: `script_text` does not start exactly one server, or depends on a value that it does not state.
    """
    try:
        invocation, assumptions = find_invocation(script_text, Path.cwd())
        return _build_baseline(invocation, assumptions)
    except InputError as error:
        raise InputError(f"--command: {error}") from None


def _build_baseline(invocation: Invocation, assumptions: list[str]) -> Baseline:
    _check_arguments_resolved(invocation.args)
    if invocation.engine == VllmEngine.name:
        model, args = _read_vllm_arguments(invocation, assumptions)
    else:
        model, args = _read_llamacpp_arguments(invocation)
    flags = parse_flags(args)
    env, required_env = _split_variables(invocation)
    key_variables = get_engine(invocation.engine).key_variables
    required_env += [name for flag, name in key_variables.items() if flag in flags and flag != "api-key"]

    args = remove_flags(args, [*KEY_FLAGS, *filter(IGNORED_FLAG_PATTERN.fullmatch, flags)])
    args = remove_flags(args, [name for name in NAME_FLAGS if find_unresolved(flags.get(name, ""))])
    host_model = invocation.translate_path(model)
    if invocation.container and host_model == model and model.startswith("/"):
        assumptions.append(f"{model} is in no mount of the container, and is read at the same path on this machine.")
    host_args = _translate_arguments(args, invocation)
    if invocation.engine == VllmEngine.name and host_model != model and SERVED_NAME_FLAG not in flags:
        host_args += [f"--{SERVED_NAME_FLAG}", model]  # Exports keep the name that clients send.

    (_, public_model, *public_args), variable_names = externalize_arguments(["--model", host_model, *host_args])
    for text in (public_model, *public_args):
        check_resolved(text)
    required_env = list(dict.fromkeys([*required_env, *variable_names]))
    return Baseline(invocation.engine, invocation.executable, public_model, public_args, env, required_env, assumptions)


def _read_vllm_arguments(invocation: Invocation, assumptions: list[str]) -> tuple[str, list[str]]:
    arguments = parse_vllm_arguments(invocation.args, invocation.locate_file)
    if not arguments.model:
        raise InputError("names no model; put it directly after `serve`")
    for name in VLLM_NON_HTTP_FLAGS:
        if get_flag(arguments.args, name):
            raise InputError(f"with --{name}, vLLM has no OpenAI API to measure")
    if arguments.unknown_flags:
        assumptions.append(f"Your vLLM accepts {', '.join(arguments.unknown_flags)}, which 0.36.0 does not.")
    # A launched mode must state vLLM's default, because rrlab otherwise disables prefix caching.
    return arguments.model, override_flags(["--enable-prefix-caching"], arguments.args)


def _read_llamacpp_arguments(invocation: Invocation) -> tuple[str, list[str]]:
    model = get_flag(invocation.args, "model", "m") or invocation.env.get("LLAMA_ARG_MODEL")
    if not model:
        raise InputError("llama-server needs one local GGUF file here; download the model, and name it with -m")
    cache_setting = get_flag(invocation.args, "cache-prompt") or invocation.env.get("LLAMA_ARG_CACHE_PROMPT", "on")
    # A launched mode must state llama.cpp's default, because rrlab otherwise disables the prompt cache.
    cache_flag = "--no-cache-prompt" if cache_setting in FALSE_VALUES else "--cache-prompt"
    variable_args = []
    for name, flag in LLAMACPP_FLAGS_BY_VARIABLE.items():
        if invocation.env.get(name):
            variable_args += [flag, invocation.env[name]]
    args = override_flags(variable_args, remove_flags(invocation.args, ["model", "m", "cache-prompt"]))
    return model, [cache_flag, *args]


def _check_arguments_resolved(args: list[str]) -> None:
    """Reject unresolved words in `args`, except for the first value of a flag whose value is not needed."""
    for group in parse_flag_groups(args):
        required_arguments = group.arguments
        if group.name in (*KEY_FLAGS, *NAME_FLAGS) or IGNORED_FLAG_PATTERN.fullmatch(group.name):
            # A later word, such as $EXTRA_ARGS, may hold other flags.
            required_arguments = group.arguments[1:] if "=" in group.arguments[0] else group.arguments[2:]
        check_resolved(" ".join(required_arguments))


def _split_variables(invocation: Invocation) -> tuple[dict[str, str], list[str]]:
    """Return the variables to copy into the experiment, and the names of those that the user must set."""
    env = {
        name: _translate_value(value, invocation)
        for name, value in invocation.env.items()
        if not IGNORED_VARIABLE_PATTERN.fullmatch(name) and name not in LLAMACPP_FLAGS_BY_VARIABLE
    }
    settings, _ = split_environment({name: value for name, value in env.items() if not find_unresolved(value)})
    # An empty variable cannot be required, because `required_env` counts it as unset.
    return settings, [name for name, value in env.items() if value and name not in settings]


def _translate_arguments(args: list[str], invocation: Invocation) -> list[str]:
    """Make the paths in `args` absolute paths on this machine, because engines run in the experiment's directory."""
    translated_args = []
    for group in parse_flag_groups(args):
        if group.name in NAME_FLAGS:
            translated_args += group.arguments
        else:
            translated_args += [_translate_value(argument, invocation) for argument in group.arguments]
    return translated_args


def _translate_value(text: str, invocation: Invocation) -> str:
    """Translate `text` if it is a path or NAME=PATH, or the paths in it if it is a JSON object."""
    if text.startswith("{"):
        try:
            document = json.loads(text)
        except ValueError:
            return text
        translated_document = _translate_json(document, invocation)
        return text if translated_document == document else json.dumps(translated_document)
    prefix, equals_sign, value = text.rpartition("=")
    if not re.search(r"[./]", value):
        return text
    return prefix + equals_sign + invocation.translate_path(value)


def _translate_json(value: Any, invocation: Invocation, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _translate_json(item, invocation, name) for name, item in value.items()}
    if isinstance(value, str) and re.search("model$|path$|dir$|file$", key):
        path = invocation.translate_path(value)
        check_resolved(path)  # JSON would escape the placeholder.
        return path
    return value
