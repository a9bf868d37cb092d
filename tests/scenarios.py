"""Simulate traces whose true mean latencies and accuracies are known, for tests and benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

TASKS = ["chat", "code", "extract", "math", "quiz", "summary"]
TYPICAL_OUTPUT_SHARE = np.array([0.5, 0.7, 0.3, 0.8, 0.05, 0.4])  # of max_tokens, by task
DRAFT_ACCEPTANCE_RATE = np.array([0.35, 0.75, 0.9, 0.6, 0.3, 0.5])  # by task
STALL_PROBABILITY = 0.2
STALL_FACTOR = 14  # the added latency of a stall at memory_pressure 1, as a multiple of the normal latency


def sample_features(request_count, rng):
    """Sample the features of `request_count` requests."""
    prompt_tokens = np.clip(rng.lognormal(6.2, 1.1, request_count), 16, 16384).round()
    tasks = rng.choice(TASKS, request_count, p=[0.3, 0.2, 0.12, 0.13, 0.15, 0.1])
    max_tokens = np.clip(rng.lognormal(4.8, 0.9, request_count), 8, 2048).round()
    prefix_shares = rng.beta(2, 1, request_count)
    has_prefix = rng.random(request_count) < 0.35
    concurrency = rng.choice([1, 2, 4, 8, 16, 32], request_count, p=[0.3, 0.2, 0.17, 0.15, 0.1, 0.08])
    return pd.DataFrame(
        {
            "task": tasks,
            "prompt_tokens": prompt_tokens,
            "max_tokens": max_tokens,
            "prefix_tokens": np.where(has_prefix, prompt_tokens * prefix_shares, 0).round(),
            "concurrency": concurrency.astype(float),
            "memory_pressure": rng.beta(2, 3, request_count).round(2),
        }
    )


def get_task_indices(features):
    """Return the index in `TASKS` of each request's task."""
    return np.searchsorted(TASKS, features.task.to_numpy(str))


def build_traces(features, latency, **outcomes):
    """Build a trace table from `features`, and from `latency` and `outcomes` as request x mode frames."""
    request_ids = [f"r{index:07d}" for index in range(len(features))]
    mode_tables = []
    for mode in latency:
        mode_outcomes = {column: values[mode] for column, values in outcomes.items()}
        mode_tables.append(
            features.assign(request_id=request_ids, mode=mode, latency_ms=latency[mode], **mode_outcomes)
        )
    return pd.concat(mode_tables, ignore_index=True)


def _compute_engine_latency(features, concurrency, memory_pressure):
    """Model latency as prefill plus decode, with the textbook trade-off of each mode."""
    task_indices = get_task_indices(features)
    prompt_tokens = features.prompt_tokens
    uncached_tokens = prompt_tokens - features.prefix_tokens
    output_tokens = features.max_tokens * TYPICAL_OUTPUT_SHARE[task_indices] + 1
    step_ms = 12 + 0.25 * concurrency
    prefill_token_ms = 0.25 * (1 + 0.05 * concurrency)
    swap_factor = 1 + 3 * np.maximum(memory_pressure - 0.6, 0)
    speculative_decode_ms = (17 + 1.1 * concurrency) * output_tokens / (1 + 2.6 * DRAFT_ACCEPTANCE_RATE[task_indices])
    return {
        "fp16": (20 + prefill_token_ms * prompt_tokens + step_ms * output_tokens) * swap_factor,
        "int8": 25 + 0.9 * prefill_token_ms * prompt_tokens + (9 + 0.2 * concurrency) * output_tokens,
        "int4": 30 + 1.7 * prefill_token_ms * prompt_tokens + (6 + 0.6 * concurrency) * output_tokens,
        "speculative": (45 + 1.2 * prefill_token_ms * prompt_tokens + speculative_decode_ms) * swap_factor,
        "prefix": (24 + prefill_token_ms * uncached_tokens + step_ms * output_tokens) * swap_factor,
        "batching": 90 + 0.2 * prompt_tokens + (13 + 0.02 * concurrency) * output_tokens,
    }


def compute_single_stream_latency(features):
    """Return each mode's mean latency on an idle engine."""
    return _compute_engine_latency(features, concurrency=1, memory_pressure=0)


def _compute_loaded_latency(features):
    return _compute_engine_latency(features, features.concurrency, features.memory_pressure)


def _compute_base_latency(features):
    return 30 + 0.2 * features.prompt_tokens + 5 * features.max_tokens


