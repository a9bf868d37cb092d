"""`rrlab compare`: show the effect of replacing one router by another."""

from typing import TYPE_CHECKING, Unpack

import pandas as pd

from rrlab.evaluate.comparison import RouterComparison, compare_evaluations
from rrlab.evaluate.function_policy import RouteFunction
from rrlab.evaluate.summary import tabulate_metrics
from rrlab.report.result_summary import ResultSummary
from rrlab.report.router_evaluation import summarize_router_comparison
from rrlab.routers.base import Router
from rrlab.routers.io import RouterSource
from rrlab.workflows.evaluate import UNUSED_OPTION_NAMES, evaluate_routers
from rrlab.workflows.keywords import RunOptions, expand_run_options
from rrlab.workflows.options import ValidatedOptions, parse_options
from rrlab.workflows.result import ResultDict

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ComparisonResultDict(ResultDict):
    """The result of `compare`. `pandas.DataFrame(result["moves"])` tabulates the requests that change mode."""

    def __init__(self, comparison: RouterComparison) -> None:
        super().__init__(comparison.to_dict())
        self._comparison = comparison
        self._metrics = {"old": comparison.old.metrics, "new": comparison.new.metrics}

    @property
    def router(self) -> Router | RouteFunction:
        """Return a copy of the router `new` with its verdict on these traces, or the function `new`."""
        return self._comparison.new.router

    def to_frame(self) -> pd.DataFrame:
        """Return the rows "old" and "new", with the columns of policies.csv."""
        return tabulate_metrics(self._metrics, self._comparison.new.baseline_name)

    def plot(self) -> Figure:
        """Plot the speed-up of both routers against their quality, with the quality limits."""
        from rrlab.report.tradeoff_figure import build_tradeoff_figure

        new = self._comparison.new
        return build_tradeoff_figure(self._metrics, new.baseline_name, budget=new.budget)

    def _build_summary(self) -> ResultSummary:
        return summarize_router_comparison(self._comparison)


@expand_run_options(omit=UNUSED_OPTION_NAMES)
def compare(
    old: RouterSource | RouteFunction, new: RouterSource | RouteFunction, **options: Unpack[RunOptions]
) -> ComparisonResultDict:
    """Report which requests change mode if `new` replaces `old`, and what that costs.

    Args:
        old: The current router, in any form that `evaluate_router` takes.
        new: Its replacement.
        traces: The trace table, as a path or a DataFrame. Required.
        baseline: The mode that both routers are compared with. Required.
        features: The columns of your own to pass to a function that takes `**features`.

    Returns:
        `moved_share`; `speedup` of `new` over `old` and `speedup_ci`; the mean `latency_delta_ms`, `energy_delta_j` and
        `score_delta_pp`; `moves`, with the same means for each pair of modes; and the records `old` and `new`.

    Raises:
        InputError: As for `evaluate_router`.
    """
    return ComparisonResultDict(compare_routers(old, new, parse_options(options)))


def compare_routers(
    old: RouterSource | RouteFunction, new: RouterSource | RouteFunction, options: ValidatedOptions
) -> RouterComparison:
    """Do the work of `compare` with validated options."""
    old_evaluation, new_evaluation = evaluate_routers([old, new], options)
    return compare_evaluations(old_evaluation, new_evaluation)
