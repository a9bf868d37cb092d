"""Break a run's results down by workload and by rule."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.metrics import NO_TASK
from rrlab.evaluate.policy import ORACLE_POLICY, RULE_POLICY
from rrlab.learn.trainers.registry import TABLE_ROUTER, UNCERTIFIED_TABLE_ROUTER
from rrlab.routers.rule_table import RuleTable
from rrlab.traces.matrix import Matrix, compute_mean_by_index

MAX_WORKLOADS = 60
LENGTH_FEATURES = ["prompt_tokens", "prompt_chars"]
QUARTILES = [0.25, 0.5, 0.75, 1]


@dataclass(frozen=True)
class WorkloadModeMetrics:
    """One mode against the baseline on one workload, over the requests measured in both."""

    request_count: int
    speedup: float | None
    score_delta_pp: float | None  # None for the baseline


@dataclass(frozen=True)
class ModeUsage:
    """The requests of one workload that a policy sends to `mode`."""

    mode: str
    request_count: int
    share: float


@dataclass(frozen=True)
class WorkloadMetrics:
    """The figures of one workload: a task or a quartile of prompt length, under one load."""

    name: str
    request_count: int
    mode_metrics: list[WorkloadModeMetrics]  # in the order of the matrix's modes
    usage_by_policy: dict[str, list[ModeUsage]]

    @property
    def max_speedup(self) -> float | None:
        return max((metrics.speedup for metrics in self.mode_metrics if metrics.speedup), default=None)


class RuleTableRole(Enum):
    """The part that a rule table plays in a run."""

    EXPORTED = auto()
    UNCERTIFIED = auto()
    HAND_WRITTEN = auto()


@dataclass(frozen=True)
class RuleTableUsage:
    """A rule table with the share of requests that each rule matches first, and then the default's share."""

    role: RuleTableRole
    table: RuleTable
    shares: list[float]


@dataclass(frozen=True)
class RunBreakdown:
    """The per-workload and per-rule figures of a run."""

    workloads: list[WorkloadMetrics]
    choices_by_policy: dict[str, np.ndarray]  # the exported policy and the policies to contrast it with
    rule_tables: list[RuleTableUsage]
    top_numeric_features: list[str]  # at most two: those that the rule tables test most often


def compute_breakdown(evaluation: EvaluationResult) -> RunBreakdown:
    """Compute the per-workload and per-rule figures of `evaluation`."""
    matrix = evaluation.matrix
    choices_by_policy = _collect_choices(evaluation)
    tables = _collect_rule_tables(evaluation)
    return RunBreakdown(
        workloads=_compute_workload_metrics(matrix, choices_by_policy),
        choices_by_policy=choices_by_policy,
        rule_tables=[
            RuleTableUsage(role, table, _compute_rule_shares(table, matrix)) for role, table in tables.items()
        ],
        top_numeric_features=_rank_numeric_features(matrix, list(tables.values()))[:2],
    )


def assign_workloads(matrix: Matrix) -> tuple[list[str], np.ndarray]:
    """Return the workload names and each request's index into them.

    A workload is a task, or a quartile of prompt length if there are no tasks, under one load. Beyond `MAX_WORKLOADS`,
    the smallest are merged into one.
    """
    category_names, categories = _group_requests(matrix)
    load_indices, load_names = matrix.keys["load"].factorize(sort=True)
    _, first_requests, workload_indices, request_counts = np.unique(
        categories * len(load_names) + load_indices, return_index=True, return_inverse=True, return_counts=True
    )
    names = []
    for request_index in first_requests:
        name = category_names[categories[request_index]]
        if len(load_names) > 1:
            name += f", load {load_names[load_indices[request_index]]}"
        names.append(name)
    if len(names) <= MAX_WORKLOADS:
        return names, workload_indices
    largest = np.sort(np.argsort(-request_counts, kind="stable")[: MAX_WORKLOADS - 1])
    merged_indices = np.full(len(names), len(largest))
    merged_indices[largest] = np.arange(len(largest))
    return [*(names[index] for index in largest), "all others"], merged_indices[workload_indices]


def _group_requests(matrix: Matrix) -> tuple[list[str], np.ndarray]:
    """Return category names and each request's index into them: by task, or else by prompt length."""
    if len(matrix.task_names) > 1:
        return [NO_TASK, *matrix.task_names[1:]], matrix.tasks
    feature = next((name for name in matrix.features if name in LENGTH_FEATURES), None)
    if feature is None:
        return ["all requests"], matrix.tasks
    lengths = matrix.features[feature].to_numpy()
    edges = np.unique(np.nanquantile(lengths, QUARTILES, method="higher"))
    names = [f"{feature} up to {edge:,.0f}" for edge in edges]
    # searchsorted orders NaN after every edge.
    return [*names, f"no {feature}"], np.searchsorted(edges, lengths)


