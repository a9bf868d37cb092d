"""Requests whose `model` names a mode or a LoRA adapter."""

import json

import openai
import pytest

from rrlab.config.modes import Mode
from rrlab.engines.process import find_free_port
from rrlab.serve.model_names import list_model_names, parse_adapter_names
from tests.engines.support import create_experiment
from tests.fake_server import start_fake_server
from tests.serve.support import HELLO_REQUEST, make_greeting, run_gateway, wait_until, write_experiment


def list_models(*adapters):
    return json.dumps(
        {"data": [{"id": "base", "parent": None}, *({"id": name, "parent": "base"} for name in adapters)]}
    )


@pytest.fixture(scope="module")
def adapters_of_b():
    return ["shared", "only-b"]


@pytest.fixture(scope="module")
def server_b(adapters_of_b):
    with start_fake_server(make_greeting, metrics=lambda: list_models(*adapters_of_b)) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, server_b):
    """Serve the baseline a and the lossy mode b. The router uses none of the others, and `down` has no server."""
    directory = tmp_path_factory.mktemp("gateway")
    other_modes = (
        f'[modes.lossy]\nurl = "{server_b.url}"\nmodel = "model-lossy"\n'
        '[modes.launched]\nengine = "llamacpp"\nlossless = true\n'
        f'[modes.down]\nurl = "http://127.0.0.1:{find_free_port()}/v1"\nfallback = "a"\n'
    )
    with start_fake_server(make_greeting, metrics=lambda: list_models("shared")) as server_a:
        other_modes += f'[modes.spare]\nurl = "{server_a.url}"\nmodel = "model-spare"\nlossless = true\n'
        settings = 'queue_timeout_s = 0.2\npinnable_modes = ["down"]'
        write_experiment(directory, server_a.url, server_b.url, settings, b_extra=other_modes)
        with run_gateway(directory) as gateway:
            yield gateway


def request_mode(gateway, model, task=""):
    create = gateway.create_client().chat.completions.with_raw_response.create
    return create(model=model, messages=HELLO_REQUEST, extra_headers={"x-rrlab-task": task}).headers["x-rrlab-mode"]


@pytest.mark.parametrize(
    ("model", "task", "expected_mode"),
    [("any", "b", "b"), ("m", "b", "b"), ("base", "b", "b"), ("a", "b", "a"), ("b", "", "b"), ("spare", "", "spare")],
)
def test_only_a_mode_name_overrides_the_router(gateway, model, task, expected_mode):
    assert request_mode(gateway, model, task) == expected_mode


def test_pinned_request_has_no_fallback(gateway):
    with pytest.raises(openai.InternalServerError, match="its worker is down"):
        request_mode(gateway, "down")


@pytest.mark.parametrize("mode_name", ["lossy", "launched"])
def test_unused_mode_is_not_pinnable_by_default(gateway, mode_name):
    with pytest.raises(openai.PermissionDeniedError, match=r"serve\.pinnable_modes"):
        request_mode(gateway, mode_name)


def test_adapter_is_served_as_soon_as_it_is_loaded(gateway, server_b, adapters_of_b):
    adapters_of_b.append("new")
    request_mode(gateway, "new")
    adapters_of_b.remove("new")
    assert server_b.request_bodies[-1]["model"] == "new"


def test_adapter_reaches_the_worker_that_has_it(gateway, server_b):
    assert request_mode(gateway, "only-b") == "b"
    assert server_b.request_bodies[-1]["model"] == "only-b"


def test_adapter_avoids_a_lossy_mode(gateway):
    assert request_mode(gateway, "shared", task="b") == "a"


def test_log_names_the_requested_model(gateway):
    request_mode(gateway, "shared")
    wait_until(lambda: gateway.wait_for_log_rows(1)[-1].get("requested_model") == "shared")


def list_model_ids(gateway):
    return [model.id for model in gateway.create_client().models.list()]


def test_unloaded_adapter_does_not_get_the_base_model(gateway, adapters_of_b):
    adapters_of_b[:] = ["shared", "only-b", "temporary"]
    wait_until(lambda: list_model_ids(gateway) == ["m", "only-b", "shared", "temporary"])
    adapters_of_b.remove("temporary")
    wait_until(lambda: "temporary" not in list_model_ids(gateway))
    with pytest.raises(openai.NotFoundError, match="no worker has the LoRA adapter 'temporary'"):
        request_mode(gateway, "temporary")


@pytest.mark.parametrize(
    ("args", "expected_names"),
    [
        (["--lora-modules", "x=/a", "y=org/b", "--enable-lora"], {"x", "y"}),
        (["--lora_modules=x=/a"], {"x"}),
        (["--lora-modules", '{"name": "x", "path": "/a=b"}'], {"x"}),
        (["--enable-lora"], set()),
    ],
)
def test_adapters_are_read_from_launch_arguments(args, expected_names):
    assert parse_adapter_names(Mode(engine="vllm", args=args)) == expected_names


@pytest.mark.parametrize(
    ("fields", "expected_aliases"),
    [
        ({"engine": "llamacpp", "args": ["--alias", "chat, small"]}, ["chat", "small"]),
        ({"engine": "llamacpp", "args": ["-a", "m,a"]}, []),
        ({"engine": "llamacpp", "env": {"LLAMA_ARG_ALIAS": "chat"}}, ["chat"]),
        ({"engine": "vllm", "args": ["--served-model-name", "chat", "small"]}, ["chat", "small"]),
    ],
)
def test_model_names_include_the_baselines_aliases(tmp_path, fields, expected_aliases):
    assert list_model_names(create_experiment(tmp_path, {"a": fields})) == ["m", *expected_aliases]
