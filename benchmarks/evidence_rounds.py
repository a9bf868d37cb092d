"""Compare the export of `rrlab run` after successive halving and rounds of evidence with that of the full grid.

usage: python -m benchmarks.evidence_rounds [DATA_SETS]

The data are simulated, and both exports are scored by their true latency and drop, at the default quality limit.
"""

import sys

import numpy as np
import pandas as pd

from benchmarks.common import print_header, print_row
from benchmarks.guarantee import sample_population
from benchmarks.halving import compute_engine_ms, replay_halving
from rrlab.collect.evidence_pool import RequestCounts
from rrlab.evaluate.evaluation import evaluate_policies
from rrlab.evaluate.unsettled import find_unsettled_distributions
from rrlab.quality.budget import QualityBudget
from rrlab.traces.matrix import gather_chosen
from rrlab.workflows.evidence import INITIAL_ROUND_SIZE, compute_round_counts
from tests.scenarios import QUALITY_SCENARIOS
from tests.support import build_inputs

REQUEST_COUNT = 4000
BASELINE = "fp16"
SCENARIO_NAMES = ("some tasks suffer", "graded harm", "long prompts suffer", "noisy answers")
LOSSY_MODE_SETS = (["int4"], ["int8", "int4"])


def replay_evidence_rounds(replay):
    """Return `replay` with only the untimed answers that `rrlab run` would ask for."""
    pool = replay.answers
    request_indices = pd.Series(pd.factorize(pool.request_id)[0], pool.index)
    pool_size = pool.request_id.nunique()
    answer_counts = dict.fromkeys(replay.kept_modes, 0)
    round_size = INITIAL_ROUND_SIZE
    while True:
        answers = pool[request_indices < pool["mode"].map(answer_counts)]
        current_replay = replay._replace(answers=answers)
        inputs = build_inputs(current_replay.build_table(), BASELINE)
        unsettled = find_unsettled_distributions(inputs.matrix, inputs.config)
        pending = [entry for entry in unsettled if answer_counts[entry.mode] < pool_size]
        if not pending:
            return current_replay
        skipped_counts = [RequestCounts(pool_size - answer_counts[entry.mode], 0) for entry in pending]
        counts = compute_round_counts(pending, skipped_counts, round_size, round_size == INITIAL_ROUND_SIZE)
        answer_count = min(answer_counts[entry.mode] for entry in pending) + counts.scored
        for mode in (BASELINE, *(entry.mode for entry in pending)):
            answer_counts[mode] = max(answer_counts[mode], answer_count)
        round_size *= 2


def evaluate_export(table, population, latency, drop):
    """Return the true speed-up of the export for `table`, and its true drop in points."""
    inputs = build_inputs(table, BASELINE, routers=["table"])
    exported_table = evaluate_policies(inputs.matrix, inputs.config).exported_table
    choices = latency.columns.get_indexer(exported_table.route_batch(population))
    speedup = latency[BASELINE].mean() / gather_chosen(latency.to_numpy(), choices).mean()
    return speedup, 100 * gather_chosen(drop.to_numpy(), choices).mean()


def report_scenario(name, lossy_modes, data_set_count):
    scenario = QUALITY_SCENARIOS[name]
    truth = sample_population(scenario)
    family_by_mode = {BASELINE: None} | {mode: mode for mode in lossy_modes}
    records = []
    for seed in range(data_set_count):
        table = scenario.sample_traces(REQUEST_COUNT, seed).assign(concurrency=1.0)
        table = table[table["mode"].isin(family_by_mode)].drop(columns=["group", "memory_pressure"])
        replay = replay_evidence_rounds(replay_halving(table, family_by_mode, BASELINE))
        engine_share = replay.compute_engine_ms() / compute_engine_ms(table)
        records.append((engine_share, *evaluate_export(table, *truth), *evaluate_export(replay.build_table(), *truth)))
    engine_shares, full_speedups, _, speedups, drops_pp = np.array(records).T
    increases = full_speedups / speedups - 1
    print_row(
        name,
        ", ".join(lossy_modes),
        f"{engine_shares.mean():.0%}",
        f"{full_speedups.mean():.2f}x",
        f"{speedups.mean():.2f}x",
        f"{increases.mean():+.1%}",
        f"{increases.max():+.1%}",
        f"{(drops_pp > QualityBudget.max_drop_pp).sum()} of {data_set_count}",
    )


def main(data_set_count=10):
    print_header(
        "Scenario", "Lossy modes", "Engine time", "Full grid", "Halving", "Export's latency", "Worst", "Over the limit"
    )
    for name in SCENARIO_NAMES:
        for lossy_modes in LOSSY_MODE_SETS:
            report_scenario(name, lossy_modes, data_set_count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
