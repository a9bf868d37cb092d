"""Compute speed-up against load, from the measurements and from simulations, and find where the curves cross."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from rrlab.deploy.demand import Demand
from rrlab.deploy.load_simulation import Layout, LoadSimulator
from rrlab.deploy.plan import Crossover, SpeedupCurves
from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.evaluate.policy import STATIC_PREFIX

# A lead below this factor is noise, and makes no crossover.
MIN_LEAD = 1.01


def compute_measured_curves(evaluation: EvaluationResult, modes: Sequence[str]) -> SpeedupCurves:
    """Return the speed-up of each of `modes` over the baseline, at the index of each measured load."""
    loads = evaluation.scorer.loads
    speedups = {
        mode: [evaluation.metrics[STATIC_PREFIX + mode].by_load[load.name].speedup.value for load in loads]
        for mode in modes
    }
    positions = [float(index) for index in range(len(loads))]
    return SpeedupCurves(evaluation.baseline_name, positions, speedups, find_crossovers(positions, speedups))


def simulate_curves(simulator: LoadSimulator, layouts: Mapping[str, Layout], reference_mode: str) -> SpeedupCurves:
    """Return the speed-up of each layout over the one labelled `reference_mode`, at a range of Poisson rates."""
    rates = []
    speedups: dict[str, list[float | None]] = {label: [] for label in layouts}
    for rate in simulator.list_rates(layouts[reference_mode]):
        forecasts = {label: simulator.simulate(layout, Demand(rate=rate)) for label, layout in layouts.items()}
        reference = forecasts[reference_mode]
        if not reference.is_in_range:
            break
        rates.append(rate)
        for label, forecast in forecasts.items():
            speedups[label].append(forecast.reliable_figures.compute_speedup(reference.figures))
    crossovers = []
    for label in layouts.keys() - {reference_mode}:
        pair = {reference_mode: speedups[reference_mode], label: speedups[label]}
        crossovers += find_crossovers(rates, pair)
    return SpeedupCurves(reference_mode, rates, speedups, sorted(crossovers, key=lambda entry: entry.position))


def find_crossovers(positions: Sequence[float], speedups: Mapping[str, Sequence[float | None]]) -> list[Crossover]:
    """List the points, interpolated linearly, at which another curve becomes the highest."""
    labels = list(speedups)
    values = np.array(list(speedups.values()), float).reshape(len(labels), len(positions))
    crossovers = []
    leader = int(np.nan_to_num(values[:, 0]).argmax()) if positions else 0
    for index, next_index in pairwise(range(len(positions))):
        next_leader = int(np.nan_to_num(values[:, next_index]).argmax())
        next_lead = values[next_leader, next_index] - values[leader, next_index]
        lead = values[leader, index] - values[next_leader, index]
        if values[next_leader, next_index] < MIN_LEAD * values[leader, next_index]:
            continue
        if not np.isnan(lead + next_lead):
            share = max(lead, 0) / (max(lead, 0) + next_lead)
            position = positions[index] + share * (positions[next_index] - positions[index])
            speedup = values[leader, index] + share * (values[leader, next_index] - values[leader, index])
            crossovers.append(Crossover(float(position), float(speedup), labels[next_leader], labels[leader]))
        leader = next_leader
    return crossovers
