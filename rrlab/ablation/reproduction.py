"""Follow the protocol of RequestRouter (arXiv 2605.23057), and then correct it one step at a time."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from rrlab.ablation.variants import WINNER_CLASSIFIERS
from rrlab.evaluate.evaluation import EvaluationResult, count_costed_groups, evaluate_policies
from rrlab.evaluate.overhead import DecisionCost, time_route_calls
from rrlab.evaluate.policy import Policy
from rrlab.evaluate.ratios import compute_ratio
from rrlab.learn.config import TrainingConfig
from rrlab.learn.fitting import Fitting
from rrlab.learn.trainers.classifiers import build_requestrouter_tree, encode_one_hot, fit_classifier
from rrlab.quality.result import QualityResult, QualityStatus
from rrlab.routers.rule_table import RuleTable
from rrlab.stats.intervals import MIN_GROUPS
from rrlab.traces.matrix import Matrix, compute_mean_by_index, compute_nanmean, gather_chosen

REPRODUCTION_FORMAT_VERSION = 1
STUDY_BASELINE = "fp16_eager"
FAIR_BASELINE = "fp16"
WINNER_TREE = WINNER_CLASSIFIERS["tree"]
REQUIRED_ROUTERS = ("tree", WINNER_TREE)
TIMED_REQUEST_COUNT = 50


@dataclass(frozen=True)
class ReproducedFigure:
    """The field names are keys in study.json."""

    figure: str
    claimed: float  # for Llama-3.1-8B-Instruct on an A100
    reproduced: float | None


@dataclass(frozen=True)
class Correction:
    """The speed-ups after this correction and all earlier ones. The field names are keys in study.json."""

    step: str
    rule: float | None
    learned: float | None
    reference: str  # the mode that both speed-ups are over


@dataclass(frozen=True)
class Reproduction:
    """The content of study.json. `study_baseline` is the mode that `figures` are relative to."""

    figures: list[ReproducedFigure]
    corrections: list[Correction]
    notes: list[str]
    study_baseline: str

    def to_dict(self) -> dict[str, Any]:
        """Return study.json."""
        return {"format": REPRODUCTION_FORMAT_VERSION, **asdict(self)}


def reproduce_protocol(
    matrix: Matrix, config: TrainingConfig, earlier_rule: RuleTable, notes: list[str]
) -> Reproduction:
    """Compute the study's figures on `matrix`, and the speed-ups under each correction.

    Args:
        matrix: Traces with the modes of both rules. Their baseline should be a fair one, beside STUDY_BASELINE. What
            they cannot show is None, with a note.
        config: Has the study's final table as `rule`, and REQUIRED_ROUTERS among its `routers`.
        earlier_rule: The study's earlier table.
        notes: Caveats about the traces, to store with the result.
    """
    # The study has no quality test, which is the same as declaring every mode lossless.
    unconstrained = evaluate_policies(matrix, replace(config, lossless=matrix.modes))
    constrained = evaluate_policies(matrix, config)
    earlier_policy = constrained.scorer.create_policy(earlier_rule, "the earlier rule")
    study_tree = _fit_study_tree(matrix, config)
    figures = _list_figures(unconstrained, earlier_policy, study_tree)
    corrections = [
        *_list_scoring_corrections(unconstrained, study_tree),
        _apply_certification(constrained, unconstrained),
    ]
    policies = {"earlier rule": earlier_policy, "final rule": unconstrained.policies["rule"]}
    all_notes = [*_list_limitations(unconstrained), *_list_coverage_gaps(matrix, policies), *notes]
    return Reproduction(figures, corrections, all_notes, matrix.modes[_find_study_baseline(matrix)])


def _find_study_baseline(matrix: Matrix) -> int:
    """Return the index of STUDY_BASELINE, or of the matrix's baseline if there is no such mode."""
    return matrix.modes.index(STUDY_BASELINE) if STUDY_BASELINE in matrix.modes else matrix.baseline


def _list_limitations(evaluation: EvaluationResult) -> Iterator[str]:
    """Name the corrections that the traces cannot show."""
    matrix = evaluation.matrix
    if _find_study_baseline(matrix) == matrix.baseline:
        yield (
            f"{evaluation.baseline_name} serves as both the study's baseline and the fair one, so the correction of "
            f"the baseline is blank. It needs a mode named {STUDY_BASELINE}, and another as --baseline."
        )
    if not evaluation.trained:
        yield (
            f"Scoring a learned router on unseen requests needs {MIN_GROUPS} independent groups of timed requests, and "
            f"the traces have {count_costed_groups(evaluation.scorer)}, so those figures are blank."
        )


def _list_coverage_gaps(matrix: Matrix, policies: dict[str, Policy]) -> Iterator[str]:
    """Report each of `policies` that chooses a mode for requests that the mode was not timed on."""
    timed_mask = ~np.isnan(matrix.latency_ms[:, matrix.baseline])
    for name, policy in policies.items():
        gap_mask = timed_mask & np.isnan(gather_chosen(matrix.latency_ms, policy.choices))
        if gap_mask.any():
            modes = ", ".join(matrix.modes[index] for index in np.unique(policy.choices[gap_mask]))
            yield (
                f"The {name}'s figures omit {gap_mask.sum():,} of {timed_mask.sum():,} requests, on which the mode "
                f"that it chooses was not timed ({modes})."
            )


