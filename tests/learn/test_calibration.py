"""The split, the unscored requests and the distributions in calibration."""

import numpy as np
import pandas as pd
import pytest

from rrlab.learn.calibration.split import RequestSplitter
from rrlab.learn.cross_validation import cross_fit_routers, train_routers
from rrlab.learn.inference import route_matrix
from tests.support import build_inputs, compute_twice_as_fast_latency, make_score_function, make_traces
from tests.trials import select_evidence

COMPARED_TOKENS = 50


def train_table(traces, **options):
    inputs = build_inputs(traces, routers=["table"], **options)
    return train_routers(inputs.matrix, inputs.config)["table"]


def make_scored_traces(request_count, tasks=("quiz", "math"), **regression_rate_by_task):
    score_function = make_score_function(**regression_rate_by_task)
    return make_traces(request_count, compute_twice_as_fast_latency, tasks=tasks, score=score_function)


def replace_scores_by_disagreement(traces, **disagreement_by_task):
    is_unscored = traces.task.isin(list(disagreement_by_task))
    rates = traces.task.map(disagreement_by_task).astype(float).where(traces["mode"] == "fast")
    disagreeing_tokens = np.random.default_rng(1).binomial(COMPARED_TOKENS, rates.fillna(0))
    return traces.assign(
        score=traces.score.mask(is_unscored),
        compared_tokens=np.where(rates.notna(), COMPARED_TOKENS, np.nan),
        disagreeing_tokens=np.where(rates.notna(), disagreeing_tokens, np.nan),
    )


def list_fitted_ids(traces):
    matrix = build_inputs(traces).matrix
    is_timed = ~np.isnan(matrix.latency_ms[:, matrix.baseline])
    return set(
        matrix.keys.request_id[
            RequestSplitter(matrix, is_timed, seed=1).select_calibration_requests(np.ones(len(matrix), bool))
        ]
    )


@pytest.fixture(scope="module")
def fitted_ids_by_size():
    traces = make_scored_traces(16_000)
    return {size: list_fitted_ids(select_evidence(traces, size, timed_count=1000)) for size in (3000, 16_000)}


def test_test_group_stays_in_test_when_evidence_is_added(fitted_ids_by_size):
    early_ids = {request_id for request_id in fitted_ids_by_size[16_000] if int(request_id[1:]) < 3000}
    assert early_ids <= fitted_ids_by_size[3000]


def test_fitting_share_falls_as_evidence_grows(fitted_ids_by_size):
    assert len(fitted_ids_by_size[3000]) / 3000 == pytest.approx(0.3, abs=0.03)
    assert len(fitted_ids_by_size[16_000]) / 16_000 < 0.2


def test_untimed_evidence_locates_threshold_that_few_timed_requests_cannot():
    def compute_scores(features, rng):
        return {"base": 1.0, "fast": np.where(features.prompt_tokens >= 1400, rng.random(len(features)) > 0.5, 1.0)}

    traces = make_traces(4000, compute_twice_as_fast_latency, tasks=("quiz",), score=compute_scores)
    is_timed = (traces.request_id.factorize()[0] < 100) & ~traces.prompt_tokens.between(600, 1900)
    table = train_table(traces.assign(latency_ms=traces.latency_ms.where(is_timed))).router
    assert [table.route(task="quiz", prompt_tokens=tokens) for tokens in (1300, 1500)] == ["fast", "base"]


def test_untimed_evidence_identifies_harmed_task():
    traces = select_evidence(make_scored_traces(4000, math=0.06), 4000, timed_count=60)
    table = train_table(traces).router
    assert [table.route(task=task) for task in ("quiz", "math")] == ["fast", "base"]


def test_thin_unscored_evidence_does_not_block_gain_on_scored_requests():
    traces = make_scored_traces(1500, tasks=["quiz"] * 99 + ["chat"])
    trained = train_table(replace_scores_by_disagreement(traces, chat=0.04))
    assert trained.quality.is_certified
    assert [trained.router.route(task=task) for task in ("quiz", "chat")] == ["fast", "base"]


def test_unscored_task_within_limit_is_served_beside_task_over_limit():
    traces = make_scored_traces(2400, tasks=("chat", "story"))
    trained = train_table(replace_scores_by_disagreement(traces, chat=0.002, story=0.2))
    assert trained.quality.is_certified
    assert [trained.router.route(task=task) for task in ("chat", "story")] == ["fast", "base"]


def test_routing_within_certified_distribution_is_fitted_on_all_requests():
    def compute_latency(features):
        is_short = features.prompt_tokens <= 800
        return {"base": 100.0, "q8": np.where(is_short, 30, 60), "q8-chunked": np.where(is_short, 60, 30)}

    traces = make_traces(
        900, compute_latency, score=lambda features, rng: {"base": 1.0, "q8": 1.0, "q8-chunked": np.nan}
    )
    trained = train_table(traces.assign(distribution=pd.Series("q8", traces.index).mask(traces["mode"] == "base")))
    assert trained.quality.is_certified
    assert not trained.held_out_mask.any()
    assert [trained.router.route(task="chat", prompt_tokens=count) for count in (300, 1500)] == ["q8", "q8-chunked"]


def test_cross_fitted_choices_match_table_that_barely_passes():
    inputs = build_inputs(make_scored_traces(560, math=0.3), routers=["table"])
    routers, choices = cross_fit_routers(inputs.matrix, inputs.config)
    table = routers["table"].router
    assert table.route(task="quiz") == "fast"
    assert (choices["table"] == route_matrix(table, inputs.matrix)).mean() > 0.95
