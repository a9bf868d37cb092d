"""Measure what successive halving saves and costs, by replaying its stopping rules on tables that have every row.

usage: python -m benchmarks.halving [tables | resampled | bias | routing] [DATA_SETS]

`tables` and `resampled` need RRLAB_REFERENCE_DATA.
"""

import sys
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

import rrlab
from benchmarks.common import get_reference_file, print_header, print_row
from benchmarks.gpu_verdicts import TABLES
from rrlab.collect.rounds import compute_sample_order, plan_rounds
from rrlab.collect.schedule import ANSWER_CONCURRENCY
from rrlab.collect.successive_halving import decide_stops
from rrlab.collect.time_estimate import BATCH_SLOWDOWN
from rrlab.evaluate.evaluation import evaluate_policies
from rrlab.evaluate.ratios import INTERVAL_ALPHA
from rrlab.learn.inference import route_matrix
from rrlab.loadgen.patterns import Load
from rrlab.stats.intervals import compute_ratio_interval
from rrlab.traces.io import read_traces
from rrlab.traces.matrix import gather_chosen
from rrlab.traces.schema import get_load_names
from tests.scenarios import SCENARIOS, Scenario, build_traces, sample_features
from tests.support import build_inputs, stratify_table

WORKLOAD_SIZE = 2000  # as in experiments/a100.toml
MIN_MODE_COVERAGE = 0.9
LOSSLESS_PARTS = ("dflash", "eager")
TIMING_COLUMNS = ["latency_ms", "ttft_ms", "energy_j"]
# Each mode's latency relative to the baseline's, on every request. Routing gains nothing, and nor does a twin.
LATENCY_FACTORS = {"base": 1, "twin": 1, "slow": 1.25, "q": 0.7, "q+twin": 0.7, "q+slow": 0.77}
FLAT_FAMILIES = {mode: "q" if mode.startswith("q") else None for mode in LATENCY_FACTORS}


class Replay(NamedTuple):
    """The timed rows of a collection with halving, its untimed answers, its kept modes and its first round."""

    timed: pd.DataFrame
    answers: pd.DataFrame
    kept_modes: list[str]
    first_round: pd.DataFrame

    def build_table(self):
        return pd.concat([self.timed, self.answers.drop(columns=TIMING_COLUMNS, errors="ignore")], ignore_index=True)

    def compute_engine_ms(self):
        """Return the engine time. An answer costs what its row did, scaled to ANSWER_CONCURRENCY by BATCH_SLOWDOWN."""
        slowdowns = (1 + BATCH_SLOWDOWN * (ANSWER_CONCURRENCY - 1)) / (
            1 + BATCH_SLOWDOWN * (self.answers.concurrency - 1)
        )
        answer_ms = (self.answers.latency_ms * slowdowns).groupby([self.answers.request_id, self.answers["mode"]])
        return compute_engine_ms(self.timed) + answer_ms.mean().sum() / ANSWER_CONCURRENCY


def compute_engine_ms(rows):
    return (rows.latency_ms / rows.concurrency).sum()


def replay_halving(table, family_by_mode, baseline):
    """Return what `rrlab collect` would have measured of the full grid `table`, with one mode running at a time."""
    requests = table.drop_duplicates("request_id").reindex(columns=["request_id", "group", "task"]).astype(object)
    workload = stratify_table(table)
    tasks = requests.task.where(requests.task.notna(), None).tolist()
    order = compute_sample_order(requests.group.fillna(requests.request_id).tolist(), tasks)
    ranks = table.request_id.astype(object).map(
        dict(zip(requests.request_id.iloc[order], range(len(order)), strict=True))
    )
    load_names = get_load_names(table)
    # A published table may have fewer requests under some loads.
    indices = ranks.groupby(load_names).rank(method="dense") - 1
    loads = [Load(name, int(name)) for name in load_names.unique()]
    rounds = plan_rounds(len(order), loads, is_time_sliced=True, halving=True)
    positions = indices // load_names.map(rounds.strides)

    is_timed = pd.Series(True, table.index)
    kept_families = dict(family_by_mode)
    for end in rounds.ends[:-1]:
        is_pending = positions >= end
        if not (is_timed & is_pending).any():
            break
        rows = table[is_timed & ~is_pending]
        decision = decide_stops(rows, kept_families, baseline, workload, may_have_drift=end == rounds.ends[0])
        is_timed &= ~(
            is_pending & (table["mode"].isin(decision.dropped_modes) | load_names.isin(decision.settled_loads))
        )
        for mode in decision.dropped_modes:
            del kept_families[mode]

    timed = table[is_timed]
    total_latency_ms = timed.groupby(timed["mode"].astype(object)).latency_ms.sum()[list(kept_families)]
    answering_modes = set(total_latency_ms.groupby(lambda mode: str(kept_families[mode])).idxmin()) - {baseline}
    if answering_modes:
        answering_modes.add(baseline)
    answers = table[table["mode"].isin(answering_modes) & ~table.request_id.isin(timed.request_id)]
    return Replay(timed, answers, list(kept_families), table[positions < rounds.ends[0]])


