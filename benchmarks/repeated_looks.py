"""Measure how often a mode that is just over its budget is certified, if evidence is added until it passes.

usage: python -m benchmarks.repeated_looks [DATA_SETS]
"""

import sys
from dataclasses import replace

import numpy as np

from benchmarks.common import get_reference_file, print_header, print_row
from rrlab.stats.loss_test import LossSample
from rrlab.stats.score_test import is_clearly_above
from tests.stats.resampling import VITAMINC_MODELS, read_vitaminc_groups, sample_looks

ALPHA = 0.05
BUDGET_SHARE = 0.999  # of the true drop
REQUEST_COUNTS = np.geomspace(200, 100_000, 40)  # the sample size at each look
SIMULATED_RATES = [(0.015, 0.0), (0.055, 0.04)]  # of regressions and of improvements


def list_populations():
    """List the name and the groups of each population."""
    populations = []
    for regression_rate, improvement_rate in SIMULATED_RATES:
        shares = np.array([regression_rate, improvement_rate, 1 - regression_rate - improvement_rate])
        population = LossSample(np.array([1.0, -1.0, 0.0]), np.ones(3), shares, max_group_loss=1, request_count=1)
        populations.append((f"simulated, {regression_rate:.1%} worse and {improvement_rate:.1%} better", population))
    path = get_reference_file("quality/vitaminc-f16-q4.csv")
    if path:
        populations += [(f"VitaminC, {model}", read_vitaminc_groups(path, model)) for model in VITAMINC_MODELS]
    return populations


def passes_fixed_sample_test(sample, limit):
    return is_clearly_above(replace(sample, totals=-sample.totals), -limit, ALPHA)


def main(data_set_count):
    print_header(
        "Groups", "True drop (pp)", "Fixed-sample test, last look", "Fixed-sample test, any look", "rrlab, any look"
    )
    for name, population in list_populations():
        limit = BUDGET_SHARE * population.mean
        group_counts = REQUEST_COUNTS * population.counts.sum() / population.request_count
        passes = [
            (
                passes_fixed_sample_test(looks[-1], limit),
                any(passes_fixed_sample_test(look, limit) for look in looks),
                any(look.is_significantly_below(limit, ALPHA) for look in looks),
            )
            for looks in sample_looks(population, group_counts, data_set_count)
        ]
        print_row(name, f"{100 * population.mean:.2f}", *(f"{rate:.1%}" for rate in np.mean(passes, axis=0)))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
