"""Compare the routers' latency with that of RequestRouter's classifier and EconML's PolicyTree, ignoring quality.

usage: make .engines/econml; PYTHONPATH=.engines/econml python -m benchmarks.regret [DATA_SETS]
"""

import sys

import numpy as np
import pandas as pd
from econml.policy import PolicyTree

from benchmarks.common import get_reference_file, print_header, print_row
from rrlab.config.experiment import get_bundled_experiment_path, read_experiment
from rrlab.learn.cross_validation import FOLD_COUNT, train_routers
from rrlab.learn.fitting import Fitting
from rrlab.learn.trainers.classifiers import build_requestrouter_tree, encode_one_hot, fit_classifier
from rrlab.stats.splits import assign_folds
from rrlab.traces.io import read_traces
from rrlab.traces.matrix import gather_chosen
from tests.scenarios import SCENARIOS, build_traces, sample_features
from tests.support import build_inputs

REQUEST_COUNT = 2000
FIRST_SEED = 5000  # the trainers' defaults were chosen on other seeds
# Each public trace table's baseline, and the other modes to use.
PUBLIC_TRACES = {
    "quantization-study": ("fp16", ["q8_0", "q4_K_M"]),
    "spec-bench": ("vanilla", ["draft_68m", "eagle"]),
    "requestrouter-a100": ("fp16_baseline", ["gptq_4bit", "speculative_decoding", "gptq_plus_prefix_caching"]),
}


def route_with_reference_methods(matrix, seed, features):
    """Train the classifier and PolicyTree on `matrix`, and return each one's modes for `features`."""
    fitting = Fitting(matrix.features, matrix.latency_ms, matrix.modes, matrix.groups, seed)
    training_inputs = encode_one_hot(fitting, fitting.x)
    test_inputs = encode_one_hot(fitting, fitting.encode(features))
    classifier = fit_classifier(fitting, build_requestrouter_tree(seed))
    # PolicyTree rejects missing values.
    policy_tree = PolicyTree(max_depth=5, random_state=seed).fit(np.nan_to_num(training_inputs, nan=-1), -fitting.costs)
    modes = np.array(matrix.modes)
    return {
        "Winner tree": modes[classifier.predict(test_inputs)],
        "PolicyTree": modes[policy_tree.predict(np.nan_to_num(test_inputs, nan=-1))],
    }


def route_with_all_methods(matrix, config, features):
    """Train on `matrix`, and return each method's modes for `features` and the rule count of the table."""
    routers = {name: trained.router for name, trained in train_routers(matrix, config).items()}
    modes_by_method = route_with_reference_methods(matrix, config.seed, features)
    modes_by_method |= {name: router.route_batch(features) for name, router in routers.items()}
    return modes_by_method, len(routers["table"].rules)


def build_lossless_inputs(traces, baseline, seed=0):
    """Prepare `traces` for training routers that may use every mode."""
    traces = traces.drop(columns=["score", "similarity"], errors="ignore")
    return build_inputs(traces, baseline, lossless=list(traces["mode"].unique()), seed=seed)


def report_simulated_regret(data_set_count):
    population = sample_features(50_000, np.random.default_rng(10**6))
    rows = []
    max_rule_count = 0
    for name, scenario in SCENARIOS.items():
        for seed in range(FIRST_SEED, FIRST_SEED + data_set_count):
            inputs = build_lossless_inputs(build_traces(*scenario.sample(REQUEST_COUNT, seed)), "fp16", seed)
            modes_by_method, rule_count = route_with_all_methods(inputs.matrix, inputs.config, population)
            row = {"Scenario": name}
            for method, modes in modes_by_method.items():
                row[method] = 100 * scenario.compute_regret(population, modes)
            rows.append(row)
            max_rule_count = max(max_rule_count, rule_count)

    regret = pd.DataFrame(rows).groupby("Scenario", sort=False).mean()
    regret.loc["Sum"] = regret.sum()
    regret.loc["Over PolicyTree's"] = regret.loc["Sum"] / regret.loc["Sum", "PolicyTree"]
    print_header("Regret, %", *regret.columns)
    for name, values in regret.iterrows():
        print_row(name, *(f"{value:.2f}" for value in values))
    print(f"\nThe longest table has {max_rule_count} rules.")


def compute_held_out_latency(traces, baseline):
    """Return one table row: the request count, and each method's cross-validated mean latency in milliseconds."""
    inputs = build_lossless_inputs(traces, baseline)
    # PolicyTree needs a measurement of every request in every mode.
    matrix = inputs.matrix.select_requests(~np.isnan(inputs.matrix.latency_ms).any(axis=1))
    folds = assign_folds(matrix.groups, matrix.tasks, FOLD_COUNT, seed=0)
    fold_tables = []
    for fold in range(FOLD_COUNT):
        test_mask = folds == fold
        training_matrix = matrix.select_requests(~test_mask)
        modes_by_method, _ = route_with_all_methods(training_matrix, inputs.config, matrix.features[test_mask])
        latency_by_method = {
            method: gather_chosen(matrix.latency_ms[test_mask], pd.Index(matrix.modes).get_indexer(modes))
            for method, modes in modes_by_method.items()
        }
        fold_tables.append(pd.DataFrame(latency_by_method))
    return {
        "Requests": len(matrix),
        "Best single mode": matrix.latency_ms.mean(axis=0).min(),
        **pd.concat(fold_tables).mean(),
    }


def report_measured_latency():
    experiment = read_experiment(get_bundled_experiment_path())
    bundled_traces = read_traces(experiment.traces).dropna(subset="latency_ms").query("concurrency == 1")
    lossless_traces = bundled_traces[bundled_traces["mode"].isin([experiment.baseline, *experiment.lossless_modes])]
    rows = {
        "bundled": compute_held_out_latency(bundled_traces, experiment.baseline),
        "bundled, lossless modes": compute_held_out_latency(lossless_traces, experiment.baseline),
    }
    for name, (baseline, modes) in PUBLIC_TRACES.items():
        path = get_reference_file(f"traces/{name}.csv")
        if path:
            traces = read_traces(path)
            rows[name] = compute_held_out_latency(traces[traces["mode"].isin([baseline, *modes])], baseline)
    print_header("Held-out mean ms", *rows["bundled"])
    for name, row in rows.items():
        print_row(name, *(f"{value:,.0f}" for value in map(row.get, rows["bundled"])))


if __name__ == "__main__":
    report_simulated_regret(int(sys.argv[1]) if len(sys.argv) > 1 else 10)
    report_measured_latency()
