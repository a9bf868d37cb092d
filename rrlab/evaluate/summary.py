"""Flatten a policy's metrics into one row of a table."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

import pandas as pd

from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.metrics import PolicyMetrics
from rrlab.evaluate.ratios import Ratio
from rrlab.quality.result import QualityStatus

type Cell = str | float | None

UNMEASURED_RATIO = Ratio(None)
TEXT_COLUMNS = ("baseline", "best_static", "quality")


@dataclass(frozen=True, kw_only=True)
class PolicySummary:
    """The columns of policies.csv and ablations.csv. `PolicyMetrics` has the same names; None means unmeasured."""

    latency_ms: float | None = None
    p95_ms: float | None = None
    ttft_p95_ms: float | None = None
    tpot_p95_ms: float | None = None
    speedup: Ratio = UNMEASURED_RATIO
    baseline: str  # the mode that `speedup`, `energy_ratio` and the quality figures compare with
    gain_vs_static: Ratio = UNMEASURED_RATIO
    best_static: str
    gain_vs_rule: Ratio = UNMEASURED_RATIO
    energy_j: float | None = None
    energy_ratio: float | None = None
    score_delta_pp: float | None = None
    drop_bound_pp: float | None = None
    similarity: float | None = None
    disagreement: float | None = None
    disagreement_bound: float | None = None
    quality: QualityStatus
    overhead_us: float | None = None
    route_us: float | None = None
    features_us: float | None = None
    coverage: float | None = None

    @classmethod
    def from_metrics(cls, metrics: PolicyMetrics, baseline: str) -> Self:
        """Return the summary of `metrics`, which were computed against the mode `baseline`."""
        return cls(
            latency_ms=metrics.latency_ms,
            p95_ms=metrics.p95_ms,
            ttft_p95_ms=metrics.ttft_p95_ms,
            tpot_p95_ms=metrics.tpot_p95_ms,
            speedup=metrics.speedup,
            baseline=baseline,
            gain_vs_static=metrics.gain_vs_static,
            best_static=metrics.best_static,
            gain_vs_rule=metrics.gain_vs_rule or UNMEASURED_RATIO,
            energy_j=metrics.energy_j,
            energy_ratio=metrics.energy_ratio,
            score_delta_pp=metrics.score_delta_pp,
            drop_bound_pp=metrics.quality.drop_bound_pp,
            similarity=metrics.similarity,
            disagreement=metrics.disagreement,
            disagreement_bound=metrics.quality.disagreement_bound,
            quality=metrics.quality.quality,
            overhead_us=metrics.decision_cost.overhead_us,
            route_us=metrics.decision_cost.route_us,
            features_us=metrics.decision_cost.features_us,
            coverage=metrics.coverage,
        )

    @property
    def is_certified(self) -> bool:
        return self.quality is QualityStatus.CERTIFIED

    @property
    def has_partial_coverage(self) -> bool:
        """Return whether the policy's mode was timed on only some of the requests that the baseline was."""
        return self.coverage is not None and self.coverage < 1

    def to_dict(self) -> dict[str, Cell]:
        """Return one cell for each field. A ratio also has NAME_low and NAME_high, the bounds of its interval."""
        cells: dict[str, Cell] = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Ratio):
                low, high = value.interval or (None, None)
                cells |= {field.name: value.value, f"{field.name}_low": low, f"{field.name}_high": high}
            else:
                cells[field.name] = value
        return cells | {"quality": self.quality.value}


def summarize_policies(evaluation: EvaluationResult) -> dict[str, PolicySummary]:
    """Return the summary of every policy of `evaluation`, by name."""
    baseline = evaluation.baseline_name
    return {name: PolicySummary.from_metrics(metrics, baseline) for name, metrics in evaluation.metrics.items()}


def build_policy_frame(evaluation: EvaluationResult) -> pd.DataFrame:
    """Return the content of policies.csv, unrounded and indexed by policy. NaN means unmeasured."""
    frame = tabulate_metrics(evaluation.metrics, evaluation.baseline_name)
    return frame.assign(exported=frame.index == evaluation.exported_name)


def tabulate_metrics(metrics: Mapping[str, PolicyMetrics], baseline: str) -> pd.DataFrame:
    """Return one row of `PolicySummary` for each of `metrics`, indexed by policy."""
    rows = {name: PolicySummary.from_metrics(entry, baseline).to_dict() for name, entry in metrics.items()}
    frame = pd.DataFrame.from_dict(rows, orient="index").rename_axis("policy")
    return frame.astype({column: float for column in frame if column not in TEXT_COLUMNS})
