"""Parse the duration of a time budget."""

import re

from rrlab.errors import InputError

_SECONDS_PER_UNIT = {"h": 3600, "m": 60, "s": 1}
_DURATION_PATTERN = re.compile(r"0|(\d+(\.\d+)?[hms])+")
_TERM_PATTERN = re.compile(r"([\d.]+)([hms])")


def parse_duration_s(duration: str | float) -> float:
    """Convert `duration`, a number of seconds or a string such as "1h30m", to seconds.

    Raises:
        InputError: If `duration` is negative, NaN, or a string in another format.
    """
    if isinstance(duration, str):
        text = duration.lower().replace(" ", "").replace("min", "m")
        if _DURATION_PATTERN.fullmatch(text):
            return sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in _TERM_PATTERN.findall(text))
    elif duration >= 0:
        return duration
    raise InputError(f"budget: {duration!r} is not a duration; use a value such as 2h, 90m or 45s")
