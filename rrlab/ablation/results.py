"""The results of ablations, their aggregation over seeds, and their form in ablations.csv."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from statistics import fmean, stdev

from rrlab.evaluate.ratios import INTERVAL_ALPHA, Ratio
from rrlab.evaluate.summary import Cell, PolicySummary
from rrlab.quality.result import QualityStatus
from rrlab.stats.intervals import combine_training_intervals

type Setting = str | float

ALL_SEEDS = "all"  # the setting that aggregates the others, in the ablation over seeds
STATUSES_BY_SEVERITY = [
    QualityStatus.CERTIFIED,
    QualityStatus.UNPROVEN,
    QualityStatus.UNMEASURED,
    QualityStatus.VIOLATED,
]
BOUND_FIELDS = ("drop_bound_pp", "disagreement_bound")


@dataclass(frozen=True)
class BreakEven:
    """The added decision time at which a router's mean latency equals that of a single mode."""

    vs_baseline_ms: float | None
    vs_static_ms: float | None


@dataclass(frozen=True)
class DeploymentChoice:
    """What a run deploys under one load, and whether its figures there are simulated."""

    placement: str
    modes: str
    is_simulated: bool


@dataclass(frozen=True)
class Observation:
    """One policy after one training. `max_drop_pp` is the accuracy limit that it was tested on."""

    summary: PolicySummary
    seed: int
    max_drop_pp: float
    break_even: BreakEven | None = None
    deployment: DeploymentChoice | None = None


@dataclass(frozen=True)
class AblationRow:
    """One policy at one setting of one ablation, with an observation for each seed that produced the policy."""

    setting: Setting
    policy: str
    observations: Sequence[Observation]

    @cached_property
    def summary(self) -> PolicySummary:
        return aggregate_summaries([observation.summary for observation in self.observations])

    @property
    def speedups(self) -> list[float]:
        """Return the speed-up of each training."""
        return _list_measured(observation.summary.speedup.value for observation in self.observations)

    @property
    def speedup_sd(self) -> float | None:
        """Return the standard deviation of the speed-up over seeds, or None for one seed."""
        return stdev(self.speedups) if len(self.speedups) > 1 else None

    @property
    def certified_count(self) -> int:
        return sum(observation.summary.is_certified for observation in self.observations)

    @property
    def break_even(self) -> BreakEven | None:
        """Return the mean over seeds, or None if the ablation does not compute it."""
        break_evens = [observation.break_even for observation in self.observations if observation.break_even]
        if not break_evens:
            return None
        return BreakEven(
            vs_baseline_ms=_compute_mean(break_even.vs_baseline_ms for break_even in break_evens),
            vs_static_ms=_compute_mean(break_even.vs_static_ms for break_even in break_evens),
        )

    @property
    def deployment(self) -> DeploymentChoice | None:
        """Return the deployment, with each distinct choice of the seeds, or None if the row is not one."""
        choices = [observation.deployment for observation in self.observations if observation.deployment]
        if not choices:
            return None
        return DeploymentChoice(
            placement=" or ".join(dict.fromkeys(choice.placement for choice in choices)),
            modes=" or ".join(dict.fromkeys(choice.modes for choice in choices)),
            is_simulated=any(choice.is_simulated for choice in choices),
        )

    def to_dict(self) -> dict[str, Cell]:
        """Return the row of ablations.csv, apart from its first column."""
        has_spread = self.speedup_sd is not None
        row: dict[str, Cell] = {
            "setting": self.setting,
            "policy": self.policy,
            **self.summary.to_dict(),
            "seed_count": len(self.observations),
            "certified_seed_count": self.certified_count,
            "speedup_sd": self.speedup_sd,
            "speedup_min": min(self.speedups) if has_spread else None,
            "speedup_max": max(self.speedups) if has_spread else None,
        }
        if break_even := self.break_even:
            row["break_even_vs_baseline_ms"] = break_even.vs_baseline_ms
            row["break_even_vs_static_ms"] = break_even.vs_static_ms
        if deployment := self.deployment:
            row |= {"placement": deployment.placement, "modes": deployment.modes, "simulated": deployment.is_simulated}
        return row


@dataclass(frozen=True)
class AblationResult:
    """One ablation. `name` is its key in `[vary]`, and `title` names what varies."""

    name: str
    title: str
    caption: str
    rows: Sequence[AblationRow]
    shows_decision_time: bool = False

    @property
    def settings(self) -> list[Setting]:
        return list(dict.fromkeys(row.setting for row in self.rows))

    @property
    def policies(self) -> list[str]:
        return list(dict.fromkeys(row.policy for row in self.rows))

    @property
    def summaries(self) -> list[PolicySummary]:
        return [row.summary for row in self.rows]

    @property
    def baseline(self) -> str | None:
        """Return the mode that every speed-up is relative to, or None if it differs between settings."""
        baselines = {summary.baseline for summary in self.summaries}
        return baselines.pop() if len(baselines) == 1 else None

    @property
    def seed_count(self) -> int:
        """Return the most trainings that a row aggregates."""
        return max(len(row.observations) for row in self.rows)

    def get_rows(self, setting: Setting) -> dict[str, AblationRow]:
        """Return the rows of `setting` by policy."""
        return {row.policy: row for row in self.rows if row.setting == setting}


def aggregate_summaries(summaries: Sequence[PolicySummary]) -> PolicySummary:
    """Return the mean of one policy's `summaries` over seeds, with the worst quality status and the worst bounds."""
    first = summaries[0]
    if len(summaries) == 1:
        return first
    aggregates: dict[str, object] = {}
    for field in fields(first):
        values = [getattr(summary, field.name) for summary in summaries]
        if isinstance(values[0], QualityStatus):
            aggregates[field.name] = max(values, key=STATUSES_BY_SEVERITY.index)
        elif isinstance(values[0], str):
            aggregates[field.name] = " or ".join(dict.fromkeys(values))
        elif isinstance(values[0], Ratio):
            aggregates[field.name] = _aggregate_ratios(values)
        elif field.name in BOUND_FIELDS:
            aggregates[field.name] = max(_list_measured(values), default=None)
        else:
            aggregates[field.name] = _compute_mean(values)
    return replace(first, **aggregates)  # type: ignore[arg-type]


def _aggregate_ratios(ratios: Sequence[Ratio]) -> Ratio:
    values = _list_measured(ratio.value for ratio in ratios)
    intervals = [ratio.interval for ratio in ratios if ratio.interval]
    if len(intervals) < len(ratios):
        return Ratio(_compute_mean(values))
    return Ratio(fmean(values), combine_training_intervals(values, intervals, INTERVAL_ALPHA))


def _list_measured(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _compute_mean(values: Iterable[float | None]) -> float | None:
    measured_values = _list_measured(values)
    return fmean(measured_values) if measured_values else None