def _compute_workload_metrics(matrix: Matrix, choices_by_policy: dict[str, np.ndarray]) -> list[WorkloadMetrics]:
    names, workload_indices = assign_workloads(matrix)
    metrics_by_mode = [
        _compute_mode_metrics(matrix, mode_index, workload_indices, len(names))
        for mode_index in range(len(matrix.modes))
    ]
    workloads = []
    for workload_index, name in enumerate(names):
        request_mask = workload_indices == workload_index
        mode_metrics = [metrics[workload_index] for metrics in metrics_by_mode]
        usage_by_policy = {
            policy_name: _count_mode_usage(matrix, choices[request_mask])
            for policy_name, choices in choices_by_policy.items()
        }
        workloads.append(WorkloadMetrics(name, int(request_mask.sum()), mode_metrics, usage_by_policy))
    return workloads


def _compute_mode_metrics(
    matrix: Matrix, mode_index: int, workload_indices: np.ndarray, workload_count: int
) -> list[WorkloadModeMetrics]:
    """Compare one mode with the baseline on each workload."""

    def compute_workload_means(values: np.ndarray) -> np.ndarray:
        return compute_mean_by_index(workload_indices, values, workload_count)

    latency_ms = matrix.latency_ms[:, mode_index]
    measured_mask = ~np.isnan(latency_ms)
    paired_baseline_ms = np.where(measured_mask, matrix.latency_ms[:, matrix.baseline], np.nan)
    speedups = compute_workload_means(paired_baseline_ms) / compute_workload_means(latency_ms)
    score_deltas_pp = 100 * compute_workload_means(matrix.score[:, mode_index] - matrix.score[:, matrix.baseline])
    request_counts = np.bincount(workload_indices, measured_mask)
    return [
        WorkloadModeMetrics(
            request_count=int(request_count),
            speedup=float(speedup) if request_count else None,
            score_delta_pp=None if np.isnan(delta_pp) or mode_index == matrix.baseline else float(delta_pp),
        )
        for request_count, speedup, delta_pp in zip(request_counts, speedups, score_deltas_pp, strict=True)
    ]


def _count_mode_usage(matrix: Matrix, choices: np.ndarray) -> list[ModeUsage]:
    counts = np.bincount(choices, minlength=len(matrix.modes)).tolist()
    return [
        ModeUsage(mode, count, count / len(choices)) for mode, count in zip(matrix.modes, counts, strict=True) if count
    ]


def _collect_choices(evaluation: EvaluationResult) -> dict[str, np.ndarray]:
    """Return the choices to display: those of decisions.csv, which for a trained router are cross-fitted."""
    names = (evaluation.exported_name, RULE_POLICY, TABLE_ROUTER, UNCERTIFIED_TABLE_ROUTER, ORACLE_POLICY)
    return {name: evaluation.policies[name].choices for name in names if name in evaluation.policies}


def _collect_rule_tables(evaluation: EvaluationResult) -> dict[RuleTableRole, RuleTable]:
    tables = {RuleTableRole.EXPORTED: evaluation.exported_table}
    uncertified = evaluation.trained.get(UNCERTIFIED_TABLE_ROUTER)
    if uncertified and isinstance(uncertified.router, RuleTable):
        tables[RuleTableRole.UNCERTIFIED] = uncertified.router
    if evaluation.config.rule:
        tables[RuleTableRole.HAND_WRITTEN] = evaluation.config.rule
    return tables


def _compute_rule_shares(table: RuleTable, matrix: Matrix) -> list[float]:
    rule_indices = table.match_rules(matrix.features)
    counts = np.bincount(rule_indices, minlength=len(table.rules_with_default))
    return (counts / len(rule_indices)).tolist()


def _rank_numeric_features(matrix: Matrix, tables: list[RuleTable]) -> list[str]:
    """Sort the numeric features that are not constant by how many rules test them."""
    numeric_features = matrix.features.select_dtypes("number")
    tested_names = [name for table in tables for rule in table.rules for name in rule.when]
    varying_names = [name for name in numeric_features if numeric_features[name].nunique() > 1]
    return sorted(varying_names, key=lambda name: -tested_names.count(name))
