"""The trainer registry, and the interface that its trainers implement."""

import subprocess
import sys

import numpy as np
import pytest

from rrlab.learn.calibration.calibrator import Calibrator
from rrlab.learn.hyperparameters import Hyperparameters
from rrlab.learn.trainers.base import Trainer
from rrlab.learn.trainers.registry import TRAINERS, TUNABLE_ROUTER_NAMES
from rrlab.routers.rule_table import RuleTable
from tests.support import ROOT, build_inputs, compute_twice_as_fast_latency, make_score_function, make_traces


class SingleModeTrainer(Trainer[None]):
    """Routes every request to the mode with the lowest total penalized cost."""

    name = "single-mode"

    def fit(self, context, hyperparameters):
        def build_router(penalties):
            total_costs = context.compute_penalized_costs(penalties).sum(axis=0)
            return RuleTable([], context.modes[np.argmin(total_costs)])

        return build_router


def test_registry_and_calibration_import_no_training_library():
    script = "import sys, rrlab.learn.cross_validation; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert {"lightgbm", "optuna", "sklearn", "torch"}.isdisjoint(process.stdout.split())


def test_params_file_sections_follow_registry_order():
    assert list(Hyperparameters().model_dump()) == ["tree", "gbm", "mlp", "table"]


@pytest.mark.parametrize("name", TUNABLE_ROUTER_NAMES)
def test_search_space_bounds_are_valid_hyperparameters(name):
    trainer = TRAINERS[name]
    for parameter, bounds in trainer.search_space.items():
        for bound in bounds:
            section = trainer.hyperparameter_model.model_validate({parameter: bound})
            assert type(getattr(section, parameter)) is type(bound), parameter


@pytest.mark.parametrize(("regression_rate", "expected_mode"), [(0.0, "fast"), (0.2, "base")])
def test_unregistered_trainer_is_calibrated(regression_rate, expected_mode):
    score_function = make_score_function(chat=regression_rate, math=regression_rate)
    inputs = build_inputs(make_traces(1500, compute_twice_as_fast_latency, score=score_function), routers=["table"])
    calibrator = Calibrator(inputs.config.create_evaluator(inputs.matrix), inputs.config, calibrate=True)
    candidate = calibrator.select_certified(SingleModeTrainer())
    assert candidate.router.modes == (expected_mode,)
    assert calibrator.compute_candidate_verdict(candidate).is_certified
