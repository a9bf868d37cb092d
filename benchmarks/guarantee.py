"""Measure how often the exported file exceeds the quality budget, and how much of the possible speed-up it keeps.

usage: python -m benchmarks.guarantee [DATA_SETS [REPEATED_LOOK_DATA_SETS]]

The exported file is the calibrated table or the best certified single mode. A data set counts as a breach if
either one exceeds the budget, so the breach rate is an upper bound. The share kept is that of the table alone.
The oracle knows each request's true risk, fits nothing, and spends all requests and all of alpha on rrlab's test.
The second table retrains as evidence is added, and counts a breach if any of the looks has one.
"""

import sys

import numpy as np
import pandas as pd
from scipy.optimize import brentq

from benchmarks.common import get_reference_file, print_header, print_row
from rrlab.stats.loss_test import LossSample
from rrlab.traces.matrix import gather_chosen
from tests.scenarios import QUALITY_SCENARIOS, build_traces, sample_features
from tests.trials import run_guarantee_trial, run_repeated_look_trial, select_evidence

REQUEST_COUNT = 20_000
TIMED_REQUEST_COUNT = 2000  # the other requests are untimed quality evidence
LOOK_REQUEST_COUNTS = (2500, 5000, 10_000, 15_000, 20_000)
REPEATED_LOOK_SCENARIOS = ("just over budget", "graded harm")
ROUTELLM_REQUEST_COUNT = 4000
SIMULATED_MAX_DROP_PP = 0.5
ALPHA = 0.05
ORACLE_TRIAL_COUNT = 200
ORACLE_PENALTIES = np.geomspace(1e6, 1e3, 70)  # milliseconds per unit of risk, from the safest policy to the fastest
ORACLE_VARIANCE_WEIGHT = 0.15  # about the derivative of the test's margin by the variance, at REQUEST_COUNT


def compute_optimal_speedup(latency, drop, max_drop):
    """Return the largest speed-up of any policy whose mean true `drop` is at most `max_drop`."""

    def choose_modes(log_penalty):
        return (latency + np.exp(log_penalty) * drop).argmin(axis=1)

    def compute_excess_drop(log_penalty):
        return gather_chosen(drop, choose_modes(log_penalty)).mean() - max_drop

    log_penalty = brentq(compute_excess_drop, -10, 25) if compute_excess_drop(-10) > 0 else -10
    # Mix the policies on either side of that penalty, so that the drop equals the budget.
    adjacent_policies = [choose_modes(log_penalty + offset) for offset in (1e-6, -1e-6)]
    mean_drops = [gather_chosen(drop, choices).mean() for choices in adjacent_policies]
    mean_latencies = [gather_chosen(latency, choices).mean() for choices in adjacent_policies]
    return latency[:, 0].mean() / np.interp(max_drop, mean_drops, mean_latencies)


def simulate_oracle_speedup(scenario, population, latency, drop):
    """Return the mean speed-up of the last certified policy in a sequence that is built from the true risks."""
    change_rates = [np.add(*rates) for rates in scenario.rate_function(population).values()]
    change_rate = np.column_stack([np.zeros(len(population)), *change_rates])
    rng = np.random.default_rng(0)
    group_count = REQUEST_COUNT // scenario.group_size
    regression_draws, improvement_draws = rng.random((2, ORACLE_TRIAL_COUNT, group_count))
    speedups = np.ones(ORACLE_TRIAL_COUNT)
    is_passing = np.ones(ORACLE_TRIAL_COUNT, bool)
    for penalty in ORACLE_PENALTIES:
        choices = (latency + penalty * (drop + ORACLE_VARIANCE_WEIGHT * change_rate)).argmin(axis=1)
        mean_drop = gather_chosen(drop, choices).mean()
        mean_change_rate = gather_chosen(change_rate, choices).mean()
        is_regression = regression_draws < (mean_change_rate + mean_drop) / 2
        is_improvement = improvement_draws < (mean_change_rate - mean_drop) / 2
        for trial_index in np.flatnonzero(is_passing):
            losses = is_regression[trial_index].astype(float) - is_improvement[trial_index]
            sample = LossSample.from_losses(losses, np.arange(group_count))
            is_passing[trial_index] = sample.is_significantly_below(SIMULATED_MAX_DROP_PP / 100, ALPHA)
        speedups[is_passing] = latency[:, 0].mean() / gather_chosen(latency, choices).mean()
    return speedups.mean()


def format_kept_share(speedup, optimal_speedup):
    return "" if speedup is None else f"{(speedup - 1) / (optimal_speedup - 1):.0%}"


