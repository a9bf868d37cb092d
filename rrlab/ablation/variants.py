"""The variants of each ablation. Each generator takes the unchanged run and the ablation's value in `[vary]`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rrlab.ablation.config import compute_task_free_mask
from rrlab.ablation.results import BreakEven, Observation, Setting
from rrlab.evaluate.evaluation import EvaluationResult, evaluate_policies
from rrlab.evaluate.metrics import PolicyMetrics
from rrlab.evaluate.overhead import time_route_calls
from rrlab.evaluate.policy import BEST_STATIC_POLICY, RULE_POLICY, STATIC_PREFIX, shorten_policy_name
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.evaluate.summary import PolicySummary
from rrlab.features.names import TASK
from rrlab.learn.config import TrainingConfig
from rrlab.learn.cross_validation import FOLD_COUNT, train_routers
from rrlab.quality.result import QualityResult
from rrlab.stats.splits import assign_split_positions
from rrlab.traces.matrix import Matrix, gather_chosen

# These are import paths, so that scikit-learn and LightGBM load only for the ablations that use them.
WINNER_CLASSIFIERS = {
    "tree": "rrlab.learn.trainers.classifiers:winner_tree",
    "gbm": "rrlab.learn.trainers.classifiers:winner_gbm",
}
PREDICTED_OUTPUT_TOKENS = "rrlab.learn.output_length:predicted_output_tokens"

type Observations = dict[str, Observation]  # by policy


@dataclass(frozen=True)
class Variant:
    """One setting of an ablation, for one seed."""

    setting: Setting
    observations: Observations | Callable[[], Observations]  # or a job that computes them on any worker


def generate_feature_drops(base: EvaluationResult, feature_names: list[str]) -> Iterator[Variant]:
    yield Variant("none", observe_policies(base))
    for name in feature_names:
        config = replace(
            base.config,
            features=_remove_name(base.config.features, name),
            derived_features=_remove_name(base.config.derived_features, name),
        )
        yield Variant(name, _create_job(base, config))


def generate_mode_drops(base: EvaluationResult, mode_names: list[str]) -> Iterator[Variant]:
    """Drop a mode by clearing its measurements, which keeps every mode's index. A rule that uses it has no row."""
    yield Variant("none", observe_policies(base))
    rule_modes = base.metrics[RULE_POLICY].mode_share if RULE_POLICY in base.metrics else {}
    for name in mode_names:
        job = _create_job(base, base.config, _clear_mode(base.matrix, name))
        yield Variant(name, partial(_omit_rule, job) if name in rule_modes else job)


def generate_task_holdouts(base: EvaluationResult, task_names: list[str]) -> Iterator[Variant]:
    config = replace(base.config, features=_remove_name(base.config.features, TASK))
    for name in task_names:
        yield Variant(name, partial(_evaluate_held_out_task, base.matrix, config, base.matrix.task_names.index(name)))


def generate_training_sizes(base: EvaluationResult, sizes: list[int]) -> Iterator[Variant]:
    matrix = base.matrix
    positions = assign_split_positions(matrix.groups, matrix.tasks, base.config.seed + 3)
    for size in sizes:
        # Each fold trains on the other folds' trainable requests, which must include a group for every fold.
        trainable_share = max(size * FOLD_COUNT / (FOLD_COUNT - 1) / len(matrix), FOLD_COUNT / matrix.group_count)
        yield Variant(size, partial(_create_job(base, base.config), trainable_mask=positions <= trainable_share))


def generate_tree_depths(base: EvaluationResult, depths: list[int]) -> Iterator[Variant]:
    for depth in depths:
        config = replace(base.config, hyperparameters=base.config.hyperparameters.override("tree", {"depth": depth}))
        yield Variant(depth, _create_routers_job(base, config, {"tree": "tree"}))


def generate_seeds(base: EvaluationResult, seeds: list[int]) -> Iterator[Variant]:
    for seed in seeds:
        if seed == base.config.seed:
            yield Variant(str(seed), observe_policies(base))
        else:
            yield Variant(str(seed), _create_job(base, replace(base.config, seed=seed)))


