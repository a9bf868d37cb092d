"""Trainer plug-ins and feature plug-ins."""

import numpy as np
import pandas as pd
import pytest

import rrlab
from tests.support import compute_crossover_latency, make_traces

MODULE = "tests.learn.test_plugins"
NEAREST_NEIGHBOR = f"{MODULE}:fit_nearest_neighbor"
OPTIONS = {"baseline": "base", "lossless": ["short", "long"]}


def fit_nearest_neighbor(fitting):
    """Memorize every request, so that the router would match the oracle on any request that it was fitted on."""
    feature_index = fitting.encoding.names.index("prompt_tokens")

    def predict_costs(x):
        distances = np.abs(x[:, [feature_index]] - fitting.x[:, feature_index])
        return fitting.costs[distances.argmin(axis=1)]

    return predict_costs


def fit_wrong_shape(fitting):
    return lambda x: np.ones(len(x))


def fit_nan_costs(fitting):
    return lambda x: np.full((len(x), len(fitting.modes)), np.nan)


@pytest.fixture(scope="module")
def traces_with_output_tokens():
    traces = make_traces(300, compute_crossover_latency)
    return traces.assign(output_tokens=traces.prompt_tokens // 4)


def test_trainer_plugin_is_cross_fitted_and_timed(tmp_path):
    traces = make_traces(300, compute_crossover_latency)
    results = rrlab.run(traces=traces, routers=[NEAREST_NEIGHBOR], out=tmp_path, **OPTIONS)
    metrics = results["policies"][NEAREST_NEIGHBOR]
    assert metrics["gain_vs_static_ci"][0] > 1.2
    assert metrics["overhead_us"] > 0
    assert (pd.read_csv(tmp_path / "decisions.csv").policy == NEAREST_NEIGHBOR).sum() == 300


def test_memorizing_noise_gives_no_speedup():
    traces = make_traces(300, lambda features: dict.fromkeys(["base", "short", "long"], 100.0), noise=0.5)
    policies = rrlab.run(traces=traces, routers=[NEAREST_NEIGHBOR], out=None, **OPTIONS)["policies"]
    assert policies["oracle"]["speedup"] > 1.4
    assert policies[NEAREST_NEIGHBOR]["speedup_ci"][0] < 1


@pytest.mark.parametrize(
    ("import_path", "expected_message"),
    [
        (f"{MODULE}:fit_wrong_shape", r"fit_wrong_shape: .* finite numbers of shape \(60, 3\), got shape \(60,\)"),
        (f"{MODULE}:fit_nan_costs", "fit_nan_costs: .* got NaN or infinity"),
        ("no.such:function", "cannot import"),
    ],
)
def test_invalid_trainer_plugin_is_reported(import_path, expected_message):
    with pytest.raises(rrlab.InputError, match=expected_message):
        rrlab.run(traces=make_traces(60, compute_crossover_latency), routers=[import_path], out=None, **OPTIONS)


def test_predicted_output_length_is_usable_and_not_exported(traces_with_output_tokens, tmp_path):
    features = ["prompt_tokens", "rrlab.learn.output_length:predicted_output_tokens"]
    results = rrlab.run(traces=traces_with_output_tokens, features=features, routers=["tree"], out=tmp_path, **OPTIONS)
    assert results["policies"]["tree"]["gain_vs_static_ci"][0] > 1.2
    assert rrlab.load(tmp_path / "rules.json").features == ("concurrency", "prompt_tokens")


def test_measured_output_length_is_rejected_as_feature(traces_with_output_tokens):
    with pytest.raises(rrlab.InputError, match="is an outcome"):
        rrlab.run(traces=traces_with_output_tokens, features=["output_tokens"], out=None, **OPTIONS)
