"""Derive what each layer of a model keeps in the KV cache from its config.json, as vLLM does.

The sources are `get_num_layers_by_block_type` in vLLM's config/model.py, its mamba_utils.py, and the configuration
classes of transformers. A layer that is not recognised counts as full attention, which overestimates.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

FLOAT32_BYTES = 4


class LayerKind(Enum):
    """What a layer caches."""

    FULL = auto()  # the keys and values of every token
    SLIDING = auto()  # those of the most recent tokens
    RECURRENT = auto()  # a state of fixed size
    PARALLEL = auto()  # both every token and a state
    STATELESS = auto()


LAYER_KINDS = {
    "sliding_attention": LayerKind.SLIDING,
    "hybrid": LayerKind.PARALLEL,
    **dict.fromkeys(["linear_attention", "mamba", "conv", "M"], LayerKind.RECURRENT),
    **dict.fromkeys(["mlp", "moe", "-", "E"], LayerKind.STATELESS),
}
# For configurations without `layer_types`: every Nth layer has full attention, or none if N is 0, and the rest slide.
FULL_ATTENTION_PERIODS = {
    "gemma2": 2,
    "gemma3_text": 6,
    "cohere2": 4,
    **dict.fromkeys(["mistral", "mixtral", "phi3", "phimoe", "starcoder2"], 0),
}


@dataclass(frozen=True)
class LayerCache:
    """One layer's use of the KV cache.

    Attributes:
        values_per_token: The number of values that each token adds.
        window_tokens: The number of tokens that are kept, or None for all of them.
        state_bytes: The size of one request's recurrent state.
    """

    values_per_token: int = 0
    window_tokens: int | None = None
    state_bytes: int = 0


class PrunedAttention(BaseModel):
    """The attention of one layer of a pruned (DeciLM) model."""

    no_op: bool = False
    replace_with_linear: bool = False
    n_heads_in_group: int | None = Field(default=None, gt=0)


class PrunedBlock(BaseModel):
    """One layer of a pruned (DeciLM) model."""

    attention: PrunedAttention = PrunedAttention()


def _alias(*names: str) -> Any:
    return Field(default=None, validation_alias=AliasChoices(*names))


class LayerConfig(BaseModel):
    """The keys of a model's config.json that determine the size of its KV cache."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    model_type: str | None = None
    num_hidden_layers: int = Field(gt=0)
    num_attention_heads: int = Field(gt=0)
    # A GGUF file can have one count per layer, which is 0 for a layer without attention.
    num_key_value_heads: int | list[int] | None = _alias(
        "num_key_value_heads", "n_head_kv", "num_kv_heads", "multi_query_group_num", "num_attention_groups"
    )
    hidden_size: int | None = None
    head_dim: int | None = _alias("head_dim", "attention_head_dim")
    kv_lora_rank: int | None = None
    qk_rope_head_dim: int | None = None

    layer_types: list[str] | str | None = _alias("layer_types", "layers_block_type", "hybrid_override_pattern")
    block_configs: list[PrunedBlock] | None = None
    full_attention_interval: int | None = None
    attn_layer_indices: list[int] | None = _alias("attn_layer_indices", "full_attn_idxs")
    attn_layer_period: int | None = None
    attn_layer_offset: int | None = None
    sliding_window: int | list[int | None] | None = None
    sliding_window_pattern: int | str | list[int] | None = None
    num_kv_shared_layers: int | None = None
    global_head_dim: int | None = None
    num_global_key_value_heads: int | None = None

    state_head_count: int | None = _alias("linear_num_value_heads", "mamba_num_heads", "mamba_n_heads")
    state_head_dim: int | str | None = _alias("linear_value_head_dim", "mamba_head_dim", "mamba_d_head")
    state_group_count: int | None = _alias("linear_num_key_heads", "n_groups", "mamba_n_groups")
    state_size: int | None = _alias("linear_key_head_dim", "ssm_state_size", "mamba_d_state")
    state_expansion: float | None = _alias("mamba_expand", "expand")
    state_dtype: str | None = _alias("mamba_ssm_cache_dtype", "mamba_ssm_dtype")
    conv_kernel: int | None = _alias("linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv")

    @model_validator(mode="before")
    @classmethod
    def _count_listed_layers(cls, data: Any) -> Any:
        """Derive `num_hidden_layers` from `layers_block_type`, which replaces it in recent Nemotron configurations."""
        if isinstance(data, dict) and isinstance(data.get("layers_block_type"), list):
            return {"num_hidden_layers": len(data["layers_block_type"])} | data
        return data

    @model_validator(mode="after")
    def _check_required_keys(self) -> Self:
        for name in ("block_configs", "num_key_value_heads"):
            value = getattr(self, name)
            if isinstance(value, list) and len(value) < self.num_hidden_layers:
                raise ValueError(f"`{name}` has {len(value)} entries for {self.num_hidden_layers} layers")
        if self.kv_lora_rank and self.qk_rope_head_dim is None:
            raise ValueError("`kv_lora_rank` needs `qk_rope_head_dim`")
        if not (self.kv_lora_rank or self.head_dim or self.hidden_size):
            raise ValueError("either `head_dim` or `hidden_size` is required")
        return self

    def list_layer_caches(self, activation_bytes: int = 2, kv_shard_count: int = 1) -> list[LayerCache]:
        """Return the cache of each layer, summed over the GPUs of a server.

        Args:
            activation_bytes: The size of one value of the model's data type.
            kv_shard_count: The number of GPUs that the KV heads are divided among. Each holds at least one head.
        """
        caches = []
        # The last `num_kv_shared_layers` layers read the caches of earlier ones.
        for index in range(self.num_hidden_layers - (self.num_kv_shared_layers or 0)):
            kind = self._get_layer_kind(index)
            values_per_token = 0
            if kind not in (LayerKind.RECURRENT, LayerKind.STATELESS):
                values_per_token = self._count_token_values(index, kind, kv_shard_count)
            state_bytes = 0
            if kind in (LayerKind.RECURRENT, LayerKind.PARALLEL):
                state_bytes = self._compute_state_bytes(activation_bytes)
            window_tokens = self.sliding_window if isinstance(self.sliding_window, int) else None
            caches.append(
                LayerCache(values_per_token, window_tokens if kind is LayerKind.SLIDING else None, state_bytes)
            )
        return caches

    def _get_layer_kind(self, index: int) -> LayerKind:
        if self.layer_types and index < len(self.layer_types):
            return LAYER_KINDS.get(self.layer_types[index], LayerKind.FULL)
        if self.block_configs:
            attention = self.block_configs[index].attention
            return LayerKind.STATELESS if attention.no_op or attention.replace_with_linear else LayerKind.FULL
        if isinstance(self.num_key_value_heads, list) and not self.num_key_value_heads[index]:
            return LayerKind.RECURRENT
        if not self._has_attention(index):
            return LayerKind.RECURRENT
        period = FULL_ATTENTION_PERIODS.get(self.model_type or "")
        if period is None:
            return LayerKind.PARALLEL if self.model_type == "falcon_h1" else LayerKind.FULL
        if isinstance(self.sliding_window_pattern, int):
            period = self.sliding_window_pattern
        return LayerKind.FULL if period and (index + 1) % period == 0 else LayerKind.SLIDING

    def _has_attention(self, index: int) -> bool:
        if self.full_attention_interval:
            return (index + 1) % self.full_attention_interval == 0
        if self.attn_layer_indices:
            return index in self.attn_layer_indices
        if self.attn_layer_period:
            return index % self.attn_layer_period == (self.attn_layer_offset or 0)
        return True

    def _count_token_values(self, index: int, kind: LayerKind, kv_shard_count: int) -> int:
        if self.kv_lora_rank:  # Latent attention caches one compressed vector and a rotary key, on every GPU.
            return kv_shard_count * (self.kv_lora_rank + (self.qk_rope_head_dim or 0))
        head_size = self.head_dim or (self.hidden_size or 0) // self.num_attention_heads
        head_counts = self.num_key_value_heads or self.num_attention_heads
        head_count = head_counts[index] if isinstance(head_counts, list) else head_counts
        if self.block_configs and (group_size := self.block_configs[index].attention.n_heads_in_group):
            head_count = self.num_attention_heads // group_size
        if kind is LayerKind.FULL:
            head_size = self.global_head_dim or head_size
            head_count = self.num_global_key_value_heads or head_count
        return 2 * max(head_count, kv_shard_count) * head_size

    def _compute_state_bytes(self, activation_bytes: int) -> int:
        """Return the size of a Mamba or gated delta net state, or 0 if the configuration does not give its shape."""
        if not self.state_size:
            return 0
        if self.state_head_count and isinstance(self.state_head_dim, int):
            channel_count = self.state_head_count * self.state_head_dim
        else:
            channel_count = int((self.state_expansion or 2) * (self.hidden_size or 0))
        conv_channel_count = channel_count + 2 * (self.state_group_count or 0) * self.state_size
        conv_bytes = conv_channel_count * ((self.conv_kernel or 1) - 1) * activation_bytes
        value_bytes = FLOAT32_BYTES if self.state_dtype == "float32" else activation_bytes
        return conv_bytes + channel_count * self.state_size * value_bytes
