"""The request fields that affect generation, and the conversion of a table's cells to their types."""

import ast
import json
import re
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from rrlab.errors import InputError
from rrlab.features.extraction import JsonObject

_NUMBER_FIELDS = (
    "temperature", "top_p", "min_p", "typical_p", "top_n_sigma", "frequency_penalty", "presence_penalty",
    "repetition_penalty", "repeat_penalty", "length_penalty", "dry_multiplier", "dry_base", "xtc_probability",
    "xtc_threshold", "mirostat_tau", "mirostat_eta", "dynatemp_range", "dynatemp_exponent", "adaptive_target",
    "adaptive_decay",
)  # fmt: skip
_INTEGER_FIELDS = (
    "top_k", "seed", "min_tokens", "top_logprobs", "prompt_logprobs", "truncate_prompt_tokens", "repeat_last_n",
    "dry_allowed_length", "dry_penalty_last_n", "mirostat", "min_keep", "n_keep", "n_indent", "thinking_token_budget",
    "thinking_budget_tokens", "reasoning_budget_tokens",
)  # fmt: skip
_BOOLEAN_FIELDS = (
    "ignore_eos", "parallel_tool_calls", "logprobs", "echo", "use_beam_search", "include_stop_str_in_output",
    "skip_special_tokens", "spaces_between_special_tokens", "add_special_tokens", "add_generation_prompt",
    "continue_final_message", "include_reasoning", "separate_reasoning", "enable_thinking", "no_stop_trim",
    "grammar_lazy", "watermarking",
)  # fmt: skip
_TEXT_FIELDS = (
    "reasoning_effort", "reasoning_format", "verbosity", "chat_template", "truncation_side", "grammar", "ebnf", "regex",
    "guided_grammar", "guided_regex",
)  # fmt: skip
_OBJECT_FIELDS = (
    "response_format", "structured_outputs", "chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs",
    "vllm_xargs", "repetition_detection", "prediction",
)  # fmt: skip

# The type of each field of the chat APIs of OpenAI, vLLM, llama.cpp and SGLang that is sent with a request.
PASSED_THROUGH: dict[str, Any] = {
    **dict.fromkeys(_NUMBER_FIELDS, FiniteFloat),
    **dict.fromkeys(_INTEGER_FIELDS, int),
    **dict.fromkeys(_BOOLEAN_FIELDS, bool),
    **dict.fromkeys(_TEXT_FIELDS, str),
    **dict.fromkeys(_OBJECT_FIELDS, dict),
    **dict.fromkeys(("tools", "functions", "documents", "lora", "grammar_triggers"), list[dict]),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids"), list[int]),
    **dict.fromkeys(("bad_words", "guided_choice", "dry_sequence_breakers"), list[str]),
    **dict.fromkeys(("stop", "stop_regex", "samplers"), list[str] | str),
    **dict.fromkeys(("tool_choice", "function_call", "json_schema", "guided_json"), dict | str),
    "logit_bias": dict | list,
}
# In order of precedence. The Responses API, TGI, llama.cpp and Ollama have their own names.
MAX_TOKENS_KEYS = (
    "max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict",
)  # fmt: skip
_DECIMAL_COMMA_PATTERN = re.compile(r"-?(?:0,\d+|\d+,\d{1,2})")


def parse_structure(value: object) -> Any:
    """Return the list or object that the text `value` holds, as JSON or as pandas writes it; otherwise `value`."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(value.strip())))
    return value


def remove_unset_fields(fields: JsonObject) -> JsonObject:
    """Return `fields` without the generation settings that a data set left blank, as "" or, for tools, "[]"."""
    return {
        name: value
        for name, value in fields.items()
        if name not in PASSED_THROUGH or not (value == "" or (name == "tools" and value == "[]"))
    }


def convert_generation_fields(fields: JsonObject, location: str, *, has_text_cells: bool) -> JsonObject:
    """Return those of `fields` that are in `PASSED_THROUGH`, each with its type.

    Args:
        fields: A request's fields.
        location: The file and position, for error messages.
        has_text_cells: Whether the file stores a list as text. Otherwise a `stop` of "[]" is a stop string.

    Raises:
        InputError: If a value cannot be converted.
    """
    return {
        name: _convert_value(name, value, location, has_text_cells)
        for name, value in fields.items()
        if name in PASSED_THROUGH
    }


@cache
def _get_adapter(name: str) -> TypeAdapter:
    return TypeAdapter(PASSED_THROUGH[name])


def _convert_value(name: str, value: object, location: str, has_text_cells: bool) -> object:
    if isinstance(value, str) and name not in _TEXT_FIELDS:
        if name in _NUMBER_FIELDS and _DECIMAL_COMMA_PATTERN.fullmatch(value.strip()):
            value = value.replace(",", ".")
        elif name in _BOOLEAN_FIELDS:
            value = value.strip()
        elif has_text_cells or name != "stop":
            value = parse_structure(value)
    try:
        converted_value = _get_adapter(name).validate_python(value)
    except ValidationError as error:
        raise InputError(
            f"{location}: {name}: {error.errors()[0]['msg']}. Correct or remove the value, or rename the field if it "
            "is not a generation setting"
        ) from None
    # A journal identifies a request by the digest of its JSON, in which 0 and 0.0 differ.
    return value if name in _NUMBER_FIELDS and type(value) is int else converted_value
