"""Request bodies that warm up a server before it is measured."""

from typing import Any

# No workload prompt starts with these characters, so warming up leaves no reusable entry in a prefix cache.
_WARM_UP_PROMPTS = (
    "~ Warm-up: count from one to twenty.",
    "^ Warm-up: " + "name a colour, then a number. " * 8,
)

WARM_UP_BODIES: list[dict[str, Any]] = [
    {"messages": [{"role": "user", "content": prompt}], "max_tokens": 16, "temperature": 0}
    for prompt in _WARM_UP_PROMPTS
]