def generate_training_targets(base: EvaluationResult, _enabled: bool) -> Iterator[Variant]:
    cost_learners = {name: name for name in WINNER_CLASSIFIERS}
    yield Variant("costs", _create_routers_job(base, base.config, cost_learners))
    yield Variant("winner labels", _create_routers_job(base, base.config, WINNER_CLASSIFIERS))


def generate_output_length_features(base: EvaluationResult, _enabled: bool) -> Iterator[Variant]:
    matrix = base.matrix
    config = base.config
    yield Variant("unknown", observe_policies(base))

    derived_features = (*_remove_name(config.derived_features, PREDICTED_OUTPUT_TOKENS), PREDICTED_OUTPUT_TOKENS)
    yield Variant("predicted", _create_job(base, replace(config, derived_features=derived_features)))

    hindsight_features = matrix.features.assign(output_tokens=matrix.output_tokens[:, matrix.baseline])
    hindsight_matrix = replace(matrix, features=hindsight_features)
    hindsight_config = replace(config, features=(*config.features, "output_tokens"))
    yield Variant("true (hindsight bound)", _create_job(base, hindsight_config, hindsight_matrix))


def generate_inference_backends(base: EvaluationResult, _enabled: bool) -> Iterator[Variant]:
    from rrlab.ablation.library_inference import build_library_routes  # It imports PyTorch and LightGBM.

    measured_mask = ~np.isnan(base.scorer.costs[:, base.matrix.baseline])
    fitting = base.config.create_fitting(base.matrix.select_requests(measured_mask))
    routes = build_library_routes(fitting, base.config.hyperparameters)
    names = [name for name in routes if name in base.trained]
    compiled = observe_policies(base, {name: name for name in names})
    yield Variant("compiled", compiled)
    library = {
        name: _observe_with_route_time(base, name, time_route_calls(routes[name], fitting.features)) for name in names
    }
    yield Variant("library", compiled | library)


def generate_decision_delays(base: EvaluationResult, delays_ms: list[float]) -> Iterator[Variant]:
    names = [name for name in (RULE_POLICY, *base.trained) if name in base.policies]
    for delay_ms in delays_ms:
        observations = observe_policies(base)
        for name in names:
            route_us = base.policies[name].decision_cost.route_us + 1000 * delay_ms
            observation = _observe_with_route_time(base, name, route_us)
            observations[shorten_policy_name(name)] = replace(observation, break_even=_compute_break_even(base, name))
        yield Variant(delay_ms, observations)


def observe_policies(
    evaluation: EvaluationResult, routers_by_label: dict[str, str] | None = None, load_name: str | None = None
) -> Observations:
    """Return the best certified single mode, the hand-written rule if there is one, and the trained routers.

    Args:
        evaluation: The scored policies.
        routers_by_label: The trained routers to include. The default is all, under their own names.
        load_name: The measured load to report. The default is the mean over all loads.
    """
    scorer = evaluation.scorer
    if load_name is not None:
        scorer = scorer.isolate_load(next(load for load in scorer.loads if load.name == load_name))
    names = {BEST_STATIC_POLICY: STATIC_PREFIX + evaluation.matrix.modes[scorer.static_policies.best_certified_mode]}
    if RULE_POLICY in evaluation.policies:
        names[RULE_POLICY] = RULE_POLICY
    names |= routers_by_label or {shorten_policy_name(name): name for name in evaluation.trained}
    observations = {}
    for label, name in names.items():
        metrics = evaluation.metrics[name]
        observations[label] = _observe(scorer, metrics if load_name is None else metrics.by_load[load_name])
    return observations


def evaluate_variant(
    matrix: Matrix,
    config: TrainingConfig,
    rule_quality: QualityResult | None,
    routers_by_label: dict[str, str] | None = None,
    trainable_mask: np.ndarray | None = None,
) -> Observations:
    """Train and score as `evaluate_policies` does, and return `observe_policies` of the result."""
    evaluation = evaluate_policies(matrix, config, trainable_mask, rule_quality=rule_quality)
    return observe_policies(evaluation, routers_by_label)


