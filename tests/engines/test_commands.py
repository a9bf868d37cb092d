import json
import subprocess
from pathlib import Path

import pytest

from rrlab.config.engine_args import parse_flags
from rrlab.engines.commands.baseline import parse_baseline
from rrlab.engines.commands.shell import parse_script
from rrlab.errors import InputError

DEFAULT_FLAGS = {"enable-prefix-caching": "on"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "script",
    [
        r"""show 'a b' "c\"d\e" f\ g $'h\ti' "" a#1 ~/x {"a":1} -1 --b=1,2 """,
        'A="x y"; B=$A/z; show $A "$B" ${A}s "$A $A" " $A" "<\n$A>"',
        'A=(--a "1 2"\n# comment\n--b); A+=(--c); E=; show "${A[@]}" $E "$E" "$@"',
        ': "${A:=1}"; B=2; show ${A} "${B:-3}" "${C:-a b}" ${D:-$B} "${F:-}"',
        "show a \\\n  b\\\nc \\\n\\\n d >/dev/stdout e 2>&1 f",
        "true && show a 2>/dev/null b",
        'A=1; f() { shift; show $A "$1" "$@" ${5:-x}; }; g() { A=3; }; A=2; f a "b c" d',
        'A=1; (A=2; cd /); set -- a b; show $A "$@" $(pwd)',
        'export N=4; show "{\\"n\\": $N}" \'{"$schema": "$N"}\' "$(pwd)/x" é "ü$N"',
    ],
)
def test_words_are_those_of_bash(script):
    bash_script = f'show() {{ printf "%s\\0" "$@"; }}\n{script}'
    expected_words = subprocess.check_output(["bash", "-c", bash_script], text=True).split("\0")[:-1]
    assert parse_script(script, Path.cwd(), {}).commands[-1].words[1:] == expected_words


@pytest.mark.parametrize(
    "script",
    [
        "vllm serve org/model --max-model-len 4096\ncurl -s localhost:8000/health",
        "vllm serve org/model --max-model-len 4096 \\\n  # --seed 1 \\\n  --enforce-eager",
        "#!/bin/bash\r\nset -eu\r\nM=org/model\r\necho vllm serve x\r\nexec vllm serve $M \\\r\n --max-model-len 4096",
        "sudo pkill llama-server\nnohup vllm serve org/model --max-model-len ${N:-4096} --port $PORT | tee log &",
        "start() {\n  uv run vllm serve --max-model-len 4096 org/model\n}\nstart",
        "python3 -u -m vllm.entrypoints.openai.api_server --model=org/model --max_model_len 4096",
        "docker run --gpus all -p 8000:8000 \\\n vllm/vllm-openai:latest \\\n --model org/model --max-model-len 4096",
        "sudo docker run -itd --rm=true --name vllm --ipc=host vllm/vllm-openai:$TAG org/model --max-model-len 4096",
        "$ vllm serve org/model --max-model-len 4096",
        "!vllm serve org/model --max-model-len 4096",
        "podman run --entrypoint vllm image serve org/model --max-model-len 4096",
        "docker run --entrypoint bash vllm/vllm-openai -c 'pip install x && vllm serve org/model --max-model-len 4096'",
        "docker run nvcr.io/nvidia/vllm:26.01 vllm serve org/model --max-model-len 4096",
    ],
)
def test_launch_is_found(script):
    baseline = parse_baseline(script)
    assert baseline.model == "org/model"
    assert baseline.args == ["--enable-prefix-caching", "--max-model-len", "4096"]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("vllm serve a &\nvllm serve b", "starts 2 servers"),
        ("vllm serve m --port 8000 $EXTRA_ARGS", r"value of \$EXTRA_ARGS"),
        ("N=1; if true; then N=2; fi; vllm serve m --seed $N", r"value of \$N"),
        ('N=1; [ -n "$X" ] && N=2; vllm serve m --seed $N', r"value of \$N"),
        ("N=1; lspci | grep -q H100 && N=2; vllm serve m --seed $N", r"value of \$N"),
        ("N=1; read -r N; vllm serve m --seed $N", r"value of \$N"),
        ("N=1; for N in 2 3; do vllm serve m --seed $N; done", r"value of \$N"),
        ("vllm serve m -tp $(nvidia-smi -L | wc -l)", "value of a substitution"),
        ("vllm serve m --max-num=8", "ambiguous option: --max-num could"),
        ("vllm serve m --config=a.yaml", "--config FILE"),
        ("vllm serve m --headless", "no OpenAI API"),
        ("vllm serve m other", "a value without a flag"),
        ("docker run vllm/vllm-openai --config /a.yaml", "no mount"),
        ("docker run -v $MODELS:/models vllm/vllm-openai /models/m", r"value of \$MODELS"),
        ("docker run redis", "expected `vllm serve`"),
        ("llama-server -hf org/model", "name it with -m"),
    ],
)
def test_ambiguous_command_is_rejected(script, cause):
    with pytest.raises(InputError, match=f"^--command: .*{cause}"):
        parse_baseline(script)


