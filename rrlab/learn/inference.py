"""Application of a router to a matrix."""

import numpy as np

from rrlab.routers.base import Router
from rrlab.routers.cost_model import CostModel, CostModelRouter
from rrlab.traces.matrix import Matrix


def route_matrix(router: Router, matrix: Matrix) -> np.ndarray:
    """Return each request's chosen mode as an index into `matrix.modes`, or -1 if the matrix lacks that mode.

    Raises:
        InputError: `router` reads a feature as a number, but `matrix` holds text for it.
    """
    return _map_mode_indices(router, matrix)[router.choose_mode_indices(matrix.features)]


def _map_mode_indices(router: Router, matrix: Matrix) -> np.ndarray:
    return np.array([matrix.modes.index(mode) if mode in matrix.modes else -1 for mode in router.modes])


class MatrixRouter:
    """Applies routers to `matrix`. Consecutive routers that differ only in their prices share one prediction."""

    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix
        self._model: CostModel | None = None
        self._outputs = np.empty(0)

    def route_requests(self, router: Router) -> np.ndarray:
        """Return `route_matrix(router, matrix)`, as int16."""
        if not isinstance(router, CostModelRouter):
            return route_matrix(router, self._matrix).astype(np.int16)
        features = self._matrix.features
        if router.model is not self._model:
            self._outputs = router.predict_outputs(features)
            self._model = router.model
        mode_indices = router.choose_from_outputs(self._outputs, features)
        return _map_mode_indices(router, self._matrix).astype(np.int16)[mode_indices]
