"""Read a model's configuration and the size of its weights from a GGUF file, a directory or the Hugging Face hub."""

import fnmatch
import re
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, model_validator

from rrlab.config.base import validate_model
from rrlab.engines.gguf_metadata import read_gguf_metadata
from rrlab.engines.kv_layout import LayerConfig
from rrlab.errors import InputError, format_names
from rrlab.storage.huggingface import download_files, list_directory_sizes, list_file_sizes
from rrlab.storage.readers import read_json

FIRST_SHARD_PATTERN = re.compile(r"(.+)-00001-of-(\d{5})\.gguf")
WEIGHTS_INDEX_NAME = "model.safetensors.index.json"
GGUF_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "full_attention_interval": "full_attention_interval",
}


class ModelConfig(LayerConfig):
    """The keys of a model's config.json that determine its memory use."""

    max_position_embeddings: int | None = None
    dtype: str | None = None
    torch_dtype: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _select_text_config(cls, data: Any) -> Any:
        """Use the language model of a multimodal checkpoint, with the data type of the whole checkpoint."""
        if isinstance(data, dict) and isinstance(data.get("text_config"), dict):
            return data["text_config"] | {key: data[key] for key in ("dtype", "torch_dtype") if data.get(key)}
        return data

    @property
    def is_float32(self) -> bool:
        return "float32" in (self.dtype, self.torch_dtype)


@cache
def read_model_config(model: str, base_directory: Path) -> ModelConfig:
    """Read the configuration of `model`.

    Args:
        model: A GGUF file, a checkpoint directory, a config.json file or a hub id.
        base_directory: The directory that a relative path starts from.

    Raises:
        InputError: The configuration cannot be read, or lacks a required key.
    """
    path = base_directory / model
    if model.endswith(".gguf"):
        return validate_model(ModelConfig, _read_gguf_config(path), str(path))
    if not path.exists():
        path = download_files(model, "config.json")
    if path.is_dir():
        path = path / "config.json"
    return validate_model(ModelConfig, read_json(path), str(path))


def _read_gguf_config(path: Path) -> dict[str, object]:
    """Return the metadata of a GGUF file under config.json's keys."""
    metadata = read_gguf_metadata(path)
    architecture = metadata.get("general.architecture")
    if architecture is None:
        raise InputError(f"{path}: not a readable GGUF file (it lacks general.architecture)")
    config: dict[str, object] = {}
    for config_key, gguf_key in GGUF_KEYS.items():
        value = metadata.get(f"{architecture}.{gguf_key}")
        if value is not None:
            # A list has one value per layer.
            is_reduced = isinstance(value, list) and config_key != "num_key_value_heads"
            config[config_key] = max(value) if is_reduced else value
    return config


@cache
def measure_weights_bytes(model: str, base_directory: Path) -> int:
    """Return the stored size of `model`: a file, a checkpoint directory or a hub id. No weights are downloaded.

    Raises:
        InputError: `model` cannot be found, or lacks its safetensors files.
    """
    path = base_directory / model
    if path.is_file():
        return sum(shard_path.stat().st_size for shard_path in list_shard_paths(path))
    file_sizes = list_directory_sizes(path) if path.is_dir() else list_file_sizes(model)
    if WEIGHTS_INDEX_NAME in file_sizes:
        directory = path if path.is_dir() else download_files(model, WEIGHTS_INDEX_NAME)
        index_path = directory / WEIGHTS_INDEX_NAME
        file_names = set(validate_model(_WeightsIndex, read_json(index_path), str(index_path)).weight_map.values())
    else:
        file_names = select_weight_files(file_sizes)
    if not file_names:
        raise InputError(f"{model!r} has no safetensors files, so the size of its weights is unknown")
    missing_names = sorted(file_names - file_sizes.keys())
    if missing_names:
        raise InputError(f"{model!r} lacks {format_names(missing_names, 3)}, which {WEIGHTS_INDEX_NAME} lists")
    return sum(file_sizes[name] for name in file_names)


class _WeightsIndex(BaseModel):
    """The file of each tensor of a sharded checkpoint. vLLM loads no other file."""

    weight_map: dict[str, str]


def list_shard_paths(path: Path) -> list[Path]:
    """Return all shards of the split GGUF file whose first is `path`, or only `path` if it is not split.

    Raises:
        InputError: A shard is missing.
    """
    match = FIRST_SHARD_PATTERN.fullmatch(path.name)
    if not match:
        return [path]
    stem, shard_count = match.groups()
    shard_paths = [
        path.with_name(f"{stem}-{number:05}-of-{shard_count}.gguf") for number in range(1, int(shard_count) + 1)
    ]
    missing_names = [shard_path.name for shard_path in shard_paths if not shard_path.is_file()]
    if missing_names:
        raise InputError(f"{path}: the split model lacks {format_names(missing_names, 3)}")
    return shard_paths


def select_weight_files(file_names: Collection[str]) -> set[str]:
    """Return the files of one layout of a checkpoint without an index. It may have the same weights in several."""
    for pattern in ("model.safetensors", "model*.safetensors", "*.safetensors"):
        if matching_names := fnmatch.filter(file_names, pattern):
            return set(matching_names)
    return set()
