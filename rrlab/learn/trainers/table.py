"""The `table` router: a short rule table distilled from the cost models' predictions."""

import numpy as np
import pandas as pd
from pydantic import Field

from rrlab.config.base import Settings
from rrlab.features.names import LOAD_FEATURES, TASK
from rrlab.learn.binning import Binning
from rrlab.learn.calibration.penalties import QualityPenalties
from rrlab.learn.context import TrainingContext
from rrlab.learn.rule_distillation import RuleDistiller
from rrlab.learn.rule_simplification import finalize_table
from rrlab.learn.trainers.base import RouterFactory, Trainer
from rrlab.learn.trainers.mlp import MlpTrainer
from rrlab.routers.feature_batch import FeatureBatch
from rrlab.routers.rule_table import RuleTable

MIN_SAMPLE_SIZE = 6000
MAX_SAMPLE_SIZE = 20_000
SWAP_PROBABILITY = 0.3  # for each feature of a synthetic request


class TableHyperparameters(Settings):
    most_rules: int = Field(default=32, ge=1, le=256)  # the maximum number of rules
    least_gain: float = Field(default=5e-4, gt=0, lt=1)  # the share of the total cost that a rule must save


class TableTrainer(Trainer[TableHyperparameters]):
    name = "table"
    hyperparameter_model = TableHyperparameters
    search_space = {"most_rules": (4, 32), "least_gain": (2e-5, 5e-3)}
    teacher_names = (MlpTrainer.name,)
    reads_derived_features = False  # the table is exported, and must work without any plug-in

    def fit(self, context: TrainingContext, hyperparameters: TableHyperparameters) -> RouterFactory:
        fitting = context.base_fitting
        batch = FeatureBatch(_draw_distillation_sample(context))
        x = fitting.encoding.encode(batch)
        binning = fitting.binning if context.evidence.timed_mask.all() else Binning.from_features(fitting.encoding, x)
        predicted_costs = context.predict_costs(x)
        region_indices = context.regions.locate_requests(batch)
        distiller = RuleDistiller(
            binning,
            binning.assign_bins(x),
            context.modes,
            max_rules=hyperparameters.most_rules - 1,  # one is reserved for sending unseen tasks to a safe mode
            min_gain_share=hyperparameters.least_gain,
            seed=fitting.seed,
        )

        def build_router(penalties: QualityPenalties) -> RuleTable:
            table = distiller.fit(penalties.add_to_costs(predicted_costs, region_indices))
            return finalize_table(table, penalties, context, batch)

        return build_router


def _draw_distillation_sample(context: TrainingContext) -> pd.DataFrame:
    """Return the timed requests in random order, padded with copies that take features from others of their task."""
    features = context.base_fitting.features
    rng = np.random.default_rng(context.base_fitting.seed)
    request_count = len(features)
    sample_size = int(np.clip(request_count, MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE))
    rows = np.resize(rng.permutation(request_count), sample_size)
    is_copy = np.arange(sample_size) >= request_count

    tasks = context.matrix.tasks if TASK in features else np.zeros(request_count, int)
    columns = {}
    for name, values in features.items():
        is_swapped = (rng.random(sample_size) < SWAP_PROBABILITY) & is_copy
        donor_rows = _draw_rows_by_task(tasks, tasks[rows], rng)
        columns[name] = values.array[np.where(is_swapped, donor_rows, rows)]
    sample = pd.DataFrame(columns, index=range(sample_size))
    if context.evidence.timed_mask.all():
        return sample

    # A few timed requests can fit the costs, but are too sparse to show where the quality penalties change.
    evidence = context.evidence.evaluator.matrix
    evidence_rows = _draw_rows_by_task(evidence.tasks, context.matrix.tasks[rows], rng)
    takes_untimed = is_copy & ~context.evidence.timed_mask[evidence_rows]
    for name in features.columns.difference(LOAD_FEATURES):
        untimed_values = pd.Series(evidence.features[name].array[evidence_rows])
        sample[name] = sample[name].mask(takes_untimed & untimed_values.notna(), untimed_values)
    return sample


def _draw_rows_by_task(tasks: np.ndarray, sample_tasks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return, for each of `sample_tasks`, a random index at which `tasks` has that task."""
    task_sizes = np.bincount(tasks)
    task_offsets = task_sizes.cumsum() - task_sizes
    return tasks.argsort(kind="stable")[task_offsets[sample_tasks] + rng.integers(task_sizes[sample_tasks])]
