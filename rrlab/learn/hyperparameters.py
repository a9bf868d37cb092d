"""The model of the params file, which has one section per registered trainer that has hyperparameters."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from pydantic import create_model

from rrlab.config.base import Settings
from rrlab.learn.trainers.registry import TRAINERS


def _create_sections_model() -> type[Settings]:
    sections: dict[str, Any] = {
        name: (trainer.hyperparameter_model, trainer.hyperparameter_model())
        for name, trainer in TRAINERS.items()
        if trainer.hyperparameter_model is not None
    }
    return create_model("TrainerSections", __base__=Settings, **sections)


if TYPE_CHECKING:  # a type checker cannot follow a base class that is created at run time
    _TrainerSections = Settings
else:
    _TrainerSections = _create_sections_model()


class Hyperparameters(_TrainerSections):
    """The hyperparameters of every built-in trainer, in fields named after the trainers."""

    def get_for_trainer(self, name: str) -> Any:
        """Return the instance of the trainer's `hyperparameter_model`, or None if `name` has no section."""
        if name not in type(self).model_fields:
            return None
        return getattr(self, name)

    def override(self, name: str, values: Mapping[str, object]) -> Self:
        """Return a copy in which the section of the trainer `name` has `values`. They are not validated."""
        section = self.get_for_trainer(name).model_copy(update=values)
        return self.model_copy(update={name: section})
