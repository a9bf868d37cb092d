"""The result of `rrlab.tune`."""

from dataclasses import asdict
from functools import cached_property

import optuna
import pandas as pd
from matplotlib.figure import Figure
from optuna.storages import BaseStorage

from rrlab.report.result_summary import ResultSummary
from rrlab.report.tuning import build_tuning_summary
from rrlab.report.tuning_figures import build_tuning_figure
from rrlab.routers.base import Router
from rrlab.tuning.results import TuningResult
from rrlab.workflows.inputs import PreparedInputs
from rrlab.workflows.result import ResultDict


class TuningResultDict(ResultDict):
    """The content of tune.json, which displays as the figures before and after tuning."""

    def __init__(self, typed_result: TuningResult, inputs: PreparedInputs, storage: BaseStorage) -> None:
        super().__init__(typed_result.to_dict())
        self.typed_result = typed_result
        self._inputs = inputs
        self._storage = storage

    @cached_property
    def router(self) -> Router:
        """Return the tuned rule table with its verdict, as in tuned.json. Without one, return the first learner."""
        rule = self.typed_result.rule
        if rule is not None:
            return self._inputs.attach_metadata(rule.tuned_table, rule.tuned_quality)
        learner = self.typed_result.learners[0]
        return self._inputs.attach_metadata(learner.router, learner.comparison.after.quality)

    @cached_property
    def studies(self) -> dict[str, optuna.Study]:
        """Return Optuna's studies, by "rule", "front" or the learner's name."""
        study_names = self.typed_result.study_names
        return {key: optuna.load_study(study_name=name, storage=self._storage) for key, name in study_names.items()}

    def to_frame(self) -> pd.DataFrame:
        """Return `before`, `after`, `change` and `is_regression`, indexed by router, load and metric.

        The load is "all" for all requests together. `change` is after / before - 1 for a time or an energy, and
        after - before for any other metric.
        """
        rows = [
            asdict(change) | {"router": tuned.name, "load": change.load or "all"}
            for tuned in self.typed_result.tuned_routers
            for change in tuned.comparison.changes
        ]
        return pd.DataFrame(rows).set_index(["router", "load", "metric"]).sort_index(level=[0, 1], sort_remaining=False)

    def plot(self) -> Figure:
        """Return why each threshold has its value, or the change in each time and energy if there is no threshold."""
        return build_tuning_figure(self.typed_result)

    def _build_summary(self) -> ResultSummary:
        return build_tuning_summary(self.typed_result)
