"""Locate and load a model's tokenizer."""

from dataclasses import dataclass
from pathlib import Path

from rrlab.errors import InputError
from rrlab.features.chat_template import ChatTemplateError
from rrlab.features.extraction import Encoder, JsonObject
from rrlab.features.token_encoder import make_token_encoder
from rrlab.storage.huggingface import download_files
from rrlab.storage.readers import read_json, read_text

TEMPLATE_FILE_NAMES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


@dataclass(frozen=True)
class TokenizerFiles:
    """The parts of a tokenizer that are needed to count a request's tokens.

    Attributes:
        vocabulary_path: The path of tokenizer.json.
        chat_template: The source of the Jinja chat template.
        special_tokens: The template's token variables, such as `bos_token`.
        tool_template: The template for requests with tools, if the model has a separate one.
    """

    vocabulary_path: Path
    chat_template: str
    special_tokens: dict[str, str]
    tool_template: str | None


def find_tokenizer(name: str, base_directory: Path) -> TokenizerFiles:
    """Locate the tokenizer `name`: a directory relative to `base_directory`, or a Hugging Face model to download.

    Raises:
        InputError: If its files are unavailable, or it has no default chat template.
    """
    directory = base_directory / name
    if not directory.is_dir():
        directory = download_files(name, "tokenizer*.json", *TEMPLATE_FILE_NAMES.values())
    config_path = directory / "tokenizer_config.json"
    config = read_json(config_path)
    if not isinstance(config, dict):
        raise InputError(f"{config_path}: must hold a JSON object")

    templates = _read_chat_templates(directory, config)
    if not isinstance(templates.get("default"), str):
        raise InputError(f"tokenizer {name!r} has no default chat template; omit `tokenizer` to count characters")
    special_tokens = _get_special_tokens(config)
    return TokenizerFiles(directory / "tokenizer.json", templates["default"], special_tokens, templates.get("tool_use"))


def _read_chat_templates(directory: Path, config: JsonObject) -> JsonObject:
    """Return the templates by name. As in transformers, template files take precedence over `config`."""
    paths = {name: directory / file_name for name, file_name in TEMPLATE_FILE_NAMES.items()}
    templates = {name: read_text(path) for name, path in paths.items() if path.exists()}
    if templates:
        return templates
    configured = config.get("chat_template")
    if isinstance(configured, list):
        return {str(entry.get("name")): entry.get("template") for entry in configured if isinstance(entry, dict)}
    return {"default": configured}


def _get_special_tokens(config: JsonObject) -> dict[str, str]:
    special_tokens = {}
    for key, value in config.items():
        token = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(token, str):
            special_tokens[key] = token
    return special_tokens


def read_vocabulary(path: Path) -> object:
    """Read a tokenizer.json as a tokenizer that neither truncates nor pads. Exports inline this function."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(path)
    tokenizer.truncation = None
    tokenizer.padding = None
    return tokenizer.compile()


def load_tokenizer(name: str, base_directory: Path) -> Encoder:
    """Load the tokenizer that `find_tokenizer` locates, as an `Encoder` for lengths in tokens.

    Raises:
        InputError: If the tokenizer is unusable. The encoder itself raises `ChatTemplateError`.
    """
    files = find_tokenizer(name, base_directory)
    try:
        tokenizer = read_vocabulary(files.vocabulary_path)
        return make_token_encoder(tokenizer, files.chat_template, files.special_tokens, files.tool_template)
    except ChatTemplateError as error:
        raise InputError(f"tokenizer {name!r}: {error}; omit `tokenizer` to count characters") from error
    except (OSError, ValueError) as error:
        raise InputError(f"tokenizer {name!r} has no usable tokenizer.json ({error})") from error
