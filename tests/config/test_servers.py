"""Check which modes share a server."""

import pytest

from rrlab.config.experiment import Experiment
from rrlab.config.servers import group_modes_by_server, merge_server_settings

LAUNCHED_MODE = {"engine": "vllm", "args": ["--max-num-seqs", "8"]}
ATTACHED_MODE = {"url": "http://127.0.0.1:8000/v1"}
REQUEST = {"request": {"top_k": 1}}


def build_experiment(**modes):
    return Experiment.model_validate({"model": "m", "baseline": "a", "modes": modes})


@pytest.mark.parametrize("mode", [LAUNCHED_MODE, ATTACHED_MODE])
def test_modes_that_differ_only_in_request_share_a_server(mode):
    assert group_modes_by_server(build_experiment(a=mode, b=mode | REQUEST)) == {"a": ["a", "b"]}


@pytest.mark.parametrize(
    "change", [{"args": []}, {"model": "other"}, {"env": {"A": "1"}}, {"executable": "other"}, {"request": {}}]
)
def test_other_launches_and_replicas_have_their_own_server(change):
    experiment = build_experiment(a=LAUNCHED_MODE, b=LAUNCHED_MODE | REQUEST | change)
    assert group_modes_by_server(experiment) == {"a": ["a"], "b": ["b"]}


def test_server_name_does_not_depend_on_the_selected_modes():
    assert group_modes_by_server(build_experiment(a=LAUNCHED_MODE, b=LAUNCHED_MODE | REQUEST), ["b"]) == {"a": ["b"]}


def test_server_has_the_lowest_max_in_flight_of_its_modes():
    experiment = build_experiment(
        a=LAUNCHED_MODE | {"max_in_flight": 4}, b=LAUNCHED_MODE | REQUEST | {"max_in_flight": 2}
    )
    assert merge_server_settings(experiment, "a").max_in_flight == 2
