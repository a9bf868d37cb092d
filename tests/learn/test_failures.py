"""Routing around a mode that fails a kind of request."""

import numpy as np
import pytest

from rrlab.learn.cross_validation import train_routers
from rrlab.learn.failures import FailureRegion, avoid_failures, find_failure_regions
from rrlab.routers.conditions import Range
from rrlab.routers.rule_table import Rule, RuleTable
from tests.support import build_inputs, compute_twice_as_fast_latency, make_traces

MAX_ANSWERED_TOKENS = 1600


def make_failing_traces(failing_modes, latency_function=compute_twice_as_fast_latency):
    traces = make_traces(300, latency_function)
    is_failed = traces["mode"].isin(failing_modes) & (traces.prompt_tokens > MAX_ANSWERED_TOKENS)
    return traces.assign(status=np.where(is_failed, "error", "ok"), latency_ms=traces.latency_ms.mask(is_failed, 4.0))


def find_regions_of(traces):
    inputs = build_inputs(traces, lossless=["fast"])
    return find_failure_regions(inputs.matrix, inputs.config.create_fitting(inputs.matrix))


@pytest.mark.parametrize(
    ("failing_mode", "answering_mode", "latency_ms"),
    [("fast", "base", {"base": 100.0, "fast": 50.0}), ("base", "fast", {"base": 50.0, "fast": 100.0})],
)
def test_routers_avoid_failing_mode_only_where_it_fails(failing_mode, answering_mode, latency_ms):
    traces = make_failing_traces([failing_mode], lambda features: latency_ms)
    inputs = build_inputs(traces, lossless=["fast"], routers=["tree", "gbm", "rule-tuned"])
    features = inputs.matrix.features
    is_failed = (features.prompt_tokens > MAX_ANSWERED_TOKENS).to_numpy()
    for name, trained in train_routers(inputs.matrix, inputs.config).items():
        modes = np.array(trained.router.route_batch(features))
        assert (modes[is_failed] == answering_mode).all(), name
        if name != "rule-tuned":  # its given structure cannot separate these requests
            assert (modes[~is_failed] == failing_mode).mean() > 0.98, name


def test_requests_that_every_mode_fails_form_no_region():
    assert find_regions_of(make_failing_traces(["base", "fast"])) == []


def test_rare_random_failures_form_no_region():
    traces = make_traces(300, compute_twice_as_fast_latency)
    is_failed = np.random.default_rng(1).random(len(traces)) < 0.05
    assert find_regions_of(traces.assign(status=np.where(is_failed, "error", "ok"))) == []


def test_rule_with_list_of_numbers_is_split_by_failure_range():
    table = RuleTable([Rule({"concurrency": frozenset([1.0, 8.0])}, "fast")], "base")
    regions = [
        FailureRegion({"concurrency": Range(min=4)}, np.array([False, True])),
        FailureRegion({}, np.array([False, False])),
    ]
    repaired_table = avoid_failures(table, regions, ("base", "fast"), [0])
    assert [repaired_table.route(concurrency=count) for count in (1, 2, 8)] == ["fast", "base", "base"]
