import os
import subprocess

import pytest

from rrlab.config.engine_args import parse_flags
from rrlab.errors import InputError
from rrlab.workflows.export import export_router
from tests.engines.support import create_experiment, write_script
from tests.support import write_rule_table

DEVICE_MB = 40960
SHELL_SYNTAX_NAME = "$(touch x) 'y'\ntouch z"
VLLM_SETTINGS = {"engine": "vllm", "config": "config.json", "weights_mb": 8192, "args": ["--max-model-len", "8K"]}
SECRET_ENV = {
    "HF_TOKEN": "hf_FAKE1",
    "S3_PASS": "FAKE2",
    "OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer FAKE3",
    "DB_PASSWD": "FAKE4",
    "AZURE_STORAGE_CONNECTION_STRING": "AccountName=x;AccountKey=FAKE5",
}


def export_script(directory, modes, memory_mb=DEVICE_MB, model="m"):
    """Export launch.sh for a table that uses all `modes`. They are launched in order, and the last is the default."""
    experiment = create_experiment(directory, modes, model=model, shared=VLLM_SETTINGS, serve={"memory_mb": memory_mb})
    *rule_modes, default_mode = modes
    rules = [({"task": [f"task {index}"]}, mode_name) for index, mode_name in enumerate(rule_modes)]
    table_path = write_rule_table(directory / "rules.json", default_mode, *rules)
    return export_router(table_path, "launch", directory / "launch.sh", experiment.path)


def run_script(directory, env=None):
    """Run launch.sh with stubs for vllm and curl."""
    stub_directory = directory / "bin"
    stub_directory.mkdir()
    # Both stubs take the port from their last argument. curl succeeds once the server's stub has recorded its launch.
    write_script(stub_directory / "curl", 'url="${@: -1}"; url="${url%/health}"; sleep 0.3; test -e "args-${url##*:}"')
    write_script(stub_directory / "vllm", 'env -0 > "env-${@: -1}"; printf "%s\\0" "$@" > "args-${@: -1}"')
    script_env = {"PATH": f"{stub_directory}:{os.defpath}"} | (env or {})
    return subprocess.run([directory / "launch.sh"], env=script_env, capture_output=True, text=True, timeout=60)


def read_launch_records(directory, kind):
    """Return the "args" or the "env" of each launched server, in port order."""
    return [path.read_text().split("\0")[:-1] for path in sorted(directory.glob(f"{kind}-*"))]


def test_two_modes_get_equal_kv_caches(tmp_path):
    export_script(tmp_path, {"small": {}, "large": {"weights_mb": 15360}})
    run_script(tmp_path)
    launches = read_launch_records(tmp_path, "args")
    small_share, large_share = (float(parse_flags(args)["gpu-memory-utilization"]) for args in launches)
    assert small_share + large_share == pytest.approx(0.92, abs=0.001)
    assert (large_share - small_share) * DEVICE_MB == pytest.approx(15360 - 8192, abs=10)


def test_single_mode_keeps_the_default_share(tmp_path):
    [script_path] = export_script(tmp_path, {"a": {}}).paths
    assert "--gpu-memory-utilization 0.92 " in script_path.read_text()


def test_modes_that_do_not_fit_together_are_rejected(tmp_path):
    with pytest.raises(InputError, match="together, and the limit is 24,576 MB"):
        export_script(tmp_path, {"small": {}, "large": {"weights_mb": 15360}}, memory_mb=24576)


def test_shell_syntax_in_names_and_values_is_quoted(tmp_path):
    mode = {"env": {"TMPDIR": "b c", "S3_PASS": "FAKE2"}, "args": ["--label", "${HOME}", ""]}
    export_script(tmp_path, {SHELL_SYNTAX_NAME: mode}, model=SHELL_SYNTAX_NAME)
    run_script(tmp_path, {"S3_PASS": "d e"})
    [args] = read_launch_records(tmp_path, "args")
    [env] = read_launch_records(tmp_path, "env")
    assert args[:2] == ["serve", SHELL_SYNTAX_NAME]
    assert parse_flags(args)["label"] == "${HOME} "
    assert {"TMPDIR=b c", "S3_PASS=d e"} <= set(env)
    assert not {"x", "z"} & {path.name for path in tmp_path.iterdir()}


def test_script_names_secrets_instead_of_copying_them(tmp_path):
    args = ["--api-key", "FAKE7", "--otlp-traces-endpoint=https://u:FAKE8@127.0.0.1/x"]
    result = export_script(tmp_path, {"a": {"env": SECRET_ENV, "args": args}}, model="s3://u:FAKE9@bucket/m")
    script = result.paths[0].read_text()
    assert "FAKE" not in script
    assert "must be set" in script
    assert set(result.required_env) == {*SECRET_ENV, "RRLAB_ARGUMENT", "RRLAB_OTLP_TRACES_ENDPOINT", "VLLM_API_KEY"}
    assert all(name in script for name in result.required_env)


def test_script_launches_nothing_if_a_variable_is_missing(tmp_path):
    export_script(tmp_path, {"a": {}, "b": {"env": {"S3_PASS": "FAKE2"}}})
    process = run_script(tmp_path)
    assert process.returncode != 0
    assert "S3_PASS: must be set" in process.stderr
    assert not read_launch_records(tmp_path, "args")


def test_script_expands_required_variables(tmp_path):
    result = export_script(tmp_path, {"a": {"args": ["--label=a ${LABEL}!"], "required_env": ["LABEL"]}})
    run_script(tmp_path, {"LABEL": "b *"})
    assert result.required_env == ["LABEL"]
    assert "--label=a b *!" in read_launch_records(tmp_path, "args")[0]


def test_different_secrets_get_different_variables(tmp_path):
    values = {"a": "FAKE1", "b": "FAKE2", "c": "FAKE1"}
    modes = {name: {"env": {"S3_PASS": value}, "args": ["--db-password", value]} for name, value in values.items()}
    result = export_script(tmp_path, modes)
    assert result.required_env == ["S3_PASS", "RRLAB_DB_PASSWORD", "S3_PASS_2", "RRLAB_DB_PASSWORD_2"]
    run_script(tmp_path, {"S3_PASS": "1", "S3_PASS_2": "2", "RRLAB_DB_PASSWORD": "3", "RRLAB_DB_PASSWORD_2": "4"})
    assert [parse_flags(args)["db-password"] for args in read_launch_records(tmp_path, "args")] == ["3", "4", "3"]
    assert ["S3_PASS=1" in env for env in read_launch_records(tmp_path, "env")] == [True, False, True]


def test_modes_that_differ_in_request_fields_launch_one_server(tmp_path):
    export_script(tmp_path, {"a": {"weights_mb": 30000}, "b": {"request": {"top_k": 1}}})
    run_script(tmp_path)
    [args] = read_launch_records(tmp_path, "args")
    assert parse_flags(args)["gpu-memory-utilization"] == "0.92"
