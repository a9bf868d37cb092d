"""What every trainer chooses, in scenarios whose best choice is known."""

import numpy as np
import pandas as pd
import pytest

from rrlab.learn.cross_validation import train_routers
from rrlab.learn.trainers.registry import ROUTER_NAMES, RULE_TUNED_ROUTER
from tests.scenarios import SCENARIOS, build_traces, sample_features
from tests.support import build_inputs, compute_crossover_latency, compute_twice_as_fast_latency, make_traces


def train_lossless_routers(traces):
    inputs = build_inputs(traces, lossless=list(traces["mode"].unique()))
    return {name: trained.router for name, trained in train_routers(inputs.matrix, inputs.config).items()}


@pytest.fixture(scope="module")
def crossover_routers():
    return train_lossless_routers(make_traces(600, compute_crossover_latency))


def test_every_registered_trainer_is_trained_by_default(crossover_routers):
    assert set(crossover_routers) == set(ROUTER_NAMES)


@pytest.mark.parametrize("name", ["tree", "gbm", "mlp", "table"])
def test_trainer_finds_crossover(crossover_routers, name):
    route = crossover_routers[name].route
    assert route(task="chat", prompt_tokens=700) == "short"
    assert route(task="chat", prompt_tokens=900) == "long"


def test_table_needs_few_rules_for_crossover(crossover_routers):
    assert len(crossover_routers["table"].rules) <= 3


def test_trainers_avoid_mode_with_lowest_median_but_highest_mean():
    scenario = SCENARIOS["low median, high mean"]
    features, latency = scenario.sample(2000, seed=52)
    high_pressure_requests = sample_features(2000, np.random.default_rng(1)).query("memory_pressure > 0.5")
    assert latency[features.memory_pressure > 0.5].median().idxmin() == "spiky"
    assert scenario.compute_true_latency(high_pressure_requests).mean().idxmax() == "spiky"

    routers = train_lossless_routers(build_traces(features, latency.rename(columns={"fp16": "base"})))
    for name, router in routers.items():
        assert (router.route_batch(high_pressure_requests) == "spiky").mean() < 0.1, name


def test_mode_is_used_only_on_tasks_where_it_was_measured():
    traces = make_traces(600, compute_twice_as_fast_latency).query("mode == 'base' or task == 'chat'")
    for name, router in train_lossless_routers(traces).items():
        assert router.route(task="math", prompt_tokens=500) == "base", name
        if name != RULE_TUNED_ROUTER:
            assert router.route(task="chat", prompt_tokens=500) == "fast", name


def test_mode_is_not_used_at_unmeasured_concurrency():
    traces = make_traces(300, compute_twice_as_fast_latency)
    single_stream_rows = traces.assign(concurrency=1)
    loaded_baseline_rows = traces.query("mode == 'base'").assign(concurrency=16)
    for name, router in train_lossless_routers(pd.concat([single_stream_rows, loaded_baseline_rows])).items():
        assert router.route(task="chat", prompt_tokens=500, concurrency=16) == "base", name
