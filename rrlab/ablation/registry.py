"""The ablations by name. A new one needs a generator in variants.py, an entry here and a field in AblationConfig."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rrlab.ablation import variants
from rrlab.evaluate.evaluation import EvaluationResult

SEEDS_ABLATION = "seeds"


@dataclass(frozen=True)
class Ablation:
    generate_variants: Callable[[EvaluationResult, Any], Iterator[variants.Variant]]
    title: str  # names what varies
    caption: str
    shows_decision_time: bool = False


ABLATIONS = {
    "drop_feature": Ablation(
        variants.generate_feature_drops, "Feature dropped", "Routers trained without one feature."
    ),
    "drop_mode": Ablation(variants.generate_mode_drops, "Mode dropped", "Routers trained without one mode."),
    "hold_out_task": Ablation(
        variants.generate_task_holdouts,
        "Task held out",
        "Routers trained on the other tasks without the task label, and scored on the held-out task alone.",
    ),
    "training_size": Ablation(
        variants.generate_training_sizes, "Training requests", "Routers trained on fewer requests, and scored on all."
    ),
    "tree_depth": Ablation(variants.generate_tree_depths, "Tree depth", "The decision tree's greatest depth."),
    SEEDS_ABLATION: Ablation(
        variants.generate_seeds,
        "Seed",
        "The seed determines the split into fitting and test groups, the folds and the initial weights.",
    ),
    "winner_labels": Ablation(
        variants.generate_training_targets, "Trained on", "Learning every mode's cost, against classifying the winner."
    ),
    "output_length": Ablation(
        variants.generate_output_length_features,
        "Output length",
        "The output's length as a feature. The true length is not known before generation.",
    ),
    "library_inference": Ablation(
        variants.generate_inference_backends,
        "Inference",
        "The same decisions, charged the time of compiled code or of scikit-learn's, LightGBM's and PyTorch's predict.",
        shows_decision_time=True,
    ),
    "delay_ms": Ablation(
        variants.generate_decision_delays,
        "Added delay, ms",
        "A delay added to each decision, and the delay at which each router is as slow as a single mode.",
    ),
}

OPTION_TITLES = {
    "max_drop": "Accuracy limit, points",
    "max_disagreement": "Disagreement limit",
    "min_similarity": "Similarity limit",
    "memory_mb": "Memory limit, MB",
    "rate": "Requests a second",
    "gpus": "GPUs",
}
