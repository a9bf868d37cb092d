"""Settings for small real engines, and experiments for tests that need no real engine."""

import json

import psutil
import tomli_w

from rrlab.workflows.experiment import load_experiment

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_LLAMACPP_ARGS = ["--threads", "1", "--parallel", "1", "--ctx-size", "1024"]
SMALL_VLLM_ARGS = [
    *("--dtype", "float32"),
    *("--max-model-len", "1024"),
    "--enforce-eager",
    *("--kv-cache-memory-bytes", "512M"),
    *("--gpu-memory-utilization", "0.1"),
    "--enable-per-request-metrics",
]
LLAMA_8B_CONFIG = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}
AWQ_CONFIG = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ_CONFIG = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}


def list_engine_processes(directory):
    """Return the live processes whose working directory is `directory`."""
    processes = psutil.process_iter(["cwd", "status"])
    return [
        process for process in processes if process.info["cwd"] == str(directory) and process.info["status"] != "zombie"
    ]


def create_experiment(directory, modes, **settings):
    """Write and load an experiment whose baseline is the first of `modes`. Its config.json is Llama 3 8B's."""
    (directory / "config.json").write_text(json.dumps(LLAMA_8B_CONFIG))
    experiment_path = directory / "experiment.toml"
    experiment_path.write_text(tomli_w.dumps({"model": "m", "baseline": next(iter(modes)), "modes": modes} | settings))
    return load_experiment(experiment_path)


def write_checkpoint(directory, quantization_config=None, **overrides):
    """Write a checkpoint without weights whose config.json has Llama 3.1 8B's shapes, and return its path."""
    config = LLAMA_8B_CONFIG | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "vocab_size": 128256,
        "torch_dtype": "bfloat16",
    }
    if quantization_config:
        config["quantization_config"] = quantization_config
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config | overrides))
    return str(directory)


def write_script(path, body):
    """Write an executable bash script, and return its path as a string."""
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return str(path)
