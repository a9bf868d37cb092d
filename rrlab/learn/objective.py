"""The cost that routing minimizes, and the latency limits that it must meet."""

from dataclasses import dataclass

import numpy as np

from rrlab.errors import InputError
from rrlab.traces.matrix import Matrix, compute_mean_by_index


@dataclass(frozen=True)
class Objective:
    """The routing objective. The field names are keys in results.json.

    Attributes:
        energy_weight: Weight of energy in the cost, from 0 to 1. Latency has the rest.
        max_p95_ms: Limit on the 95th percentile of latency.
        max_ttft_p95_ms: Limit on the 95th percentile of the time to first token.
        max_tpot_p95_ms: Limit on the 95th percentile of the time per output token after the first.
    """

    energy_weight: float = 0.0
    max_p95_ms: float | None = None
    max_ttft_p95_ms: float | None = None
    max_tpot_p95_ms: float | None = None

    @property
    def limits_ms(self) -> dict[str, float]:
        """Return the 95th-percentile limits that are set, by trace column."""
        limits_ms = {"latency_ms": self.max_p95_ms, "ttft_ms": self.max_ttft_p95_ms, "tpot_ms": self.max_tpot_p95_ms}
        return {column: limit_ms for column, limit_ms in limits_ms.items() if limit_ms is not None}

    def validate_matrix(self, matrix: Matrix) -> None:
        """Raise `InputError` if `matrix` lacks a column that the objective needs."""
        if self.energy_weight and not np.nansum(matrix.energy_j[:, matrix.baseline]):
            raise InputError(
                f"{matrix.source}: the objective counts energy (energy_weight={self.energy_weight:g}), but the "
                "baseline has no energy_j. Collect traces with energy metering, or use the latency objective."
            )
        if self.max_ttft_p95_ms is not None and np.isnan(matrix.rows.ttft_ms).all():
            raise InputError(
                f"{matrix.source}: max_ttft_ms={self.max_ttft_p95_ms:g} needs ttft_ms, which is not measured. "
                "Add that column to the traces, or remove the limit."
            )
        if self.max_tpot_p95_ms is not None and np.isnan(matrix.rows.tpot_ms).all():
            raise InputError(
                f"{matrix.source}: max_tpot_ms={self.max_tpot_p95_ms:g} needs ttft_ms and output_tokens, which are not "
                "both measured. Add those columns to the traces, or remove the limit."
            )

    def compute_costs(self, matrix: Matrix) -> np.ndarray:
        """Return requests x modes, in units of the baseline's mean; NaN if the mode or the baseline is unmeasured."""
        costs = np.zeros(matrix.latency_ms.shape)
        for weight, outcomes in ((1 - self.energy_weight, matrix.latency_ms), (self.energy_weight, matrix.energy_j)):
            if weight:
                weighted_outcomes = weight * outcomes
                weighted_outcomes /= np.nanmean(outcomes[:, matrix.baseline])
                costs += weighted_outcomes
        is_unpaired = np.isnan(costs[:, [matrix.baseline]]) | np.isnan(matrix.latency_ms)
        costs[is_unpaired] = np.nan
        return costs

    def mask_costed_requests(self, matrix: Matrix) -> np.ndarray:
        """Return a mask of the requests for which `compute_costs` gives the baseline a cost."""
        is_costed = ~np.isnan(matrix.latency_ms[:, matrix.baseline])
        if self.energy_weight:
            is_costed &= ~np.isnan(matrix.energy_j[:, matrix.baseline])
        return is_costed

    def compute_slo_violation_rates(self, matrix: Matrix) -> list[np.ndarray]:
        """Return, for each of `limits_ms`, requests x modes: the share of the measurements that exceeded it."""
        request_count, mode_count = matrix.latency_ms.shape
        cell_indices = matrix.rows.request_index * mode_count + matrix.rows.mode_index
        violation_rates = []
        for column, limit_ms in self.limits_ms.items():
            exceeds_limit = getattr(matrix.rows, column) > limit_ms
            cell_rates = compute_mean_by_index(cell_indices, exceeds_limit.astype(float), request_count * mode_count)
            violation_rates.append(np.nan_to_num(cell_rates).reshape(request_count, mode_count))
        return violation_rates
