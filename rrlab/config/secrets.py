"""Decide which parts of a mode's settings may be copied into a file or onto a screen.

Environment values and request text are withheld unless they are known to be harmless. Launch arguments are copied,
except for the values that hold a credential.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rrlab.config.engine_args import FlagGroup, parse_flag_groups
from rrlab.storage.hashing import hash_value

MASK = "***"
VARIABLE_PREFIX = "RRLAB_"
# A withheld value keeps this many hexadecimal digits of its digest: enough to notice a change, too few to identify it.
FINGERPRINT_LENGTH = 4
MIN_REDACTED_LENGTH = 4  # Shorter values, such as "1", would match unrelated text.

# The engines also read these flags' keys from their own environment variables.
KEY_FLAGS = ("api-key", "hf-token", "hft")

_HARMLESS_VARIABLES = re.compile(
    r"""
    CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|DEVICE_MAX_CONNECTIONS|HOME|LAUNCH_BLOCKING|MODULE_LOADING)
    | (HIP|ROCR|NVIDIA)_VISIBLE_DEVICES
    | (OMP|MKL|OPENBLAS|RAYON)_NUM_THREADS | OMP_(PROC_BIND|PLACES|WAIT_POLICY)
    | NCCL_(DEBUG|ALGO|PROTO|SOCKET_IFNAME|IB_HCA|P2P_LEVEL|(P2P|IB|SHM)_DISABLE|(CUMEM|NVLS)_ENABLE)
    | PYTORCH_(CUDA_)?ALLOC_CONF | TORCH_CUDA_ARCH_LIST | (TRITON|TORCHINDUCTOR)_CACHE_DIR
    | HF_(HOME|HUB_CACHE|HUB_OFFLINE|HUB_ENABLE_HF_TRANSFER|HUB_DISABLE_(TELEMETRY|XET)) | TRANSFORMERS_OFFLINE
    | TOKENIZERS_PARALLELISM | PYTHON(PATH|UNBUFFERED|HASHSEED) | LD_(LIBRARY_PATH|PRELOAD) | PATH | TMPDIR | TZ | LANG
    | VLLM_(USE|ENABLE|DISABLE|ALLOW|ROCM|CPU|FLASHINFER)_[A-Z0-9_]+
    | VLLM_(ATTENTION_BACKEND|FLASH_ATTN_VERSION|BATCH_INVARIANT|LOGGING_LEVEL|WORKER_MULTIPROC_METHOD)
    | VLLM_[A-Z0-9_]+_(BACKEND|DISABLE|DISABLED|ENABLE|ENABLED|SIZE|TIMEOUT|TIMEOUT_S|TIMEOUT_MS|MB)
    | VLLM_(SERVER_DEV_MODE|NO_USAGE_STATS|CACHE_ROOT|TARGET_DEVICE)
    | GGML_(CUDA|VK|METAL|SYCL)_[A-Z0-9_]+ | LLAMA_CACHE
    | LLAMA_ARG_(THREADS|CTX_SIZE|N_PARALLEL|N_GPU_LAYERS|BATCH|UBATCH|FLASH_ATTN|CACHE_TYPE_[KV]|MLOCK|NO_MMAP)
    """,
    re.VERBOSE,
)

# Request fields whose text is a generation setting. Numbers and booleans are harmless in any field.
_HARMLESS_REQUEST_FIELDS = frozenset(
    [
        "bad_words",
        "chat_template",
        "chat_template_kwargs",
        "dry_sequence_breakers",
        "grammar",
        "guided_choice",
        "guided_decoding_backend",
        "guided_grammar",
        "guided_json",
        "guided_regex",
        "json_schema",
        "logit_bias",
        "lora",
        "model",
        "reasoning",
        "reasoning_effort",
        "reasoning_format",
        "response_format",
        "samplers",
        "service_tier",
        "stop",
        "structured_outputs",
        "thinking",
        "tool_choice",
        "tools",
        "verbosity",
        "vllm_xargs",
    ]
)
# Names in a JSON schema describe the model's output, so a property called "password" is no credential.
_SCHEMA_KEYS = frozenset({"guided_json", "json", "json_schema", "parameters", "schema"})

_CREDENTIAL_NAME = re.compile(
    r"(^|_)(secret|password|passwd|passphrase|credentials?|authorization|connection_string)(_|$)"
    r"|(^|_)((api|access|account|private)?key|(access|auth|api)?token|pass|pwd|auth|cookie|dsn|headers?|signature)$"
)
# Vocabulary tokens, file paths, CORS settings and compiler passes, whose names resemble those of credentials.
_NON_CREDENTIAL_NAME = re.compile(
    r"(^|_)((bos|eos|pad|unk|mask|image|start|end|per)_token"
    r"|file|path|allowed_headers|(custom|pre|post|grad|fusion)_pass)$"
)
_URL_USER_INFO = re.compile(
    r"(?<=://)(?:[^/\s\"':]*:(?!\d+/)[^\s\"']+|[^/\s\"']+)(?=@)"  # A password may hold an unescaped slash.
    r"|^\w[\w.-]*:[^\s\"'/]+(?=@[\w.-]+:\d+)"  # user:password@host:port, without a scheme
)
_URL_QUERY = re.compile(r"(://[^\s\"'?]*\?)([^\s\"']+)")
_MASKED_VALUE = re.compile(r"\*\*\*[0-9a-f]*")
_VARIABLE_REFERENCE = re.compile(r"\$\{\w+\}")


def split_environment(env: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Return the known, harmless settings in `env`, and the names of the variables whose values are withheld."""
    settings = {}
    withheld_names = []
    for name, value in env.items():
        if _is_harmless_variable(name) and not _list_url_credentials(value):
            settings[name] = value
        else:
            withheld_names.append(name)
    return settings, withheld_names


