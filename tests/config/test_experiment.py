import traceback

import pytest

from rrlab import InputError
from rrlab.config.experiment import get_bundled_experiment_path, read_experiment

URL_SETTING = 'url = "http://127.0.0.1:1/v1"'
VALID_TOML = f'model = "m"\nbaseline = "a"\n[workload]\nfile = "r.jsonl"\n[modes.a]\n{URL_SETTING}\n'
SECRET = "hunter2"


def read_toml_text(directory, text):
    path = directory / "e.toml"
    path.write_text(text)
    return read_experiment(path)


def test_paths_are_relative_to_experiment_file(tmp_path):
    assert read_toml_text(tmp_path, VALID_TOML).workload.file == tmp_path / "r.jsonl"


def test_byte_order_mark_and_crlf_are_accepted(tmp_path):
    (tmp_path / "e.toml").write_text(VALID_TOML.replace("\n", "\r\n"), encoding="utf-8-sig", newline="")
    assert read_experiment(tmp_path / "e.toml").model == "m"


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "message"),
    [
        ('baseline = "a"', 'baseline = "b"', "baseline 'b' is not a mode; the modes are 'a'"),
        ('baseline = "a"', "", "no baseline is set; the modes are 'a'"),
        ("url =", "ulr =", "modes.a.ulr: unknown key"),
        ("http://", "", "modes.a: `url` must look like"),
        ("http://", "http://me:secret@", "no credentials"),
        ("http://", "http://:secret@", "no credentials"),
        ("[modes.a]", '[modes.a]\nengine = "vllm"', "either `url` or `engine`"),
        ("[modes.a]", '[modes.a]\nfallback = "b"', "modes.a.fallback: no mode 'b'"),
        ("[modes.a]", '[modes.a]\npreset = "prefix"', "`preset` requires `engine`"),
        ("[modes.a]", '[modes.a]\nswitch = "restart"', 'restart"` requires `engine`'),
        ("[modes.a]", '[modes.a]\nargs = ["--x"]', "`args` requires `engine`"),
        ("[modes.a]", '[modes.a]\nrequired_env = ["A"]', "`required_env` requires `engine`"),
        (URL_SETTING, 'engine = "vllm"\nrequired_env = ["A", "1B"]', "required_env: entry 2 is not a variable name"),
        ('file = "r.jsonl"', "", "workload: give either"),
        ('"m"', "m", "not valid TOML.*line 1"),
    ],
)
def test_error_names_invalid_setting(tmp_path, valid_text, invalid_text, message):
    with pytest.raises(InputError, match=f"e.toml: .*{message}"):
        read_toml_text(tmp_path, VALID_TOML.replace(valid_text, invalid_text))


@pytest.mark.parametrize(
    "settings",
    [
        f'url = "http://me:{SECRET}@127.0.0.1:1/v1"',
        f'url = "http://me:{SECRET}/v1"',
        f'url = "http://[{SECRET}]/v1"',
        f'url = "http://127.0.0.1:1/v1?key={SECRET}"',
        f'{URL_SETTING}\nenv = {{KEY = "{SECRET}"}}',
        f'{URL_SETTING}\nrequest = "{SECRET}"',
        f'engine = "vllm"\nenv = {{KEY = ["{SECRET}"]}}',
        f'engine = "vllm"\nargs = "--api-key {SECRET}"',
        f'engine = "vllm"\nrequired_env = ["KEY={SECRET}"]',
    ],
)
def test_error_and_its_causes_omit_secret(tmp_path, settings):
    with pytest.raises(InputError) as error:
        read_toml_text(tmp_path, VALID_TOML.replace(URL_SETTING, settings))
    assert SECRET not in "".join(traceback.format_exception(error.value))


def test_workload_is_required_only_on_access(tmp_path):
    experiment = read_toml_text(tmp_path, VALID_TOML.replace('[workload]\nfile = "r.jsonl"\n', ""))
    assert experiment.optional_workload is None
    with pytest.raises(InputError, match="workload: this key is required"):
        _ = experiment.workload


def test_input_paths_list_local_files_except_traces(tmp_path):
    model_files = ["weights.gguf", "draft.gguf", "checkpoint/config.json", "checkpoint/tokenizer.json"]
    (tmp_path / "checkpoint").mkdir()
    for name in [*model_files, "checkpoint/notes.txt", "traces.csv"]:
        (tmp_path / name).touch()
    text = """
        model = "organisation/hub-model"
        baseline = "a"
        tokenizer = "checkpoint"
        traces = "traces.csv"
        rule = "rule.json"
        workload = {file = "r.jsonl", lengths = "lengths.csv", benchmarks = [{name = "gsm8k", file = "q.jsonl"}]}
        collect.replay = [{file = "arrivals.csv"}]
        modes.a = {engine = "llamacpp", model = "weights.gguf", args = ["-md", "draft.gguf"], config = "checkpoint"}
    """
    expected_names = ["e.toml", "rule.json", "r.jsonl", "lengths.csv", "q.jsonl", "arrivals.csv", *model_files]
    assert sorted(read_toml_text(tmp_path, text).input_paths) == sorted(tmp_path / name for name in expected_names)


def test_bundled_experiment_has_traces():
    assert read_experiment(get_bundled_experiment_path()).traces.is_file()
