import math

import pytest

from rrlab import InputError
from rrlab.config.duration import parse_duration_s


@pytest.mark.parametrize(("duration", "expected_s"), [("1h30m", 5400), ("1.5 min", 90), ("0", 0), (2.5, 2.5)])
def test_duration_is_converted_to_seconds(duration, expected_s):
    assert parse_duration_s(duration) == expected_s


@pytest.mark.parametrize("duration", ["90", "soon", "", -1, math.nan])
def test_invalid_duration_is_rejected(duration):
    with pytest.raises(InputError, match="is not a duration"):
        parse_duration_s(duration)