def mask_environment_digests(digests: Mapping[str, str | None]) -> dict[str, str | None]:
    """Return the digests of environment values in a form that reveals no value. Masking twice changes nothing.

    A credential has no digest, so it can be rotated during a collection. Other unknown variables keep a fingerprint.
    """
    masked_digests: dict[str, str | None] = {}
    for name, digest in digests.items():
        if _is_harmless_variable(name):
            masked_digests[name] = digest
        elif digest is None or _is_credential_name(name):
            masked_digests[name] = None
        else:
            masked_digests[name] = digest[:FINGERPRINT_LENGTH]
    return masked_digests


def mask_url_credentials(text: str) -> str:
    """Return `text` with the user information and the query of each URL in it masked."""
    without_user_info = _URL_USER_INFO.sub(MASK, text)
    return _URL_QUERY.sub(rf"\1{MASK}", without_user_info)


def mask_arguments(args: Sequence[str]) -> list[str]:
    """Return launch arguments with every credential masked. Masking twice changes nothing."""
    masked_args = []
    for group in parse_flag_groups(args):
        if _is_credential_flag(group):
            masked_args.append(f"--{group.name}={MASK}")
        else:
            masked_args += [_mask_argument(argument) for argument in group.arguments]
    return masked_args


def externalize_arguments(args: Sequence[str]) -> tuple[list[str], list[str]]:
    """Replace each value in `args` that holds a credential with `${NAME}`, and drop `KEY_FLAGS`.

    Returns:
        The new arguments, and the names of the environment variables that they refer to.
    """
    new_args = []
    variable_names: list[str] = []
    for group in parse_flag_groups(args):
        if group.name in KEY_FLAGS:
            continue
        for argument in group.arguments:
            prefix, value = _split_argument(argument)
            if not _list_argument_secrets(group, value):
                new_args.append(argument)
                continue
            is_flag_value = group.arguments[0].startswith("-")
            variable_name = _build_variable_name(group.name if is_flag_value else "argument", variable_names)
            variable_names.append(variable_name)
            new_args.append(f"{prefix}${{{variable_name}}}")
    return new_args, variable_names


def mask_request_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a mode's request fields with all text masked that is not known to be harmless.

    Masking twice changes nothing.
    """

    def mask_value(key: str, value: str) -> str:
        if _MASKED_VALUE.fullmatch(value):
            return value
        if _is_credential_name(key):
            return MASK
        return MASK + hash_value(value)[:FINGERPRINT_LENGTH]

    return _replace_request_secrets(fields, mask_value)


def externalize_request_fields(
    fields: Mapping[str, Any], make_reference: Callable[[str], str]
) -> tuple[dict[str, Any], list[str]]:
    """Replace all text in `fields` that is not known to be harmless with `make_reference(NAME)`.

    Returns:
        The new fields, and the names of the environment variables that they refer to.
    """
    variable_names: list[str] = []

    def externalize_value(key: str, _value: str) -> str:
        variable_names.append(_build_variable_name(key, variable_names))
        return make_reference(variable_names[-1])

    return _replace_request_secrets(fields, externalize_value), variable_names


def list_secret_values(env: Mapping[str, str], args: Sequence[str], request_fields: Mapping[str, Any]) -> list[str]:
    """Return the withheld values in a mode's settings, for `redact_text`."""
    _, withheld_names = split_environment(env)
    values = [env[name] for name in withheld_names]
    for group in parse_flag_groups(args):
        for argument in group.arguments:
            values += _list_argument_secrets(group, _split_argument(argument)[1])

    def record_value(_key: str, value: str) -> str:
        values.append(value)
        return value

    _replace_request_secrets(request_fields, record_value)
    # A server may quote only the token of a value such as "Authorization=Bearer TOKEN".
    values += [match[1] for value in values for match in re.finditer(r"(?:Bearer|Basic) (\S+)", value)]
    return values