def read_full_grid(name, baseline, lossless):
    """Return the first repeat of a public table, without its gaps, and each mode's family."""
    table = read_traces(get_reference_file(f"traces/{name}.csv"))
    table = table.astype({"mode": str, "request_id": str}).assign(concurrency=get_load_names(table).astype(float))
    table = table.sort_values("repeat", kind="stable") if "repeat" in table else table
    table = table.drop_duplicates(["request_id", "concurrency", "mode"]).drop(columns="repeat", errors="ignore")
    row_counts = table["mode"].value_counts()
    modes = row_counts.index[row_counts >= MIN_MODE_COVERAGE * row_counts[baseline]]
    table = table[table["mode"].isin(modes) & table.latency_ms.notna()]
    table = table[table.groupby(["request_id", "concurrency"])["mode"].transform("size") == len(modes)]
    family_by_mode = {}
    for mode in modes:
        family = "+".join(part for part in mode.split("+") if part not in LOSSLESS_PARTS)
        family_by_mode[mode] = None if mode in (baseline, *lossless) else family
    return table.assign(distribution=table["mode"].map(family_by_mode)).reset_index(drop=True), family_by_mode


def resample_grid(table):
    """Return WORKLOAD_SIZE requests under each load, drawn with replacement within each task, without outputs."""
    rng = np.random.default_rng(0)
    table = table.drop(columns=["group", "score", "output_tokens", "distribution"], errors="ignore")
    table["task"] = table["task"].astype(str) if "task" in table else "all"
    requests = table.drop_duplicates(["request_id", "concurrency"])[["request_id", "concurrency", "task"]]
    task_shares = requests.task.value_counts(normalize=True)
    draws = []
    for (task, _), candidates in requests.groupby(["task", "concurrency"]):
        draw = candidates.sample(round(WORKLOAD_SIZE * task_shares[task]), replace=True, random_state=rng)
        draws.append(draw.assign(new_id=[f"{task}-{index}" for index in range(len(draw))]))
    return pd.concat(draws).merge(table).drop(columns="request_id").rename(columns={"new_id": "request_id"})


def compute_export_latency_ms(results, matrix, load_name):
    """Return the mean latency of a run's export on the timed requests of `matrix` under `load_name`."""
    latency_ms = gather_chosen(matrix.latency_ms, route_matrix(results.router, matrix))
    return np.nanmean(latency_ms[matrix.keys["load"] == load_name])


def describe_verdict(results, family_by_mode, modes):
    """Return the lossy families among `modes` that a run certified."""
    is_certified = {mode: results["policies"][f"static:{mode}"]["quality"] == "certified" for mode in modes}
    families = {family_by_mode[mode] for mode in modes if family_by_mode[mode] and is_certified[mode]}
    return ", ".join(sorted(families)) or "none"


def print_table_replays(is_resampled):
    if get_reference_file("traces") is None:
        print("The public tables are skipped, because RRLAB_REFERENCE_DATA is unset.")
        return
    print_header(
        "Table",
        "Requests",
        "Modes",
        "Kept",
        "First round",
        "Engine time",
        "Export's latency",
        "Certified: full grid, halving",
    )
    for name, (baseline, lossless) in TABLES.items():
        table, family_by_mode = read_full_grid(name, baseline, lossless)
        if len(family_by_mode) == 1:
            print_row(name, "no two modes have the same requests", *[""] * 6)
            continue
        safe_modes = [mode for mode, family in family_by_mode.items() if family is None]
        if is_resampled:  # Repeated questions are no evidence on quality, so the export may use every mode.
            table = resample_grid(table)
            safe_modes = list(family_by_mode)
        replay = replay_halving(table, family_by_mode, baseline)
        run = partial(rrlab.run, baseline=baseline, lossless=safe_modes, routers=["table"], out=None)
        full_results = run(traces=table)
        load_name = full_results["deployment"]["load"]
        results = full_results if len(replay.timed) == len(table) else run(traces=replay.build_table())
        matrix = build_inputs(table, baseline).matrix
        latency_ms = compute_export_latency_ms(results, matrix, load_name)
        verdicts = [
            describe_verdict(run_results, family_by_mode, replay.kept_modes) for run_results in (full_results, results)
        ]
        print_row(
            name,
            f"{table.request_id.nunique():,}",
            len(family_by_mode),
            len(replay.kept_modes),
            f"{compute_engine_ms(replay.first_round) / compute_engine_ms(table):.0%}",
            f"{replay.compute_engine_ms() / compute_engine_ms(table):.0%}",
            f"{latency_ms / compute_export_latency_ms(full_results, matrix, load_name) - 1:+.1%}",
            "" if is_resampled else "; ".join(verdicts),
        )