def _compute_threshold_latency(features):
    """Return latencies with sharp, axis-aligned steps, which suit a decision tree."""
    base_ms = _compute_base_latency(features)
    favours_speculation = features.task.isin(["code", "extract"]) & (features.concurrency <= 4)
    return {
        "fp16": base_ms,
        "int8": base_ms * np.where(features.prompt_tokens > 900, 0.7, 0.92),
        "speculative": base_ms * np.where(favours_speculation, 0.55, 1.15),
        "prefix": base_ms * np.where(features.prefix_tokens > 256, 0.6, 1.03),
        "batching": base_ms * np.where(features.concurrency >= 8, 0.65, 1.2),
    }


def _compute_diagonal_latency(features):
    """Return latencies whose decision boundaries depend on ratios of features."""
    base_ms = _compute_base_latency(features)
    prefill_balance = np.tanh(np.log(features.prompt_tokens / (4 * features.max_tokens)))
    return {
        "fp16": base_ms,
        "int8": base_ms * (0.85 - 0.25 * prefill_balance),
        "speculative": base_ms * (0.75 + 0.3 * prefill_balance + 0.06 * np.log2(features.concurrency)),
        "prefix": base_ms * (1.05 - 0.6 * features.prefix_tokens / features.prompt_tokens),
    }


def _compute_near_tie_latency(features):
    """Return the latencies of eight modes, each slightly faster than the rest in one smooth region."""
    rng = np.random.default_rng(7)
    standardized_features = np.column_stack(
        [
            (np.log(features.prompt_tokens) - 6.2) / 1.1,
            (np.log(features.max_tokens) - 4.8) / 0.9,
            features.memory_pressure * 5 - 2,
        ]
    )
    latency = {}
    for mode in ["fp16", *(f"variant{number}" for number in range(1, 8))]:
        smooth_effect = 0.15 * np.tanh(standardized_features @ rng.normal(0, 0.7, 3))
        task_effect = rng.normal(0, 0.06, len(TASKS))[get_task_indices(features)]
        latency[mode] = _compute_base_latency(features) * np.exp(smooth_effect + task_effect)
    return latency


def _compute_stalling_latency(features):
    """Return latencies for which `spiky` has the lowest median and, under memory pressure, the highest mean."""
    single_stream_latency = compute_single_stream_latency(features)
    latency = {mode: single_stream_latency[mode] for mode in ("fp16", "int8", "prefix")}
    latency["spiky"] = latency["fp16"] * 0.55 * (1 + STALL_PROBABILITY * STALL_FACTOR * features.memory_pressure)
    return latency


@dataclass(frozen=True)
class Scenario:
    """A distribution of latencies with known means.

    Attributes:
        latency_function: Takes features and returns each mode's true mean latency.
        noise: The sigma of each measurement's independent log-normal error.
        spread: The sigma of a request's log-normal factor, which all modes share and no feature reveals.
        outlier_rate: The probability of a Pareto-tailed delay.
    """

    latency_function: Callable
    noise: float
    spread: float = 0.5
    outlier_rate: float = 0.0

    def compute_true_latency(self, features):
        """Return the true mean latencies as a request x mode frame."""
        return pd.DataFrame(self.latency_function(features))

    def sample(self, count, seed):
        """Sample the features of `count` requests, and one latency per request and mode. No noise changes a mean."""
        rng = np.random.default_rng(seed)
        features = sample_features(count, rng)
        latency = self.compute_true_latency(features)
        if "spiky" in latency:
            stall_factors = STALL_FACTOR * features.memory_pressure
            is_stalled = rng.random(count) < STALL_PROBABILITY
            latency["spiky"] *= (1 + np.where(is_stalled, stall_factors, 0)) / (1 + STALL_PROBABILITY * stall_factors)
        latency *= np.broadcast_to(rng.lognormal(-(self.spread**2) / 2, self.spread, (count, 1)), latency.shape)
        latency *= rng.lognormal(-(self.noise**2) / 2, self.noise, latency.shape)
        is_outlier = rng.random(latency.shape) < self.outlier_rate
        delay_factors = np.where(is_outlier, 3 * rng.pareto(2.5, latency.shape), 0)  # an outlier's mean is 2
        return features, latency * (1 + delay_factors) / (1 + 2 * self.outlier_rate)

    def compute_regret(self, features, modes):
        """Return the relative excess of the mean latency under `modes` over the best choice given `features`."""
        true_latency = self.compute_true_latency(features)
        mode_indices = true_latency.columns.get_indexer(modes)
        chosen_latency = true_latency.to_numpy()[np.arange(len(features)), mode_indices]
        return chosen_latency.mean() / true_latency.min(axis="columns").mean() - 1


