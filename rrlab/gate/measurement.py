"""Measure one candidate: send the same burst of requests through the gateway twice, cold and then warm."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from rrlab.config.experiment import Experiment
from rrlab.config.gate import GateCandidate
from rrlab.config.servers import list_server_modes, merge_server_settings
from rrlab.engines.client import SUCCESSFUL_FINISH_REASONS, GenerationResult, open_session
from rrlab.engines.process import get_log_path, is_out_of_memory
from rrlab.errors import EngineError
from rrlab.gate.memory_monitor import MemoryMonitor
from rrlab.gate.records import CandidateMeasurements
from rrlab.loadgen.patterns import Load
from rrlab.loadgen.replay import replay_requests
from rrlab.routers.rule_table import Rule, RuleTable
from rrlab.serve.request_log import get_engine_log_directory
from rrlab.serve.subprocess import start_gateway
from rrlab.stats.latency import summarize_requests
from rrlab.traces.io import read_traces
from rrlab.workloads.requests import Request

# One for each pass, so that the warm pass cannot hit the prefix cache of the cold pass.
CACHE_BUSTERS = ("1", "2")


def measure_candidate(
    experiment: Experiment, candidate: GateCandidate, requests: Sequence[Request], log_directory: Path
) -> CandidateMeasurements:
    """Return the measurements of `candidate` on `requests`. A failure to start is reported in their `error`.

    The gateway's router, request log and messages, and the engines' logs, are kept in `log_directory`.
    """
    trial = _CandidateTrial(experiment, candidate, requests, log_directory)
    try:
        asyncio.run(trial.replay_passes())
    except EngineError as error:
        return CandidateMeasurements(overflowed=trial.has_out_of_memory_error() or None, error=str(error))
    return trial.build_measurements()


class _CandidateTrial:
    """The two passes of one candidate, and what was observed during them."""

    def __init__(
        self, experiment: Experiment, candidate: GateCandidate, requests: Sequence[Request], log_directory: Path
    ) -> None:
        mode = merge_server_settings(experiment, candidate.mode)
        self._experiment = experiment
        self._candidate = candidate
        self._requests = requests
        self._router_path = log_directory / "router.json"
        self._log_path = log_directory / "gateway.jsonl"
        # Without a cold start, the first pass is only a warm-up.
        self._has_cold_start = candidate.preload is None and bool(mode.engine or mode.switch)
        self._memory_monitor = MemoryMonitor(mode, is_gpu_candidate=candidate.device == "gpu")
        self._results: list[GenerationResult] = []
        self._initial_statuses: dict[str, str] = {}

    async def replay_passes(self) -> None:
        """Start a gateway and replay the requests once for each pass. Raise an EngineError if it does not start."""
        # A rule that matches no request still makes the gateway load its mode.
        preload_rules = [Rule({"task": frozenset()}, mode_name) for mode_name in self._candidate.preload or ()]
        RuleTable(preload_rules, self._candidate.mode).save(self._router_path)
        load = Load("burst", len(self._requests))
        timeout_s = self._experiment.collect.timeout_s + self._experiment.collect.start_timeout_s
        async with (
            open_session() as session,
            start_gateway(
                self._experiment,
                self._router_path,
                self._log_path,
                session,
                lazy=self._has_cold_start,
                use_fallbacks=False,  # another mode's responses must not count for this candidate
            ) as gateway,
        ):
            monitor_task = asyncio.create_task(self._memory_monitor.watch_memory(gateway.process.pid))
            try:
                self._initial_statuses = await gateway.fetch_worker_states(session) or {}
                for cache_buster in CACHE_BUSTERS:
                    self._results += await replay_requests(
                        session, gateway.endpoint, timeout_s, self._requests, load, cache_buster
                    )
            finally:
                monitor_task.cancel()

    def has_out_of_memory_error(self) -> bool:
        """Return whether the engine's log or any response reports a failed allocation."""
        error_texts = [result.error for result in self._results if result.error]
        return any(is_out_of_memory(text) for text in (self._read_engine_log(), *error_texts))

    def build_measurements(self) -> CandidateMeasurements:
        """Return the measurements of the completed passes."""
        rows = self._read_log_rows()
        cold_rows = rows[: len(self._requests)]
        warm_rows = rows[len(self._requests) :]
        cold_switch_s = None
        if self._has_cold_start and cold_rows.status.eq("ok").any():
            cold_switch_s = float(cold_rows.reload_ms.max() / 1000)
        warm_end_s = (warm_rows.arrival_s + warm_rows.latency_ms / 1000).max()
        peak_mb, total_mb = self._memory_monitor.get_peak_and_total_mb()
        required_modes = [self._candidate.mode, *(self._candidate.preload or ())]
        return CandidateMeasurements(
            warm=summarize_requests(warm_rows),
            cold=summarize_requests(cold_rows) if self._has_cold_start else None,
            warm_s=float(warm_end_s - warm_rows.arrival_s.min()),
            cold_switch_s=cold_switch_s,
            peak_mb=peak_mb,
            total_mb=total_mb,
            overflowed=self._detect_overflow(rows),
            spilled=self._memory_monitor.detect_cpu_spill(self._read_engine_log()),
            all_resident=all(self._initial_statuses.get(mode_name) == "ready" for mode_name in required_modes),
            error=None if warm_rows.status.eq("ok").any() else self._results[-1].error,
        )

    def _read_log_rows(self) -> pd.DataFrame:
        """Return the gateway's log in arrival order. A response without a successful finish reason is an error."""
        rows = read_traces(self._log_path).sort_values("arrival_s")
        is_unfinished = rows.status.eq("ok") & ~rows.finish_reason.isin(SUCCESSFUL_FINISH_REASONS)
        rows["status"] = rows.status.mask(is_unfinished, "error")
        return rows

    def _read_engine_log(self) -> str:
        """Return the log of the candidate's server, which is named after whichever of its modes launched it."""
        log_directory = get_engine_log_directory(self._log_path)
        mode_names = list_server_modes(self._experiment, self._candidate.mode)
        paths = [get_log_path(mode_name, log_directory) for mode_name in mode_names]
        return "".join(path.read_text(errors="replace") for path in paths if path.exists())

    def _detect_overflow(self, rows: pd.DataFrame) -> bool | None:
        """Return whether memory overflowed. Only GPU readings can show that it did not; without them, return None."""
        if self.has_out_of_memory_error() or rows.refusal.eq("too_large").any():
            return True
        return False if self._memory_monitor.list_used_gpus() else None
