"""Describe the traffic that a deployment is chosen for, and find the measured load that is most like it."""

from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from rrlab.errors import InputError, format_names
from rrlab.evaluate.loads import MeasuredLoad
from rrlab.evaluate.scoring import PolicyScorer

# A load with fewer requests is no default, unless every load has so few.
MIN_DEFAULT_LOAD_REQUESTS = 20


@dataclass(frozen=True)
class Demand:
    """Traffic on all GPUs together: a fixed `concurrency`, or else arrivals at a mean `rate` a second.

    The arrivals are at `arrival_s`, which starts at 0, or are a Poisson process if that is None.
    """

    concurrency: int | None = None
    rate: float | None = None
    arrival_s: np.ndarray | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class DeploymentOptions:
    """The user's load, as the name of a measured one or as `demand`, and the number of GPUs that serve it."""

    load_name: str | None = None
    demand: Demand | None = None
    demand_name: str | None = None
    gpu_count: int = 1


class TargetSource(Enum):
    """How the load of a verdict was determined."""

    ONLY_MEASURED = auto()
    HEAVIEST_MEASURED = auto()
    HEAVIEST_WITH_ENOUGH_REQUESTS = auto()
    NAMED = auto()
    RATE = auto()
    ARRIVALS = auto()


@dataclass(frozen=True)
class Target:
    """The load of a verdict.

    Attributes:
        name: A measured load's name, "poisson-RATE", or the name of the arrivals file.
        source: How it was determined.
        load: The measured load itself, or the one that is most like it on each GPU.
        demand: The traffic to simulate, or None if `load` does not say how to reproduce it.
        is_measured: Whether it is `load`.
        gpu_count: The number of GPUs.
    """

    name: str
    source: TargetSource
    load: MeasuredLoad
    demand: Demand | None
    is_measured: bool
    gpu_count: int

    @property
    def is_default(self) -> bool:
        """Return whether the user gave no load, so that the deployment must suit the lighter ones too."""
        return self.source not in (TargetSource.NAMED, TargetSource.RATE, TargetSource.ARRIVALS)


def resolve_target(scorer: PolicyScorer, options: DeploymentOptions) -> Target:
    """Return the user's load, or else the heaviest of the traces.

    Raises:
        InputError: `options.load_name` is not a load of the traces.
    """
    loads = scorer.loads
    if options.demand is not None:
        return _resolve_demand(scorer, options.demand, options)
    if options.load_name is not None:
        load = next((load for load in loads if load.name == options.load_name), None)
        if load is None:
            raise InputError(
                f"{scorer.matrix.source}: no timings under load {options.load_name!r}; its loads are "
                f"{format_names([load.name for load in loads])}. For another load, give --rate or --arrivals"
            )
        source = TargetSource.NAMED
    else:
        load = ([load for load in loads if load.request_count >= MIN_DEFAULT_LOAD_REQUESTS] or loads)[-1]
        source = TargetSource.HEAVIEST_MEASURED if load is loads[-1] else TargetSource.HEAVIEST_WITH_ENOUGH_REQUESTS
        if len(loads) == 1:
            source = TargetSource.ONLY_MEASURED
    return Target(load.name, source, load, reproduce_load(load, options.gpu_count), True, options.gpu_count)


def reproduce_load(load: MeasuredLoad, gpu_count: int) -> Demand | None:
    """Return the demand that puts `load` on each of `gpu_count` GPUs, or None if its arrivals are unknown."""
    if load.is_closed_loop and load.concurrency:
        return Demand(concurrency=round(load.concurrency) * gpu_count)
    return Demand(rate=load.rate * gpu_count) if load.rate else None


def compute_throughput(scorer: PolicyScorer, load: MeasuredLoad) -> float | None:
    """Return the requests a second that the best single mode served under `load`, by Little's law."""
    if load.rate or not load.concurrency:
        return load.rate
    mode_index = get_best_mode(scorer, load)
    return 1000 * load.concurrency / float(np.nanmean(scorer.matrix.latency_ms[load.request_mask, mode_index]))


def get_best_mode(scorer: PolicyScorer, load: MeasuredLoad) -> int:
    """Return the best mode under `load` that passes the quality test."""
    return scorer.isolate_load(load).usable_modes[0]


def list_unmeasured_modes(scorer: PolicyScorer, load: MeasuredLoad) -> list[int]:
    """List the modes that are the best under another load, and have no timings under `load`."""
    best_modes = sorted({get_best_mode(scorer, other_load) for other_load in scorer.loads})
    return [mode for mode in best_modes if np.isnan(scorer.matrix.latency_ms[load.request_mask, mode]).all()]


def find_similar_load(scorer: PolicyScorer, demand: Demand, gpu_count: int) -> MeasuredLoad:
    """Return the lightest measured load that is at least `demand` on each GPU, or else the heaviest.

    A load that lacks the best mode of another load is passed over, since its best mode may be an artefact of that.
    """
    for load in scorer.loads:
        if list_unmeasured_modes(scorer, load):
            continue
        if demand.concurrency and (load.concurrency or 0) * gpu_count >= demand.concurrency:
            return load
        if demand.rate and (compute_throughput(scorer, load) or 0) * gpu_count >= demand.rate:
            return load
    return scorer.loads[-1]


def _resolve_demand(scorer: PolicyScorer, demand: Demand, options: DeploymentOptions) -> Target:
    gpu_count = options.gpu_count
    if demand.arrival_s is not None:
        load = find_similar_load(scorer, demand, gpu_count)
        return Target(options.demand_name or "arrivals", TargetSource.ARRIVALS, load, demand, False, gpu_count)
    measured_load = next((load for load in scorer.loads if reproduce_load(load, gpu_count) == demand), None)
    load = measured_load or find_similar_load(scorer, demand, gpu_count)
    return Target(f"poisson-{demand.rate:g}", TargetSource.RATE, load, demand, measured_load is not None, gpu_count)
