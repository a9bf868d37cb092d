"""Checks that a limit which holds on all of the evidence also holds on the part that is deployed.

Evidence is pooled over the modes of a distribution, and over timed and untimed requests. If a `distribution` label is
wrong, or the untimed requests are unlike the timed ones, the pool can hide a loss.
"""

from dataclasses import replace

import numpy as np

from rrlab.quality.evidence import QualityEvidence
from rrlab.quality.loss_tables import LossTable, LossTables
from rrlab.quality.output_checks import OutputCheck
from rrlab.traces.matrix import Matrix


def build_subset_checks(
    matrix: Matrix, evidence: QualityEvidence, own_tables: LossTables, distribution_ids: np.ndarray
) -> list[LossTable]:
    """Return the losses of each subset that differs from all of the evidence, for each measure that has a limit.

    Args:
        matrix: The requests.
        evidence: The pooled losses.
        own_tables: Each mode's own losses.
        distribution_ids: The distribution of each mode; negative for a safe one.
    """
    is_lossy = distribution_ids >= 0
    has_shared_distribution = len(set(distribution_ids[is_lossy].tolist())) < is_lossy.sum()
    is_timed = ~np.isnan(matrix.latency_ms[:, [matrix.baseline]])
    table_pairs = [
        (evidence.tables.drop, own_tables.drop),
        (evidence.tables.disagreement, own_tables.disagreement),
        (evidence.tables.dissimilarity, own_tables.dissimilarity),
    ]
    checks = []
    for pooled_table, own_table in table_pairs:
        if has_shared_distribution:
            own_losses = np.where(is_lossy, own_table.losses, 0.0)
            own_check = replace(own_table, losses=own_losses, check=OutputCheck.OWN_OUTPUTS)
            checks.append(own_check.restrict(~np.isnan(pooled_table.losses)))
        if not is_timed.all():
            checks.append(replace(pooled_table, check=OutputCheck.TIMED_REQUESTS).restrict(is_timed))
    return checks
