"""Resample real groups of paired answers, for the tests and the benchmark of repeated looks."""

from dataclasses import replace

import numpy as np
import pandas as pd

from rrlab.stats.loss_test import LossSample

VITAMINC_MODELS = ("gemma4_e4b", "ministral3_8b")


def read_vitaminc_groups(path, model):
    """Return the score drops of one model's Q4_K_M against its F16."""
    table = pd.read_csv(path)
    scores = table[table.model == model].pivot(index=["group", "request_id"], columns="mode", values="score")
    groups = scores.index.get_level_values("group").to_numpy()
    return LossSample.from_losses((scores.F16 - scores.Q4_K_M).to_numpy(float), groups)


def sample_looks(population, group_counts, data_set_count, seed=0):
    """Yield, for each data set, its samples as it grows to each of `group_counts` groups drawn from `population`."""
    rng = np.random.default_rng(seed)
    added_counts = np.diff(np.round(group_counts).astype(int), prepend=0)
    for _ in range(data_set_count):
        look_counts = rng.multinomial(added_counts, population.counts / population.counts.sum()).cumsum(axis=0)
        yield [replace(population, counts=counts, request_count=counts @ population.sizes) for counts in look_counts]