def test_flags_that_bash_drops_are_reported():
    (assumption,) = parse_baseline("vllm serve m \\\n # comment\n --enforce-eager").assumptions
    assert "from --enforce-eager on are left out" in assumption


def test_only_exported_variables_are_kept():
    baseline = parse_baseline("TZ=UTC\nexport CUDA_VISIBLE_DEVICES=$GPU\nenv OMP_NUM_THREADS=2 vllm serve m")
    assert baseline.env == {"OMP_NUM_THREADS": "2"}
    assert baseline.required_env == ["CUDA_VISIBLE_DEVICES"]


def test_config_file_is_read_without_its_keys(tmp_path):
    (tmp_path / "a.yaml").write_text("model: m\napi_key: FAKE\nport: 1\nseed: 1\ntensor-parallel-size: 4")
    baseline = parse_baseline("vllm serve --config a.yaml -tp 2 --api-k FAKE")
    assert baseline.model == "m"
    assert parse_flags(baseline.args) == DEFAULT_FLAGS | {"seed": "1", "tensor-parallel-size": "2"}


def test_unknown_flag_is_kept_and_reported():
    baseline = parse_baseline("vllm serve m --swap_space 4")
    assert parse_flags(baseline.args) == DEFAULT_FLAGS | {"swap-space": "4"}
    assert "--swap-space" in baseline.assumptions[0]


def test_container_paths_and_variables_become_those_of_the_host(tmp_path):
    (tmp_path / "a.yaml").write_text("speculative-config: {model: /models/draft}")
    (tmp_path / "a.env").write_text("# comment\nHF_TOKEN=FAKE\nVLLM_API_KEY=FAKE")
    baseline = parse_baseline(
        """docker run --gpus '"device=2,3"' -e TZ=UTC --env-file a.env -v /data:/models -v $PWD/a.yaml:/a.yaml \\
        --mount type=bind,src=/cache,dst=/root/.cache/huggingface vllm/vllm-openai /models/m --config /a.yaml \\
        --lora-modules sql=/models/sql"""
    )
    assert baseline.model == "/data/m"
    assert baseline.env == {"TZ": "UTC", "CUDA_VISIBLE_DEVICES": "2,3", "HF_HOME": "/cache"}
    assert baseline.required_env == ["HF_TOKEN"]
    assert parse_flags(baseline.args) == DEFAULT_FLAGS | {
        "speculative-config": json.dumps({"model": "/data/draft"}),
        "lora-modules": "sql=/data/sql",
        "served-model-name": "/models/m",
    }


@pytest.mark.parametrize(
    "script",
    [
        "LLAMA_ARG_CTX_SIZE=4096 llama-server -m models/m.gguf",
        "cd models && ../bin/llama-server -m m.gguf -c 4096 --port 8080 --api-key FAKE",
        "docker run -v ./models:/m ghcr.io/ggml-org/llama.cpp:server-cuda -m /m/m.gguf --host 0.0.0.0 -c 4096",
    ],
)
def test_llama_server_keeps_its_default_prompt_cache(tmp_path, script):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/m.gguf").touch()
    baseline = parse_baseline(script)
    assert (baseline.engine, baseline.model) == ("llamacpp", str(tmp_path / "models/m.gguf"))
    assert baseline.args in (["--cache-prompt", flag, "4096"] for flag in ("-c", "--ctx-size"))


def test_container_selects_devices_but_not_programs():
    baseline = parse_baseline("podman run --device nvidia.com/gpu=1 -e PATH=/opt/bin vllm/vllm-openai m")
    assert baseline.env == {"CUDA_VISIBLE_DEVICES": "1"}


@pytest.mark.parametrize("prefix", ["venv/bin/", "source venv/bin/activate\n", "PATH=$PWD/venv/bin:$PATH\n"])
def test_virtual_environment_sets_the_executable(tmp_path, prefix):
    (tmp_path / "venv/bin").mkdir(parents=True)
    (tmp_path / "venv/bin/vllm").touch(mode=0o755)
    assert parse_baseline(f"{prefix}vllm serve m").executable == str(tmp_path / "venv/bin/vllm")
