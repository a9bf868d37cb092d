"""Post-processing of a learned rule table, to make it safe for unseen tasks and short enough to read."""

from typing import cast

import numpy as np

from rrlab.features.names import TASK
from rrlab.learn.calibration.penalties import QualityPenalties
from rrlab.learn.context import TrainingContext
from rrlab.learn.failures import avoid_failures
from rrlab.routers.conditions import Conditions, Range, intersect_conditions
from rrlab.routers.feature_batch import FeatureBatch
from rrlab.routers.rule_table import Rule, RuleTable


def finalize_table(
    table: RuleTable, penalties: QualityPenalties, context: TrainingContext, batch: FeatureBatch
) -> RuleTable:
    """Restrict `table` to the tasks that `penalties` allow, avoid failing modes, and simplify it on `batch`."""
    mean_costs = context.predicted_costs.mean(axis=0)
    table = restrict_to_allowed_tasks(table, penalties, context.modes, mean_costs)
    # A trainer's thresholds and structure may not match the failure regions exactly.
    is_replacement = penalties.allowed_mask.all(axis=0) & context.evaluator.safe_mask
    replacement_order = [index for index in np.argsort(mean_costs).tolist() if is_replacement[index]]
    return simplify_rules(avoid_failures(table, context.failure_regions, context.modes, replacement_order), batch)


def restrict_to_allowed_tasks(
    table: RuleTable, penalties: QualityPenalties, modes: tuple[str, ...], mean_costs: np.ndarray
) -> RuleTable:
    """Limit each rule to the tasks that its mode is allowed on.

    The remaining requests, which include unseen tasks, go to the mode with the lowest of `mean_costs` among those that
    are allowed everywhere.
    """
    allowed_mask = penalties.allowed_mask
    regions = penalties.regions
    rules = []
    for rule in table.rules_with_default:
        allowed_regions = allowed_mask[:, modes.index(rule.mode)]
        # The last region holds the unseen tasks, so a mode that is allowed there needs no task condition.
        is_unrestricted = allowed_regions[-1] if regions.has_tasks else allowed_regions.any()
        if is_unrestricted:
            rules.append(rule)
            continue
        allowed_tasks = frozenset(
            task for task, is_allowed in zip(regions.tasks, allowed_regions, strict=True) if is_allowed and task
        )
        if allowed_tasks:
            rules.append(rule._replace(when=intersect_conditions({TASK: allowed_tasks}, rule.when)))
    if rules and not rules[-1].when:
        return RuleTable(rules[:-1], rules[-1].mode)
    default_index = int(np.where(allowed_mask.all(axis=0), mean_costs, np.inf).argmin())
    return RuleTable(rules, modes[default_index])


def simplify_rules(table: RuleTable, batch: FeatureBatch) -> RuleTable:
    """Drop conditions, merge rules and drop rules, wherever no request in `batch` changes its mode."""
    editor = _RuleEditor(table, batch)
    for index in reversed(range(len(editor.rules))):
        if not editor.try_edit({index: None}):
            _relax_rule(editor, index)
    for index in reversed(range(len(editor.rules))):
        _merge_into_earlier_rule(editor, index)
    for index in reversed(range(len(editor.rules))):
        editor.try_edit({index: None})
    return RuleTable(_remove_unserved_tasks(editor.rules, batch), table.default)


