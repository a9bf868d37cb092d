"""No credential survives masking or externalizing, and ordinary settings pass unchanged."""

import json

import pytest

from rrlab.config import secrets
from rrlab.storage.hashing import hash_value

SECRET = "s3cr3t-value"
LOGIN_SCHEMA = {"type": "object", "properties": {"password": {"type": "string"}}}
SECRET_ARGUMENTS = [
    ["--api-key", SECRET, "second-" + SECRET],
    [f"--hf_token={SECRET}"],
    ["-hft", SECRET],
    ["--otlp-traces-endpoint", f"https://user:{SECRET}@127.0.0.1/x"],
    [f"--model-url=https://127.0.0.1/m.gguf?X-Amz-Signature={SECRET}"],
    ["--model-loader-extra-config", json.dumps({"s3_secret_access_key": SECRET, "concurrency": 4})],
    ["--kv-transfer-config", json.dumps({"extra": {"url": f"redis://:{SECRET}@127.0.0.1"}})],
    ["--kv-transfer-config", json.dumps({"extra": {"redisPassword": SECRET}})],
    ["--model-loader-extra-config.password", SECRET],
    ["--ssl-keyfile-password", SECRET],
    ["--otlp-traces-endpoint", f"https://user:with/{SECRET}@127.0.0.1/x"],
    ["--otlp-traces-endpoint", f"user:{SECRET}@127.0.0.1:4317"],
]
ORDINARY_ARGUMENTS = [
    ["--allowed-headers", '["*"]', "--lora-modules", "adapter=http://127.0.0.1:80/adapter@main"],
    ["--compilation-config", json.dumps({"inductor_passes": {"post_grad_custom_post_pass": "module.function"}})],
    ["--max-num-batched-tokens", "512", "--tokenizer", "org/model", "--enforce-eager"],
    ["--ssl-keyfile", "key.pem", "--api-key-file", "keys.txt"],
    ["--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 5})],
    ["--hf-overrides", json.dumps({"eos_token": "</s>", "num_key_value_heads": 8})],
    ["--otlp-traces-endpoint", "https://127.0.0.1:4317/v1"],
]
SECRET_REQUEST_FIELDS = [
    {"api_key": SECRET},
    {"vendor_field": SECRET},
    {"tools": [{"type": "mcp", "headers": {"Authorization": f"Bearer {SECRET}"}}]},
    {"tools": [{"type": "mcp", "server_url": f"https://127.0.0.1/mcp?api_key={SECRET}"}]},
    {"extra_headers": {"X-Anything": SECRET}},
    {"vllm_xargs": {"auth_token": SECRET}},
    {"chat_template_kwargs": {"source": [f"https://user:{SECRET}@127.0.0.1"]}},
]
ORDINARY_REQUEST_FIELDS = {
    "cache_prompt": True,
    "priority": 3,
    "stop": ["\n"],
    "reasoning_effort": "low",
    "response_format": {"json_schema": {"schema": LOGIN_SCHEMA}},
    "tools": [{"type": "function", "function": {"name": "log_in", "parameters": LOGIN_SCHEMA}}],
}


@pytest.mark.parametrize("name", ["S3_PASS", "OTEL_EXPORTER_OTLP_HEADERS", "ANYTHING", "VLLM_USE_API_KEY"])
def test_unknown_variable_is_withheld(name):
    settings, withheld_names = secrets.split_environment({name: SECRET, "CUDA_VISIBLE_DEVICES": "0,1"})
    assert settings == {"CUDA_VISIBLE_DEVICES": "0,1"}
    assert withheld_names == [name]


def test_known_variable_with_url_credential_is_withheld():
    assert secrets.split_environment({"HF_HOME": f"s3://user:{SECRET}@bucket"}) == ({}, ["HF_HOME"])


def test_digest_of_withheld_variable_does_not_identify_it():
    digest = hash_value(SECRET)
    masked = secrets.mask_environment_digests(dict.fromkeys(["DB_PASSWD", "UNKNOWN", "OMP_NUM_THREADS"], digest))
    assert masked == {"DB_PASSWD": None, "UNKNOWN": digest[:4], "OMP_NUM_THREADS": digest}
    assert secrets.mask_environment_digests(masked) == masked


@pytest.mark.parametrize("args", SECRET_ARGUMENTS)
def test_masked_arguments_hold_no_secret(args):
    masked_args = secrets.mask_arguments(args)
    assert SECRET not in " ".join(masked_args)
    assert secrets.mask_arguments(masked_args) == masked_args


@pytest.mark.parametrize("args", SECRET_ARGUMENTS)
def test_externalized_arguments_hold_no_secret(args):
    new_args, variable_names = secrets.externalize_arguments(args)
    assert SECRET not in " ".join(new_args)
    assert all(f"${{{name}}}" in " ".join(new_args) for name in variable_names)


@pytest.mark.parametrize("args", SECRET_ARGUMENTS)
def test_quoted_arguments_are_redacted(args):
    assert SECRET not in secrets.redact_text(f"invalid: {args}", secrets.list_secret_values({}, args, {}))


@pytest.mark.parametrize("args", ORDINARY_ARGUMENTS)
def test_ordinary_arguments_are_unchanged(args):
    assert secrets.mask_arguments(args) == args
    assert secrets.externalize_arguments(args) == (args, [])


@pytest.mark.parametrize("fields", SECRET_REQUEST_FIELDS)
def test_masked_request_fields_hold_no_secret(fields):
    masked_fields = secrets.mask_request_fields(fields)
    assert SECRET not in json.dumps(masked_fields)
    assert secrets.mask_request_fields(masked_fields) == masked_fields


@pytest.mark.parametrize("fields", SECRET_REQUEST_FIELDS)
def test_externalized_request_field_refers_to_variable(fields):
    new_fields, [variable_name] = secrets.externalize_request_fields(fields, "os.environ/{}".format)
    assert SECRET not in json.dumps(new_fields)
    assert f"os.environ/{variable_name}" in json.dumps(new_fields)


def test_ordinary_request_fields_are_unchanged():
    assert secrets.mask_request_fields(ORDINARY_REQUEST_FIELDS) == ORDINARY_REQUEST_FIELDS


def test_change_of_masked_setting_is_detectable():
    assert secrets.mask_request_fields({"vendor_field": "a"}) != secrets.mask_request_fields({"vendor_field": "b"})


def test_bearer_token_is_redacted_without_its_header():
    secret_values = secrets.list_secret_values({"HEADERS": f"Authorization=Bearer {SECRET}"}, [], {})
    assert secrets.redact_text(f"token {SECRET} expired", secret_values) == "token *** expired"
