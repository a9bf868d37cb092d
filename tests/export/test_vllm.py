import shutil
import subprocess

import pytest

from rrlab.config.engine_args import parse_flags
from rrlab.config.speculation import parse_speculative_config
from rrlab.errors import InputError, StorageError
from rrlab.workflows.export import export_router
from tests.export.vllm_support import build_ngram_mode, export_table, run_script
from tests.support import write_rule_table

SHELL_SYNTAX_NAME = "$(touch x) 'y'\ntouch z"
COPY_TASK = {"task": ["copy"]}
BUSY = {"concurrency": {"min": 3}}


def test_single_mode_keeps_its_flags_and_passes_arguments_through(tmp_path):
    export_table(tmp_path, "plain", args=["--enable-prefix-caching", "--max-model-len", "8K"])
    args = run_script(tmp_path, "--port", "a b").args
    assert args[:3] == ["serve", "m", "--enable-prompt-tokens-details"]
    assert args[3:] == ["--enable-prefix-caching", "--max-model-len", "8K", "--port", "a b"]


@pytest.mark.parametrize(
    ("baseline", "expected_names"), [({}, "m"), ({"args": ["--served-model-name", "a", "b"]}, "a b")]
)
def test_other_checkpoint_is_served_under_the_baselines_name(tmp_path, baseline, expected_names):
    export_table(tmp_path, "awq", modes={"plain": baseline, "awq": {"model": "m-awq"}})
    args = run_script(tmp_path).args
    assert args[1] == "m-awq"
    assert parse_flags(args)["served-model-name"] == expected_names


@pytest.mark.parametrize(
    ("default_mode", "rules", "expected_ranges"),
    [
        ("long", [(BUSY, "plain")], [[1, 2, 5], [3, 256, 0]]),
        ("on", [(BUSY, "off")], [[1, 2, 5], [3, 256, 0]]),
        (
            "plain",
            [({"concurrency": {"max": 1.5}}, "long"), ({"concurrency": {"max": 300}}, "short")],
            [[1, 1, 5], [2, 300, 2], [301, 301, 0]],
        ),
        ("plain", [({"concurrency": [2, 3]}, "short")], [[1, 1, 0], [2, 3, 2], [4, 256, 0]]),
        ("scheduled", [({"concurrency": {"max": 1}}, "short")], [[1, 1, 2], [2, 4, 5], [5, 256, 0]]),
    ],
)
def test_table_on_concurrency_becomes_a_schedule(tmp_path, default_mode, rules, expected_ranges):
    assert export_table(tmp_path, default_mode, *rules).paths == [tmp_path / "serve.sh"]
    args = run_script(tmp_path).args
    config = parse_speculative_config(args)
    assert config["num_speculative_tokens_per_batch_size"] == expected_ranges
    assert config["num_speculative_tokens"] == max(length for _, _, length in expected_ranges)
    assert "--scheduler-cls" not in args


@pytest.mark.parametrize(("mode_name", "expected_flags"), [("on", {"speculative-config"}), ("off", set())])
def test_single_mode_does_not_need_the_plugin(tmp_path, mode_name, expected_flags):
    export_table(tmp_path, mode_name)
    assert parse_flags(run_script(tmp_path).args).keys() & {"speculative-config", "scheduler-cls"} == expected_flags


def test_export_without_speculation_drops_its_metrics_flag(tmp_path):
    export_table(tmp_path, "off", args=["--per-request-spec-decode-metrics", "summary"])
    assert "per-request-spec-decode-metrics" not in parse_flags(run_script(tmp_path).args)


def test_moved_script_finds_its_plugin(tmp_path):
    (tmp_path / "old").mkdir()
    export_table(tmp_path / "old", "off", (COPY_TASK, "on"))
    directory = (tmp_path / "old").rename(tmp_path / "new name")
    launch = run_script(directory, PYTHONPATH="own")
    assert parse_flags(launch.args)["scheduler-cls"] == "rrlab_scheduler.ExportedScheduler"
    assert launch.env["PYTHONPATH"] == f"{directory}/serve.plugin:own"
    assert (directory / "serve.plugin/rrlab_scheduler.py").is_file()


@pytest.mark.parametrize(("modes", "expected"), [(("plain", "long"), True), (("off", "on"), False)])
def test_modes_measured_without_the_plugin_give_a_warning(tmp_path, caplog, modes, expected):
    export_table(tmp_path, modes[0], (COPY_TASK, modes[1]))
    assert ("measured without the plug-in" in caplog.text) is expected


