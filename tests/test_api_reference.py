"""Check the signature and the docstring of every public function, and that docs/api.md follows them."""

import inspect
import runpy

import numpy as np
import pandas as pd
import pytest

import rrlab
from tests.support import ROOT, compute_twice_as_fast_latency, make_traces

REFERENCE = runpy.run_path(str(ROOT / "scripts/api_reference.py"))
FUNCTION_NAMES = [name for name in rrlab.__all__ if name != "InputError"]
RULE = {"default": "fast", "rules": []}
# A value of the right type for each required parameter.
REQUIRED_VALUES = {
    "table": pd.DataFrame(),
    "profiles": ["profile.json"],
    "path": RULE,
    **dict.fromkeys(["max_seqs", "max_batch_tokens", "max_ttft_ms", "max_tbt_ms"], 1),
}


@pytest.fixture(params=FUNCTION_NAMES)
def function(request):
    return getattr(rrlab, request.param)


def test_api_page_is_up_to_date():
    assert (ROOT / "docs/api.md").read_text() == REFERENCE["generate_page"](), "run `python scripts/api_reference.py`"


def test_api_page_has_every_function():
    assert sorted(name for names in REFERENCE["FUNCTIONS_BY_JOB"].values() for name in names) == FUNCTION_NAMES


def test_every_parameter_is_explicit_typed_and_described(function):
    signature = inspect.signature(function)
    _, descriptions = REFERENCE["parse_docstring"](function)
    assert descriptions.keys() == signature.parameters.keys()
    assert signature.return_annotation is not signature.empty
    for parameter in signature.parameters.values():
        assert parameter.kind is not parameter.VAR_KEYWORD
        assert parameter.annotation is not parameter.empty


def test_wrong_type_of_any_argument_is_an_input_error(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parameters = inspect.signature(function).parameters
    required_names = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    arguments = {name: REQUIRED_VALUES.get(name, "missing.csv") for name in required_names}
    if function is rrlab.write_traces:
        arguments["path"] = "traces.csv"
    for name in parameters:
        with pytest.raises(rrlab.InputError, match=f"({name}|router): expected .*, got object"):
            function(**arguments | {name: object()})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"lossless": "fast"}, r"lossless: expected Sequence\[str\] \| None, got str 'fast'"),
        ({"max_drop": "1.5"}, "max_drop: expected float"),
        ({"max_drop": True}, "max_drop: expected float"),
        ({"force": "no"}, "force: expected bool"),
        ({"max_dorp": 1}, "max_dorp: unknown keyword; did you mean 'max_drop'"),
    ],
)
def test_argument_is_not_coerced(keywords, message):
    with pytest.raises(rrlab.InputError, match=message):
        rrlab.run(**keywords)


def test_missing_argument_is_an_input_error():
    with pytest.raises(rrlab.InputError, match=r"rrlab\.export_router: missing a required argument: 'out'"):
        rrlab.export_router(RULE, to="python")


def test_numpy_values_sets_and_none_are_accepted():
    options = {"traces": make_traces(20, compute_twice_as_fast_latency), "baseline": np.str_("base"), "seed": None}
    for lossless in (np.array(["fast"]), {"fast"}):
        record = rrlab.evaluate_router(RULE, lossless=lossless, max_drop=np.int64(1), **options)
        assert record["quality"] == "certified"