def _fit_study_tree(matrix: Matrix, config: TrainingConfig) -> Policy:
    """Fit and score a winner classifier on the same requests, charging it a one-row DataFrame and `predict`."""
    features = matrix.features[list(config.features)]
    timed_mask = ~np.isnan(matrix.latency_ms).all(axis=1)
    fitting = Fitting(
        features[timed_mask], matrix.latency_ms[timed_mask], matrix.modes, matrix.groups[timed_mask], config.seed
    )
    tree = fit_classifier(fitting, build_requestrouter_tree(config.seed))

    def predict_choices(frame: pd.DataFrame) -> np.ndarray:
        return tree.predict(encode_one_hot(fitting, fitting.encode(frame)))

    def route_request(**request_features: object) -> np.ndarray:
        return predict_choices(pd.DataFrame([request_features]))

    route_us = time_route_calls(route_request, features[:TIMED_REQUEST_COUNT])
    return Policy(predict_choices(features), QualityResult(QualityStatus.UNMEASURED), DecisionCost(route_us))


def _list_figures(evaluation: EvaluationResult, earlier_rule: Policy, study_tree: Policy) -> list[ReproducedFigure]:
    matrix = evaluation.matrix
    final_rule = evaluation.policies["rule"]
    oracle = evaluation.policies["oracle"]
    baseline_energy_j = matrix.energy_j[:, _find_study_baseline(matrix)]
    energy_ratio = compute_ratio(gather_chosen(matrix.energy_j, earlier_rule.choices), baseline_energy_j, matrix)
    return [
        ReproducedFigure("Earlier rule: speed-up", 2.10, _compute_study_speedup(matrix, earlier_rule)),
        ReproducedFigure("Earlier rule: energy ratio", 0.48, energy_ratio.value),
        ReproducedFigure("Earlier rule: accuracy kept", 0.996, _compute_accuracy_ratio(matrix, earlier_rule)),
        ReproducedFigure("Final rule: speed-up", 2.38, _compute_study_speedup(matrix, final_rule)),
        ReproducedFigure("Winner tree: speed-up", 2.26, _compute_study_speedup(matrix, study_tree)),
        ReproducedFigure("Oracle: speed-up", 2.41, _compute_study_speedup(matrix, oracle)),
        ReproducedFigure("Rule: decision, µs", 4.75, final_rule.decision_cost.route_us),
        ReproducedFigure("Winner tree: decision, µs", 4600, study_tree.decision_cost.overhead_us),
    ]


def _list_scoring_corrections(evaluation: EvaluationResult, study_tree: Policy) -> list[Correction]:
    """Return the study's own scoring, and each correction that does not concern quality."""
    matrix = evaluation.matrix
    rule = evaluation.policies["rule"]
    study_index = _find_study_baseline(matrix)
    best_index = evaluation.scorer.static_policies.best_certified_mode

    def get_uncompiled_policy(name: str) -> Policy | None:
        policy = evaluation.policies.get(name)
        return replace(policy, decision_cost=study_tree.decision_cost) if policy else None

    def score_step(step: str, reference_index: int, learned: Policy | None) -> Correction:
        learned_speedup = _compute_speedup(matrix, learned, reference_index) if learned else None
        rule_speedup = _compute_speedup(matrix, rule, reference_index)
        return Correction(step, rule_speedup, learned_speedup, matrix.modes[reference_index])

    fair_baseline = score_step("Give the baseline what the other modes have", matrix.baseline, study_tree)
    if study_index == matrix.baseline:
        fair_baseline = replace(fair_baseline, rule=None, learned=None)
    study_speedups = [_compute_study_speedup(matrix, policy) for policy in (rule, study_tree)]
    return [
        Correction("As the study scores", study_speedups[0], study_speedups[1], matrix.modes[study_index]),
        score_step("Divide mean latencies, not each request's", study_index, study_tree),
        fair_baseline,
        score_step("Score the tree on unseen requests", matrix.baseline, get_uncompiled_policy(WINNER_TREE)),
        score_step("Learn costs, not winners", matrix.baseline, get_uncompiled_policy("tree")),
        score_step("Compile the decision", matrix.baseline, evaluation.policies.get("tree")),
        score_step("Compare with the best single mode", best_index, evaluation.policies.get("tree")),
    ]


def _apply_certification(constrained: EvaluationResult, unconstrained: EvaluationResult) -> Correction:
    matrix = constrained.matrix
    best_index = constrained.scorer.static_policies.best_certified_mode
    rule_speedup = None
    if constrained.metrics["rule"].quality.is_certified:
        # This is the policy of the other corrections, so that every step charges the same decision time.
        rule_speedup = _compute_speedup(matrix, unconstrained.policies["rule"], best_index)
    table = constrained.policies.get("table")
    learned_speedup = _compute_speedup(matrix, table, best_index) if table else None
    return Correction("Use only what is certified", rule_speedup, learned_speedup, matrix.modes[best_index])


def _compute_speedup(matrix: Matrix, policy: Policy, reference_index: int) -> float | None:
    """Return the ratio of the mean latencies of the mode at `reference_index` and of `policy`."""
    return compute_ratio(matrix.latency_ms[:, reference_index], policy.compute_latency_ms(matrix), matrix).value


def _compute_study_speedup(matrix: Matrix, policy: Policy) -> float | None:
    """Return the mean of the per-request speed-ups over the study's baseline, which is what the study reports."""
    baseline_ms = matrix.latency_ms[:, _find_study_baseline(matrix)]
    return compute_nanmean(baseline_ms / policy.compute_latency_ms(matrix))


def _compute_accuracy_ratio(matrix: Matrix, policy: Policy) -> float | None:
    """Return the policy's accuracy over that of the study's baseline, each as a mean over tasks."""

    def average_over_tasks(scores: np.ndarray) -> float | None:
        return compute_nanmean(compute_mean_by_index(matrix.tasks, scores, 0))

    accuracy = average_over_tasks(gather_chosen(matrix.score, policy.choices))
    baseline_accuracy = average_over_tasks(matrix.score[:, _find_study_baseline(matrix)])
    if accuracy is None or not baseline_accuracy:
        return None
    return accuracy / baseline_accuracy