def _create_job(base: EvaluationResult, config: TrainingConfig, matrix: Matrix | None = None) -> partial[Observations]:
    """Return a job that trains with `config`. The hand-written rule is unchanged, so it keeps its verdict in `base`."""
    rule_quality = base.policies[RULE_POLICY].quality if RULE_POLICY in base.policies else None
    return partial(evaluate_variant, base.matrix if matrix is None else matrix, config, rule_quality)


def _create_routers_job(
    base: EvaluationResult, config: TrainingConfig, routers_by_label: dict[str, str]
) -> partial[Observations]:
    """Return a job that trains the given routers instead of `config.routers`, and reports them by label."""
    job = _create_job(base, replace(config, routers=tuple(routers_by_label.values())))
    return partial(job, routers_by_label=routers_by_label)


def _omit_rule(job: Callable[[], Observations]) -> Observations:
    return {policy: observation for policy, observation in job().items() if policy != RULE_POLICY}


def _observe(scorer: PolicyScorer, metrics: PolicyMetrics) -> Observation:
    matrix = scorer.matrix
    summary = PolicySummary.from_metrics(metrics, matrix.modes[matrix.baseline])
    return Observation(summary, scorer.config.seed, scorer.config.budget.max_drop_pp)


def _clear_mode(matrix: Matrix, mode: str) -> Matrix:
    """Return `matrix` without the outcomes of `mode`, which also leaves its distribution and so shares no evidence."""
    is_cleared = np.array(matrix.modes) == mode

    def clear_column(outcomes: np.ndarray) -> np.ndarray:
        return np.where(is_cleared, np.nan, outcomes)

    return replace(
        matrix,
        latency_ms=clear_column(matrix.latency_ms),
        energy_j=clear_column(matrix.energy_j),
        score=clear_column(matrix.score),
        similarity=clear_column(matrix.similarity),
        compared_tokens=clear_column(matrix.compared_tokens),
        disagreeing_tokens=clear_column(matrix.disagreeing_tokens),
        failure_rate=clear_column(matrix.failure_rate),
        defect_rates={defect: clear_column(rates) for defect, rates in matrix.defect_rates.items()},
        distributions=tuple(np.where(is_cleared, "", matrix.distributions).tolist()),
    )


def _remove_name(names: tuple[str, ...], removed_name: str) -> tuple[str, ...]:
    return tuple(name for name in names if name != removed_name)


def _evaluate_held_out_task(matrix: Matrix, config: TrainingConfig, task_index: int) -> Observations:
    scorer = PolicyScorer(matrix.select_requests(matrix.tasks == task_index), config)
    policies = {BEST_STATIC_POLICY: scorer.static_policies.get_policy(scorer.static_policies.best_certified_mode)}
    if config.rule:
        policies[RULE_POLICY] = scorer.create_policy(config.rule, is_untestable=config.rule_untestable)
    trained_routers = train_routers(matrix.select_requests(compute_task_free_mask(matrix, task_index)), config)
    for name, trained in trained_routers.items():
        policies[shorten_policy_name(name)] = scorer.create_policy(trained.router, name)
    return {name: _observe(scorer, scorer.score_policy(policy, len(policies))) for name, policy in policies.items()}


def _observe_with_route_time(base: EvaluationResult, policy_name: str, route_us: float) -> Observation:
    policy = base.policies[policy_name]
    decision_cost = replace(policy.decision_cost, route_us=route_us)
    metrics = base.scorer.score_policy(replace(policy, decision_cost=decision_cost), base.comparison_count)
    return _observe(base.scorer, metrics)


def _compute_break_even(base: EvaluationResult, policy_name: str) -> BreakEven:
    latency_ms = base.matrix.latency_ms
    policy = base.policies[policy_name]
    chosen_ms = gather_chosen(latency_ms, policy.choices)
    static_index = base.scorer.static_policies.select_reference_mode(policy.quality)
    return BreakEven(
        vs_baseline_ms=base.matrix.compute_mean(latency_ms[:, base.matrix.baseline] - chosen_ms),
        vs_static_ms=base.matrix.compute_mean(latency_ms[:, static_index] - chosen_ms),
    )
