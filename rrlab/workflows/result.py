"""Define the base classes of the results that the public functions return."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import pandas as pd

from rrlab.report.python_wording import reword_summary
from rrlab.report.result_summary import ResultSummary, format_summary_text, render_summary_html
from rrlab.workflows.keywords import RunOptions

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _SummaryDisplay(ABC):
    """Display a result as its summary: as text in a console, and as HTML in a notebook."""

    _exports_table = False  # whether `router` is what the summary calls rules.json

    @abstractmethod
    def _build_summary(self) -> ResultSummary:
        """Return the sentences and the table to display."""

    def __repr__(self) -> str:
        return format_summary_text(self._build_python_summary())

    def _repr_html_(self) -> str:
        return render_summary_html(self._build_python_summary())

    def _build_python_summary(self) -> ResultSummary:
        return reword_summary(self._build_summary(), RunOptions.__optional_keys__, self._exports_table)


class ResultDict(_SummaryDisplay, dict[str, Any]):
    """Hold the dict that a command writes as JSON. `dict(result)`, a copy and a pickle are plain dicts."""

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """Return the main figures as a DataFrame."""

    @abstractmethod
    def plot(self) -> Figure:
        """Return the main plot as a matplotlib figure."""

    def __reduce__(self) -> tuple[type[dict], tuple[dict[str, Any]]]:
        # The attributes of a subclass hold the traces and compiled functions, which are large or cannot be pickled.
        return dict, (dict(self),)


class ResultFrame(_SummaryDisplay, pd.DataFrame):  # type: ignore[misc]
    """Hold the table that a command writes as CSV. A selection, a copy and a pickle are plain DataFrames.

    A subclass lists its attributes in `_metadata`, or pandas treats an assignment as one to a column.
    """

    @abstractmethod
    def _create_figure(self) -> Figure:
        """Return the figure of `plot()`."""

    @property
    def plot(self) -> _FramePlotter:
        """`plot()` returns the main plot as a matplotlib figure. With arguments, it is `DataFrame.plot`."""
        return _FramePlotter(self)

    def to_frame(self) -> pd.DataFrame:
        """Return a copy that is a plain DataFrame."""
        return pd.DataFrame(self, copy=True)

    def __reduce_ex__(self, protocol: Any) -> tuple[type[pd.DataFrame], tuple[pd.DataFrame]]:
        return pd.DataFrame, (self.to_frame(),)


class _FramePlotter(pd.plotting.PlotAccessor):  # type: ignore[misc]
    """Extend `DataFrame.plot`, so that `plot(x=..., y=...)` and `plot.bar()` keep their meaning."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return super().__call__(*args, **kwargs)
        return self._parent._create_figure()
