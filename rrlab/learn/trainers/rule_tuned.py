"""The `rule-tuned` router: a table of a given structure, whose thresholds and modes are fitted."""

from rrlab.features.names import TASK
from rrlab.learn.calibration.penalties import QualityPenalties
from rrlab.learn.context import TrainingContext
from rrlab.learn.coordinate_descent import CoordinateDescent, remove_stale_notes
from rrlab.learn.fitting import Fitting
from rrlab.learn.rule_simplification import finalize_table
from rrlab.learn.trainers.base import RouterFactory, Trainer
from rrlab.routers.conditions import Conditions, Range
from rrlab.routers.feature_batch import FeatureBatch
from rrlab.routers.rule_table import Rule, RuleTable

MAX_DESCENT_REQUESTS = 20_000


class RuleTunedTrainer(Trainer[None]):
    """Fits the user's rule table or, without one, the structure of RequestRouter's."""

    name = "rule-tuned"

    def fit(self, context: TrainingContext, hyperparameters: None) -> RouterFactory:
        baseline = context.modes[context.matrix.baseline]
        template = context.rule or build_requestrouter_template(context.fitting, baseline)
        rows = slice(None, None, 1 + len(context.matrix) // MAX_DESCENT_REQUESTS)
        descent = CoordinateDescent(template, FeatureBatch(context.fitting.features[rows]), context.modes)
        costs = context.imputed_costs[rows]
        region_indices = context.regions.request_regions[rows]
        weights = context.matrix.weights[rows, None]

        def build_router(penalties: QualityPenalties) -> RuleTable:
            table = descent.fit(weights * penalties.add_to_costs(costs, region_indices))
            return remove_stale_notes(finalize_table(table, penalties, context, descent.batch), template)

        return build_router


def build_requestrouter_template(fitting: Fitting, mode: str) -> RuleTable:
    """Return the rules of RequestRouter, limited to the features of `fitting`, with `mode` in every rule."""
    feature_names = fitting.encoding.names
    prompt_feature = "prompt_tokens" if "prompt_tokens" in feature_names else "prompt_chars"
    prefix_feature = "prefix_tokens" if "prefix_tokens" in feature_names else "prefix_chars"
    task_conditions: list[Conditions] = [{TASK: frozenset([task])} for task in fitting.encoding.labels.get(TASK, ())]
    rule_conditions: list[Conditions] = [
        {"concurrency": Range(min=4)},
        {prefix_feature: Range(min=128)},
        {"memory_pressure": Range(min=0.5)},
        *task_conditions,
        {prompt_feature: Range(max=384), "max_tokens": Range(max=64)},
        {"max_tokens": Range(min=128)},
    ]
    rules = []
    for conditions in rule_conditions:
        available_conditions = {name: condition for name, condition in conditions.items() if name in feature_names}
        if available_conditions:
            rules.append(Rule(available_conditions, mode))
    return RuleTable(rules, mode)
