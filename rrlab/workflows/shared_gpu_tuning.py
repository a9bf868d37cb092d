"""The steps of `rrlab tune` that simulate a table's engines on one GPU."""

from collections.abc import Callable

from rrlab.deploy.demand import DeploymentOptions, reproduce_load, resolve_target
from rrlab.deploy.load_thresholds import choose_load_thresholds
from rrlab.deploy.prediction import GainPredictor
from rrlab.deploy.tables import count_engines
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.routers.rule_table import RuleTable
from rrlab.tuning.holdout import HoldoutSplit
from rrlab.tuning.results import DeployedGain
from rrlab.workflows.deployment import describe_hardware
from rrlab.workflows.inputs import PreparedInputs


class SharedGpuTuning:
    """Chooses thresholds on the requests that the search sees, and predicts gains on all requests.

    Raises:
        InputError: `options` names a load that the traces lack.
    """

    def __init__(self, inputs: PreparedInputs, split: HoldoutSplit, options: DeploymentOptions) -> None:
        self._table = inputs.resolved.table
        self._hardware = describe_hardware(inputs.resolved.metadata, inputs.resolved.sources.experiment)
        self._scorer = PolicyScorer(inputs.matrix, inputs.config)
        self._search_scorer = PolicyScorer(split.search_matrix, inputs.config)
        self._target = resolve_target(self._scorer, options)

    def choose_thresholds(self, table: RuleTable, is_permitted: Callable[[RuleTable], bool]) -> RuleTable:
        """Return `table` with its thresholds on `concurrency` chosen by simulation."""
        scorer = self._search_scorer
        if self._target.load.name not in [load.name for load in scorer.loads]:
            return table
        # The profiles come from all rows, since a load cannot be replayed with some of its requests missing.
        predictor = GainPredictor(scorer, self._table, self._hardware)
        return choose_load_thresholds(scorer, predictor, self._target, table, is_permitted)

    def predict_gains(self, table: RuleTable) -> list[DeployedGain] | None:
        """Return the gain under each measured load and the user's, or None if engines overlap unpredictably.

        The list is empty if `table` needs one engine, so that its scored figures hold as they are.
        """
        scorer = self._scorer
        modes = scorer.matrix.modes
        if count_engines(scorer, [modes.index(mode) for mode in table.modes if mode in modes]) == 1:
            return []
        predictor = GainPredictor(scorer, self._table, self._hardware)
        if predictor.create_simulator(table, set()) is None:
            return None
        demands = {load.name: reproduce_load(load, 1) for load in scorer.loads}
        demands[self._target.name] = self._target.demand
        predictions = {
            name: predictor.predict_gain(table, "the tuned table", name, demand)
            for name, demand in demands.items()
            if demand
        }
        return [
            DeployedGain(
                name, entry.best_static_mode, None if entry.ignores_sharing else entry.gain.value, entry.is_simulated
            )
            for name, entry in predictions.items()
        ]
