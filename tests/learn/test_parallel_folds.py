"""Test that cross-fitting does not depend on the number of cores."""

from dataclasses import replace

import numpy as np
import pytest

import rrlab
from rrlab.learn.config import TrainingConfig
from rrlab.learn.cross_validation import cross_fit_routers
from rrlab.learn.hyperparameters import Hyperparameters
from rrlab.traces.matrix_builder import build_matrix
from tests.scenarios import SCENARIOS, build_traces


def test_choices_are_equal_on_any_number_of_cores(monkeypatch):
    matrix = build_matrix(rrlab.read_traces(build_traces(*SCENARIOS["under load"].sample(200, seed=1))), "fp16")
    hyperparameters = Hyperparameters().override("mlp", {"steps": 20}).override("gbm", {"trees": 4})
    config = TrainingConfig(tuple(matrix.features), matrix.modes, ("gbm", "mlp"), hyperparameters=hyperparameters)
    choices = []
    for worker_count in (1, 3):
        monkeypatch.setattr("rrlab.process_pool.count_usable_workers", lambda count=worker_count: count)
        choices.append(cross_fit_routers(matrix, config)[1])
    np.testing.assert_equal(*choices)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, False),
        ({"derived_features": ("rrlab.learn.output_length:predicted_output_tokens",)}, False),
        ({"derived_features": ("mine:feature",)}, True),
        ({"routers": ("tree", "mine:train")}, True),
    ],
)
def test_only_functions_of_other_packages_are_user_plugins(changes, expected):
    assert replace(TrainingConfig(()), **changes).has_user_plugins is expected
