"""The LiteLLM export, partly in the real proxy, which `make proxy` installs."""

import ast
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import rrlab
from rrlab.features.extraction import LengthMeter, encode_header_value
from rrlab.features.tokenizer import load_tokenizer
from rrlab.workflows.export import export_router
from tests.engines.support import MODEL, create_experiment
from tests.fake_server import make_answer_events, make_delta_event, start_fake_server
from tests.litellm_proxy import MASTER_KEY, start_litellm_proxy
from tests.serve.support import wait_until
from tests.support import write_rule_table

SPECIAL_MODE_NAME = 'é "x"\n<b>'
RULES = [
    ({"concurrency": {"min": 2}}, "busy"),
    ({"task": ["código"]}, SPECIAL_MODE_NAME),
    ({"prefix_tokens": {"min": 60}}, "prefix"),
    ({"prompt_tokens": {"min": 70}, "max_tokens": {"max": 8}}, "long"),
    ({"prompt_chars": {"max": 2}}, "tiny"),
]
MAX_TOKENS = 8
UNUSED_URL = "http://127.0.0.1:8000/v1"


def make_messages(text):
    return [{"role": "user", "content": text}]


def stream_answer(body):
    """Answer "ab", over five seconds if the request contains "slow"."""
    if "input" in body:
        return {"id": "resp_1", "object": "response", "created_at": 0, "status": "completed", "output": []}
    pauses_s = [0.05] * 100 if "slow" in str(body) else []
    return [make_delta_event(content="a"), *pauses_s, *make_answer_events("b")]


class ProxyClient:
    """Sends requests through the proxy, and finds them at the fake server behind it."""

    def __init__(self, url, server, table_path, mode_by_model):
        self.server = server
        self.table_path = table_path
        self.last_response_id = None
        self._url = url
        self._mode_by_model = mode_by_model

    def send_request(self, text, task=""):
        """Return the body that the server received."""
        stream = openai.OpenAI(base_url=self._url, api_key=MASTER_KEY).chat.completions.create(
            model="m",
            messages=make_messages(text),
            max_tokens=MAX_TOKENS,
            stream=True,
            extra_headers={"x-rrlab-task": encode_header_value(task)},
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices) == "ab"
        return next(
            body for body in reversed(self.server.request_bodies) if body.get("messages") == make_messages(text)
        )

    def route_responses_request(self, text, **fields):
        """Return the mode that served a request to /v1/responses."""
        client = openai.OpenAI(base_url=self._url, api_key=MASTER_KEY)
        response = client.responses.create(model="m", input=text, max_output_tokens=MAX_TOKENS, **fields)
        self.last_response_id = response.id
        return self._mode_by_model[self.server.request_bodies[-1]["model"]]

    def route_request(self, text, task=""):
        """Return the mode that served the request."""
        return self._mode_by_model[self.send_request(text, task)["model"]]


@pytest.fixture(scope="module")
def proxy(require_program, tmp_path_factory):
    require_program("LiteLLM", shutil.which("litellm"), "run `make proxy`, then `make test`")
    directory = tmp_path_factory.mktemp("proxy")
    table_path = write_rule_table(directory / "rules.json", "base", *RULES)
    mode_by_model = {f"m{index}": mode_name for index, mode_name in enumerate(rrlab.load(table_path).modes)}
    request_fields = {"api_key": "FAKE6", "tenants": [{"name": "FAKE7"}], "top_k": 5}
    with start_fake_server(stream_answer) as server, pytest.MonkeyPatch.context() as monkeypatch:
        modes = {mode_name: {"url": server.url, "model": model} for model, mode_name in mode_by_model.items()}
        experiment = create_experiment(directory, modes, tokenizer=MODEL, shared={"request": request_fields})
        result = export_router(table_path, "litellm", directory / "hook.py", experiment.path)
        for name in result.required_env:
            monkeypatch.setenv(name, f"value of {name}")
        with start_litellm_proxy(directory / "hook.yaml") as url:
            yield ProxyClient(url, server, table_path, mode_by_model)


def test_proxy_routes_as_the_table_does(proxy, tmp_path):
    requests = [("hello", ""), ("x", ""), ("def f", "código"), ("one " * 50, ""), ("one " * 51, ""), ("two " * 20, "")]
    meter = LengthMeter(load_tokenizer(MODEL, tmp_path))
    table = rrlab.load(proxy.table_path)
    expected_modes = []
    for text, task in requests:
        token_lengths = meter.measure_prompt(make_messages(text))
        expected_modes.append(table.route(task=task, max_tokens=MAX_TOKENS, prompt_chars=len(text), **token_lengths))
    assert expected_modes == ["base", "tiny", SPECIAL_MODE_NAME, "long", "prefix", "base"]
    assert [proxy.route_request(text, task) for text, task in requests] == expected_modes


