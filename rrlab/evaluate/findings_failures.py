"""Derive the conclusions about the kinds of request that a mode fails."""

from dataclasses import dataclass

import numpy as np

from rrlab.evaluate.evaluation import EvaluationResult
from rrlab.learn.inference import route_matrix
from rrlab.routers.conditions import Conditions
from rrlab.routers.feature_batch import FeatureBatch


@dataclass(frozen=True)
class FailureRegionFinding:
    """A kind of request that the baseline, the best single mode or an exported mode fails while another answers."""

    conditions: Conditions  # empty for the requests that no earlier finding covers
    request_count: int
    failing_modes: list[str]
    exported_modes: list[str]  # the modes that the export sends these requests to

    @property
    def is_avoided(self) -> bool:
        return set(self.failing_modes).isdisjoint(self.exported_modes)


def compute_failure_findings(evaluation: EvaluationResult) -> list[FailureRegionFinding]:
    """List the failures that bear on the choice of the export."""
    regions = evaluation.scorer.failure_regions
    if not regions:
        return []
    matrix = evaluation.matrix
    modes = np.array(matrix.modes)
    choices = route_matrix(evaluation.exported_table, matrix)
    relevant_modes = [evaluation.baseline_name, evaluation.exported_metrics.best_static]
    relevant_mask = np.isin(modes, [*relevant_modes, *evaluation.exported_table.modes])
    region_indices = FeatureBatch(matrix.features).find_first_match([region.conditions for region in regions[:-1]])
    findings = []
    for region_index, region in enumerate(regions):
        region_choices = choices[region_indices == region_index]
        failing_modes = modes[region.failing_mask & relevant_mask].tolist()
        if failing_modes and len(region_choices):
            exported_modes = modes[np.unique(region_choices)].tolist()
            findings.append(FailureRegionFinding(region.conditions, len(region_choices), failing_modes, exported_modes))
    return findings
