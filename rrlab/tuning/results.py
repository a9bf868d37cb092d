"""The results of tuning, and their form in tune.json."""

from dataclasses import asdict, dataclass
from typing import Any

from rrlab.evaluate.metrics import PolicyMetrics
from rrlab.evaluate.ratios import Ratio
from rrlab.quality.result import QualityResult
from rrlab.routers.base import Router
from rrlab.routers.rule_table import RuleTable
from rrlab.tuning.changes import MetricChange
from rrlab.tuning.constraints import Interval
from rrlab.tuning.crossover import CostCurves
from rrlab.tuning.explorer import ExplorerData
from rrlab.tuning.objective_units import ObjectiveMetric
from rrlab.tuning.sensitivity import SensitivityCurve

TUNING_FORMAT_VERSION = 1


@dataclass(frozen=True)
class TuningComparison:
    """A router before and after tuning, on the held-out requests."""

    before: PolicyMetrics
    after: PolicyMetrics
    objective: ObjectiveMetric
    changes: list[MetricChange]
    gain: Ratio  # the objective before, over the objective after
    was_over_budget: bool

    @property
    def loses_certificate(self) -> bool:
        return self.before.quality.is_certified and not self.after.quality.is_certified

    @property
    def breaks_latency_limit(self) -> bool:
        return self.before.meets_limits is True and self.after.meets_limits is False

    def to_dict(self) -> dict[str, Any]:
        return {
            "before": self.before.to_dict(),
            "after": self.after.to_dict(),
            "gain": self.gain.value,
            "gain_ci": self.gain.interval_list,
            "was_over_budget": self.was_over_budget,
            "objective": self.objective.value,
            "changes": [asdict(change) for change in self.changes],
        }


@dataclass(frozen=True)
class FrontTable:
    """One table on the Pareto front of latency, energy and quality."""

    file_name: str  # relative to the output directory
    table: RuleTable
    quality: QualityResult
    metrics: PolicyMetrics

    def to_dict(self) -> dict[str, Any]:
        return {"file": self.file_name, **self.metrics.to_dict()}


@dataclass(frozen=True)
class ThresholdResult:
    """Why one threshold has its tuned value, and how much that value matters."""

    name: str  # as in `freeze`, `bounds` and the study
    interval: Interval  # the values that the user permitted
    sensitivity: SensitivityCurve  # on the held-out requests
    cost_curves: CostCurves  # on the requests that the search saw

    def to_dict(self) -> dict[str, Any]:
        curves = self.cost_curves
        explanation = {"name": self.name, "crossover": curves.crossover, "reason": curves.reason.value}
        return asdict(self.sensitivity) | explanation


@dataclass(frozen=True)
class RuleTuningResult:
    name: str  # its key under `tuned` in tune.json
    initial_table: RuleTable
    tuned_table: RuleTable
    tuned_quality: QualityResult
    keeps_initial_table: bool  # the given table is certified, and the search's result was worse
    withheld_table: RuleTable | None  # with better thresholds on load, which its certificate would not cover
    comparison: TuningComparison
    thresholds: list[ThresholdResult]
    explorer_data: ExplorerData
    untested_rule_numbers: list[int]  # the rules that no request matches, numbered from 1
    has_untested_lossy_rule: bool
    front: list[FrontTable]  # empty unless requested

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.comparison.to_dict(),
            "tables": {"before": self.initial_table.to_dict(), "after": self.tuned_table.to_dict()},
            "sensitivity": [threshold.to_dict() for threshold in self.thresholds],
        }


@dataclass(frozen=True)
class LearnerTuningResult:
    name: str
    hyperparameters: dict[str, float]  # all of the trainer's, with the tuned ones replaced
    comparison: TuningComparison
    router: Router  # fitted with them on the requests that the search saw

    def to_dict(self) -> dict[str, Any]:
        return {**self.comparison.to_dict(), "settings": self.hyperparameters}


@dataclass(frozen=True)
class DeployedGain:
    """A table's speed-up over the best single mode under one load, with its engines on one GPU."""

    load: str
    best_static: str
    gain_vs_static: float | None
    simulated: bool


@dataclass(frozen=True)
class TuningResult:
    test_request_count: int
    notes: list[str]
    rule: RuleTuningResult | None
    learners: list[LearnerTuningResult]
    deployed_gains: list[DeployedGain]  # of the tuned rule table
    study_names: dict[str, str]  # each study's name in its storage, by "rule", "front" or the learner's name

    @property
    def tuned_routers(self) -> list[RuleTuningResult | LearnerTuningResult]:
        return [*self.learners] if self.rule is None else [self.rule, *self.learners]

    @property
    def front(self) -> list[FrontTable]:
        return [] if self.rule is None else self.rule.front

    def to_dict(self) -> dict[str, Any]:
        """Return tune.json."""
        content: dict[str, Any] = {
            "format": TUNING_FORMAT_VERSION,
            "unseen_requests": self.test_request_count,
            "notes": self.notes,
            "tuned": {tuned.name: tuned.to_dict() for tuned in self.tuned_routers},
        }
        if self.deployed_gains:
            content["deployed"] = [asdict(gain) for gain in self.deployed_gains]
        if self.front:
            content["front"] = [table.to_dict() for table in self.front]
        return content