SCENARIOS = {
    "single stream": Scenario(compute_single_stream_latency, noise=0.1),
    "under load": Scenario(_compute_loaded_latency, noise=0.15),
    "heavy tails": Scenario(_compute_loaded_latency, noise=0.2, spread=0.9, outlier_rate=0.03),
    "thresholds": Scenario(_compute_threshold_latency, noise=0.2),
    "diagonal": Scenario(_compute_diagonal_latency, noise=0.15),
    "near ties": Scenario(_compute_near_tie_latency, noise=0.15),
    "low median, high mean": Scenario(_compute_stalling_latency, noise=0.1),
}


@dataclass(frozen=True)
class QualityScenario:
    """A baseline with 70% accuracy, and two lossy modes that change its answers with known probabilities.

    Attributes:
        rate_function: Takes features and returns {mode: (regression rate, improvement rate)}, as shares of all
            requests.
        group_size: The number of requests in a group, which have the same features and scores.
    """

    rate_function: Callable
    group_size: int = 1

    def compute_true_latency(self, features):
        """Return the true latencies as a request x mode frame."""
        base_ms = _compute_base_latency(features)
        return pd.DataFrame({"fp16": base_ms, "int8": 0.7 * base_ms, "int4": 0.45 * base_ms})

    def compute_true_drop(self, features):
        """Return the expected drop in score as a request x mode frame."""
        drops = {"fp16": np.zeros(len(features))}
        for mode, (regression_rate, improvement_rate) in self.rate_function(features).items():
            drops[mode] = regression_rate - improvement_rate
        return pd.DataFrame(drops)

    def sample_traces(self, count, seed):
        """Sample a trace table of `count` scored requests."""
        rng = np.random.default_rng(seed)
        groups = np.arange(count) // self.group_size
        features = sample_features(groups[-1] + 1, rng).iloc[groups].reset_index(drop=True)
        is_correct = rng.random(count)[groups] < 0.7
        scores = {"fp16": is_correct.astype(float)}
        for mode, (regression_rate, improvement_rate) in self.rate_function(features).items():
            flip_probabilities = np.where(is_correct, regression_rate / 0.7, improvement_rate / 0.3)
            is_flipped = rng.random(count)[groups] < flip_probabilities
            scores[mode] = (is_correct ^ is_flipped).astype(float)
        latency = self.compute_true_latency(features) * rng.lognormal(0, 0.1, (count, 3))
        return build_traces(features.assign(group=groups), latency, score=scores)


def _make_task_rate_function(int8_drops_pp, int4_drops_pp, churn_rate):
    """Make a `rate_function` from drops in the order of `TASKS`. `churn_rate` adds changes that cancel out."""

    def compute_rates(features):
        task_indices = get_task_indices(features)
        return {
            mode: (np.array(drops_pp)[task_indices] / 100 + churn_rate, churn_rate)
            for mode, drops_pp in (("int8", int8_drops_pp), ("int4", int4_drops_pp))
        }

    return compute_rates


def _compute_long_prompt_rates(features):
    return {
        "int8": (np.where(features.prompt_tokens > 1000, 0.03, 0.002), 0.002),
        "int4": (0.005 + np.where(features.prompt_tokens > 500, 0.08, 0), 0.003),
    }


# A quality budget of 0.5 points is binding in every scenario.
QUALITY_SCENARIOS = {
    "some tasks suffer": QualityScenario(
        _make_task_rate_function([0, 0.2, 0, 3, 1, 0], [0.3, 6, 0, 10, 4, 0.5], churn_rate=0.002)
    ),
    "graded harm": QualityScenario(
        _make_task_rate_function([0.1, 0.4, 0.2, 1.5, 0.8, 0.3], [0.6, 2, 1, 5, 3, 1.5], churn_rate=0.003)
    ),
    "long prompts suffer": QualityScenario(_compute_long_prompt_rates),
    "just over budget": QualityScenario(_make_task_rate_function([0.55] * 6, [0.6] * 6, churn_rate=0.0)),
    "noisy answers": QualityScenario(
        _make_task_rate_function([0, 0.2, 0, 3, 1, 0], [0.3, 6, 0, 10, 4, 0.5], churn_rate=0.02)
    ),
    "groups of five": QualityScenario(_make_task_rate_function([0.55] * 6, [0.7] * 6, churn_rate=0.002), group_size=5),
}
