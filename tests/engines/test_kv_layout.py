"""The size of the KV cache for each kind of model. Expected values follow vLLM's own shape calculations."""

import json

import pytest

from rrlab.engines.checkpoints import ModelConfig, read_model_config
from rrlab.engines.memory import MAX_PREFILL_TOKENS
from rrlab.engines.memory_plan import DeviceMemory, compute_cache_footprint, estimate_memory
from rrlab.engines.registry import get_engine
from tests.engines.support import LLAMA_8B_CONFIG, create_experiment

LAYER_BYTES = 2 * 8 * 128 * 2  # of one token, in one layer of LLAMA_8B_CONFIG
DEEPSEEK_V3_CONFIG = {"num_hidden_layers": 61, "num_attention_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
ALTERNATING_WINDOWS = {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"] * 16}


def compute_footprint(config, args=()):
    model_config = ModelConfig.model_validate(config)
    return compute_cache_footprint([model_config], get_engine("vllm").parse_memory_config(list(args), model_config))


@pytest.mark.parametrize(
    ("config", "published_bytes"), [(LLAMA_8B_CONFIG, 128 * 1024), ({"text_config": DEEPSEEK_V3_CONFIG}, 70_272)]
)
def test_kv_size_matches_the_published_value(config, published_bytes):
    assert compute_footprint(config).kv_bytes_per_token == published_bytes


@pytest.mark.parametrize(
    ("name", "bytes_per_token", "state_bytes"),
    [
        ("Qwen--Qwen3.5-27B", 16 * 4096, 48 * 3_207_168),
        ("deepseek-ai--DeepSeek-V3", 61 * 1152, 0),
        ("nvidia--Llama-3_3-Nemotron-Super-49B-v1", 49 * 4096, 0),
        ("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 6 * 1024, 23 * 2_134_016),
        ("nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16", 12 * 1024, 48 * 8_499_200),
    ],
)
def test_published_configuration_is_sized_as_in_vllm(reference_directory, name, bytes_per_token, state_bytes):
    footprint = compute_footprint(json.loads((reference_directory / f"models/{name}_config.json").read_text()))
    assert (footprint.kv_bytes_per_token, footprint.state_bytes) == (bytes_per_token, state_bytes)


@pytest.mark.parametrize(
    ("keys", "layer_count"),
    [
        ({"layer_types": ["linear_attention", "full_attention"] * 16}, 16),
        ({"layer_types": ["unknown_attention"] * 32}, 32),
        ({"hybrid_override_pattern": "M-E*" * 8}, 8),
        ({"full_attention_interval": 4}, 8),
        ({"attn_layer_indices": [9, 18, 27]}, 3),
        ({"attn_layer_period": 8, "attn_layer_offset": 4}, 4),
        ({"num_key_value_heads": [0, 8] * 16}, 16),
        ({"num_kv_shared_layers": 12}, 20),
        ({"block_configs": [{"attention": {"no_op": True}}, {"attention": {"n_heads_in_group": 4}}] * 16}, 16),
    ],
)
def test_only_attention_layers_cache_tokens(keys, layer_count):
    assert compute_footprint(LLAMA_8B_CONFIG | keys).get_kv_bytes(1000) == 1000 * layer_count * LAYER_BYTES


@pytest.mark.parametrize(
    ("keys", "args", "sliding_count"),
    [
        (ALTERNATING_WINDOWS, [], 16),
        (ALTERNATING_WINDOWS, ["--disable-hybrid-kv-cache-manager"], 0),
        ({"sliding_window": 100, "model_type": "gemma3_text"}, [], 27),
        ({"sliding_window": 100, "model_type": "mistral"}, [], 32),
        ({"sliding_window": None, "model_type": "mistral"}, [], 0),
        ({"sliding_window": 100, "model_type": "qwen2", "use_sliding_window": False}, [], 0),
    ],
)
def test_sliding_layers_keep_only_their_window(keys, args, sliding_count):
    footprint = compute_footprint(LLAMA_8B_CONFIG | keys, args)
    assert footprint.get_kv_bytes(50) == 50 * 32 * LAYER_BYTES
    assert footprint.get_kv_bytes(1000) == (1000 * (32 - sliding_count) + 100 * sliding_count) * LAYER_BYTES


@pytest.mark.parametrize(
    ("config", "gpu_count", "copy_count"),
    [(LLAMA_8B_CONFIG, 8, 1), (LLAMA_8B_CONFIG, 16, 2), (DEEPSEEK_V3_CONFIG, 8, 8)],
)
def test_tensor_parallelism_replicates_what_it_cannot_divide(config, gpu_count, copy_count):
    footprint = compute_footprint(config, ["--tensor-parallel-size", str(gpu_count)])
    assert footprint.kv_bytes_per_token == copy_count * compute_footprint(config).kv_bytes_per_token


def test_minimum_pool_keeps_a_prefill_beyond_the_window(tmp_path):
    mode = {"engine": "vllm", "config": "sliding.json", "weights_mb": 1, "args": ["--max-model-len", "100000"]}
    (tmp_path / "sliding.json").write_text(json.dumps(LLAMA_8B_CONFIG | ALTERNATING_WINDOWS))
    estimate = estimate_memory(create_experiment(tmp_path, {"a": mode}), "a", DeviceMemory(2**36, 2**36))
    base_bytes = estimate.footprint.fixed_bytes - estimate.footprint.kv_pool_bytes
    required_bytes = (100_000 + 100 + MAX_PREFILL_TOKENS) * 16 * LAYER_BYTES
    assert required_bytes <= estimate.min_fixed_bytes - base_bytes < 1.01 * required_bytes


def test_gguf_layers_without_kv_heads_cache_nothing(tmp_path):
    from gguf import GGUFWriter

    writer = GGUFWriter(tmp_path / "m.gguf", "jamba")
    writer.add_block_count(4)
    writer.add_embedding_length(4096)
    writer.add_head_count(32)
    writer.add_head_count_kv([0, 0, 8, 0])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    layers = read_model_config("m.gguf", tmp_path).list_layer_caches()
    assert [2 * layer.values_per_token for layer in layers] == [0, 0, LAYER_BYTES, 0]
