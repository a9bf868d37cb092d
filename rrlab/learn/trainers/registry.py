"""The built-in trainers.

To add one, subclass `Trainer` in a new module of this package and add an instance to `TRAINERS`. The valid router
names, the default routers, the router files, the params file and the tuning search spaces all follow from it.
"""

from collections.abc import Collection

from rrlab.learn.trainers.base import CostModelTrainer, Trainer
from rrlab.learn.trainers.gbm import GbmTrainer
from rrlab.learn.trainers.mlp import MlpTrainer
from rrlab.learn.trainers.plugin import PluginTrainer
from rrlab.learn.trainers.rule_tuned import RuleTunedTrainer
from rrlab.learn.trainers.table import TableTrainer
from rrlab.learn.trainers.tree import TreeTrainer

PRIMARY_COST_TRAINER = GbmTrainer()  # its model is fitted in every training, because calibration needs predicted costs

# In the order of reports and of the params file.
TRAINERS: dict[str, Trainer] = {
    trainer.name: trainer
    for trainer in (
        RuleTunedTrainer(),
        TreeTrainer(),
        PRIMARY_COST_TRAINER,
        MlpTrainer(),
        TableTrainer(),
    )
}

RULE_TUNED_ROUTER = RuleTunedTrainer.name
TABLE_ROUTER = TableTrainer.name  # always trained, because it is the router that can be exported
UNCERTIFIED_TABLE_ROUTER = "table-unproven"

ROUTER_NAMES = tuple(TRAINERS)
DEFAULT_ROUTER_NAMES = tuple(name for name in TRAINERS if name != TABLE_ROUTER)
SAVED_ROUTER_NAMES = (*TRAINERS, UNCERTIFIED_TABLE_ROUTER)
TUNABLE_ROUTER_NAMES = tuple(name for name, trainer in TRAINERS.items() if trainer.search_space)


def get_trainer(name: str) -> Trainer:
    """Return the built-in trainer `name`, or else a trainer for the plug-in with that `module:function` path."""
    if name in TRAINERS:
        return TRAINERS[name]
    return PluginTrainer(name)


def select_cost_model_trainers(router_names: Collection[str]) -> list[CostModelTrainer]:
    """Return the trainers whose models predict costs: the primary one, and those among `router_names`."""
    return [
        trainer
        for name, trainer in TRAINERS.items()
        if isinstance(trainer, CostModelTrainer) and (trainer is PRIMARY_COST_TRAINER or name in router_names)
    ]
