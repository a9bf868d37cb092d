"""Derive the caveats of a run: where its figures and the exported file may differ."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.ratios import Ratio, compute_ratio
from rrlab.features.names import TASK
from rrlab.learn.inference import route_matrix
from rrlab.traces.matrix import Matrix, gather_chosen


@dataclass(frozen=True)
class HeldOutFinding:
    """The exported table itself on the requests that it was not fitted on. A run's metrics are cross-fitted."""

    request_count: int
    speedup: Ratio
    modes_unused_in_folds: list[str]  # in the exported table, but chosen by none of the cross-fitted ones


@dataclass(frozen=True)
class CaveatFindings:
    """The limits of a run's figures. None or an empty list means nothing to report."""

    held_out: HeldOutFinding | None
    single_group_tasks: list[str]  # cross-fitting scores these only as unseen tasks
    lacks_feature_timing: bool
    baseline_self_similarity: float | None


def compute_caveat_findings(evaluation: EvaluationResult) -> CaveatFindings:
    """Derive the caveats of `evaluation`."""
    trained_on_tasks = bool(evaluation.trained) and TASK in evaluation.config.features
    decision_cost = evaluation.exported_metrics.decision_cost
    return CaveatFindings(
        held_out=_assess_held_out(evaluation),
        single_group_tasks=_find_single_group_tasks(evaluation.matrix) if trained_on_tasks else [],
        lacks_feature_timing=decision_cost.features_us is None,
        baseline_self_similarity=evaluation.matrix.self_similarity,
    )


def _assess_held_out(evaluation: EvaluationResult) -> HeldOutFinding | None:
    held_out_mask = evaluation.export.held_out_mask
    if held_out_mask is None:
        return None
    matrix = evaluation.matrix.select_requests(held_out_mask & evaluation.scorer.loads[-1].request_mask)
    if not len(matrix):
        return None
    choices = route_matrix(evaluation.exported_table, matrix)
    latency_ms = gather_chosen(matrix.latency_ms, choices)
    speedup = compute_ratio(matrix.latency_ms[:, matrix.baseline], latency_ms, matrix)
    used_modes = {matrix.modes[mode] for mode in np.unique(choices)}
    unused_modes = used_modes - set(evaluation.exported_metrics.mode_share)
    return HeldOutFinding(len(matrix), speedup, sorted(unused_modes))


def _find_single_group_tasks(matrix: Matrix) -> list[str]:
    group_counts = pd.Series(matrix.groups).groupby(matrix.tasks).nunique()
    return [matrix.task_names[task] for task, count in group_counts.items() if task and count == 1]
