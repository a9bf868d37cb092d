"""The scheduler of the vLLM export, which takes each request's draft length from a rule table.

rrlab never imports this module. `rrlab.export.vllm_plugin` copies it into each export, without this docstring and with
the sources of its rrlab imports instead of those imports. It must therefore be valid Python 3.10.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.request import Request

from rrlab.engines.vllm_plugin.rrlab_scheduler import SpeculationScheduler, get_extra_argument
from rrlab.features.extraction import LengthMeter, encode_characters

TASK_KEY = "rrlab_task"


class TableScheduler(SpeculationScheduler):
    """Gives each request the draft length of the mode that `route` chooses when the request arrives."""

    route: Callable[..., str]
    draft_lengths: dict[str, int]
    reads_prefix: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._token_meter = LengthMeter(encode_characters)
        self._default_max_tokens = self.vllm_config.model_config.get_diff_sampling_param().get("max_tokens")

    def choose_draft_limit(self, request: Request) -> int:
        task = get_extra_argument(request, TASK_KEY)
        features = {
            "task": str(task).strip() if task is not None else None,
            "prompt_tokens": request.num_prompt_tokens,
            "max_tokens": self._get_stated_max_tokens(request),
            "concurrency": sum(self.get_request_counts()),
            "memory_pressure": self.get_kv_cache_usage(),
        }
        if self.reads_prefix and request.prompt_token_ids:
            features.update(self._token_meter.measure_encoded("".join(map(chr, request.prompt_token_ids))))
        return self.draft_lengths[self.route(**features)]

    def _get_stated_max_tokens(self, request: Request) -> int | None:
        """Return None for a limit that vLLM gives a request that states none, since traces have no value there."""
        if request.max_tokens in (self.max_model_len - request.num_prompt_tokens, self._default_max_tokens):
            return None
        return request.max_tokens
