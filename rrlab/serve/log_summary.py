"""Summarize the gateway's log. Warm, cold and overflow requests are never averaged together."""

from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from rrlab.stats.latency import RequestSummary, summarize_requests
from rrlab.traces.schema import ALLOWED_VALUES, is_simulated


@dataclass(frozen=True)
class PathSummary:
    """The summary of the requests that `mode` received on `path`: "warm", "cold" or "overflow"."""

    path: str
    mode: str
    summary: RequestSummary
    simulated: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Return the flat record that `rrlab summary --json` prints."""
        return {"path": self.path, "mode": self.mode, **asdict(self.summary), "simulated": self.simulated}


def summarize_log(table: pd.DataFrame) -> list[PathSummary]:
    """Return a summary for each path and mode in the trace table `table`. A row without a path counts as warm."""
    paths = table["path"].fillna("warm") if "path" in table else pd.Series("warm", index=table.index)
    ordered_paths = pd.Categorical(paths, ALLOWED_VALUES["path"])
    summaries = []
    for (path, mode), rows in table.groupby([ordered_paths, table["mode"]], observed=True):
        has_simulated_rows = bool(is_simulated(rows).any())
        summaries.append(PathSummary(str(path), str(mode), summarize_requests(rows), has_simulated_rows))
    return summaries
