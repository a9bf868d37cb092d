"""A vLLM scheduler that limits the draft length of each request, so that one engine speculates by request.

vLLM imports this module in its own environment, and exports copy it without this docstring. It must therefore be valid
Python 3.10, and import only vLLM and the standard library. Its directory goes on PYTHONPATH, so it holds nothing else.
"""

from typing import Any
from weakref import WeakKeyDictionary

import vllm
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

# vLLM's scheduler is not a public interface. Add a version only after tests/engines/test_real_speculation.py passes.
TESTED_VERSIONS = ("0.32.0",)
TESTED_METHODS = ("ngram", "draft_model")
DRAFT_LIMIT_KEY = "rrlab_draft_tokens"


class SpeculationScheduler(Scheduler):  # type: ignore[misc]
    """Verifies at most `vllm_xargs.rrlab_draft_tokens` draft tokens of a request in each step.

    The drafter still processes every request, so its KV cache stays consistent, and only its proposals are discarded.
    """

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        check_engine(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)
        self._draft_limits: WeakKeyDictionary[Request, int] = WeakKeyDictionary()

    def choose_draft_limit(self, request: Request) -> int:
        """Return the draft length of a new `request`, which is already in the queue, unless it states its own."""
        return self.num_spec_tokens

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        default_limit = self.choose_draft_limit(request)
        limit = get_extra_argument(request, DRAFT_LIMIT_KEY)
        # An exception would stop the engine, so an invalid value is ignored.
        self._draft_limits[request] = limit if isinstance(limit, int) and limit >= 0 else default_limit

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        for request in self.running:
            request.spec_token_ids = request.spec_token_ids[: self._draft_limits[request]]
        output = super().schedule(*args, **kwargs)
        # As with vLLM's schedule by batch size, the drafter proposes no more tokens than this batch can use.
        limits = [self._draft_limits[self.requests[request_id]] for request_id in output.num_scheduled_tokens]
        output.num_spec_tokens_to_schedule = min(output.num_spec_tokens_to_schedule, max(limits, default=0))
        return output


def get_extra_argument(request: Request, name: str) -> object:
    """Return the entry `name` of the `vllm_xargs` that `request` was sent with, or None."""
    if request.sampling_params is None:
        return None
    return (request.sampling_params.extra_args or {}).get(name)


def check_engine(config: VllmConfig) -> None:
    """Raise a RuntimeError unless the plug-in is tested with this version of vLLM and with `config`."""
    if vllm.__version__.partition("+")[0] not in TESTED_VERSIONS:
        raise RuntimeError(
            f"rrlab's scheduler plug-in is tested on vLLM {', '.join(TESTED_VERSIONS)} only, got {vllm.__version__}"
        )
    speculation = config.speculative_config
    if speculation is None:
        raise RuntimeError("rrlab's scheduler plug-in needs --speculative-config")
    parallelism = config.parallel_config
    is_enabled_by_setting = {
        f"the speculative method {speculation.method!r}": speculation.method not in TESTED_METHODS,
        f"rejection_sample_method {speculation.rejection_sample_method!r}": (
            speculation.rejection_sample_method != "standard"
        ),
        f"draft_sample_method {speculation.draft_sample_method!r}": speculation.draft_sample_method != "greedy",
        "parallel_drafting": speculation.parallel_drafting,
        "num_speculative_tokens_per_batch_size": speculation.num_speculative_tokens_per_batch_size,
        "enable_adaptive_verification": speculation.enable_adaptive_verification,
        "async scheduling (pass --no-async-scheduling)": config.scheduler_config.async_scheduling,
        "model runner V2 (set VLLM_USE_V2_MODEL_RUNNER=0)": config.use_v2_model_runner,
        "tensor, pipeline or data parallelism": parallelism.world_size > 1 or parallelism.data_parallel_size > 1,
        "a model with recurrent state": config.model_config.is_hybrid or config.model_config.is_attention_free,
        "--enable-lora": config.lora_config is not None,
        "--kv-transfer-config": config.kv_transfer_config is not None,
    }
    untested_settings = [setting for setting, is_enabled in is_enabled_by_setting.items() if is_enabled]
    if untested_settings:
        raise RuntimeError(f"rrlab's scheduler plug-in is not tested with {'; '.join(untested_settings)}")