def test_proxy_routes_responses_requests(proxy):
    assert [proxy.route_responses_request(text) for text in ("y", "three " * 50)] == ["tiny", "long"]


def test_proxy_follows_previous_response_id(proxy):
    assert proxy.route_responses_request("z") == "tiny"
    assert proxy.route_responses_request("four " * 50, previous_response_id=proxy.last_response_id) == "tiny"
    assert proxy.server.request_bodies[-1]["previous_response_id"] == "resp_1"


def test_proxy_counts_requests_in_flight(proxy):
    with ThreadPoolExecutor() as executor:
        slow_request = executor.submit(proxy.route_request, "slow")
        wait_until(lambda: "slow" in str(proxy.server.request_bodies))
        assert proxy.route_request("concurrent") == "busy"
        assert slow_request.result() == "base"
    assert proxy.route_request("afterwards") == "base"


def test_proxy_reads_request_secrets_from_the_environment(proxy):
    body = proxy.send_request("request fields")
    assert body["api_key"] == "value of RRLAB_REQUEST_API_KEY"
    assert body["tenants"] == [{"name": "value of RRLAB_NAME"}]
    assert body["top_k"] == 5


def test_hook_is_python_3_10_without_rrlab_imports(tmp_path, run_cli):
    table_path = write_rule_table(tmp_path / "rules.json", "base", *RULES[:2])
    assert run_cli("export", table_path, "--to", "litellm", "--out", tmp_path / "hook.py").returncode == 0
    module = ast.parse((tmp_path / "hook.py").read_text(), feature_version=(3, 10))
    imports = [ast.unparse(node) for node in ast.walk(module) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert "import litellm" in imports
    assert not [statement for statement in imports if "rrlab" in statement]


@pytest.mark.parametrize(
    ("feature", "file_name", "expected_error"),
    [
        ("memory_pressure", "hook.py", "does not know"),
        ("prompt_tokens", "hook.py", "--experiment"),
        ("max_tokens", "my-hook.py", "by its name"),
    ],
)
def test_export_rejects_what_the_proxy_cannot_run(tmp_path, feature, file_name, expected_error):
    table_path = write_rule_table(tmp_path / "rules.json", "a", ({feature: {"min": 1}}, "b"))
    with pytest.raises(rrlab.InputError, match=expected_error):
        export_router(table_path, "litellm", tmp_path / file_name)


def export_two_modes(directory, first_mode_fields, second_mode_fields):
    modes = {"a": {"url": UNUSED_URL, **first_mode_fields}, "b": {"url": UNUSED_URL, **second_mode_fields}}
    table_path = write_rule_table(directory / "rules.json", "b", ({"task": ["x"]}, "a"))
    return export_router(table_path, "litellm", directory / "hook.py", create_experiment(directory, modes).path)


def test_config_names_secrets_instead_of_copying_them(tmp_path):
    second_mode_fields = {"request": {"api_key": "FAKE7"}, "api_key_env": "B_KEY"}
    result = export_two_modes(tmp_path, {"request": {"api_key": "FAKE6"}}, second_mode_fields)
    assert result.required_env == ["B_KEY", "RRLAB_REQUEST_API_KEY", "RRLAB_REQUEST_API_KEY_2"]
    assert not any("FAKE" in path.read_text() for path in result.paths)
    assert (tmp_path / "hook.yaml").read_text().startswith("# These environment variables must be set:\n#   B_KEY")


@pytest.mark.parametrize(
    ("mode_fields", "expected_error"),
    [
        ({"request": {"tenants": ["FAKE6"]}}, r"request\.tenants: has text in a list"),
        ({"model": "s3://u:FAKE6@bucket/m"}, "has a credential"),
    ],
)
def test_export_rejects_a_secret_that_the_proxy_cannot_resolve(tmp_path, mode_fields, expected_error):
    with pytest.raises(rrlab.InputError, match=expected_error) as error_info:
        export_two_modes(tmp_path, mode_fields, {})
    assert "FAKE" not in str(error_info.value)


def test_modes_of_one_server_have_one_address_and_their_own_fields(tmp_path):
    modes = {"a": {"request": {"top_k": 1}}, "b": {"request": {"top_k": 2}}}
    experiment = create_experiment(tmp_path, modes, shared={"engine": "vllm"})
    table_path = write_rule_table(tmp_path / "rules.json", "a", ({"task": ["b"]}, "b"))
    export_router(table_path, "litellm", tmp_path / "hook.py", experiment.path)
    deployments = json.loads((tmp_path / "hook.yaml").read_text())["model_list"]
    parameters = {deployment["model_name"]: deployment["litellm_params"] for deployment in deployments}
    assert parameters["m@a"]["api_base"] == parameters["m@b"]["api_base"] == "http://127.0.0.1:8001/v1"
    assert [parameters[name]["extra_body"] for name in ("m@a", "m@b")] == [{"top_k": 1}, {"top_k": 2}]
