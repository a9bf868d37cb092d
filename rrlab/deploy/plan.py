"""What to deploy under a load, and its form in results.json."""

from dataclasses import asdict, dataclass
from enum import Enum, StrEnum, auto
from typing import Any

from rrlab.deploy.demand import Target
from rrlab.deploy.figures import LoadFigures
from rrlab.deploy.load_simulation import HighestRate
from rrlab.engines.residency import Residency
from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.loads import MeasuredLoad
from rrlab.evaluate.ratios import Ratio


class Placement(StrEnum):
    """Where the modes of a router run."""

    SINGLE = "single"  # one mode
    IN_ENGINE = "in_engine"  # several modes of one engine
    COLOCATED = "colocated"  # several engines on one GPU
    SEPARATE = "separate"  # one engine on each GPU


class RejectionCause(Enum):
    """Why a table that wins with each mode timed alone is not deployed."""

    DOES_NOT_FIT = auto()
    TOO_FEW_GPUS = auto()
    NO_GAIN_WITH_FEWER_ENGINES = auto()
    NOT_CONFIRMED = auto()  # by the quality test on all of the traces
    NOT_SIMULATED = auto()
    SLOWER_UNDER_LOAD = auto()
    MISSES_LIMITS = auto()
    NO_SIMULATED_GAIN = auto()


@dataclass(frozen=True)
class Rejection:
    """A cause, with the simulated gain that decided it and its rate, where there is one."""

    cause: RejectionCause
    gain: float | None = None
    rate: float | None = None


@dataclass(frozen=True)
class LoadVerdict:
    """The best single mode and the deployment under one measured load.

    Attributes:
        load: The load.
        best_mode: The best single mode that passes the quality test.
        best_mode_speedup: Its speed-up over the baseline.
        figures: The deployment's figures.
        gain: The deployment's speed-up over `best_mode`.
        speedup: The deployment's speed-up over the baseline.
        unmeasured_modes: Modes that are the best under another load, and have no timings under this one.
    """

    load: MeasuredLoad
    best_mode: str
    best_mode_speedup: Ratio
    figures: LoadFigures
    gain: float | None
    speedup: float | None
    unmeasured_modes: list[str]

    def to_dict(self) -> dict[str, Any]:
        gains = {"speedup": self.speedup, "best_static": self.best_mode, "gain_vs_static": self.gain}
        return {**asdict(self.figures), **gains}


@dataclass(frozen=True)
class Crossover:
    """A point at which the curve `overtaking` rises above `overtaken`."""

    position: float
    speedup: float
    overtaking: str
    overtaken: str


@dataclass(frozen=True)
class SpeedupCurves:
    """Speed-ups over `reference_mode` at each of `positions`, by label. None marks an unknown value."""

    reference_mode: str
    positions: list[float]
    speedups: dict[str, list[float | None]]
    crossovers: list[Crossover]


@dataclass(frozen=True)
class DeploymentPlan:
    """The verdict of a run.

    Attributes:
        target: The load that it is for.
        placement: Where the modes run.
        evaluation: The export and the single modes under `gain_load`, with each mode timed alone.
        routing_evaluation: The learned table under the load that it was trained for, before any change.
        gain_load: The measured load under which the export was shown to beat `reference_mode`.
        has_measured_gain: Whether the timings of `evaluation` hold for the deployment, and need no simulation.
        reference_mode: The mode that the export beat: for a single mode, the baseline.
        gain: The export's gain over that mode in the objective: under `gain_load` if it is measured, else simulated.
        busy_modes: The modes that serve requests beyond `max_routed_concurrency`.
        max_routed_concurrency: The most requests in flight at which the table routes; None if there is no such limit.
        replica_counts: The GPUs of each mode, if the placement is `SEPARATE`.
        figures: The figures under `target`.
        highest_rate: None without a latency limit, or if it cannot be simulated.
        residency: The memory of the exported modes.
        verdicts: One for each measured load, the lightest first.
        measured_curves: Each mode against the baseline, at the index of each measured load.
        simulated_curves: The alternatives against one mode, at each Poisson rate. None if they cannot be simulated.
        simulation_failure: Why they cannot.
        rejection: Why the learned table is not deployed, if it wins with each mode timed alone.
        skipped_load_names: The loads that have timings, but no costs of the baseline to compare them with.
    """

    target: Target
    placement: Placement
    evaluation: EvaluationResult
    routing_evaluation: EvaluationResult
    gain_load: MeasuredLoad
    has_measured_gain: bool
    reference_mode: str
    gain: Ratio
    busy_modes: tuple[str, ...]
    max_routed_concurrency: int | None
    replica_counts: dict[str, int] | None
    figures: LoadFigures
    highest_rate: HighestRate | None
    residency: Residency
    verdicts: list[LoadVerdict]
    measured_curves: SpeedupCurves
    simulated_curves: SpeedupCurves | None
    simulation_failure: str | None
    rejection: Rejection | None
    skipped_load_names: list[str]

    @property
    def modes(self) -> list[str]:
        return sorted(self.evaluation.exported_table.modes)

    def to_dict(self) -> dict[str, Any]:
        """Return `deployment` of results.json."""
        return {
            "placement": self.placement.value,
            "modes": self.modes,
            "load": self.target.name,
            "gpus": self.target.gpu_count,
            **asdict(self.figures),
            "beats": self.reference_mode,
            "gain": self.gain.value,
            "gain_ci": self.gain.interval_list,
            "gain_load": self.gain_load.name if self.has_measured_gain else None,
            "highest_rate": self.highest_rate.rate if self.highest_rate else None,
            "max_routed_concurrency": self.max_routed_concurrency,
            "replicas": self.replica_counts,
            "memory_mb": self.residency.required_mb,
            "fits": self.residency.fits,
            "by_load": {verdict.load.name: verdict.to_dict() for verdict in self.verdicts},
            "by_rate": asdict(self.simulated_curves) if self.simulated_curves else None,
        }
