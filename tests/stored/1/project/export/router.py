"""An inference-mode router, exported by rrlab.

`route(task="chat", prompt_tokens=900)` returns a mode's name. Any feature may be left out or None.
"""

# The first matching rule wins. `route` makes the same choices with fewer tests.
#   1. prompt_tokens <= 200: short
#      otherwise: base

NAN = float("nan")  # a missing number fails every comparison


def route(
    task=None,
    prompt_tokens=None,
    max_tokens=None,
    prefix_tokens=None,
    concurrency=None,
    memory_pressure=None,
    prompt_chars=None,
    prefix_chars=None,
    **_other,
):
    if prompt_tokens is None:
        prompt_tokens = NAN
    if prompt_tokens <= 200:
        return 'short'
    return 'base'