def print_trial_summary(name, max_drop_pp, trial_results, optimal_speedup, oracle_speedup=None):
    drops_pp, speedups = np.array(trial_results).T
    print_row(
        name,
        max_drop_pp,
        f"{(drops_pp > max_drop_pp).sum()} of {len(drops_pp)}",
        f"{drops_pp.mean():.2f}",
        f"{speedups.mean():.2f}x",
        f"{optimal_speedup:.2f}x",
        format_kept_share(speedups.mean(), optimal_speedup),
        format_kept_share(oracle_speedup, optimal_speedup),
    )


def sample_population(scenario):
    """Return the features, true latencies and true drops of the requests that each table is evaluated on."""
    population = sample_features(50_000, np.random.default_rng(10**6))
    return population, scenario.compute_true_latency(population), scenario.compute_true_drop(population)


def report_scenario(name, scenario, trial_count):
    population, latency, drop = sample_population(scenario)
    trial_results = []
    for seed in range(trial_count):
        traces = select_evidence(scenario.sample_traces(REQUEST_COUNT, seed), REQUEST_COUNT, TIMED_REQUEST_COUNT)
        trial_results.append(run_guarantee_trial(traces, population, latency, drop, SIMULATED_MAX_DROP_PP, seed))
    optimal_speedup = compute_optimal_speedup(latency.to_numpy(), drop.to_numpy(), SIMULATED_MAX_DROP_PP / 100)
    oracle_speedup = simulate_oracle_speedup(scenario, population, latency.to_numpy(), drop.to_numpy())
    print_trial_summary(name, SIMULATED_MAX_DROP_PP, trial_results, optimal_speedup, oracle_speedup)


def report_repeated_looks(name, scenario, trial_count):
    population, latency, drop = sample_population(scenario)
    trial_results = [
        run_repeated_look_trial(
            scenario.sample_traces(REQUEST_COUNT, seed),
            LOOK_REQUEST_COUNTS,
            TIMED_REQUEST_COUNT,
            population=population,
            true_latency=latency,
            true_drop=drop,
            max_drop_pp=SIMULATED_MAX_DROP_PP,
            seed=seed,
        )
        for seed in range(trial_count)
    ]
    drops_pp, speedups = np.moveaxis(trial_results, 2, 0)  # each is data sets x looks
    breach_count = (drops_pp > SIMULATED_MAX_DROP_PP).any(axis=1).sum()
    print_row(name, f"{breach_count} of {trial_count}", *(f"{speedup:.2f}x" for speedup in speedups.mean(axis=0)))


def report_routellm(path, max_drop_pp, trial_count):
    """Train each trial on `ROUTELLM_REQUEST_COUNT` questions. The true values are the means over the whole file."""
    questions = pd.read_csv(path)
    features = questions[["task", "prompt_chars"]]
    scores = pd.DataFrame({"strong": questions.strong_correct, "weak": questions.weak_correct}).astype(float)
    latency = pd.DataFrame({"strong": 3.0, "weak": 1.0}, questions.index)
    drop = scores.rsub(scores.strong, axis="index")
    trial_results = []
    for seed in range(trial_count):
        rows = np.random.default_rng(seed).permutation(len(questions))[:ROUTELLM_REQUEST_COUNT]
        traces = build_traces(features.iloc[rows], latency.iloc[rows], score=scores.iloc[rows])
        trial_results.append(run_guarantee_trial(traces, features, latency, drop, max_drop_pp, seed))
    drop_by_task = drop.groupby(questions.task).transform("mean").to_numpy()
    optimal_speedup = compute_optimal_speedup(latency.to_numpy(), drop_by_task, max_drop_pp / 100)
    print_trial_summary("RouteLLM (best: by task)", max_drop_pp, trial_results, optimal_speedup)


def main(trial_count=200, repeated_look_trial_count=40):
    print_header(
        "Scenario", "Budget", "Breaches", "Mean true drop", "Speed-up", "Best possible", "Share kept", "By an oracle"
    )
    for name, scenario in QUALITY_SCENARIOS.items():
        report_scenario(name, scenario, trial_count)
    routellm_path = get_reference_file("quality/routellm.csv")
    if routellm_path:
        for max_drop_pp in (0.5, 1.5, 5):
            report_routellm(routellm_path, max_drop_pp, trial_count)
    if repeated_look_trial_count:
        print_header("Scenario", "Breaches at any look", *(f"Speed-up at {count:,}" for count in LOOK_REQUEST_COUNTS))
        for name in REPEATED_LOOK_SCENARIOS:
            report_repeated_looks(name, QUALITY_SCENARIOS[name], repeated_look_trial_count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
