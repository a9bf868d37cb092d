"""The `[vary]` table of an ablation plan."""

from typing import Annotated, Any

import numpy as np
from pydantic import ConfigDict, Field, field_validator

from rrlab.config.base import Settings
from rrlab.errors import InputError, format_names
from rrlab.learn.config import TrainingConfig
from rrlab.learn.cross_validation import FOLD_COUNT
from rrlab.stats.intervals import MIN_GROUPS
from rrlab.traces.matrix import Matrix

LIBRARY_ROUTERS = ("tree", "gbm", "mlp")  # those that `library_inference` can time


class AblationConfig(Settings):
    """One field for each entry of ABLATIONS. For the first three, true means every valid name in turn.

    Any other key is an option of `run`, with the values to try. workflows/ablation_plan.py checks those.
    """

    model_config = ConfigDict(extra="allow")

    drop_feature: bool | list[str] = False
    drop_mode: bool | list[str] = False
    hold_out_task: bool | list[str] = False
    training_size: list[Annotated[int, Field(ge=MIN_GROUPS)]] = []
    tree_depth: list[Annotated[int, Field(ge=0, le=8)]] = []
    seeds: list[Annotated[int, Field(ge=0, lt=2**31 - 3)]] = []
    winner_labels: bool = False
    output_length: bool = False
    library_inference: bool = False
    delay_ms: list[Annotated[float, Field(ge=0)]] = []

    @property
    def enabled_names(self) -> list[str]:
        """List the enabled entries of ABLATIONS, and then the varied options."""
        return [*(name for name in type(self).model_fields if getattr(self, name)), *self.option_values]

    @property
    def option_values(self) -> dict[str, Any]:
        """Return the values of each varied option of `run`. An empty list varies nothing."""
        extra_keys = self.model_extra or {}
        return {name: values for name, values in extra_keys.items() if not isinstance(values, list) or values}

    @field_validator("*")
    @classmethod
    def _reject_repeated_values(cls, values: object) -> object:
        if isinstance(values, list) and len(set(values)) < len(values):
            raise ValueError(f"each value may appear once, got {values}")
        return values


def resolve_ablations(
    ablations: AblationConfig, matrix: Matrix, config: TrainingConfig, location: str
) -> AblationConfig:
    """Check `ablations` against the traces, and return it with each true replaced by the names that it stands for.

    Raises:
        InputError: A name or size is invalid for `matrix`. The message starts with `location`.
    """
    valid_names_by_field = {
        "drop_feature": [*config.features, *config.derived_features],
        "drop_mode": [name for index, name in enumerate(matrix.modes) if index != matrix.baseline],
        "hold_out_task": _list_separable_tasks(matrix),
    }
    resolved_names = {}
    for field_name, valid_names in valid_names_by_field.items():
        requested = getattr(ablations, field_name)
        names = valid_names if requested is True else requested or []
        invalid_names = [name for name in names if name not in valid_names]
        if invalid_names:
            raise InputError(
                f"{location}: vary.{field_name}: invalid value {format_names(invalid_names)}; "
                f"choose from {format_names(valid_names)}"
            )
        resolved_names[field_name] = names

    max_training_size = len(matrix) * (FOLD_COUNT - 1) // FOLD_COUNT
    if max(ablations.training_size, default=0) > max_training_size:
        raise InputError(
            f"{location}: vary.training_size: a fold of these traces trains on at most {max_training_size} requests, "
            f"got {max(ablations.training_size)}"
        )
    if ablations.output_length and np.isnan(matrix.output_tokens[:, matrix.baseline]).all():
        raise InputError(f"{location}: vary.output_length: needs output_tokens in the baseline's rows")
    if ablations.library_inference and not set(LIBRARY_ROUTERS) & set(config.routers):
        raise InputError(f"{location}: vary.library_inference: needs one of {format_names(LIBRARY_ROUTERS)} in routers")
    return ablations.model_copy(update=resolved_names)


def compute_task_free_mask(matrix: Matrix, task_index: int) -> np.ndarray:
    """Return the requests whose group has no request of the task at `task_index`."""
    return ~np.isin(matrix.groups, matrix.groups[matrix.tasks == task_index])


def _list_separable_tasks(matrix: Matrix) -> list[str]:
    """Return the tasks that leave enough groups to train on when they are held out. Index 0 stands for no task."""
    names = []
    for task_index in range(1, len(matrix.task_names)):
        remaining_groups = np.unique(matrix.groups[compute_task_free_mask(matrix, task_index)])
        if len(remaining_groups) >= MIN_GROUPS:
            names.append(matrix.task_names[task_index])
    return names
