import json

import pytest

from rrlab.config.engine_args import parse_flags
from rrlab.errors import InputError, StorageError
from rrlab.workflows.experiment import load_experiment
from rrlab.workflows.export import export_router
from rrlab.workflows.init import create_experiment
from rrlab.workloads.loading import load_whole_workload, load_workload
from tests.engines.support import AWQ_CONFIG, write_checkpoint
from tests.support import write_rule_table

pytestmark = pytest.mark.usefixtures("offline_hub")

COMMAND = """HF_TOKEN=hf_secret CUDA_VISIBLE_DEVICES=1 vllm serve org/model \\
  --port 8000 --api-key sk-secret sk-other --max_model_len=4096 --enforce-eager \\
  --override-generation-config '{"stop": "a \\"b\\""}' > serve.log 2>&1 &"""
EAGLE_FLAG = """--speculative-config '{"method": "eagle3", "model": "head", "num_speculative_tokens": 3}'"""


@pytest.fixture
def log_path(tmp_path):
    """A log of 30 conversations of two requests, the second of which is in the Batch API's format."""
    records = []
    for index in range(30):
        first_messages = [{"role": "user", "content": f"hello {index}"}]
        second_messages = [*first_messages, {"role": "assistant", "content": "hi"}, {"role": "user", "content": "more"}]
        second_body = {"messages": second_messages, "max_completion_tokens": 9, "tools": []}
        records.append({"model": "x", "messages": first_messages, "temperature": 0.7, "seed": 3, "user": "private"})
        records.append({"custom_id": f"c{index}", "body": second_body})
    path = tmp_path / "log.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def initialize_experiment(command, log_path):
    result = create_experiment(command, log_path, log_path.parent / "experiment", sample_size=10)
    return load_experiment(result.experiment_path)


def test_command_becomes_the_baseline(log_path):
    experiment = initialize_experiment(COMMAND, log_path)
    baseline = experiment.modes[experiment.baseline]
    assert experiment.model == "org/model"
    assert baseline.env == {"CUDA_VISIBLE_DEVICES": "1"}
    assert parse_flags(baseline.args) == {
        "enable-prefix-caching": "on",
        "max-model-len": "4096",
        "enforce-eager": "on",
        "override-generation-config": '{"stop": "a \\"b\\""}',
    }


def test_candidate_modes_depend_on_the_command(log_path):
    experiment = initialize_experiment(COMMAND, log_path)
    assert set(experiment.lossless_modes) == {"ngram", "ngram_schedule", "cuda_graphs"}
    assert {"fp8", "kv_compressed"} <= set(experiment.modes)


def test_sample_keeps_conversations_and_generation_settings(log_path):
    requests = load_workload(initialize_experiment(COMMAND, log_path).workload)
    first_request, second_request = requests[:2]
    assert len(requests) == 10
    assert first_request.group == second_request.group
    assert {"temperature": 0.7, "seed": 3}.items() <= first_request.build_body().items()
    assert {"max_tokens": 9, "tools": []}.items() <= second_request.build_body().items()


def test_keys_and_user_ids_are_not_copied(log_path):
    for path in initialize_experiment(COMMAND, log_path).directory.iterdir():
        assert not [word for word in ("secret", "sk-", "private") if word in path.read_text()]


@pytest.mark.parametrize(
    ("command", "expected_names"),
    [
        (
            'OTEL_EXPORTER_OTLP_HEADERS="Authorization=Bearer FAKE3" S3_PASS=FAKE2 vllm serve m '
            "--otlp-traces-endpoint https://u:FAKE8@127.0.0.1/x",
            ["OTEL_EXPORTER_OTLP_HEADERS", "S3_PASS", "RRLAB_OTLP_TRACES_ENDPOINT"],
        ),
        ("vllm serve s3://u:FAKE9@bucket/m --hf-token FAKE1", ["HF_TOKEN", "RRLAB_MODEL"]),
        ("VLLM_API_KEY=FAKE7 HF_TOKEN=$HF_TOKEN vllm serve m", ["HF_TOKEN"]),
    ],
)
def test_secrets_become_required_variables(log_path, tmp_path, command, expected_names):
    result = create_experiment(command, log_path, tmp_path / "experiment")
    text = result.experiment_path.read_text()
    assert "FAKE" not in text
    assert "must be set" in text
    assert result.required_env == expected_names
    assert all(mode.required_env == expected_names for mode in load_experiment(result.experiment_path).modes.values())


def test_existing_experiment_is_replaced_only_with_force(log_path):
    directory = initialize_experiment(COMMAND, log_path).directory
    with pytest.raises(StorageError, match="already exists"):
        create_experiment("vllm serve other", log_path, directory)
    result = create_experiment("vllm serve other", log_path, directory, force=True)
    assert load_experiment(result.experiment_path).model == "other"


def test_force_does_not_replace_the_request_log(log_path, tmp_path):
    requests_path = log_path.rename(tmp_path / "requests.jsonl")
    with pytest.raises(StorageError, match="is an input"):
        create_experiment(COMMAND, requests_path, tmp_path, force=True)


@pytest.mark.parametrize("command", ["ollama serve", "vllm serve", "vllm serve 'x", "vllm serve x --config a.yaml"])
def test_unsupported_command_is_rejected(log_path, command):
    with pytest.raises(InputError, match="--command: "):
        initialize_experiment(command, log_path)


def test_shell_variable_in_a_flag_is_rejected(log_path):
    with pytest.raises(InputError, match=r"value of \$LEN"):
        initialize_experiment("vllm serve M --max-model-len $LEN", log_path)