@pytest.mark.parametrize(
    ("conditions", "mode", "cause"),
    [
        (BUSY, {"model": "m-awq"} | build_ngram_mode(5), "differ in `model`,"),
        (BUSY, {"preset": "kv_compressed"}, "differ in --kv-cache-dtype,"),
        (BUSY, {"env": {"S3_PASS": "FAKE"}}, "differ in `env.S3_PASS`,"),
        (BUSY, {"url": "http://127.0.0.1:1/v1"}, 'does not have `engine = "vllm"`'),
        (BUSY, build_ngram_mode(5, prompt_lookup_max=2), "'prompt_lookup_max' of --speculative-config"),
        (BUSY, build_ngram_mode(5, rejection_sample_method="fly"), "lossy speculation"),
        (BUSY, {"request": {"reasoning_effort": "low"}}, "is defined by 'reasoning_effort' in `request`"),
        ({"prompt_chars": {"min": 9}}, {}, "reads 'prompt_chars'"),
        (COPY_TASK, {"preset": ["ngram", "batch_schedule"]}, "plug-in is not tested with"),
    ],
)
def test_error_names_the_cause_and_the_alternative(tmp_path, conditions, mode, cause):
    with pytest.raises(InputError, match=f"{cause}.*--to launch"):
        export_table(tmp_path, "long", (conditions, "other"), modes={"other": mode})
    assert not (tmp_path / "serve.sh").exists()


def test_schedule_that_the_batch_size_never_reaches_is_rejected(tmp_path):
    with pytest.raises(InputError, match="--max-num-seqs 2 never reaches"):
        export_table(tmp_path, "long", (BUSY, "plain"), modes={"scheduled": {}}, args=["--max-num-seqs", "2"])


def test_single_mode_that_is_defined_by_a_request_field_is_rejected(tmp_path):
    with pytest.raises(InputError, match="is defined by 'top_k'"):
        export_table(tmp_path, "other", modes={"other": {"request": {"top_k": 1}}})


def test_request_fields_of_all_modes_are_left_to_clients(tmp_path, caplog):
    export_table(tmp_path, "plain", request={"top_k": 1, "user": "FAKE"})
    for text in (caplog.text, (tmp_path / "serve.sh").read_text()):
        assert '{"top_k": 1, "user": "***' in text
        assert "FAKE" not in text


def test_experiment_is_required(tmp_path):
    with pytest.raises(InputError, match="--experiment"):
        export_router(write_rule_table(tmp_path / "rules.json", "a"), "vllm", tmp_path / "serve.sh")


def test_script_names_secrets_instead_of_copying_them(tmp_path):
    settings = {"env": {"S3_PASS": "FAKE1"}, "args": ["--api-key", "FAKE2", "--db-password", "FAKE3"]}
    result = export_table(tmp_path, "off", (COPY_TASK, "on"), **settings)
    assert set(result.required_env) == {"S3_PASS", "VLLM_API_KEY", "RRLAB_DB_PASSWORD"}
    assert not any("FAKE" in path.read_text() for path in result.paths)


def test_script_does_not_start_without_its_api_key(tmp_path):
    export_table(tmp_path, "plain", args=["--api-key", "FAKE"])
    with pytest.raises(subprocess.CalledProcessError) as error_info:
        run_script(tmp_path)
    assert "VLLM_API_KEY: must be set" in error_info.value.stderr


def test_shell_syntax_in_names_is_quoted(tmp_path):
    rule = ({"task": [SHELL_SYNTAX_NAME]}, "long")
    export_table(tmp_path, SHELL_SYNTAX_NAME, rule, modes={SHELL_SYNTAX_NAME: {}}, model=SHELL_SYNTAX_NAME)
    assert run_script(tmp_path).args[:2] == ["serve", SHELL_SYNTAX_NAME]
    assert [path.name for path in (tmp_path / "bin").iterdir()] == ["vllm"]


@pytest.mark.parametrize(("template_path", "expected_directory"), [("t.jinja", "."), ("/t.jinja", "bin")])
def test_script_changes_directory_only_for_a_relative_path(tmp_path, template_path, expected_directory):
    (tmp_path / "t.jinja").touch()
    export_table(tmp_path, "plain", args=[f"--chat-template={template_path}"])
    assert run_script(tmp_path).env["PWD"] == str(tmp_path / expected_directory)


@pytest.mark.parametrize("file_index", [0, 1])
def test_edited_file_is_replaced_only_with_force(tmp_path, file_index):
    path = export_table(tmp_path, "off", (COPY_TASK, "on")).paths[file_index]
    path.write_text(path.read_text() + "# edited\n")
    with pytest.raises(StorageError):
        export_table(tmp_path, "off", (COPY_TASK, "on"))
    export_table(tmp_path, "off", (COPY_TASK, "on"), force=True)
    assert "# edited" not in path.read_text()


def test_unedited_copy_is_replaced(tmp_path):
    (tmp_path / "copy/serve.plugin").mkdir(parents=True)
    for path in export_table(tmp_path, "off", (COPY_TASK, "on")).paths:
        shutil.copy(path, tmp_path / "copy" / path.relative_to(tmp_path))
    export_table(tmp_path / "copy", "on", (COPY_TASK, "off"))
