"""The state of one request in the gateway, and the log row derived from it."""

from dataclasses import dataclass
from time import perf_counter, time

from rrlab.engines.client import GenerationResult
from rrlab.serve.admission import AdmissionRequest
from rrlab.serve.request_log import (
    AdmissionOutcome,
    LogRow,
    PromptLengthColumns,
    RequestedModelColumn,
    RequestPath,
    RoutingFeatures,
)


@dataclass(slots=True)
class RequestContext:
    """A routed request. Its timestamps are `perf_counter` values."""

    request_id: str
    choice: str  # the router's mode, before conversation affinity and fallback
    features: RoutingFeatures
    attempts: list[AdmissionRequest]  # a second one if the first worker was unreachable
    result: GenerationResult  # of the last attempt; its times count from `dispatch_s`
    requested_model: str | None = None  # the mode or LoRA adapter that the request named
    adapter: str | None = None
    dispatch_s: float | None = None
    end_s: float = 0.0

    def build_row(self, conversation_id: str) -> LogRow:
        """Return the log row of the finished request. Durations are whole microseconds, so that their parts add up."""
        arrival_s = self.attempts[0].arrival_s
        attempt = self.attempts[-1]
        result = self.result
        dispatch_s = self.dispatch_s or self.end_s

        wait_us = round(1e6 * (dispatch_s - arrival_s))
        reload_us = min(round(1e6 * sum([earlier.reload_s for earlier in self.attempts])), wait_us)
        if result.status == "ok" and result.latency_ms:
            service_us = round(1000 * result.latency_ms)
        else:
            service_us = round(1e6 * (self.end_s - dispatch_s))

        prefill_us = self._compute_prefill_us(service_us)
        ttft_ms = prefill_ms = decode_ms = None
        if prefill_us is not None:
            prefill_ms = prefill_us / 1000
            decode_ms = (service_us - prefill_us) / 1000
            if result.ttft_ms is not None:
                ttft_ms = (wait_us + prefill_us) / 1000

        admission = self._classify_admission()
        # The tokenizer's count in `features`, if there is one, takes precedence over the worker's.
        reported_lengths: PromptLengthColumns = {"prompt_tokens": result.prompt_tokens} if result.prompt_tokens else {}
        requested: RequestedModelColumn = {"requested_model": self.requested_model} if self.requested_model else {}
        return {
            "request_id": self.request_id,
            "choice": self.choice,
            "group": conversation_id,
            **requested,
            **reported_lengths,
            "mode": attempt.worker or attempt.mode,
            "worker": attempt.worker,
            "status": result.status,
            "path": _classify_path(admission, reload_us),
            "admission": admission,
            "refusal": attempt.rejection_reason,
            "arrival_s": round(time() - (perf_counter() - arrival_s), 4),
            "latency_ms": (wait_us + service_us) / 1000,
            "ttft_ms": ttft_ms,
            "queue_ms": (wait_us - reload_us) / 1000,
            "reload_ms": reload_us / 1000,
            "service_ms": service_us / 1000,
            "prefill_ms": prefill_ms,
            "decode_ms": decode_ms,
            "output_tokens": result.output_tokens,
            "cached_tokens": result.cached_tokens,
            "finish_reason": result.finish_reason,
            **self.features,
        }

    def _compute_prefill_us(self, service_us: int) -> int | None:
        if self.result.ttft_ms is not None:
            return min(round(1000 * self.result.ttft_ms), service_us)
        # A response that is not streamed has no first token, but the engine may report its decode time.
        if self.result.decode_ms is not None:
            return max(service_us - round(1000 * self.result.decode_ms), 0)
        return None

    def _classify_admission(self) -> AdmissionOutcome:
        attempt = self.attempts[-1]
        if attempt.rejection_reason:
            return "rejected"
        if attempt.worker not in (None, attempt.mode):
            return "fallback"
        if attempt.is_deferred or len(self.attempts) > 1:
            return "deferred"
        return "direct"


def _classify_path(admission: AdmissionOutcome, reload_us: int) -> RequestPath:
    if reload_us:
        return "cold"
    return "warm" if admission == "direct" else "overflow"
