"""Search the modes and thresholds of a hand-written rule table, keeping its structure."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from optuna.trial import BaseTrial

from rrlab.errors import InputError
from rrlab.evaluate.untested_rules import find_untested_rules
from rrlab.features.names import TASK
from rrlab.learn.calibration.calibrator import Calibrator
from rrlab.learn.calibration.penalties import RISK_LEVELS, QualityPenalties
from rrlab.learn.context import TrainingContext
from rrlab.learn.coordinate_descent import CoordinateDescent, Threshold, remove_stale_notes
from rrlab.learn.inference import route_matrix
from rrlab.learn.trainers.base import RouterFactory, Trainer
from rrlab.quality.budget import QualityMetric
from rrlab.quality.result import QualityResult, QualityStatus
from rrlab.routers.feature_batch import FeatureBatch
from rrlab.routers.rule_table import RuleTable
from rrlab.traces.matrix import Matrix, gather_chosen
from rrlab.tuning.constraints import SearchConstraints, list_rule_labels
from rrlab.tuning.restoration import restore_ineffective_thresholds
from rrlab.tuning.rule_space import IndexSpace, RuleTableSpace, ValueSpace
from rrlab.tuning.search import StudyRunner

SEARCH_RISK_LEVEL = 0.6  # about where calibration usually stops


class RefinementTrainer(Trainer[None]):
    """Refines each of `initial_tables` by coordinate descent under the given penalties, and returns the best."""

    name = "tuned"
    reads_derived_features = False

    def __init__(
        self, descent: CoordinateDescent, allowed_mask: np.ndarray, initial_tables: Sequence[RuleTable]
    ) -> None:
        self._descent = descent
        self._allowed_mask = allowed_mask
        self._initial_tables = initial_tables

    def fit(self, context: TrainingContext, hyperparameters: None) -> RouterFactory:
        return partial(self.refine_tables, context)

    def refine_tables(self, context: TrainingContext, penalties: QualityPenalties) -> RuleTable:
        costs = context.compute_penalized_costs(penalties)
        allowed_mask = _narrow_modes(self._allowed_mask, penalties.allowed_mask.any(axis=0))
        tables = [self._descent.fit(costs, table, allowed_mask) for table in self._initial_tables]
        # Rounding lets a tie go to the first table, which has the author's values.
        return min(tables, key=lambda table: round(_compute_mean_costs(table, context.matrix, [costs])[0], 9))


class RuleTuner:
    """Searches the tables that have the structure of `table`, on the fitting requests of `calibrator`.

    Every table that it returns satisfies `constraints`.

    Attributes:
        untested_rules: The rules of `table` that no request of `search_matrix` can match, by index. They are left out
            of the search.
    """

    def __init__(
        self, table: RuleTable, calibrator: Calibrator, search_matrix: Matrix, constraints: SearchConstraints
    ) -> None:
        self._original_table = table
        self._constraints = constraints
        table = constraints.project_table(table)
        self._calibrator = calibrator
        self._context = calibrator.context
        modes = self._context.modes
        self._safe_modes = {modes[index] for index in np.flatnonzero(calibrator.evaluator.safe_mask)}
        self.untested_rules = find_untested_rules(table, search_matrix)
        rule_indices = [index for index in range(len(table.rules_with_default)) if index not in self.untested_rules]
        template = RuleTable([table.rules[index] for index in rule_indices[:-1]], table.default)
        self._template_constraints = constraints.select_rules(rule_indices)
        labels = list_rule_labels(table)
        self._rule_labels = [labels[index] for index in rule_indices]
        batch = FeatureBatch(self._context.matrix.features)
        self._descent = CoordinateDescent(template, batch, modes, self._template_constraints.intervals)
        self._allowed_mask = self._build_allowed_mask(table, template)

    @property
    def has_untested_lossy_rule(self) -> bool:
        return any(rule.mode not in self._safe_modes for rule in self.untested_rules.values())

    def search_trainer(self, runner: StudyRunner) -> RefinementTrainer:
        """Run one study over the whole space, and return a trainer that refines its best table and the author's."""
        penalties = self._calibrator.compute_penalties(SEARCH_RISK_LEVEL, certifiable=self._calibrator.calibrate)
        costs = self._context.compute_penalized_costs(penalties)
        template = self._descent.template
        initial_tables = [template, self._descent.fit(costs, allowed_mask=self._allowed_mask)]
        best_tables = self._search_tables(runner, "rule", [costs], initial_tables)
        return RefinementTrainer(
            self._descent, self._allowed_mask, [template, *map(self._round_thresholds, best_tables)]
        )

    def search_front(self, runner: StudyRunner, trainer: RefinementTrainer) -> list[RuleTable]:
        """Return the Pareto-optimal tables in latency, energy and quality, as far as each was measured."""
        costs_by_metric = self._compute_front_costs()
        cost_matrices = list(costs_by_metric.values())
        initial_tables = []
        for risk_level in RISK_LEVELS[::3]:
            penalties = self._calibrator.compute_penalties(risk_level, certifiable=False)
            initial_tables.append(trainer.refine_tables(self._context, penalties))
        initial_tables += [self._descent.fit(costs, allowed_mask=self._allowed_mask) for costs in cost_matrices]
        return self._search_tables(runner, "front", cost_matrices, initial_tables, list(costs_by_metric))

    def is_permitted(self, table: RuleTable) -> bool:
        """Return whether a complete table satisfies the constraints, and has `untested_rules` unchanged."""
        keeps_untested_rules = all(table.rules[index].when == rule.when for index, rule in self.untested_rules.items())
        return keeps_untested_rules and self._constraints.is_satisfied_by(table)

    def complete_table(self, table: RuleTable) -> RuleTable:
        """Return a searched table with `untested_rules` at their original indices, and without stale notes.

        A threshold has the author's value wherever that changes no request's mode, so the verdict stays the same.
        """
        features = self._calibrator.evaluator.matrix.features
        rules = list(restore_ineffective_thresholds(table, self._descent.template, FeatureBatch(features)).rules)
        for index, rule in self.untested_rules.items():
            rules.insert(index, rule)
        return remove_stale_notes(RuleTable(rules, table.default), self._original_table)

    def adjust_quality(self, table: RuleTable, quality: QualityResult) -> QualityResult:
        """Return what `quality`, the test of a searched table, shows about `table`, which is its complete form."""
        if self.has_untested_lossy_rule and quality.quality is not QualityStatus.VIOLATED:
            return QualityResult(QualityStatus.UNMEASURED)
        return self._calibrator.discount_inherited_fit(table, quality)

    def _build_allowed_mask(self, table: RuleTable, template: RuleTable) -> np.ndarray:
        """Return the modes that each rule of `template` may use, with a last row for the default."""
        modes = self._context.modes
        evaluator = self._calibrator.evaluator
        # A mode of unmeasured quality is allowed only if the author already uses it.
        usable_mask = ~evaluator.unmeasured_mask.all(axis=0) | np.isin(modes, table.modes)
        usable_mask |= self._calibrator.config.allow_unproven
        rows = []
        for rule in template.rules_with_default:
            # Where the author sends unknown tasks to a safe mode, they stay on a safe mode.
            receives_unknown_tasks = TASK in table.features and TASK not in rule.when
            is_lossy = rule.mode in modes and rule.mode not in self._safe_modes
            rows.append(evaluator.safe_mask if receives_unknown_tasks and not is_lossy else usable_mask)
        allowed_mask = np.array(rows) & self._context.regions.eligible_mask.any(axis=0)
        for rule_index, names in self._template_constraints.modes.items():
            permitted_mask = np.isin(modes, names)
            if not permitted_mask.any():
                label = self._rule_labels[rule_index]
                raise InputError(f"options: freeze: {label}.mode is {names[0]!r}, which the traces lack")
            allowed_mask[rule_index] = _narrow_modes(permitted_mask, allowed_mask[rule_index])
        return allowed_mask

    def _round_thresholds(self, table: RuleTable) -> RuleTable:
        """Move each threshold to the author's value or the round one that splits the requests most similarly."""
        values = {
            threshold: self._find_similar_value(threshold, threshold.get_value(table))
            for threshold in self._descent.candidate_values
        }
        return self._template_constraints.replace_thresholds(table, values)

    def _find_similar_value(self, threshold: Threshold, value: float) -> float:
        descent = self._descent
        candidates = [threshold.get_value(descent.template), *descent.candidate_values[threshold]]
        features = np.sort(descent.batch.get_numbers(threshold.feature))
        ranks = np.searchsorted(features, [value, *candidates], "right" if threshold.side == "max" else "left")
        return candidates[np.abs(ranks[1:] - ranks[0]).argmin()]

    def _create_space(self, runner: StudyRunner, study_name: str) -> RuleTableSpace:
        if runner.has_parameter(study_name, IndexSpace.FIRST_PARAMETER_NAME):
            return IndexSpace(self._descent, self._allowed_mask)
        return ValueSpace(self._descent, self._allowed_mask, self._template_constraints, self._rule_labels)

    def _compute_front_costs(self) -> dict[str, np.ndarray]:
        """Return a cost for each request and mode, by the name of each objective of the Pareto front."""
        matrix = self._context.matrix
        evaluator = self._context.evaluator
        # A missing measurement must not look cheap.
        costs_by_metric = {"latency_ms": np.nan_to_num(matrix.latency_ms, nan=10 * np.nanmax(matrix.latency_ms))}
        if not np.isnan(matrix.energy_j).all():
            costs_by_metric["energy_j"] = np.nan_to_num(matrix.energy_j, nan=np.nanmax(matrix.energy_j))
        costs_by_metric = {name: matrix.apply_weights(costs) for name, costs in costs_by_metric.items()}
        # Each metric is its own objective, so that a gain in score cannot offset a loss on unscored requests.
        for metric in np.unique(evaluator.metrics):
            losses = np.nan_to_num(evaluator.losses) * (evaluator.metrics == metric)[:, None]
            if losses.any():
                costs_by_metric[f"{QualityMetric(metric).name.lower()}_loss"] = losses
        return costs_by_metric

    def _search_tables(
        self,
        runner: StudyRunner,
        study_name: str,
        cost_matrices: list[np.ndarray],
        initial_tables: list[RuleTable],
        metric_names: Sequence[str] = (),
    ) -> list[RuleTable]:
        space = self._create_space(runner, study_name)
        # The objective is sent to workers, so it must not refer to the tuner.
        objective = partial(_evaluate_trial, space, self._context.matrix, cost_matrices)
        initial_points = [space.encode_table(table) for table in initial_tables]
        best_points = runner.minimize_objective(study_name, objective, initial_points, metric_names)
        return [space.decode_parameters(point) for point in best_points]


def _narrow_modes(mode_mask: np.ndarray, preferred_mask: np.ndarray) -> np.ndarray:
    """Restrict each row of `mode_mask` to `preferred_mask`, unless that leaves the row without a mode."""
    narrowed_mask = mode_mask & preferred_mask
    return np.where(narrowed_mask.any(axis=-1, keepdims=True), narrowed_mask, mode_mask)


def _compute_mean_costs(table: RuleTable, matrix: Matrix, cost_matrices: list[np.ndarray]) -> list[float]:
    choices = route_matrix(table, matrix)
    return [float(gather_chosen(costs, choices).mean()) for costs in cost_matrices]


def _evaluate_trial(
    space: RuleTableSpace, matrix: Matrix, cost_matrices: list[np.ndarray], trial: BaseTrial
) -> list[float]:
    return _compute_mean_costs(space.suggest_table(trial), matrix, cost_matrices)
