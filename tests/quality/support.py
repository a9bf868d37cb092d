"""Build trace tables and evaluators from per-mode columns."""

import numpy as np
import pandas as pd

from rrlab import read_traces
from rrlab.quality.budget import QualityBudget
from rrlab.quality.evaluator import QualityEvaluator
from rrlab.traces.matrix_builder import build_matrix


def make_rows(mode, request_count, id_prefix="q", **columns):
    """Make one row of `mode` for each request. The ids sort in the order of the rows."""
    request_ids = [f"{id_prefix}{index:05}" for index in range(request_count)]
    return pd.DataFrame({"request_id": request_ids, "mode": mode, "latency_ms": 100.0, **columns})


def sample_token_counts(request_count, disagreement, output_tokens=100, seed=0):
    """Sample the free-running count columns of a mode whose true token disagreement is `disagreement`."""
    first_differences = np.random.default_rng(seed).geometric(disagreement, request_count)
    return {
        "compared_tokens": np.minimum(first_differences, output_tokens),
        "disagreeing_tokens": (first_differences <= output_tokens).astype(int),
    }


def make_periodic_mask(request_count, period):
    return np.arange(request_count) % period == 0


def make_matrix(*tables, baseline="base"):
    return build_matrix(read_traces(pd.concat(tables, ignore_index=True)), baseline)


def make_evaluator(*tables, baseline="base", **budget_fields):
    matrix = make_matrix(*tables, baseline=baseline)
    return QualityEvaluator(matrix, np.array(matrix.modes) == baseline, QualityBudget(**budget_fields))


def choose_mode(evaluator, mode="fast", request_mask=True):
    """Return the choices that send the requests in `request_mask` to `mode`, and the others to the baseline."""
    matrix = evaluator.matrix
    return np.where(request_mask, np.full(len(matrix), matrix.modes.index(mode)), matrix.baseline)


def evaluate_mode(evaluator, mode="fast"):
    return evaluator.compute_verdict(choose_mode(evaluator, mode))
