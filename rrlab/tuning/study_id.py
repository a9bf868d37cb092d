"""Identify a study by everything that its trials depend on, so that only the same study resumes.

The text that is hashed here is a stored format: if it changes, the studies in users' study.log files restart. It is
therefore spelt out, and does not follow the names of classes or fields. Serialize a new setting only when it differs
from its default.
"""

from collections.abc import Mapping

from rrlab.learn.config import TrainingConfig
from rrlab.learn.hyperparameters import Hyperparameters
from rrlab.quality.budget import QualityBudget
from rrlab.storage.hashing import hash_value
from rrlab.traces.matrix import Matrix
from rrlab.tuning.constraints import SearchConstraints

# These hyperparameters are serialized even at their defaults.
SERIALIZED_HYPERPARAMETERS = {
    "tree": ("depth", "least_leaf", "evidence"),
    "gbm": ("trees", "leaves", "learning_rate", "least_leaf", "l2"),
    "mlp": ("members", "width", "steps", "learning_rate", "weight_decay"),
    "table": ("most_rules", "least_gain"),
}


def compute_study_id(matrix: Matrix, config: TrainingConfig) -> str:
    """Return 16 hexadecimal digits that identify the traces and `config`, apart from `config.routers`."""
    quality_terms = {"baseline": matrix.modes[matrix.baseline], **_get_budget_fields(config)}
    return hash_value([quality_terms, serialize_config(config), matrix.compute_digest()])


def extend_study_id(study_id: str, constraints: SearchConstraints) -> str:
    """Return the ID of the study `study_id` under `constraints`, which is the same ID if there are none."""
    return hash_value([study_id, constraints.serialize()]) if constraints else study_id


def serialize_config(config: TrainingConfig) -> str:
    """Return the text of `config` that enters the study ID."""
    objective_fields = {
        "energy_weight": config.objective.energy_weight,
        "max_p95_ms": config.objective.max_p95_ms,
        "max_ttft_p95_ms": config.objective.max_ttft_p95_ms,
    }
    if config.objective.max_tpot_p95_ms is not None:
        objective_fields["max_tpot_p95_ms"] = config.objective.max_tpot_p95_ms
    rule_content = None if config.rule is None else config.rule.to_dict()
    return (
        f"(Recipe(features={config.features!r}, lossless={config.lossless!r}, routers=(), "
        f"derived={config.derived_features!r}, rule=None, rule_untestable={config.rule_untestable!r}, "
        f"objective=Objective({_serialize_fields(objective_fields)}), "
        f"budget=Budget({_serialize_fields(_get_budget_fields(config))}), "
        f"params=Params({_serialize_hyperparameters(config.hyperparameters)}), "
        f"memory_mb={config.memory_mb!r}, allow_unproven={config.allow_unproven!r}, seed={config.seed!r}), "
        f"{rule_content!r})"
    )


def _get_budget_fields(config: TrainingConfig) -> dict[str, float]:
    budget = config.budget
    fields: dict[str, float] = {
        "max_drop_pp": budget.max_drop_pp,
        "min_similarity": budget.min_similarity,
        "confidence": budget.confidence,
        "per_task": budget.per_task,
    }
    if budget.max_disagreement is not None:
        fields["max_disagreement"] = budget.max_disagreement
    if budget.min_similarity_given and budget.min_similarity == QualityBudget.min_similarity:
        fields["min_similarity_given"] = True  # any other value of `min_similarity` implies it
    return fields


def _serialize_hyperparameters(hyperparameters: Hyperparameters) -> str:
    defaults = Hyperparameters().model_dump()
    values = hyperparameters.model_dump()
    parts = []
    for trainer_name in dict.fromkeys([*SERIALIZED_HYPERPARAMETERS, *values]):
        trainer_values = values[trainer_name]
        fields = {name: trainer_values[name] for name in SERIALIZED_HYPERPARAMETERS.get(trainer_name, ())}
        fields |= {name: value for name, value in trainer_values.items() if value != defaults[trainer_name][name]}
        if fields:
            parts.append(f"{trainer_name}={trainer_name.capitalize()}Params({_serialize_fields(fields)})")
    return ", ".join(parts)


def _serialize_fields(fields: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in fields.items())
