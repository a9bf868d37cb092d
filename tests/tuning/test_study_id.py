from dataclasses import fields, replace

import pytest

from rrlab.learn.config import TrainingConfig
from rrlab.learn.hyperparameters import Hyperparameters
from rrlab.learn.objective import Objective
from rrlab.quality.budget import QualityBudget
from rrlab.routers.rule_table import RuleTable
from rrlab.tuning.study_id import serialize_config

CONFIG = TrainingConfig(features=("task",))
NON_SEARCH_FIELDS = {"routers", "rule_saw_requests"}  # They change no trial of a study.
CHANGED_VALUES = {
    "features": ("prompt_tokens",),
    "lossless": ("fast",),
    "derived_features": ("module:function",),
    "rule": RuleTable([], "base"),
    "rule_untestable": True,
    "objective": Objective(energy_weight=1.0),
    "budget": QualityBudget(per_task=True),
    "hyperparameters": Hyperparameters().override("tree", {"depth": 2}),
    "memory_mb": 1000.0,
    "allow_unproven": True,
    "seed": 1,
}


def test_serialization_is_stable():
    assert serialize_config(CONFIG) == (
        "(Recipe(features=('task',), lossless=(), routers=(), derived=(), rule=None, rule_untestable=False, "
        "objective=Objective(energy_weight=0.0, max_p95_ms=None, max_ttft_p95_ms=None), "
        "budget=Budget(max_drop_pp=1.5, min_similarity=0.8, confidence=0.95, per_task=False), "
        "params=Params(tree=TreeParams(depth=5, least_leaf=10, evidence=1.0), "
        "gbm=GbmParams(trees=64, leaves=8, learning_rate=0.13, least_leaf=20, l2=10.0), "
        "mlp=MlpParams(members=3, width=32, steps=500, learning_rate=0.02, weight_decay=1.0), "
        "table=TableParams(most_rules=32, least_gain=0.0005)), memory_mb=None, allow_unproven=False, seed=0), None)"
    )


@pytest.mark.parametrize("field_name", sorted({field.name for field in fields(TrainingConfig)} - NON_SEARCH_FIELDS))
def test_every_config_field_changes_serialization(field_name):
    changed_config = replace(CONFIG, **{field_name: CHANGED_VALUES[field_name]})
    assert serialize_config(changed_config) != serialize_config(CONFIG)


@pytest.mark.parametrize("field", [*fields(Objective), *fields(QualityBudget)], ids=lambda field: field.name)
def test_every_objective_and_budget_field_is_serialized(field):
    budget = QualityBudget(max_disagreement=0.03, min_similarity_given=True)
    assert f"{field.name}=" in serialize_config(replace(CONFIG, budget=budget, objective=Objective(max_tpot_p95_ms=50)))


def test_routers_do_not_change_serialization():
    assert serialize_config(replace(CONFIG, routers=("tree",))) == serialize_config(CONFIG)