def redact_text(text: str, secret_values: Sequence[str]) -> str:
    """Return `text` with each of `secret_values`, and the credentials of any URL, masked."""
    for value in sorted(secret_values, key=len, reverse=True):
        if len(value) >= MIN_REDACTED_LENGTH:
            text = text.replace(value, MASK)
    return mask_url_credentials(text)


def _is_harmless_variable(name: str) -> bool:
    return bool(_HARMLESS_VARIABLES.fullmatch(name)) and not _is_credential_name(name)


def _is_credential_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).lower()
    return bool(_CREDENTIAL_NAME.search(words)) and not _NON_CREDENTIAL_NAME.search(words)


def _is_credential_flag(group: FlagGroup) -> bool:
    if group.name in KEY_FLAGS:
        return True
    first_argument = group.arguments[0]
    has_value = len(group.arguments) > 1 or "=" in first_argument
    return first_argument.startswith("-") and has_value and _is_credential_name(group.name)


def _build_variable_name(key: str, used_names: Sequence[str]) -> str:
    stem = VARIABLE_PREFIX + re.sub(r"[^A-Za-z0-9]+", "_", key).strip("_").upper()
    if stem == f"{VARIABLE_PREFIX}API_KEY":  # That name holds the gateway's own key.
        stem = f"{VARIABLE_PREFIX}REQUEST_API_KEY"
    name = stem
    number = 1
    while name in used_names:
        number += 1
        name = f"{stem}_{number}"
    return name


def _split_argument(argument: str) -> tuple[str, str]:
    """Return the `--flag=` part of `argument` and its value. Either may be empty."""
    if not re.match(r"--?[A-Za-z]", argument):
        return "", argument
    flag, equals_sign, value = argument.partition("=")
    return flag + equals_sign, value


def _list_url_credentials(text: str) -> list[str]:
    return [*_URL_USER_INFO.findall(text), *(query for _, query in _URL_QUERY.findall(text))]


def _list_argument_secrets(group: FlagGroup, value: str) -> list[str]:
    """Return the credentials in `value`, which is one value of the flag `group`."""
    if not value or _VARIABLE_REFERENCE.fullmatch(value):
        return []
    if _is_credential_flag(group):
        return [value]
    return [*_list_url_credentials(value), *_iter_json_secrets(value)]


def _iter_json_secrets(value: str) -> Iterator[str]:
    """Yield the text under credential names in an argument that is a JSON object."""
    if not value.lstrip().startswith("{"):
        return
    try:
        document = json.loads(value)
    except ValueError, RecursionError:
        return
    secrets: list[str] = []

    def record_value(_key: str, text: str) -> str:
        secrets.append(text)
        return text

    _replace_secrets(document, "", record_value, is_secret=False)
    yield from secrets


def _mask_argument(argument: str) -> str:
    _, value = _split_argument(argument)
    for secret in _iter_json_secrets(value):
        for literal in (json.dumps(secret), json.dumps(secret, ensure_ascii=False)):
            argument = argument.replace(literal, json.dumps(MASK))
    return mask_url_credentials(argument)


def _replace_request_secrets(fields: Mapping[str, Any], replace: Callable[[str, str], str]) -> dict[str, Any]:
    return {
        name: _replace_secrets(value, name, replace, is_secret=name not in _HARMLESS_REQUEST_FIELDS)
        for name, value in fields.items()
    }


def _replace_secrets(value: Any, key: str, replace: Callable[[str, str], str], is_secret: bool) -> Any:
    """Return JSON-like `value` with `replace(key, text)` in place of each secret text.

    A text is secret if `is_secret` is true, if it is below a credential's name, or if it has a URL with a credential.
    """
    is_secret = is_secret or _is_credential_name(key)
    if key in _SCHEMA_KEYS and isinstance(value, dict) and "type" in value and not is_secret:
        return value
    if isinstance(value, dict):
        return {name: _replace_secrets(item, name, replace, is_secret) for name, item in value.items()}
    if isinstance(value, list):
        return [_replace_secrets(item, key, replace, is_secret) for item in value]
    if isinstance(value, str) and value and (is_secret or _list_url_credentials(value)):
        return replace(key, value)
    return value