class _RuleEditor:
    """A list of rules that accepts only the edits that leave every decision on a batch unchanged."""

    def __init__(self, table: RuleTable, batch: FeatureBatch) -> None:
        self.rules = list(table.rules)
        self._batch = batch
        self._modes = table.modes
        self._default_index = self._modes.index(table.default)
        self._match_masks = [batch.match_conditions(rule.when) for rule in self.rules]
        self._expected_choices = self._compute_choices(self.rules, self._match_masks)

    def try_edit(self, conditions_by_index: dict[int, Conditions | None]) -> bool:
        """Replace some rules' conditions, or remove the rules that map to None. Return whether the edit was kept."""
        rules = list(self.rules)
        match_masks = list(self._match_masks)
        for index in sorted(conditions_by_index, reverse=True):
            conditions = conditions_by_index[index]
            if conditions is None:
                del rules[index]
                del match_masks[index]
            else:
                rules[index] = rules[index]._replace(when=conditions)
                match_masks[index] = self._batch.match_conditions(conditions)
        if not np.array_equal(self._compute_choices(rules, match_masks), self._expected_choices):
            return False
        self.rules = rules
        self._match_masks = match_masks
        return True

    def _compute_choices(self, rules: list[Rule], match_masks: list[np.ndarray]) -> np.ndarray:
        choices = np.full(self._batch.request_count, self._default_index, np.int16)
        for rule, match_mask in zip(reversed(rules), reversed(match_masks), strict=True):
            choices += match_mask * (self._modes.index(rule.mode) - choices)  # faster than a masked assignment
        return choices


def _relax_rule(editor: _RuleEditor, index: int) -> None:
    """Remove bounds and conditions from the rule at `index`, one at a time, until the editor accepts no more."""
    is_relaxed = True
    while is_relaxed:
        relaxations = _list_relaxations(editor.rules[index].when)
        is_relaxed = any(editor.try_edit({index: conditions}) for conditions in relaxations if conditions)


def _list_relaxations(conditions: Conditions) -> list[Conditions]:
    """Return `conditions` without each feature, then without each bound. The task stays: it excludes unseen tasks."""
    relaxations = []
    for dropped_feature in conditions:
        if dropped_feature != TASK:
            relaxations.append({name: conditions[name] for name in conditions if name != dropped_feature})
    for name, condition in conditions.items():
        if isinstance(condition, Range) and None not in condition:
            relaxations.append(conditions | {name: Range(min=condition.min)})
            relaxations.append(conditions | {name: Range(max=condition.max)})
    return relaxations


def _merge_into_earlier_rule(editor: _RuleEditor, index: int) -> None:
    """Merge the rule at `index` into the nearest earlier rule with the same mode for which the editor accepts that."""
    rule = editor.rules[index]
    for earlier_index in reversed(range(index)):
        earlier_rule = editor.rules[earlier_index]
        if earlier_rule.mode != rule.mode:
            continue
        merged_conditions = _merge_conditions(earlier_rule.when, rule.when)
        if merged_conditions and editor.try_edit({earlier_index: merged_conditions, index: None}):
            return


def _merge_conditions(first: Conditions, second: Conditions) -> Conditions | None:
    """Return the narrowest conditions that cover both, or None unless they differ in exactly one feature."""
    differing_features = [name for name in first if first[name] != second.get(name)]
    if first.keys() != second.keys() or len(differing_features) != 1:
        return None
    name = differing_features[0]
    first_condition = first[name]
    second_condition = second[name]
    if isinstance(first_condition, Range) and isinstance(second_condition, Range):
        return first | {name: _merge_ranges(first_condition, second_condition)}
    return first | {name: cast(frozenset, first_condition) | cast(frozenset, second_condition)}


def _merge_ranges(first: Range, second: Range) -> Range:
    low = None if first.min is None or second.min is None else min(first.min, second.min)
    high = None if first.max is None or second.max is None else max(first.max, second.max)
    return Range(low, high)


def _remove_unserved_tasks(rules: list[Rule], batch: FeatureBatch) -> list[Rule]:
    """Keep in each rule only the tasks that it serves in `batch`: nothing is known of its effect on the others."""
    first_matches = batch.find_first_match([rule.when for rule in rules])
    narrowed_rules = list(rules)
    for index, rule in enumerate(rules):
        if TASK not in rule.when:
            continue
        tasks = sorted(cast(frozenset[str], rule.when[TASK]))
        served_indices = np.unique(batch.get_label_indices(TASK, tasks)[first_matches == index]).astype(int)
        served_tasks = frozenset(tasks[task_index] for task_index in served_indices)
        narrowed_rules[index] = rule._replace(when=rule.when | {TASK: served_tasks})
    return narrowed_rules
