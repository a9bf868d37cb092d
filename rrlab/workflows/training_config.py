"""Build the training configuration from the options, the experiment and the traces."""

from dataclasses import replace

from rrlab.config.experiment import Experiment
from rrlab.errors import InputError, format_names
from rrlab.features.names import FEATURES
from rrlab.learn.config import TrainingConfig
from rrlab.learn.objective import Objective
from rrlab.quality.budget import QualityBudget
from rrlab.quality.lossless import find_lossless_violations
from rrlab.traces.matrix import Matrix
from rrlab.workflows.options import ValidatedOptions
from rrlab.workflows.trace_resolution import ResolvedTraces


def build_training_config(options: ValidatedOptions, resolved: ResolvedTraces, matrix: Matrix) -> TrainingConfig:
    """Select the features and the lossless modes, and check the objective and the memory limit against `matrix`.

    A mode that is declared lossless but whose scores or outputs contradict that is treated as lossy.

    Raises:
        InputError: The traces lack a feature, a mode or a measurement that the options require.
    """
    features = _select_features(options, resolved, matrix)
    declared_modes = list_declared_lossless_modes(options, resolved.sources.experiment, matrix)
    violating_modes = find_lossless_violations(matrix, declared_modes)
    objective = _build_objective(options)
    objective.validate_matrix(matrix)
    if options.memory_mb:
        _check_memory_limit(matrix, options.memory_mb)
    return TrainingConfig(
        features=tuple(dict.fromkeys(features)),
        lossless=tuple(mode for mode in declared_modes if mode not in violating_modes),
        routers=options.router_names,
        derived_features=tuple(options.feature_plugins),
        rule=resolved.rule,
        objective=objective,
        budget=_build_budget(options),
        hyperparameters=options.params,
        memory_mb=options.memory_mb,
        allow_unproven=options.allow_unproven,
        seed=options.seed,
    )


def list_declared_lossless_modes(options: ValidatedOptions, experiment: Experiment | None, matrix: Matrix) -> list[str]:
    """List the modes other than the baseline that the options or the experiment declare lossless, in matrix order.

    Raises:
        InputError: `options.lossless` names a mode that the traces lack.
    """
    unknown_modes = [mode for mode in options.lossless if mode not in matrix.modes]
    if unknown_modes:
        raise InputError(
            f"{matrix.source}: no mode {format_names(unknown_modes)} to call lossless. "
            f"The modes are {format_names(matrix.modes)}"
        )
    baseline = matrix.modes[matrix.baseline]
    declared_modes = set(options.lossless)
    if experiment:
        # These modes share one output distribution, so the declaration holds if any of them is the baseline.
        equivalent_modes = {str(experiment.baseline), *experiment.lossless_modes}
        if baseline in equivalent_modes:
            declared_modes |= equivalent_modes
    return [mode for mode in matrix.modes if mode in declared_modes and mode != baseline]


def _select_features(options: ValidatedOptions, resolved: ResolvedTraces, matrix: Matrix) -> list[str]:
    """Return the requested columns, none if `options.features` is empty, and otherwise the standard ones present."""
    missing_names = [name for name in options.feature_columns if name not in matrix.features]
    if missing_names:
        raise InputError(
            f"{matrix.source}: no values for feature {format_names(missing_names)}; "
            f"the columns are {format_names(resolved.table)}"
        )
    if options.feature_columns or options.features == []:
        return options.feature_columns
    features = [name for name in FEATURES if name in matrix.features]
    experiment = resolved.sources.experiment
    if experiment and not experiment.tokenizer and "prompt_chars" in features:
        # The server counted these tokens in its response. Before a request is sent, only its characters are known.
        return [name for name in features if name != "prompt_tokens"]
    return features


def _build_budget(options: ValidatedOptions) -> QualityBudget:
    budget = QualityBudget(
        max_drop_pp=options.max_drop,
        confidence=options.confidence,
        per_task=options.per_task,
        max_disagreement=options.max_disagreement,
    )
    if options.min_similarity is None:
        return budget
    return replace(budget, min_similarity=options.min_similarity, min_similarity_given=True)


def _build_objective(options: ValidatedOptions) -> Objective:
    energy_weight = options.energy_weight
    if energy_weight is None:
        energy_weight = 1.0 if options.objective == "energy" else 0.0
    return Objective(energy_weight, options.max_p95_ms, options.max_ttft_ms, options.max_tpot_ms)


def _check_memory_limit(matrix: Matrix, limit_mb: float) -> None:
    unsized_modes = [mode for mode in matrix.modes if mode not in matrix.memory_mb]
    if unsized_modes:
        raise InputError(
            f"{matrix.source}: a memory limit needs `memory_mb` for every mode; {format_names(unsized_modes)} lack it"
        )
    baseline_mb = matrix.compute_memory_mb([matrix.baseline])
    if baseline_mb > limit_mb:
        raise InputError(
            f"options: memory_mb is {limit_mb:,g}, but the baseline, which is the fallback mode, "
            f"needs {baseline_mb:,.0f} MB"
        )
