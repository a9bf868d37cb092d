"""The options of a verification."""

from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from rrlab.config.base import Settings
from rrlab.config.experiment import CollectionConfig
from rrlab.deploy.demand import Demand
from rrlab.deploy.rate_search import LatencyLimits
from rrlab.loadgen.patterns import Load, build_loads
from rrlab.traces.column_mapping import ColumnsField, RenamesField

# The simulation repeats a replay with other requests, to about this many in all.
SIMULATED_REQUESTS = 4000
REPLAY_GAP_S = 3600


class VerificationOptions(Settings):
    """The options of `rrlab verify`, which docs/serving.md describes."""

    router: Path
    rate: float | None = Field(default=None, gt=0)
    concurrency: int | None = Field(default=None, ge=1, le=4096)
    traces: Path | None = None
    columns: ColumnsField = {}
    rename_modes: RenamesField = {}
    rename_tasks: RenamesField = {}
    workload: Path | None = None
    requests: int = Field(default=200, ge=2, le=1_000_000)
    max_ttft_ms: float | None = Field(default=None, gt=0)
    max_tpot_ms: float | None = Field(default=None, gt=0)
    allow_unproven: bool = False

    @model_validator(mode="after")
    def _require_one_load(self) -> Self:
        if (self.rate is None) == (self.concurrency is None):
            raise ValueError("give either --rate, in requests a second, or --concurrency")
        return self

    @property
    def limits(self) -> LatencyLimits:
        return LatencyLimits(self.max_ttft_ms, self.max_tpot_ms)

    def build_load(self, request_count: int) -> Load:
        """Return the load of `rate` or `concurrency`, for `request_count` requests."""
        if self.rate:
            return build_poisson_load(self.rate, request_count)
        return build_loads(CollectionConfig(concurrency=[self.concurrency or 1]), request_count)[0]

    def build_demand(self, request_count: int) -> Demand:
        """Return the load to simulate. A side replays `request_count` in two halves, each on an idle server."""
        if not self.rate:
            return Demand(concurrency=self.concurrency)
        times_s = self.build_load(max(request_count // 2, 1)).times_s
        starts_s = np.arange(max(SIMULATED_REQUESTS // len(times_s), 1)) * (times_s[-1] + REPLAY_GAP_S)
        return Demand(rate=self.rate, arrival_s=np.add.outer(starts_s, times_s - times_s[0]).ravel())


def build_poisson_load(rate: float, request_count: int) -> Load:
    """Return `request_count` Poisson arrivals at `rate` requests a second."""
    return build_loads(CollectionConfig(rates=[rate]), request_count)[0]
