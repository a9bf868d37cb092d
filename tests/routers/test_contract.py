"""Check the behaviour that every kind of trained router must have."""

import lightgbm
import numpy as np
import pytest
import torch

import rrlab
from rrlab.evaluate.overhead import build_route_arguments
from rrlab.learn.cross_validation import train_routers
from rrlab.learn.fitting import Fitting
from rrlab.learn.models import gbm, mlp
from rrlab.learn.models.hyperparameters import GbmHyperparameters, MlpHyperparameters
from rrlab.learn.models.mlp_training import Ensemble
from rrlab.routers.io import read_router
from rrlab.routers.metadata import RouterMetadata
from rrlab.routers.mlp import compute_input_offsets
from tests.scenarios import SCENARIOS, build_traces, sample_features
from tests.support import build_inputs

ROUTER_NAMES = ["rule-tuned", "tree", "gbm", "mlp", "table"]
REGIONS = list("abcdefghijklmnop")


@pytest.fixture(scope="module")
def inputs():
    features, latency = SCENARIOS["under load"].sample(1000, seed=51)
    features["region"] = np.random.default_rng(0).choice(REGIONS, len(features))
    latency.loc[features.region < "e", "int8"] *= 0.6
    features.loc[::9, "prompt_tokens"] = np.nan
    traces = build_traces(features, latency.rename(columns={"fp16": "base"}))
    return build_inputs(traces, lossless=["prefix"], features=list(features), allow_unproven=True)


@pytest.fixture(scope="module")
def routers(inputs):
    return {name: result.router for name, result in train_routers(inputs.matrix, inputs.config).items()}


@pytest.fixture(scope="module")
def edge_cases(routers):
    """Return new requests with values on and next to each bin edge, missing values, extremes and unseen labels."""
    request_count = 3000
    rng = np.random.default_rng(1)
    features = sample_features(request_count, rng)
    features["region"] = rng.choice([*REGIONS, "unseen"], request_count)
    features.loc[::17, "task"] = "unseen"
    encoding = routers["gbm"].encoding
    for name, edges in zip(encoding.names, routers["gbm"].model.edges, strict=True):
        if name not in encoding.labels:
            boundary_values = [*edges, *np.nextafter(edges, np.inf), *np.float32(edges), -1, 1e15]
            replace_mask = rng.random(request_count) < 0.4
            features[name] = np.where(replace_mask, rng.choice(boundary_values, request_count), features[name])
    return features.mask(rng.random(features.shape) < 0.08)


@pytest.fixture(scope="module", params=ROUTER_NAMES)
def router(request, routers):
    return routers[request.param]


@pytest.fixture(scope="module")
def reloaded_router(router, tmp_path_factory):
    path = tmp_path_factory.mktemp("router") / "router.json"
    router.save(path)
    return rrlab.load(path)


@pytest.fixture(scope="module")
def fitting(inputs):
    matrix = inputs.matrix
    return Fitting(matrix.features, matrix.latency_ms / 1000, matrix.modes, matrix.groups, 0)


def test_save_and_load_preserve_verdict(router, tmp_path):
    router.set_metadata(RouterMetadata(quality="certified"))
    router.save(tmp_path / "router.json")
    assert read_router(tmp_path / "router.json").metadata.is_certified


def test_save_and_load_preserve_decisions(router, reloaded_router, edge_cases):
    expected_modes = router.route_batch(edge_cases).tolist()
    assert len(set(expected_modes)) > 2
    assert reloaded_router.route_batch(edge_cases).tolist() == expected_modes


def test_route_agrees_with_route_batch(router, reloaded_router, edge_cases):
    modes = [reloaded_router.route(**arguments, unused="x") for arguments in build_route_arguments(edge_cases)]
    assert modes == router.route_batch(edge_cases).tolist()


def test_none_is_equivalent_to_omitted_feature(reloaded_router):
    assert reloaded_router.route(prompt_tokens=None, task=None) == reloaded_router.route()


def test_unseen_task_gets_safe_mode(router, edge_cases):
    assert set(router.route_batch(edge_cases.assign(task="unseen"))) <= {"base", "prefix"}


def test_missing_task_gets_safe_mode(router, edge_cases):
    assert set(router.route_batch(edge_cases.drop(columns="task"))) <= {"base", "prefix"}


def assert_equal_predictions(outputs, expected_outputs):
    np.testing.assert_allclose(outputs, expected_outputs, atol=1e-5)
    np.testing.assert_array_equal(outputs[:, :-1].argmin(axis=1), expected_outputs[:, :-1].argmin(axis=1))


def test_gbm_kernel_agrees_with_lightgbm(fitting, edge_cases):
    boosters_by_output = gbm.fit_boosters(fitting, GbmHyperparameters())
    x = fitting.encode(edge_cases)
    booster_inputs = gbm.build_inputs(fitting.binning.assign_bins(x))
    expected_columns = [
        sum(
            lightgbm.Booster(model_str=fitted.model_text).predict(booster_inputs, raw_score=True) for fitted in boosters
        )
        for boosters in boosters_by_output
    ]
    outputs = gbm.convert_boosters(fitting, boosters_by_output).predict(x)
    assert_equal_predictions(outputs, np.column_stack(expected_columns))


def test_mlp_kernel_agrees_with_pytorch(fitting, edge_cases):
    ensemble = mlp.start_ensemble_fit(fitting, MlpHyperparameters())()
    x = fitting.encode(edge_cases)
    column_count = compute_input_offsets(fitting.encoding)[-1]
    design_matrix = mlp.build_design_matrix(ensemble.scaling, x, column_count)
    outputs = mlp.convert_ensemble(ensemble).predict(x)
    member_mean = Ensemble(ensemble.members)(torch.from_numpy(design_matrix)).numpy()
    linear_term = design_matrix @ ensemble.linear_weights[:-1] + ensemble.linear_weights[-1]
    assert_equal_predictions(outputs, member_mean + linear_term)
