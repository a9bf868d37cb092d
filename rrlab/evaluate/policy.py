"""Represent a policy: one mode for each request of a matrix."""

from dataclasses import dataclass, field

import numpy as np

from rrlab.errors import InputError, format_names
from rrlab.evaluate.overhead import DecisionCost
from rrlab.learn.inference import route_matrix
from rrlab.quality.result import QualityResult
from rrlab.routers.base import Router
from rrlab.traces.matrix import Matrix, gather_chosen

STATIC_PREFIX = "static:"
RULE_POLICY = "rule"
FAILOVER_POLICY = "failover"
DEPLOYMENT_POLICY = "deployment"
EXPORT_ONLY_POLICIES = (FAILOVER_POLICY, DEPLOYMENT_POLICY)
ORACLE_POLICY = "oracle"
BEST_STATIC_POLICY = "best single mode"  # in ablations, where the mode can differ between settings


@dataclass(frozen=True)
class Policy:
    """The mode index chosen for each request, the quality result of those choices, and the cost of making one."""

    choices: np.ndarray
    quality: QualityResult
    decision_cost: DecisionCost = field(default_factory=DecisionCost)

    @property
    def overhead_ms(self) -> float:
        return self.decision_cost.overhead_us / 1000

    def compute_latency_ms(self, matrix: Matrix) -> np.ndarray:
        """Return each request's latency in its chosen mode, including the decision overhead."""
        return gather_chosen(matrix.latency_ms, self.choices) + self.overhead_ms


def shorten_policy_name(name: str) -> str:
    """Return a plug-in router's function name without its module, and any other router's name unchanged."""
    return name.rpartition(":")[2]


def route_requests(router: Router, router_name: str, matrix: Matrix) -> np.ndarray:
    """Return the index in `matrix.modes` that `router` chooses for each request.

    Raises:
        InputError: A feature has the wrong type, or a request is routed to a mode that the traces lack. Such a mode
            is accepted if no request is routed to it.
    """
    try:
        choices = route_matrix(router, matrix)
    except InputError as error:
        raise InputError(f"{router_name}: {error} in {matrix.source}") from error
    unroutable_indices = np.flatnonzero(choices < 0)
    if unroutable_indices.size:
        request_index = unroutable_indices[0]
        request_id = matrix.keys.request_id.iloc[request_index]
        mode = router.route_batch(matrix.features)[request_index]
        raise InputError(
            f"{router_name}: request {request_id!r} is routed to mode {mode!r}, which {matrix.source} lacks; "
            f"its modes are {format_names(matrix.modes)}. If one of them is that mode, rename it with --rename-mode"
        )
    return choices
