"""Run single statistical trials, which tests repeat a few times and benchmarks many times."""

import numpy as np
import pandas as pd

import rrlab
from rrlab.evaluate.static_policies import StaticPolicies
from rrlab.learn.cross_validation import train_routers
from rrlab.traces.matrix import gather_chosen
from tests.scenarios import build_traces, compute_single_stream_latency, sample_features
from tests.support import build_inputs


def run_guarantee_trial(traces, population, true_latency, true_drop, max_drop_pp, seed):
    """Train a rule table on `traces`, and evaluate it on a population whose true values are known.

    Args:
        traces: The training trace table.
        population: The features of the evaluation requests.
        true_latency: Their latencies, as a request x mode frame whose first column is the baseline.
        true_drop: Their expected drops in score, in the same shape.
        max_drop_pp: The quality budget.
        seed: The training seed.

    Returns:
        The true drop in points of the table or of the best certified single mode, whichever is larger, and the
        true speed-up of the table.
    """
    inputs = build_inputs(traces, true_latency.columns[0], max_drop=max_drop_pp, seed=seed, routers=["table"])
    matrix = inputs.matrix
    config = inputs.config
    table = train_routers(matrix, config)["table"].router
    static_policies = StaticPolicies(config.create_evaluator(matrix), config.objective)
    static_mode = matrix.modes[static_policies.best_certified_mode]

    choices = true_latency.columns.get_indexer(table.route_batch(population))
    drop = max(gather_chosen(true_drop.to_numpy(), choices).mean(), true_drop[static_mode].mean())
    speedup = true_latency.iloc[:, 0].mean() / gather_chosen(true_latency.to_numpy(), choices).mean()
    return 100 * drop, speedup


def select_evidence(traces, request_count, timed_count):
    """Return the first `request_count` requests of `traces`, with a latency on the first `timed_count` only."""
    request_indices = traces.groupby("mode").cumcount()
    latency_ms = traces.latency_ms.where(request_indices < timed_count)
    return traces.assign(latency_ms=latency_ms)[request_indices < request_count]


def run_repeated_look_trial(traces, request_counts, timed_count, **trial_arguments):
    """Retrain on the first `request_counts` requests in turn, and return `run_guarantee_trial`'s result for each."""
    return [
        run_guarantee_trial(select_evidence(traces, request_count, timed_count), **trial_arguments)
        for request_count in request_counts
    ]


def count_noise_claims(request_count, mode_count, noise, seed, **options):
    """Run rrlab on modes that differ only by log-normal noise of sigma `noise`.

    Returns:
        For each kind of false claim of a gain, whether the run made it.
    """
    rng = np.random.default_rng(seed)
    features = sample_features(request_count, rng)
    modes = [f"mode{index}" for index in range(mode_count)]
    true_latency = compute_single_stream_latency(features)["fp16"]
    latency = pd.DataFrame({mode: true_latency * rng.lognormal(0, noise, request_count) for mode in modes})
    traces = build_traces(features, latency)
    results = rrlab.run(traces=traces, baseline=modes[0], lossless=modes, seed=seed, out=None, **options)
    routers = [record for name, record in results["policies"].items() if "static" not in name and name != "oracle"]
    return {
        "Exports other than the baseline": results["exported"] != f"static:{modes[0]}",
        "A router beats the baseline": any(record["speedup_ci"][0] > 1 for record in routers),
        "A router beats the best single mode": any(record["gain_vs_static_ci"][0] > 1 for record in routers),
    }