def compute_flat_latency(features):
    base_ms = 30 + 0.2 * features.prompt_tokens + 5 * features.max_tokens
    return {mode: factor * base_ms for mode, factor in LATENCY_FACTORS.items()}


FLAT_SCENARIO = Scenario(compute_flat_latency, noise=0.1)


def sample_grid(scenario, seed):
    """Return a full grid at concurrency 1, whose requests have names that depend on `seed`."""
    table = build_traces(*scenario.sample(WORKLOAD_SIZE, seed))
    return table.assign(request_id=f"{seed}-" + table.request_id, concurrency=1.0).drop(columns="memory_pressure")


def summarize_speedups(table):
    """Yield each mode, the relative error of its speed-up, and whether its interval is above and below the truth."""
    latency_ms = table.pivot(index="request_id", columns="mode", values="latency_ms")
    for mode in list(LATENCY_FACTORS)[1:]:
        baseline_ms, mode_ms = latency_ms[["base", mode]].dropna().to_numpy().T
        mode_ms = mode_ms / LATENCY_FACTORS[mode]
        low, high = compute_ratio_interval(baseline_ms, mode_ms, np.arange(len(mode_ms)), INTERVAL_ALPHA)
        yield mode, len(mode_ms), baseline_ms.sum() / mode_ms.sum() - 1, low > 1, high < 1


def print_bias(data_set_count):
    records = []
    for seed in range(data_set_count):
        table = sample_grid(FLAT_SCENARIO, seed)
        records += [("full grid", *record) for record in summarize_speedups(table)]
        records += [
            ("halving", *record) for record in summarize_speedups(replay_halving(table, FLAT_FAMILIES, "base").timed)
        ]
    frame = pd.DataFrame(records, columns=["design", "mode", "requests", "error", "is_too_high", "is_too_low"])
    print_header("Mode", "Design", "Requests", "Bias of the speed-up", "Interval above the truth", "Below")
    for (mode, design), rows in frame.groupby(["mode", "design"]):
        bias = f"{rows.error.mean():+.2%} ± {rows.error.sem():.2%}"
        print_row(
            mode,
            design,
            f"{rows.requests.mean():,.0f}",
            bias,
            f"{rows.is_too_high.mean():.1%}",
            f"{rows.is_too_low.mean():.1%}",
        )


def evaluate_export(table, scenario, population):
    """Return whether the export routes, and its true latency relative to the optimum, if every mode is usable."""
    modes = list(table["mode"].unique())
    inputs = build_inputs(table, modes[0], lossless=modes, routers=["table"])
    exported_table = evaluate_policies(inputs.matrix, inputs.config).exported_table
    regret = scenario.compute_regret(population, exported_table.route_batch(population))
    return len(exported_table.modes) > 1, 1 + regret


def print_routing(data_set_count):
    population = sample_features(20_000, np.random.default_rng(10**6)).assign(concurrency=1.0)
    print_header("Scenario", "Data sets", "Engine time", "Export's latency", "Worst", "Routes: full grid", "Halving")
    scenarios = {"no gain from routing": FLAT_SCENARIO} | {
        name: SCENARIOS[name] for name in ("single stream", "near ties")
    }
    for name, scenario in scenarios.items():
        records = []
        for seed in range(data_set_count if scenario is FLAT_SCENARIO else max(data_set_count // 8, 1)):
            table = sample_grid(scenario, seed)
            modes = list(table["mode"].unique())
            timed = replay_halving(table, dict.fromkeys(modes), modes[0]).timed
            engine_share = compute_engine_ms(timed) / compute_engine_ms(table)
            records.append(
                (
                    engine_share,
                    *evaluate_export(table, scenario, population),
                    *evaluate_export(timed, scenario, population),
                )
            )
        engine_shares, full_routes, full_latency, routes, latency = np.array(records).T
        increases = latency / full_latency - 1
        print_row(
            name,
            len(records),
            f"{engine_shares.mean():.0%}",
            f"{increases.mean():+.1%}",
            f"{increases.max():+.1%}",
            int(full_routes.sum()),
            int(routes.sum()),
        )


def main(part=None, data_set_count=None):
    if part in (None, "tables"):
        print_table_replays(is_resampled=False)
    if part in (None, "resampled"):
        print_table_replays(is_resampled=True)
    if part in (None, "bias"):
        print_bias(int(data_set_count or 200))
    if part in (None, "routing"):
        print_routing(int(data_set_count or 24))


if __name__ == "__main__":
    main(*sys.argv[1:])
