import json

import numpy as np
import pandas as pd
import pytest

from rrlab import InputError
from rrlab.features.drift import RateChange, build_sketch, detect_drift, format_drift_change, validate_sketch

FEATURES = pd.DataFrame({"task": ["chat", "math"] * 500, "prompt_tokens": np.arange(1000)})
SKETCH = build_sketch(FEATURES, rate=2.0)


def test_unchanged_traffic_has_no_drift():
    assert detect_drift(SKETCH, FEATURES, rate=2.1) == []


@pytest.mark.parametrize(
    ("changed_columns", "expected"),
    [
        ({"task": "chat"}, "task 'chat' was 50% of requests, and is 100%"),
        ({"task": "code"}, "task of other values was 0% of requests, and is 100%"),
        ({"prompt_tokens": 5000}, "prompt_tokens up to 899 was 90% of requests, and is 0%"),
        ({"prompt_tokens": 1}, "prompt_tokens under 99 was 10% of requests, and is 100%"),
    ],
)
def test_largest_share_change_is_reported(changed_columns, expected):
    [change] = detect_drift(SKETCH, FEATURES.assign(**changed_columns))
    assert format_drift_change(change) == expected


def test_change_in_small_sample_is_not_significant():
    assert detect_drift(SKETCH, FEATURES[:2].assign(task="chat"), rate=3.0) == []


def test_rate_change_is_reported():
    [change] = detect_drift(SKETCH, FEATURES, rate=3.0)
    assert change == RateChange(reference_rate=2.0, current_rate=3.0)
    assert format_drift_change(change) == "arrivals were 2 a second, and are 3"


def test_sketch_round_trips_through_json():
    assert validate_sketch(json.loads(json.dumps(SKETCH)), "router.json") == SKETCH


@pytest.mark.parametrize(
    "data",
    [
        None,
        SKETCH | {"requests": 0},
        SKETCH | {"shares": {"x": {"under_first": 0.1, "up_to": {}}}},
        SKETCH | {"shares": {"x": {"under_first": 0.1, "up_to": {"many": 0.5}}}},
        SKETCH | {"shares": {"x": {"is": ["chat"]}}},
    ],
)
def test_malformed_sketch_is_rejected(data):
    with pytest.raises(InputError, match=r"router\.json: has no valid record of the traffic"):
        validate_sketch(data, "router.json")