def test_comments_quotes_and_relative_paths_follow_shell_rules(log_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.jinja").touch()
    command = (
        "HTTPS_PROXY=http://u:pw@h vllm serve M --api-key a#1 --chat-template ./t.jinja --seed '#2' # --dtype half"
    )
    baseline = initialize_experiment(command, log_path).modes["current"]
    assert baseline.args[1:] == ["--chat-template", str(tmp_path / "t.jinja"), "--seed", "#2"]
    assert baseline.env == {}


@pytest.mark.parametrize(("max_pool_size", "expected_count"), [(20_000, 60), (20, 30)])
def test_other_requests_follow_the_sample_as_pool(log_path, monkeypatch, max_pool_size, expected_count):
    monkeypatch.setattr("rrlab.workflows.init.MAX_POOL_SIZE", max_pool_size)
    requests = load_whole_workload(initialize_experiment(COMMAND, log_path).workload)
    assert len(requests) == expected_count
    assert {request.group for request in requests[:10]}.isdisjoint(request.group for request in requests[10:])


@pytest.mark.parametrize(
    "command",
    [
        "export CUDA_VISIBLE_DEVICES=0; vllm serve m --chat-template 'a;b' --seed 1; echo done",
        "export CUDA_VISIBLE_DEVICES=0&&vllm serve m --chat-template 'a;b' --seed=1>log 2>&1",
    ],
)
def test_attached_shell_operator_ends_a_word(log_path, command):
    baseline = initialize_experiment(command, log_path).modes["current"]
    assert baseline.env == {"CUDA_VISIBLE_DEVICES": "0"}
    assert parse_flags(baseline.args) == {"enable-prefix-caching": "on", "chat-template": "a;b", "seed": "1"}


@pytest.mark.parametrize(
    ("flags", "expected_modes"),
    [
        ("", {"ngram", "ngram_schedule"}),
        ("--max-num-seqs 4", {"ngram"}),
        ("--speculative-config null", {"ngram", "ngram_schedule"}),
        ("-sc.method eagle3", {"no_speculation"}),
        (EAGLE_FLAG, {"no_speculation", "batch_schedule"}),
        (
            f"{EAGLE_FLAG} --attention-backend TRITON_ATTN",
            {"no_speculation", "batch_schedule", "adaptive_verification"},
        ),
        (f"{EAGLE_FLAG} --attention-backend TRITON_ATTN -O0 -dp 2", {"no_speculation"}),
        (f"{EAGLE_FLAG} --attention-backend TRITON_ATTN --enable-lora", {"no_speculation", "batch_schedule"}),
    ],
)
def test_speculation_is_proposed_only_where_it_can_launch(log_path, flags, expected_modes):
    assert set(initialize_experiment(f"vllm serve m {flags}", log_path).lossless_modes) == expected_modes


@pytest.mark.parametrize(("names", "expected"), [("chat chat-v2", "chat chat-v2"), ("$NAME", None)])
def test_literal_served_names_are_kept(log_path, names, expected):
    baseline = initialize_experiment(f"vllm serve m --served-model-name {names}", log_path).modes["current"]
    assert parse_flags(baseline.args).get("served-model-name") == expected


@pytest.mark.parametrize(("quantization_config", "has_fp8"), [(None, True), (AWQ_CONFIG, False)])
def test_fp8_is_proposed_only_for_an_unquantized_checkpoint(log_path, tmp_path, quantization_config, has_fp8):
    model = write_checkpoint(tmp_path / "model", quantization_config)
    assert ("fp8" in initialize_experiment(f"vllm serve {model}", log_path).modes) == has_fp8


def test_no_speculation_is_lossy_beside_lossy_speculation(log_path):
    command = "vllm serve m -sc.method ngram -sc.rejection_sample_method fly"
    assert not initialize_experiment(command, log_path).modes["no_speculation"].lossless


def test_assumed_max_tokens_fits_the_context_and_is_stated(log_path, tmp_path):
    result = create_experiment("vllm serve m --max-model-len 1K", log_path, tmp_path / "experiment")
    requests = load_workload(load_experiment(result.experiment_path).workload)
    assert {request.max_tokens for request in requests} == {9, 256}
    assert "max_tokens is 256 where the log states none: 30 of 60 requests." in result.assumptions


@pytest.mark.parametrize(
    "flags", ["--enforce-eager", "--spec-method ngram --spec-tokens 3 --per-request-spec-decode-metrics summary"]
)
def test_every_proposed_mode_can_be_planned_and_exported(log_path, tmp_path, flags):
    model = write_checkpoint(tmp_path / "model")
    (tmp_path / "model/model.safetensors").write_bytes(b"0")
    experiment = initialize_experiment(f"vllm serve {model} --max-model-len 1K {flags}", log_path)
    experiment.path.write_text(f"{experiment.path.read_text()}\n[serve]\nmemory_mb = 40000")
    for mode_name in experiment.modes:
        table_path = write_rule_table(tmp_path / "rules.json", mode_name)
        for target in ("vllm", "launch"):
            export_router(table_path, target, tmp_path / f"{target}.sh", experiment.path)


def test_table_over_no_speculation_exports_as_a_schedule(log_path, tmp_path):
    experiment = initialize_experiment(f"vllm serve m {EAGLE_FLAG} --per-request-spec-decode-metrics summary", log_path)
    table_path = write_rule_table(tmp_path / "rules.json", "no_speculation", ({"concurrency": {"max": 2}}, "current"))
    export_router(table_path, "vllm", tmp_path / "serve.sh", experiment.path)
    assert "[[1, 2, 3], [3, 256, 0]]" in (tmp_path / "serve.sh").read_text()
