import dis
import sys

import numpy as np
import pytest

import rrlab
from rrlab.export.python import generate_python_source

TABLE = {
    "default": "base",
    "rules": [
        {"when": {"concurrency": {"min": 4}}, "mode": "batch"},
        {"when": {"prompt_tokens": {"max": 800}, "user_tier": ["free"]}, "mode": "short"},
    ],
}


@pytest.fixture(params=["loaded", "exported"])
def route(request):
    table = rrlab.load(TABLE)
    if request.param == "loaded":
        return table.route
    namespace = {}
    exec(generate_python_source(table), namespace)
    return namespace["route"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("prompt_token", "prompt_tokens"),
        ("promt_tokens", "prompt_tokens"),
        ("prompt_tokesn", "prompt_tokens"),
        ("promptTokens", "prompt_tokens"),
        ("concurrancy", "concurrency"),
        ("max_token", "max_tokens"),
        ("Task", "task"),
        ("tasks", "task"),
        ("user_teir", "user_tier"),
    ],
)
def test_route_rejects_a_misspelt_feature_at_every_call(route, name, expected):
    for _ in range(2):
        with pytest.raises(ValueError, match=f"unknown feature '{name}'; did you mean '{expected}'"):
            route(**{name: 1})


@pytest.mark.parametrize("name", ["min_tokens", "output_tokens", "task_id", "mask", "prompt_hash", "other", "_other"])
def test_route_ignores_an_unrelated_feature(route, name):
    assert route(concurrency=8, **{name: 1}) == "batch"


def test_similar_name_is_accepted_only_beside_the_feature(route):
    assert route(concurrency=8, concurrency2=1) == "batch"
    with pytest.raises(ValueError, match="concurrency2"):
        route(concurrency2=1)


@pytest.mark.parametrize("name", ["Task", "prompt_token", "locals", "check_feature_names"])
def test_feature_that_the_table_reads_is_never_a_misspelling(name):
    router = rrlab.load({"default": "base", "rules": [{"when": {name: {"min": 1}}, "mode": "fast"}]})
    assert router.route(**{name: 2}, unused=1) == "fast"
    assert list(router.route_batch({name: [2]})) == ["fast"]


def test_route_names_a_feature_of_the_wrong_type(route):
    with pytest.raises(ValueError, match=r"concurrency \(str\)"):
        route(concurrency="8")


@pytest.mark.parametrize("file_name", ["rules.json", "routers/gbm.json", "routers/mlp.json"])
def test_trained_routers_check_their_arguments(lossless_run_directory, file_name):
    router = rrlab.load(lossless_run_directory / file_name)
    with pytest.raises(rrlab.InputError, match="did you mean 'prompt_tokens'"):
        router.route(prompt_token=900)
    with pytest.raises(rrlab.InputError, match="did you mean 'prompt_tokens'"):
        router.route_batch({"prompt_token": np.array([900])})
    with pytest.raises(rrlab.InputError, match=r"prompt_tokens \(list\)"):
        router.route(**{name: [900] for name in (*router.features, "prompt_tokens") if name != "task"})


def test_route_batch_rejects_a_list():
    with pytest.raises(rrlab.InputError, match="dict of arrays or a DataFrame"):
        rrlab.load(TABLE).route_batch([{"concurrency": 8}])


def test_correct_call_executes_no_function_call(route):
    opcode_names = []

    def record_opcode(frame, event, argument):
        frame.f_trace_opcodes = True
        if event == "opcode":
            opcode_names.append(dis.opname[frame.f_code.co_code[frame.f_lasti]])
        return record_opcode

    previous_trace_function = sys.gettrace()
    sys.settrace(record_opcode)
    try:
        route(task="chat", prompt_tokens=100, concurrency=1, user_tier="free")
    finally:
        sys.settrace(previous_trace_function)
    assert opcode_names
    assert not [name for name in opcode_names if name.startswith("CALL")]
